"""Quantization recipes, the values of `quant`. Each selects a type per tensor like llama.cpp's recipe of that name."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ropewalk.errors import InputError, ModelFileError
from ropewalk.formats import mmproj
from ropewalk.formats.checkpoint import Checkpoint, StoredTensor
from ropewalk.formats.expert_layout import ROUTER_PATTERN
from ropewalk.formats.hf.pooling import HEAD_TENSOR_PREFIXES
from ropewalk.formats.quant_types import (
    BF16,
    DEQUANTIZED,
    F16,
    F32,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    ElementType,
    FloatType,
)
from ropewalk.formats.row_reader import DISK_TABLE_NAME

# For rows that are not a multiple of 256: the fallback types have blocks of 32.
_FALLBACK_TYPES: dict[ElementType, ElementType] = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}
_SENSITIVE_TENSOR = re.compile(r"blk\.(\d+)\.(attn_v|attn_qkv|ffn_down|ffn_down_exps|ffn_down_shexp)\.weight")
_FLOAT_PREFIXES = (*HEAD_TENSOR_PREFIXES, "attn_rel_b.")  # small, and not multiplied by the quantized kernels


@dataclass(frozen=True)
class QuantRecipe:
    """A rule that assigns an element type to each tensor of a model."""

    name: str
    file_type: int  # the value of general.file_type
    default_type: ElementType
    output_type: ElementType | None = None  # for the matrix that produces the logits
    sensitive_type: ElementType | None = None  # for `attn_v` and `ffn_down` in half of the layers

    def select_type(self, name: str, tensor: StoredTensor, checkpoint: Checkpoint) -> ElementType:
        """Return the element type for the tensor `name` of `checkpoint`."""
        if name in mmproj.FLOAT_ONLY_TENSORS or name.startswith(_FLOAT_PREFIXES) or not _is_matrix(name, tensor):
            return tensor.type
        if ROUTER_PATTERN.fullmatch(name):  # rounding would select other experts
            return tensor.type
        if name.endswith("_conv1d.weight") or ".indexer." in name:  # small, and unquantized in llama.cpp too
            return tensor.type
        if isinstance(self.default_type, FloatType):
            return self.default_type
        if name.startswith(mmproj.VISION_TENSOR_PREFIXES):  # these lose too much accuracy below 8 bits
            return tensor.type if tensor.shape[1] % Q8_0.block_size else Q8_0
        if tensor.type is MXFP4:  # every recipe's types are larger, and would round these weights again
            return MXFP4
        preferred_type = self._get_preferred_type(name, checkpoint)
        for element_type in (preferred_type, _FALLBACK_TYPES.get(preferred_type, preferred_type)):
            if tensor.shape[-1] % element_type.block_size == 0:
                return element_type
        return F16 if tensor.type is F32 else tensor.type

    def _get_preferred_type(self, name: str, checkpoint: Checkpoint) -> ElementType:
        if self.output_type and name in (checkpoint.output_tensor_name, DISK_TABLE_NAME):
            return self.output_type
        if self.sensitive_type and (match := _SENSITIVE_TENSOR.fullmatch(name)):
            layer_index = int(match[1])
            layer_count = checkpoint.require_metadata(f"{checkpoint.architecture}.block_count", int)
            # The first and last eighth of the layers, and every third layer between them.
            if not layer_count // 8 <= layer_index < 7 * layer_count // 8 or (layer_index - layer_count // 8) % 3 == 2:
                return self.sensitive_type
        return self.default_type


def _is_matrix(name: str, tensor: StoredTensor) -> bool:
    """Return whether `tensor` is one matrix or the stacked matrices of experts, whose biases and scales are 2-D."""
    return name.endswith("_exps.weight") or (len(tensor.shape) == 2 and not name.endswith((".bias", ".scale")))


RECIPES = {
    recipe.name: recipe
    for recipe in (
        QuantRecipe("F32", file_type=0, default_type=F32),
        QuantRecipe("F16", file_type=1, default_type=F16),
        QuantRecipe("BF16", file_type=32, default_type=BF16),
        QuantRecipe("Q8_0", file_type=7, default_type=Q8_0),
        QuantRecipe("Q6_K", file_type=18, default_type=Q6_K),
        QuantRecipe("Q5_K_M", file_type=17, default_type=Q5_K, output_type=Q6_K, sensitive_type=Q6_K),
        QuantRecipe("Q4_K_M", file_type=15, default_type=Q4_K, output_type=Q6_K, sensitive_type=Q6_K),
        QuantRecipe("Q4_0", file_type=2, default_type=Q4_0, output_type=Q6_K),
    )
}


def get_recipe(name: str | None) -> QuantRecipe | None:
    """Return the recipe `name`, ignoring case, or None if `name` is None. Raise InputError if it is unknown."""
    if name is not None and str(name).upper() not in RECIPES:
        raise InputError(f"quant must be one of {', '.join(RECIPES)}, not {name!r}.")
    return RECIPES[name.upper()] if name else None


def select_tensor_type(
    name: str, tensor: StoredTensor, checkpoint: Checkpoint, recipe: QuantRecipe | None
) -> ElementType:
    """Return the type in which the tensor `name` is loaded or written: its stored type if `recipe` is None.

    The default for FP8 weights with scales is Q8_0, which has about their size.
    """
    recipe = recipe or (RECIPES["Q8_0"] if tensor.type is DEQUANTIZED else None)
    element_type = recipe.select_type(name, tensor, checkpoint) if recipe else tensor.type
    return F32 if element_type is DEQUANTIZED else element_type


class WeightOverflowError(InputError):
    """`element_type` cannot represent some weights, whose largest absolute value is `max_magnitude`."""

    def __init__(self, element_type: ElementType, max_magnitude: float) -> None:
        super().__init__(f"A weight of magnitude {max_magnitude:.3g} cannot be stored as {element_type.name}.")
        self.element_type = element_type
        self.max_magnitude = max_magnitude


@contextmanager
def annotate_overflow_errors(tensor_name: str) -> Iterator[None]:
    """Re-raise a WeightOverflowError with `tensor_name`: as ModelFileError for non-finite weights, else InputError."""
    try:
        yield
    except WeightOverflowError as error:
        if not math.isfinite(error.max_magnitude):
            raise ModelFileError(f"Tensor {tensor_name} has values that are infinite or NaN.") from None
        raise InputError(
            f"Tensor {tensor_name} has a weight of magnitude {error.max_magnitude:.3g}, "
            f"which overflows {error.element_type.name}. Use F32 or BF16."
        ) from None
