"""Reads the quantized checkpoints that config.json's `quantization_config` describes: FP8 and MXFP4."""

import re
from collections.abc import Mapping

import numpy as np

from ropewalk.formats.checkpoint import ByteArray, StoredTensor
from ropewalk.formats.expert_layout import ErrorBuilder
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.quant_types import F8_E4M3, MXFP4, U8
from ropewalk.formats.scaled_tensors import ACTIVATION_SCALE_SUFFIXES, apply_block_scales
from ropewalk.integer_math import ceil_div

type BlockShape = tuple[int, ...]

_MXFP4_BLOCKS_PATTERN = re.compile(r"(?P<prefix>.+\.experts)\.(?P<projection>gate_up|down)_proj_blocks")
_SCALE_PATTERN = re.compile(r"(?P<weight>.+(\.weight|_proj))_scale(_inv)?")  # a multiplier under either name
_CHUNK_BLOCK_COUNT = 8192  # so that the temporary arrays stay in the CPU cache


def read_block_shape(root: JsonConfig) -> BlockShape:
    """Return the block of weights that share an FP8 scale, or () if the scales' shapes determine it.

    Raise ModelFileError if `quantization_config` describes an unsupported format.
    """
    config = root.get_section("quantization_config")
    method = config.get("quant_method")
    if not config.values or method in ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4"):
        return _validate_block_shape(config, "weight_block_size")
    if method == "modelopt" and config.get("quant_algo") in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return ()
    if method == "compressed-tensors" and not config.get("transform_config"):
        groups = config.get_section("config_groups")
        schemes = [groups.get_section(name).get_section("weights") for name in groups.values]
        block_shapes = {_validate_block_shape(scheme, "block_structure") for scheme in schemes} - {()}
        if all((x.get("type"), x.get("num_bits")) == ("float", 8) for x in schemes) and len(block_shapes) < 2:
            return next(iter(block_shapes), ())
    explanation = "The supported formats are FP8 and MXFP4. Use the unquantized model, or a GGUF file."
    raise root.build_unsupported_error("quantization_config", explanation)


def _validate_block_shape(config: JsonConfig, key: str) -> BlockShape:
    block_shape = tuple(config.get_integers(key, []).tolist())
    if block_shape and (len(block_shape) != 2 or 0 in block_shape):
        raise config.build_invalid_error(key, "two positive integers")
    return block_shape


def combine_quantized_tensors(
    tensors: Mapping[str, StoredTensor], block_shape: BlockShape, build_error: ErrorBuilder
) -> dict[str, StoredTensor]:
    """Return `tensors` with each quantized weight and its scales as one tensor."""
    combined = {name: tensor for name, tensor in tensors.items() if not name.endswith(ACTIVATION_SCALE_SUFFIXES)}
    for name, tensor in tensors.items():
        if match := _MXFP4_BLOCKS_PATTERN.fullmatch(name):
            scales = combined.pop(name.removesuffix("blocks") + "scales", None)
            is_valid = scales and scales.type is tensor.type is U8 and tensor.shape == (*scales.shape, 16)
            if not scales or not is_valid or len(scales.shape) != 3:
                raise build_error(f"tensor {name} and its scales are not MXFP4")
            del combined[name]
            parts = match["projection"].split("_")  # the rows of gate and up alternate
            for first_row, part in enumerate(parts):
                rows = slice(first_row, None, len(parts))
                combined[f"{match['prefix']}.{part}_proj.weight"] = _combine_mxfp4(tensor, scales, rows)
        elif (match := _SCALE_PATTERN.fullmatch(name)) and (weight := tensors.get(match["weight"])):
            if not (scaled := _combine_fp8(weight, tensor, block_shape)):
                found = f"{weight.type.name} {weight.shape} and {tensor.type.name} {tensor.shape}"
                raise build_error(f"tensors {match['weight']} and {name} are {found}, not FP8 and its scales")
            del combined[name]
            combined[match["weight"]] = scaled
    for name, tensor in combined.items():
        if tensor.type is U8:
            raise build_error(f"tensor {name} has type U8, but is not a part of MXFP4 or FP8 weights")
        if tensor.type is F8_E4M3 and any(map(_SCALE_PATTERN.fullmatch, tensors)):
            raise build_error(f"tensor {name} has type F8_E4M3, but its scales are missing")
    return combined


def _combine_fp8(weight: StoredTensor, scales: StoredTensor, block_shape: BlockShape) -> StoredTensor | None:
    """Return None if `scales` do not fit `weight`."""
    rank = len(weight.shape)
    if weight.type is not F8_E4M3 or rank < 2 or len(scales.shape) > rank:
        return None
    shape = (*scales.shape, *[1] * (rank - len(scales.shape)))
    even_blocks = tuple(max(1, size // count) for size, count in zip(weight.shape, shape, strict=True))
    for candidate in (*[(1,) * (rank - 2) + block_shape] * bool(block_shape), even_blocks):
        if tuple(map(ceil_div, weight.shape, candidate)) == shape:

            def decode_scales() -> np.ndarray:
                values = np.exp2(scales.read() - np.float32(127)) if scales.type is U8 else scales.decode()
                return values.reshape(shape)

            return apply_block_scales(weight, StoredTensor.from_float32_factory(shape, decode_scales), candidate)
    return None


def _combine_mxfp4(blocks: StoredTensor, scales: StoredTensor, rows: slice) -> StoredTensor:
    """Return `rows` of each expert in GGUF's layout: a scale, then 16 bytes that hold the codes j and j + 16."""
    expert_count, row_count, block_count = scales.shape

    def read_range(start: int, stop: int) -> ByteArray:
        codes = np.ascontiguousarray(blocks.read(start, stop)[:, rows])  # a byte holds the codes 2j and 2j + 1
        output = np.empty((*codes.shape[:-1], MXFP4.block_bytes), np.uint8)
        output[..., 0] = scales.read(start, stop)[:, rows]
        _reorder_codes(codes.reshape(-1, 16), output.reshape(-1, MXFP4.block_bytes)[:, 1:].view("<u8"))
        return output.reshape(*output.shape[:2], -1)

    shape = (expert_count, len(range(row_count)[rows]), block_count * MXFP4.block_size)
    return StoredTensor(MXFP4, shape, read_range)


def _reorder_codes(codes: ByteArray, output_words: np.ndarray) -> None:
    for start in range(0, len(codes), _CHUNK_BLOCK_COUNT):
        chunk = slice(start, start + _CHUNK_BLOCK_COUNT)
        pairs = codes[chunk].astype("<u2")
        words = ((pairs | pairs << 4) & 0x0F0F).view("<u8")  # one code in each byte
        for half in range(2):
            output_words[chunk, half] = words[:, half] | words[:, half + 2] << 4
