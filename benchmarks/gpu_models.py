"""Writes full-size Q4_K_M models with random weights in seconds, offline: each matrix repeats a few thousand blocks."""

from math import prod
from pathlib import Path

import gguf
import numpy as np
from shapes import SHAPES, ModelShape
from tokenizers.pre_tokenizers import ByteLevel

from ropewalk.backends import open_backend
from ropewalk.formats.quant_types import F32, Q4_K, Q6_K, ElementType

EXPERT_COUNT = 64
USED_EXPERT_COUNT = 8
GPU_SHAPES = {
    "llama-1b": SHAPES["llama-1b"],
    "llama-8b": ModelShape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "moe-8b": ModelShape("qwen3moe", 24, 2048, 768, 32, 4, 128, 151936),  # 1.7 billion active parameters
}
_BLOCK_COUNT = 16381  # a prime, so that rows differ


def get_tensor_shapes(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    tensor_shapes = shape.get_tensor_shapes()
    if shape.architecture == "qwen3moe":
        for layer in range(shape.layer_count):
            for part in ("gate", "up", "down"):
                matrix_shape = tensor_shapes.pop(f"blk.{layer}.ffn_{part}.weight")
                tensor_shapes[f"blk.{layer}.ffn_{part}_exps.weight"] = (EXPERT_COUNT, *matrix_shape)
            tensor_shapes[f"blk.{layer}.ffn_gate_inp.weight"] = (EXPERT_COUNT, shape.hidden_size)
            tensor_shapes |= {f"blk.{layer}.attn_{part}_norm.weight": (shape.head_size,) for part in "qk"}
    return tensor_shapes


def select_type(name: str, size: tuple[int, ...], layer_count: int) -> ElementType:
    """Q4_K_M: the output matrix, and half of the value and down projections, are Q6_K."""
    if len(size) == 1 or "gate_inp" in name:
        return F32
    if name == "token_embd.weight":
        return Q6_K
    layer = int(name.split(".")[1])
    is_sensitive_layer = not layer_count // 8 <= layer < 7 * layer_count // 8 or (layer - layer_count // 8) % 3 == 2
    return Q6_K if is_sensitive_layer and ("attn_v" in name or "ffn_down" in name) else Q4_K


def write_model(shape: ModelShape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    metadata = shape.get_metadata()
    if shape.architecture == "qwen3moe":
        metadata |= {"expert_count": EXPERT_COUNT, "expert_used_count": USED_EXPERT_COUNT}
        metadata["expert_feed_forward_length"] = shape.intermediate_size
    for key, value in metadata.items():
        if value is not None:
            (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(f"{shape.architecture}.{key}", value)
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), "ĠĠ"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[{token_id}]" for token_id in range(len(tokens), shape.vocab_size)])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (shape.vocab_size - 1))
    writer.add_token_merges(["Ġ Ġ"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)

    generator = np.random.default_rng(0)
    values = 0.02 * generator.standard_normal((_BLOCK_COUNT, 256), np.float32)
    blocks = {quant_type: open_backend().encode_rows(quant_type, values) for quant_type in (Q4_K, Q6_K)}
    tensors = [
        (name, size, select_type(name, size, shape.layer_count)) for name, size in get_tensor_shapes(shape).items()
    ]
    for name, size, element_type in tensors:
        nbytes = element_type.get_row_bytes(prod(size))
        writer.add_tensor_info(name, size, np.dtype("f4"), nbytes, gguf.GGMLQuantizationType(element_type.ggml_id))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, size, element_type in tensors:
        if element_type is F32:
            writer.write_tensor_data(0.02 * generator.standard_normal(size, np.float32) + name.endswith("norm.weight"))
        else:
            writer.write_tensor_data(
                np.resize(generator.permutation(blocks[element_type]), element_type.get_row_bytes(prod(size)))
            )
    writer.close()


def ensure_model(name: str, directory: Path) -> Path:
    """Return the file of the shape `name` in `directory`, writing it if it is missing."""
    path = directory / f"{name}-Q4_K_M-repeated.gguf"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_model(GPU_SHAPES[name], path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path
