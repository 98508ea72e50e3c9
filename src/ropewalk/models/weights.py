"""Loads a checkpoint's tensors into layers, validating each against the shape that the metadata implies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import ModelFileError
from ropewalk.formats import Checkpoint, StoredTensor, mmproj
from ropewalk.formats.hf.pooling import HEAD_TENSOR_PREFIXES
from ropewalk.formats.qkv_layout import split_fused_qkv
from ropewalk.formats.quant_recipes import RECIPES, annotate_overflow_errors, get_recipe, select_tensor_type
from ropewalk.formats.quant_types import DEQUANTIZED, Q8_0, ElementType
from ropewalk.formats.row_reader import DISK_TABLE_NAME, RowReader
from ropewalk.models.config import ModelConfig


def split_qkv_tensors(config: ModelConfig) -> Checkpoint:
    """Return the checkpoint with each of the text model's `attn_qkv` tensors split into Q, K and V."""
    checkpoint = config.checkpoint
    layer_configs = {f"blk.{index}": config.get_layer_config(index) for index in range(config.layer_count)}
    tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if ".attn_qkv." not in name or name.startswith(mmproj.VISION_TENSOR_PREFIXES):
            continue
        if any(name.replace(".attn_qkv.", f".attn_{projection}.") in tensors for projection in "qkv"):
            continue  # stored in both layouts, so the fused tensor is reported as unused
        layer = layer_configs.get(name.partition(".attn_qkv.")[0])
        is_delta_net = f"{name.partition('attn_qkv')[0]}ssm_out.weight" in tensors
        if not layer or not layer.kv_head_count or is_delta_net:
            continue
        head_counts = (layer.head_count, layer.kv_head_count, layer.kv_head_count)
        del tensors[name]
        tensors |= split_fused_qkv(name, tensor, checkpoint.build_error, head_counts)
    return replace(checkpoint, tensors=tensors)


