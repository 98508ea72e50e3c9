"""Writes a mixture of experts at Q4_K_M with random weights, for timing: `expert_shapes.py gpt-oss-20b out.gguf`.

gpt-oss has MXFP4 experts, as in its release. Routing depends mostly on the token, so the experts get even loads.
With `--layers`, the vocabulary shrinks too, which keeps the output matrix at about its fraction of the work.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from random_weights import select_types, write_tensors
from shapes import add_tokenizer

from ropewalk.formats.quant_types import MXFP4

_MIN_VOCAB_SIZE = 49152  # that of the tokenizer
_LAYER_NORM_WEIGHT = 0.003  # keeps the layers' outputs below the embedding


class ExpertShape(NamedTuple):
    architecture: str
    layer_count: int
    hidden_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    expert_count: int
    used_expert_count: int
    expert_size: int
    vocab_size: int

    def get_tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = (self.hidden_size,)
        matrices = {
            "attn_q": (self.head_count * self.head_size, *hidden),
            **dict.fromkeys(("attn_k", "attn_v"), (self.kv_head_count * self.head_size, *hidden)),
            "attn_output": (*hidden, self.head_count * self.head_size),
            "ffn_gate_inp": (self.expert_count, *hidden),
            **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (self.expert_count, self.expert_size, *hidden)),
            "ffn_down_exps": (self.expert_count, *hidden, self.expert_size),
        }
        is_gpt_oss = self.architecture == "gpt-oss"
        if is_gpt_oss:
            vectors = {"post_attention_norm": hidden, "attn_sinks": (self.head_count,)}
        else:
            vectors = {"ffn_norm": hidden, **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,))}
        layer = {f"{name}.weight": shape for name, shape in {"attn_norm": hidden, **vectors, **matrices}.items()}
        layer |= {f"{name}.bias": shape[:-1] for name, shape in matrices.items() if is_gpt_oss}
        return {
            **dict.fromkeys(("token_embd.weight", "output.weight"), (self.vocab_size, *hidden)),
            "output_norm.weight": hidden,
            **{f"blk.{index}.{name}": shape for index in range(self.layer_count) for name, shape in layer.items()},
        }

    def get_counts(self) -> dict[str, int]:
        return {
            "block_count": self.layer_count,
            "context_length": 32768,
            "embedding_length": self.hidden_size,
            **dict.fromkeys(("feed_forward_length", "expert_feed_forward_length"), self.expert_size),
            "attention.head_count": self.head_count,
            "attention.head_count_kv": self.kv_head_count,
            **dict.fromkeys(("attention.key_length", "attention.value_length"), self.head_size),
            "expert_count": self.expert_count,
            "expert_used_count": self.used_expert_count,
            **({"attention.sliding_window": 128} if self.architecture == "gpt-oss" else {}),
        }


SHAPES = {
    "gpt-oss-20b": ExpertShape("gpt-oss", 24, 2880, 64, 8, 64, 32, 4, 2880, 201088),
    "qwen3-30b-a3b": ExpertShape("qwen3moe", 48, 2048, 32, 4, 128, 128, 8, 768, 151936),
}


def write_model(model: ExpertShape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, count in model.get_counts().items():
        writer.add_uint32(f"{model.architecture}.{key}", count)
    writer.add_layer_norm_rms_eps(1e-6)
    add_tokenizer(writer, model.vocab_size)
    shapes = model.get_tensor_shapes()
    types = select_types(shapes, model.architecture, model.layer_count)
    types |= {name: MXFP4 for name in shapes if name.endswith("_exps.weight") and model.architecture == "gpt-oss"}
    rng = np.random.default_rng(1)

    def make_floats(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name.endswith("norm.weight"):
            return np.full(shape, 1 if name == "output_norm.weight" else _LAYER_NORM_WEIGHT, np.float32)
        return rng.standard_normal(shape, np.float32) * (1e-4 if name.endswith("bias") else 1)

    write_tensors(writer, shapes, types, make_floats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--layers", type=int, choices=range(1, 49), metavar="1..48")
    args = parser.parse_args()
    model = SHAPES[args.shape]
    if args.layers:
        vocab_size = max(_MIN_VOCAB_SIZE, model.vocab_size * args.layers // model.layer_count)
        model = model._replace(layer_count=args.layers, vocab_size=vocab_size)
    write_model(model, args.output_path)


if __name__ == "__main__":
    main()
