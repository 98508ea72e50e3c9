"""The interface between a back end and the layers above it, to which its memory is opaque."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.graph import Node, SymbolicDim
from ropewalk.formats.checkpoint import StoredTensor
from ropewalk.formats.quant_types import F32, ElementType

PAGE_SIZE = 128  # tokens per KV page, which is also the chunk whose softmax terms are summed together
INDEX_DTYPE = np.dtype(np.int32)  # of token ids, positions, row indices and page ids


@dataclass(frozen=True)
class PageShape:
    """A page holds the keys and values of PAGE_SIZE tokens for every layer that shares its pool."""

    layer_count: int
    head_count: int
    head_size: int


class Buffer(Protocol):
    """An array in a back end's memory, which programs accept as an input. `np.asarray` downloads it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __array__(self) -> NDArray[Any]: ...


class Storage(Protocol):
    """Back-end memory that stays allocated while it is referenced."""

    @property
    def nbytes(self) -> int: ...


class PoolStorage(Storage, Protocol):
    """The memory of a pool of pages. A page must be committed before it is used."""

    @property
    def count(self) -> int: ...

    def commit_page(self, page: int) -> None:
        """Back `page` with memory. Raises OutOfMemoryError if the device has none left."""

    def discard_page(self, page: int) -> None:
        """Decommit the memory of `page`."""

    def copy_page(self, source: int, target: int) -> None:
        """Copy the contents of page `source` to page `target`."""


class PageStorage(PoolStorage, Protocol):
    """Pages of keys and values, in the back end's own layout."""

    @property
    def shape(self) -> PageShape: ...


class SlotStorage(PoolStorage, Protocol):
    """Pages of plain float32, whose layout is up to the ops that use them: see `backends/recurrent_state.py`."""

    @property
    def float_count(self) -> int: ...


@dataclass
class KernelProfile:
    """Totals over the profiled runs. `seconds` is averaged over the threads, so kernels sum to the wall time."""

    seconds: float = 0.0
    bytes: int = 0
    operations: int = 0


class CompiledProgram(Protocol):
    """A compiled graph. If `profile` is set to a dictionary, each run accumulates its kernel totals there."""

    profile: dict[str, KernelProfile] | None

    @property
    def nbytes(self) -> int:
        """The size of the program's working memory."""

    def run(self, inputs: Sequence[NDArray[Any]], dim_sizes: Mapping[SymbolicDim, int]) -> list[NDArray[Any]] | None:
        """Return the outputs, or None if cancelled. Outputs with a symbolic dimension are valid until the next run.

        The caller must have validated the shapes and dtypes of `inputs`, which must be C-contiguous.
        """

    def run_on_device(self, inputs: Sequence[Buffer]) -> Sequence[Buffer] | None:
        """Like `run` for a program without symbolic dimensions, but do not download the outputs."""

    def run_in_stages(
        self, inputs: Sequence[NDArray[Any]], dim_sizes: Mapping[SymbolicDim, int]
    ) -> Iterator[list[NDArray[Any]]]:
        """Yield [] after each stage, so that other programs can run, and finally the outputs unless cancelled."""

    def cancel(self) -> None:
        """Stop the current run before its next work item. Called from another thread."""


class Backend(Protocol):
    """A device: its compiler, its weight storage and its KV cache memory."""

    exact: bool  # keep activations and the KV cache in float32

    @property
    def description(self) -> str: ...

    def get_available_memory(self) -> int:
        """Return the number of bytes that can still be allocated."""

    def upload_array(self, values: NDArray[Any]) -> Buffer:
        """Return `values` in the device's memory, for several runs. It may share memory with `values`."""

    def store_matrix(
        self, tensor: StoredTensor, quant_type: ElementType | None = None, for_top_k: bool = False
    ) -> Storage:
        """Load `tensor` as weights for the `linear` and `lookup` ops, quantized to `quant_type` if that is given.

        `for_top_k` is a hint that usually only the largest outputs of a matmul with these weights are needed.
        """

    def encode_rows(
        self, target_type: ElementType, data: NDArray[Any], source_type: ElementType = F32
    ) -> NDArray[np.uint8]:
        """Convert rows of `source_type` to [row_count, row_bytes] of `target_type`, a type that some recipe uses.

        Raises WeightOverflowError if `target_type` cannot represent the values.
        """

    def get_page_bytes(self, shape: PageShape) -> int:
        """Return the size of one KV page."""

    def reserve_pages(self, shape: PageShape, page_count: int) -> PageStorage:
        """Reserve address space for `page_count` KV pages."""

    def reserve_slots(self, float_count: int, slot_count: int) -> SlotStorage:
        """Reserve address space for `slot_count` slots of `float_count` floats each."""

    def compile_graph(
        self, inputs: Sequence[Node], outputs: Sequence[Node], share_workspace: bool = False
    ) -> CompiledProgram:
        """Compile the graph from the placeholders `inputs` to `outputs`.

        Programs with `share_workspace=True` use the same working memory, so they must not run concurrently.
        """
