"""Writes Gemma 4 E4B's shape at Q4_K_M with random weights, for timing: `gemma4_shape.py e4b.gguf --layers 21`.

With fewer layers, the same fraction of them shares its KV.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from random_weights import select_types, write_tensors
from shapes import add_tokenizer

from ropewalk.formats.quant_types import BF16

_HIDDEN_SIZE = 2560
_INTERMEDIATE_SIZE = 10240
_PER_LAYER_SIZE = 256
_VOCAB_SIZE = 262144
_NORMS = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")


def get_tensor_shapes(is_local: list[bool], writer_count: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd": (_VOCAB_SIZE, _HIDDEN_SIZE),
        "per_layer_token_embd": (_VOCAB_SIZE, len(is_local) * _PER_LAYER_SIZE),
        "per_layer_model_proj": (len(is_local) * _PER_LAYER_SIZE, _HIDDEN_SIZE),
        "per_layer_proj_norm": (_PER_LAYER_SIZE,),
        "output_norm": (_HIDDEN_SIZE,),
        "rope_freqs": (256,),
    }
    for index, head_size in enumerate(np.where(is_local, 256, 512).tolist()):
        layer = dict.fromkeys(_NORMS, (_HIDDEN_SIZE,)) | {
            "attn_q": (8 * head_size, _HIDDEN_SIZE),
            "attn_q_norm": (head_size,),
            "attn_output": (_HIDDEN_SIZE, 8 * head_size),
            "ffn_gate": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
            "ffn_up": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
            "ffn_down": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
            "inp_gate": (_PER_LAYER_SIZE, _HIDDEN_SIZE),
            "proj": (_HIDDEN_SIZE, _PER_LAYER_SIZE),
            "layer_output_scale": (1,),
        }
        if index < writer_count:
            layer |= dict.fromkeys(("attn_k", "attn_v"), (2 * head_size, _HIDDEN_SIZE)) | {"attn_k_norm": (head_size,)}
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_model(path: Path, layer_count: int) -> None:
    writer_count = layer_count * 24 // 42
    is_local = [index % 6 != 5 and index + 1 not in (writer_count, layer_count) for index in range(layer_count)]
    writer = gguf.GGUFWriter(path, "gemma4")
    counts = {
        "block_count": layer_count,
        "context_length": 32768,
        "embedding_length": _HIDDEN_SIZE,
        "embedding_length_per_layer_input": _PER_LAYER_SIZE,
        "feed_forward_length": _INTERMEDIATE_SIZE,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.sliding_window": 512,
        "attention.shared_kv_layers": layer_count - writer_count,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        counts |= {key: 512, f"{key}_swa": 256}
    for key, count in counts.items():
        writer.add_uint32(f"gemma4.{key}", count)
    writer.add_array("gemma4.attention.sliding_window_pattern", is_local)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_final_logit_softcapping(30)
    add_tokenizer(writer, _VOCAB_SIZE)

    shapes = get_tensor_shapes(is_local, writer_count)
    types = select_types(shapes, "gemma4", layer_count)
    types["per_layer_model_proj.weight"] = BF16  # llama.cpp does not quantize it

    def make_floats(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return np.full(shape, 0.25 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1, np.float32)

    write_tensors(writer, shapes, types, make_floats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--layers", type=int, default=42, choices=range(4, 43), metavar="4..42")
    args = parser.parse_args()
    write_model(args.output_path, args.layers)


if __name__ == "__main__":
    main()
