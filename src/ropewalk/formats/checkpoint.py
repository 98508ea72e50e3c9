"""An opened model, presented with GGUF metadata keys and tensor names regardless of its file format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import ModelFileError
from ropewalk.formats.architecture import GENERIC_SPEC, FormatSpec
from ropewalk.formats.quant_types import F32, ElementType

ByteArray = NDArray[np.uint8]

MAX_HEAD_SIZE = 2048
CHAT_TEMPLATE_KEY = "tokenizer.chat_template"
SUPPRESSED_TOKENS_KEY = "tokenizer.ggml.suppress_tokens"  # the ids that the model must not generate


@dataclass(frozen=True)
class StoredTensor:
    """A lazily read tensor. Ranges index the first axis; for a vector they must fall on block boundaries."""

    type: ElementType
    shape: tuple[int, ...]  # in NumPy order: a linear weight is (output_size, input_size)
    read_range: Callable[[int, int], ByteArray]  # implements `read`, for a normalized (start, stop)

    @staticmethod
    def from_bytes_factory(
        type: ElementType, shape: tuple[int, ...], factory: Callable[[], NDArray[Any]]
    ) -> StoredTensor:
        """Return a tensor whose encoded data comes from `factory`, which is called again on every read."""

        def read_range(start: int, stop: int) -> ByteArray:
            bounds = (start, stop) if len(shape) > 1 else map(type.get_row_bytes, (start, stop))
            return factory().view(np.uint8)[slice(*bounds)]

        return StoredTensor(type, shape, read_range)

    @staticmethod
    def from_float32_factory(shape: tuple[int, ...], factory: Callable[[], NDArray[np.float32]]) -> StoredTensor:
        """Return an F32 tensor whose values come from `factory`, which is called again on every read."""
        return StoredTensor.from_bytes_factory(F32, shape, factory)

    def read(self, start: int = 0, stop: int | None = None) -> ByteArray:
        """Return the encoded bytes of `self[start:stop]`, C-contiguous with shape [..., row_bytes]."""
        return self.read_range(*slice(start, stop).indices(self.shape[0])[:2])

    def decode(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Return the values of `self[start:stop]` as float32."""
        with np.errstate(all="ignore"):  # callers check for non-finite values
            return self.type.decode(self.read(start, stop))

    def slice_rows(self, start: int, stop: int) -> StoredTensor:
        """Return a lazy view of `self[start:stop]`."""
        shape = stop - start, *self.shape[1:]
        return StoredTensor(self.type, shape, lambda first, last: self.read(start + first, start + last))

    def pad_axis(self, axis: int, zero_count: int) -> StoredTensor:
        """Return a tensor with `zero_count` zeros appended along `axis`. Zero bytes decode to 0 in every type."""
        padding = [zero_count if index == axis else 0 for index in range(len(self.shape))]
        pad_widths = [(0, count) for count in (*padding[:-1], self.type.get_row_bytes(padding[-1]))]
        shape = tuple(size + count for size, count in zip(self.shape, padding, strict=True))
        return self.from_bytes_factory(self.type, shape, lambda: np.pad(self.read(), pad_widths))

    def to_float32(self, addend: float = 0) -> StoredTensor:
        """Return an F32 tensor with the values `self + addend`."""

        @np.errstate(all="ignore")
        def decode_and_add() -> NDArray[np.float32]:
            return self.decode() + np.float32(addend)

        return self.from_float32_factory(self.shape, decode_and_add if addend else self.decode)

    def rearrange_elements(
        self, shape: tuple[int, ...], permute: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray
    ) -> StoredTensor:
        """Return `permute(self).reshape(shape)`, where `permute` may only reorder or select elements.

        A float tensor keeps its type. A quantized tensor becomes F32.
        """
        source = self if self.type.block_size == 1 else self.to_float32()
        unsigned_dtype = f"u{source.type.block_bytes}"
        return self.from_bytes_factory(
            source.type, shape, lambda: np.ascontiguousarray(permute(source.read().view(unsigned_dtype))).reshape(shape)
        )


@dataclass(frozen=True)
class Checkpoint:
    """The metadata and the lazily read tensors of a model, an adapter or a vision projector."""

    name: str  # used in messages
    path: Path  # the (first) GGUF file, or the safetensors directory
    metadata: Mapping[str, Any]  # int, float, bool, str, a list of str, or a NumPy array of numbers or bools
    tensors: Mapping[str, StoredTensor]
    typed_numbers: Mapping[str, np.generic] = field(default_factory=dict)  # scalar metadata with its GGUF dtype
    projector: Path | None = None  # the mmproj file that the model's store provides
    spec: FormatSpec = GENERIC_SPEC  # of the architecture, if `open_model_files` was given one

    @property
    def architecture(self) -> str:
        return self.require_metadata("general.architecture", str)

    @property
    def output_tensor_name(self) -> str:
        """The name of the matrix that produces the logits: the embedding, if the weights are tied."""
        return "output.weight" if "output.weight" in self.tensors else "token_embd.weight"

    def get_metadata[Value](self, key: str, value_type: type[Value]) -> Value | None:
        """Return the value of `key`, or None if it is absent. Raise ModelFileError if it is not a `value_type`.

        An int is accepted as a float. A bool is not accepted as an int.
        """
        value = self.metadata.get(key)
        if value_type is float and type(value) is int:
            value = float(value)
        if value is None or (isinstance(value, value_type) and (value_type, type(value)) != (int, bool)):
            return value
        raise self.build_error(f"metadata key {key} has type {type(value).__name__}, expected {value_type.__name__}")

    def require_metadata[Value](self, key: str, value_type: type[Value]) -> Value:
        """Return the value of `key`. Raise ModelFileError if it is absent or is not a `value_type`."""
        value = self.get_metadata(key, value_type)
        if value is None:
            raise self.build_error(f"metadata key {key} is missing")
        return value

    def rename_architecture(self, spec: FormatSpec) -> Checkpoint:
        """Return a copy with the architecture of `spec`, also in the prefix of its metadata keys."""
        prefix = f"{self.architecture}."

        def rename_keys(values: Mapping[str, Any]) -> dict[str, Any]:
            return {
                f"{spec.name}.{key.removeprefix(prefix)}" if key.startswith(prefix) else key: value
                for key, value in values.items()
            }

        metadata = rename_keys(self.metadata) | {"general.architecture": spec.name}
        return replace(self, metadata=metadata, typed_numbers=rename_keys(self.typed_numbers), spec=spec)

    def update_hyperparameters(self, values: Mapping[str, Any]) -> Checkpoint:
        """Return a copy with `values`, by their keys after the architecture's prefix. None removes a key."""
        updates = {f"{self.architecture}.{key}": value for key, value in values.items()}
        metadata = {key: value for key, value in {**self.metadata, **updates}.items() if value is not None}
        typed_numbers = {key: number for key, number in self.typed_numbers.items() if key not in updates}
        return replace(self, metadata=metadata, typed_numbers=typed_numbers)

    def build_error(self, problem: str) -> ModelFileError:
        """Return an error that reports `problem` in this model's files."""
        return ModelFileError(f"{self.name}: {problem}. Download or convert it again.")
