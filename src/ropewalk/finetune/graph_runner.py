"""Compiles and runs the graphs of a training run: one program per graph and input shape, in one shared workspace."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk import tensor as T
from ropewalk.backends.interface import Buffer
from ropewalk.tensor.program import ProgramCache, get_input_specs

_MAX_PROGRAM_COUNT = 64  # the number of distinct image sizes is unbounded


class GraphRunner:
    def __init__(self, backend: T.Backend) -> None:
        self._backend = backend
        self._programs = ProgramCache[T.Program](max_count=_MAX_PROGRAM_COUNT)

    def run_graph(
        self, key: Hashable, build_graph: Callable[..., Sequence[T.Array]], *values: Buffer
    ) -> list[NDArray[Any]]:
        """Return the outputs of `build_graph` for `values`. It is traced only for a new `key` or new input shapes."""
        return list(map(np.asarray, self.run_on_device(key, build_graph, *values)))

    def run_on_device(
        self, key: Hashable, build_graph: Callable[..., Sequence[T.Array]], *values: Buffer
    ) -> Sequence[Buffer]:
        """Like `run_graph`, but the outputs stay in the device's memory."""
        input_specs = get_input_specs(values)

        def compile_program() -> T.Program:
            return T.Program.from_function(self._backend, build_graph, input_specs, share_workspace=True)

        outputs = self._programs.get_or_build((key, input_specs), compile_program).run_on_device(*values)
        assert outputs is not None
        return outputs
