"""Writes full-size GGUF models with random weights, for timing: `shapes.py models llama-1b:Q4_K_M`.

Their output is noise, so they say nothing of quality, nor of a speed-up that depends on the weights' values.
The vocabulary is SmolLM2's, from the hub, padded to each model's size.
"""

import argparse
import json
import os
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from huggingface_hub import hf_hub_download


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    layer_count: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    vocab_size: int
    sliding_window: int | None = None

    def get_tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return shapes as [outputs, inputs]. In all of these models the embedding table is the output matrix too."""
        projection_sizes = {
            name: self.head_size * (self.head_count if name == "q" else self.kv_head_count) for name in "qkv"
        }
        block = {f"attn_{name}.weight": (size, self.hidden_size) for name, size in projection_sizes.items()}
        block["attn_output.weight"] = (self.hidden_size, projection_sizes["q"])
        block |= {f"ffn_{name}.weight": (self.intermediate_size, self.hidden_size) for name in ("gate", "up")}
        block["ffn_down.weight"] = (self.hidden_size, self.intermediate_size)
        norms = ["attn", "ffn", *(["post_attention", "post_ffw"] if self.architecture == "gemma3" else [])]
        block |= {f"{name}_norm.weight": (self.hidden_size,) for name in norms}
        if self.architecture in ("gemma3", "qwen3"):
            block |= {f"attn_{name}_norm.weight": (self.head_size,) for name in "qk"}
        if self.architecture == "qwen2":
            block |= {f"attn_{name}.bias": (size,) for name, size in projection_sizes.items()}
        blocks = {f"blk.{layer}.{name}": size for layer in range(self.layer_count) for name, size in block.items()}
        return {
            "token_embd.weight": (self.vocab_size, self.hidden_size),
            **blocks,
            "output_norm.weight": (self.hidden_size,),
        }

    def get_metadata(self) -> dict[str, int | float | None]:
        return {
            "block_count": self.layer_count,
            "context_length": 32768,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.head_count,
            "attention.head_count_kv": self.kv_head_count,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.sliding_window": self.sliding_window,
            "rope.freq_base": 1e6,
        }


SHAPES = {
    "smollm2-135m": ModelShape("llama", 30, 576, 1536, 9, 3, 64, 49152),
    "llama-1b": ModelShape("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "llama-3b": ModelShape("llama", 28, 3072, 8192, 24, 8, 128, 128256),
    "gemma3-1b": ModelShape("gemma3", 26, 1152, 6912, 4, 1, 256, 262144, sliding_window=512),
    "gemma3-4b": ModelShape("gemma3", 34, 2560, 10240, 8, 4, 256, 262144, sliding_window=1024),
    "qwen2.5-0.5b": ModelShape("qwen2", 24, 896, 4864, 14, 2, 64, 151936),
    "qwen2.5-1.5b": ModelShape("qwen2", 28, 1536, 8960, 12, 2, 128, 151936),
    "qwen3-0.6b": ModelShape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
}
_FILE_TYPE_PREFIX = "LLAMA_FTYPE_MOSTLY_"


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = json.loads(Path(file).read_text("utf-8"))
    tokens = [f"[PAD{token_id}]" for token_id in range(size)]
    token_types = [gguf.TokenType.UNUSED] * size
    for token, token_id in tokenizer["model"]["vocab"].items():
        tokens[token_id] = token
        token_types[token_id] = gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        token_types[added["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges(merges if isinstance(merges[0], str) else list(map(" ".join, merges)))
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))


def write_f16(shape: ModelShape, file: Path) -> None:
    """Write one tensor at a time, so that the model never has to fit in memory."""
    writer = gguf.GGUFWriter(file, shape.architecture)
    rng = np.random.default_rng(0)
    for key, value in shape.get_metadata().items():
        if value is not None:
            (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(f"{shape.architecture}.{key}", value)
    add_tokenizer(writer, shape.vocab_size)
    tensors = [
        (name, size, np.dtype("f2" if len(size) == 2 else "f4")) for name, size in shape.get_tensor_shapes().items()
    ]
    for name, size, dtype in tensors:
        writer.add_tensor_info(name, size, dtype, prod(size) * dtype.itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, size, dtype in tensors:
        values = rng.standard_normal(size, np.float32)
        values *= 0.02
        values += name.endswith("norm.weight")
        writer.write_tensor_data(values.astype(dtype))
    writer.close()


def write_model(shape: ModelShape, quant: str, output_path: Path) -> None:
    import llama_cpp

    with TemporaryDirectory(dir=output_path.parent) as temporary_directory:  # so that the write is atomic
        float_path = Path(temporary_directory, "floats.gguf")
        quantized_path = Path(temporary_directory, "quantized.gguf")
        write_f16(shape, float_path)
        quantize_params = llama_cpp.llama_model_quantize_default_params()
        quantize_params.ftype = getattr(llama_cpp, _FILE_TYPE_PREFIX + quant)
        if llama_cpp.llama_model_quantize(os.fsencode(float_path), os.fsencode(quantized_path), quantize_params):
            raise RuntimeError(f"llama.cpp could not quantize {output_path.name}")
        quantized_path.rename(output_path)


def main() -> None:
    import llama_cpp

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("models", metavar="SHAPE:QUANT", nargs="+", help=f"shapes: {', '.join(SHAPES)}")
    args = parser.parse_args()
    models = [model.partition(":")[::2] for model in args.models]
    for name, quant in models:
        if name not in SHAPES or not hasattr(llama_cpp, _FILE_TYPE_PREFIX + quant):
            parser.error(f"{name}:{quant} is not a SHAPE:QUANT like llama-1b:Q4_K_M. Shapes: {', '.join(SHAPES)}.")

    args.output_directory.mkdir(parents=True, exist_ok=True)
    for name, quant in models:
        output_path = args.output_directory / f"{name}-{quant}.gguf"
        if not output_path.exists():
            write_model(SHAPES[name], quant, output_path)
        print(output_path)


if __name__ == "__main__":
    main()
