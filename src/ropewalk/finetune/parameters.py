"""The layout of the flat parameter vector that the optimizer and the checkpoint hold."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np
from numpy.typing import NDArray

from ropewalk import tensor as T
from ropewalk.formats import Checkpoint

FloatArray = NDArray[np.float32]
LoRAPairs = dict[str, tuple[FloatArray, FloatArray]]  # base tensor name: (A [rank, inputs], B [outputs, rank])


class ParameterLayout:
    """Consecutive arrays of `shapes` in one vector."""

    def __init__(self, shapes: Iterable[tuple[int, ...]]) -> None:
        self.shapes = list(shapes)
        self.size = sum(map(prod, self.shapes))

    def split_matrices[Array: (T.Array, FloatArray)](self, parameters: Array) -> list[Array]:
        """Return views of the flat `parameters`, with the shapes in `shapes`."""
        bounds = pairwise(accumulate(map(prod, self.shapes), initial=0))
        return [parameters[start:stop].reshape(shape) for (start, stop), shape in zip(bounds, self.shapes, strict=True)]


class LoRAParameters(ParameterLayout):
    """For each tensor of `checkpoint` in `tensor_names`: A [rank, inputs], and then B transposed, [rank, outputs].

    For stacked experts, both have the expert as another, first axis.
    """

    def __init__(self, checkpoint: Checkpoint, tensor_names: Iterable[str], rank: int, alpha: float) -> None:
        self.tensor_names = list(tensor_names)
        shapes = (
            checkpoint.tensors[checkpoint.output_tensor_name if name == "output.weight" else name].shape
            for name in self.tensor_names
        )
        super().__init__((*shape[:-2], rank, size) for shape in shapes for size in (shape[-1], shape[-2]))
        self.scale = alpha / rank

    def initialize_vector(self, generator: np.random.Generator) -> FloatArray:
        """Return new parameters as in PEFT: A is uniform in ±1 / sqrt(inputs), and B is 0, so no output changes."""
        parameters = np.zeros(self.size, np.float32)
        for index, matrix in enumerate(self.split_matrices(parameters)):
            # B's values are drawn too: the adapter for a given seed depends on the number of draws.
            random_values = generator.uniform(-1, 1, matrix.shape) / np.sqrt(matrix.shape[-1])
            matrix[:] = 0 if index % 2 else random_values
        return parameters

    def build_adapters(self, matrices: Sequence[T.Array]) -> dict[str, tuple[T.Array, T.Array]]:
        """Return the `low_rank` arguments of `T.linear` by base tensor name, with alpha / rank folded into B."""
        pairs = zip(self.tensor_names, matrices[::2], matrices[1::2], strict=True)
        return {name: (a, b * self.scale) for name, a, b in pairs}

    def get_pairs(self, parameters: FloatArray) -> LoRAPairs:
        """Return views of the flat `parameters` in the layout of adapter files."""
        matrices = iter(self.split_matrices(parameters))
        return {name: (next(matrices), next(matrices).mT) for name in self.tensor_names}


def flatten_arrays(arrays: Iterable[T.Array]) -> T.Array:
    """Concatenate `arrays` into one vector."""
    return T.concatenate([array.reshape(-1) for array in arrays])
