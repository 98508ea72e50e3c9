"""Writes a Qwen3.5 shape at Q4_K_M with random weights, for timing: `qwen35_shape.py 35b-a3b moe.gguf --layers 8`.

With fewer layers the vocabulary shrinks in proportion, down to SmolLM2's, so that the output matrix keeps its share.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from random_weights import Shapes, select_types, write_tensors
from shapes import add_tokenizer

_VOCAB_SIZE = 248320
_MIN_VOCAB_SIZE = 49152
_QUERY_WIDTH = 16 * 256
_QKV_WIDTH = (2 * 16 + 32) * 128
_VALUE_WIDTH = 32 * 128


class Size(NamedTuple):
    layer_count: int
    hidden_size: int
    kv_head_count: int
    intermediate_size: int  # of each expert, if there are any
    expert_count: int = 0


SIZES = {"4b": Size(32, 2560, 4, 9216), "35b-a3b": Size(40, 2048, 2, 512, expert_count=256)}


def get_tensor_shapes(size: Size, layer_count: int, vocab_size: int) -> Shapes:
    hidden_size = size.hidden_size
    attention = {
        "attn_q.weight": (2 * _QUERY_WIDTH, hidden_size),
        **dict.fromkeys(("attn_k.weight", "attn_v.weight"), (256 * size.kv_head_count, hidden_size)),
        **dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (256,)),
        "attn_output.weight": (hidden_size, _QUERY_WIDTH),
    }
    delta_net = {
        "attn_qkv.weight": (_QKV_WIDTH, hidden_size),
        "attn_gate.weight": (_VALUE_WIDTH, hidden_size),
        **dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight"), (32, hidden_size)),
        **dict.fromkeys(("ssm_a", "ssm_dt.bias"), (32,)),
        "ssm_conv1d.weight": (_QKV_WIDTH, 4),
        "ssm_norm.weight": (128,),
        "ssm_out.weight": (hidden_size, _VALUE_WIDTH),
    }
    up_shape = (size.intermediate_size, hidden_size)
    ffn = {"gate": up_shape, "up": up_shape, "down": up_shape[::-1]}
    if size.expert_count:
        experts = {f"{name}_exps": (size.expert_count, *shape) for name, shape in ffn.items()}
        ffn = experts | {f"{name}_shexp": shape for name, shape in ffn.items()}
        ffn |= {"gate_inp": (size.expert_count, hidden_size), "gate_inp_shexp": (hidden_size,)}
    common = {f"ffn_{name}.weight": shape for name, shape in ffn.items()}
    common |= dict.fromkeys(("attn_norm.weight", "post_attention_norm.weight"), (hidden_size,))
    shapes = {"token_embd.weight": (vocab_size, hidden_size), "output_norm.weight": (hidden_size,)}
    if size.expert_count:
        shapes["output.weight"] = (vocab_size, hidden_size)
    for index in range(layer_count):
        layer = (attention if index % 4 == 3 else delta_net) | common
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def write_model(path: Path, size: Size, layer_count: int) -> None:
    architecture = "qwen35moe" if size.expert_count else "qwen35"
    counts = {
        "block_count": layer_count,
        "context_length": 32768,
        "embedding_length": size.hidden_size,
        "feed_forward_length": size.intermediate_size,
        "attention.head_count": 16,
        "attention.head_count_kv": size.kv_head_count,
        **dict.fromkeys(("attention.key_length", "attention.value_length"), 256),
        "rope.dimension_count": 64,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": _VALUE_WIDTH,
    }
    if size.expert_count:
        counts |= {"expert_count": size.expert_count, "expert_used_count": 8}
        counts |= {f"expert_{name}_length": size.intermediate_size for name in ("feed_forward", "shared_feed_forward")}
    writer = gguf.GGUFWriter(path, architecture)
    for key, count in counts.items():
        writer.add_uint32(f"{architecture}.{key}", count)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    vocab_size = max(_MIN_VOCAB_SIZE, _VOCAB_SIZE * layer_count // size.layer_count)
    add_tokenizer(writer, vocab_size)
    rng = np.random.default_rng(1)

    def make_floats(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name.endswith(("norm.weight", "ssm_a")):
            return np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32)
        return rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5

    shapes = get_tensor_shapes(size, layer_count, vocab_size)
    write_tensors(writer, shapes, select_types(shapes, architecture, layer_count), make_floats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--layers", type=int, choices=range(4, 41, 4), help="by default, all")
    args = parser.parse_args()
    size = SIZES[args.size]
    write_model(args.output_path, size, args.layers or size.layer_count)


if __name__ == "__main__":
    main()