class WeightSource(ABC):
    """Supplies an architecture's parameters by GGUF's tensor names. A missing or misshapen tensor is an error."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    def get_row_count(self, name: str) -> int:
        return next(iter(self.get_shape(name)), 0)

    @abstractmethod
    def get_shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def load_array(self, name: str, shape: tuple[int, ...]) -> T.Array:
        """Load a small tensor as an ordinary float array."""

    @abstractmethod
    def load_matrix(self, name: str, *shape: int) -> T.Array:
        """Load weights [row_count, column_count], or the stacked weights [expert_count, row_count, column_count]."""

    def load_vector(self, name: str, size: int) -> T.Array:
        return self.load_array(name, (size,))

    def open_table(self, name: str, row_count: int, column_count: int) -> RowReader | None:
        """Return a reader for a matrix that stays on disk, or None if this source requires `load_matrix` for it."""
        return None

    def load_linear(self, name: str, input_size: int, output_size: int, tied_to: str | None = None) -> nn.Linear:
        """Load `name`.weight, or the matrix `tied_to` if that is absent, and `name`.bias if it is present."""
        bias = self.load_vector(f"{name}.bias", output_size) if f"{name}.bias" in self else None
        matrix_name = tied_to if tied_to and f"{name}.weight" not in self else f"{name}.weight"
        layer = nn.Linear.from_attributes(weight=self.load_matrix(matrix_name, output_size, input_size), bias=bias)
        if not name.endswith("ffn_gate_inp"):  # Gemma 4 has a tensor of that name for the router's input
            layer.scale = self.load_output_scale(matrix_name.removesuffix(".weight"), output_size)
        return layer

    def load_expert_linear(self, name: str, expert_count: int, input_size: int, output_size: int) -> nn.ExpertLinear:
        """Load the stacked `name`.weight, and `name`.scale and `name`.bias if they are present."""
        return nn.ExpertLinear(
            weight=self.load_matrix(f"{name}.weight", expert_count, output_size, input_size),
            scale=self.load_output_scale(name, expert_count, output_size),
            bias=self.load_array(f"{name}.bias", (expert_count, output_size)) if f"{name}.bias" in self else None,
        )

    def load_output_scale(self, name: str, *shape: int) -> T.Array | None:
        """Return `name`.scale, which multiplies the outputs of the matrix, broadcast to `shape`; or None."""
        if (scale_name := f"{name}.scale") not in self:
            return None
        scale = self.load_array(scale_name, self.get_shape(scale_name))
        return T.broadcast_to(scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim)), shape)

    def load_embedding_adapter(self, name: str) -> tuple[T.Array, T.Array] | None:
        """Return the LoRA factors of the table `name`, [row_count, rank] and [column_count, rank], or None."""
        return None

    def load_rms_norm(self, name: str, size: int, eps: float) -> nn.RMSNorm:
        return nn.RMSNorm.from_attributes(weight=self.load_vector(f"{name}.weight", size), eps=eps)

    def load_layer_norm(self, name: str, size: int, eps: float) -> nn.LayerNorm:
        weight = self.load_vector(f"{name}.weight", size)
        bias = self.load_vector(f"{name}.bias", size)
        return nn.LayerNorm.from_attributes(weight=weight, bias=bias, eps=eps)


class LoRAWeights(WeightSource):
    """Wraps `base`, attaching `adapters` (by matrix name, in the layout that `T.linear` takes) to its linear layers.

    A DoRA adapter has a third array, which multiplies each output of the base matrix.
    """

    def __init__(self, base: WeightSource, adapters: Mapping[str, tuple[T.Array, ...]]) -> None:
        self._base = base
        self.unused_adapters = dict(adapters)

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._base.get_shape(name)

    def load_array(self, name: str, shape: tuple[int, ...]) -> T.Array:
        array = self._base.load_array(name, shape)
        if pair := self.unused_adapters.pop(name, None):  # a matrix that is too small for a layer of its own
            return (array * pair[2][:, None] if pair[2:] else array) + pair[1].T @ pair[0]
        return array

    def load_matrix(self, name: str, *shape: int) -> T.Array:
        return self._base.load_matrix(name, *shape)

    def load_output_scale(self, name: str, *shape: int) -> T.Array | None:
        return self._base.load_output_scale(name, *shape)

    def load_expert_linear(self, name: str, expert_count: int, input_size: int, output_size: int) -> nn.ExpertLinear:
        layer = super().load_expert_linear(name, expert_count, input_size, output_size)
        if pair := self.unused_adapters.pop(f"{name}.weight", None):
            layer.low_rank = pair[0], pair[1]
        return layer

    def load_embedding_adapter(self, name: str) -> tuple[T.Array, T.Array] | None:
        pair = self.unused_adapters.pop(name, None)
        return (pair[1].T, pair[0].T) if pair else None

    def open_table(self, name: str, row_count: int, column_count: int) -> RowReader | None:
        return self._base.open_table(name, row_count, column_count)

    def load_linear(self, name: str, input_size: int, output_size: int, tied_to: str | None = None) -> nn.Linear:
        layer = super().load_linear(name, input_size, output_size, tied_to)
        if pair := self.unused_adapters.pop(f"{name}.weight", None):
            # An adapter has the sizes in the file, but CheckpointWeights may have padded a vision encoder's FFN.
            layer.low_rank = _pad_columns(pair[0], input_size), _pad_columns(pair[1], output_size)
            if pair[2:]:
                layer.scale = _pad_columns(pair[2][None], output_size)[0]
            if layer.scale is not None:  # which must not multiply the adapter's output
                layer.low_rank = layer.low_rank[0], layer.low_rank[1] / T.where(layer.scale == 0, 1, layer.scale)
        return layer


def _pad_columns(matrix: T.Array, column_count: int) -> T.Array:
    padding = column_count - matrix.shape[-1]
    if padding <= 0:
        return matrix
    return T.concatenate([matrix, T.zeros((len(matrix), padding), matrix.dtype)], axis=1)


class CheckpointWeights(WeightSource):
    """Loads each of a checkpoint's tensors once, and stores its matrices in `backend`.

    `quant` names a recipe to quantize by while loading. `progress` is called with the bytes loaded so far and `nbytes`,
    their total in memory.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: T.Backend,
        quant: str | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self._backend = backend
        self._progress = progress
        self._recipe = get_recipe(quant)
        self._is_projector = checkpoint.architecture == mmproj.ARCHITECTURE
        self._padded_tensors = self._pad_ffn_tensors(checkpoint.tensors) if self._is_projector else {}
        self._checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, **self._padded_tensors})
        # Ollama stores the vision encoder in the text model's file. `load_pooled_head` reads the head.
        ignored_prefixes = () if self._is_projector else (*mmproj.VISION_TENSOR_PREFIXES, *HEAD_TENSOR_PREFIXES)
        self._unused_tensors = {
            name: tensor for name, tensor in self._checkpoint.tensors.items() if not name.startswith(ignored_prefixes)
        }
        self.nbytes = sum(self._get_loaded_bytes(name, tensor) for name, tensor in self._unused_tensors.items())
        self._loaded_bytes = 0
        self._arrays: dict[str, T.Array] = {}
        self._row_readers: dict[str, RowReader] = {}
        if not self._unused_tensors:
            raise checkpoint.build_error("it holds no tensors")

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._get_tensor(name).shape

    def load_array(self, name: str, shape: tuple[int, ...]) -> T.Array:
        if name not in self._arrays:
            self._arrays[name] = T.array(self._consume_tensor(name, shape).decode())
        return self._arrays[name]

    def load_output_scale(self, name: str, *shape: int) -> T.Array | None:
        """The scale may have one value, one for each expert, or one for each output."""
        scale_name = f"{name}.scale"
        if scale_name in self and scale_name not in self._arrays:
            stored_shape = self.get_shape(scale_name)
            is_valid = stored_shape in ((1,), shape[:1], (*shape[:-1], 1))
            values = self._consume_tensor(scale_name, stored_shape if is_valid else shape).decode()
            self._arrays[scale_name] = T.array(np.broadcast_to(values.T, shape[::-1]).T)
        return self._arrays.get(scale_name)

    def load_matrix(self, name: str, *shape: int) -> T.Array:
        if name not in self._arrays:
            tensor = self._consume_tensor(name, shape)
            is_output_matrix = name == self._checkpoint.output_tensor_name
            with annotate_overflow_errors(name):
                storage = self._backend.store_matrix(tensor, self._select_type(name, tensor), is_output_matrix)
                self._arrays[name] = T.wrap_storage(storage, tensor.shape)
        return self._arrays[name]

    def open_table(self, name: str, row_count: int, column_count: int) -> RowReader:
        if name not in self._row_readers:
            self._row_readers[name] = RowReader(self._consume_tensor(name, (row_count, column_count)))
        return self._row_readers[name]

    def validate_all_used(self) -> None:
        """Raise ModelFileError for a tensor that no layer loaded: it indicates a variant that would run incorrectly."""
        if self._unused_tensors:
            name = next(iter(self._unused_tensors))
            owner = "this vision encoder" if self._is_projector else f"a {self._checkpoint.architecture} model"
            raise ModelFileError(f"{self._checkpoint.name}: tensor {name} is not part of {owner}.")

    def _select_type(self, name: str, tensor: StoredTensor) -> ElementType:
        recipe = RECIPES["Q8_0"] if name in self._padded_tensors and ".ffn_down." in name else self._recipe
        if tensor.type is DEQUANTIZED and self._backend.exact:
            recipe = recipe or RECIPES["F32"]
        return select_tensor_type(name, tensor, self._checkpoint, recipe)

    def _pad_ffn_tensors(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Return a quantized vision encoder's FFN tensors, with the intermediate size zero-padded to full blocks.

        Files store `ffn_down` as floats if its row length (4304, for example) is no multiple of the block size. The
        padding allows the faster quantized matmul.
        """
        padded: dict[str, StoredTensor] = {}
        for prefix in (name.removesuffix("down.weight") for name in tensors if name.endswith(".ffn_down.weight")):
            down = tensors[prefix + "down.weight"]
            up = tensors.get(prefix + "up.weight", down)
            padding = -down.shape[-1] % Q8_0.block_size
            is_quantized = (self._recipe.default_type if self._recipe else up.type).block_size > 1
            if padding and is_quantized and (self._recipe or not self._backend.exact):
                names = {prefix + suffix for suffix in ("gate.weight", "gate.bias", "up.weight", "up.bias")}
                padded |= {name: tensors[name].pad_axis(0, padding) for name in names & tensors.keys()}
                padded[prefix + "down.weight"] = down.pad_axis(1, padding)
        return padded

    def _get_loaded_bytes(self, name: str, tensor: StoredTensor) -> int:
        if name == DISK_TABLE_NAME:
            return 0
        return self._select_type(name, tensor).loaded_type.get_row_bytes(prod(tensor.shape))

    def _get_tensor(self, name: str) -> StoredTensor:
        if name not in self:
            raise self._checkpoint.build_error(f"tensor {name} is missing")
        return self._checkpoint.tensors[name]

    def _consume_tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Validate the shape of tensor `name`, mark it as used, and report progress."""
        tensor = self._get_tensor(name)
        if tensor.shape != shape or 0 in shape:
            raise self._checkpoint.build_error(f"{name} has shape {tensor.shape}, but the metadata implies {shape}")
        if self._progress:
            self._progress(self._loaded_bytes, self.nbytes)
        self._unused_tensors.pop(name, None)  # already removed if an interrupted load is being retried
        self._loaded_bytes += self._get_loaded_bytes(name, tensor)
        return tensor
