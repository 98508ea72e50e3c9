"""Tiny random models of every architecture, as transformers directories and as GGUF files.

Sizes are deliberately unaligned, and attention is peaked, so that a small error changes the logits substantially.
Nothing here uses ropewalk: the GGUF files are an independent check on its translation of transformers' format.
"""

import json
import math
import zlib
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from support.ggml_types import GGML_TYPES

REFERENCES = Path(__file__).parents[1] / "references" / "logits.npz"

# The vocabulary: control tokens, the 256 bytes, then one token for each merge.
CONTROL_TOKENS = ["<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"]
EOS = 0
BOS = 1
_PAIRS = "h+e i+n e+r r+e o+n a+t e+n o+r e+s a+n i+t i+s a+l a+r e+d o+u l+l l+e i+c a+s Ġt+he in+g Ġa+n Ġan+d Ġo+f"
MERGES = [("Ġ", letter) for letter in "taiwsocbphmfdl"] + [tuple(pair.split("+")) for pair in _PAIRS.split()]
TOKENS = CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in MERGES]
VOCAB_SIZE = len(TOKENS)  # 301


def _build_config(
    model_type,
    layer_count,
    hidden_size,
    intermediate_size,
    head_count,
    kv_head_count,
    head_size,
    tied=False,
    **extra_keys,
):
    return {
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": layer_count,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "head_dim": head_size,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": tied,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        **extra_keys,
    }


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"

# qwen3 and gemma3-yarn have the config keys of transformers 5, the others those of version 4.
# fmt: off
CONFIGS = {
    "llama": _build_config("llama", 2, 96, 160, 6, 2, 16, rope_theta=1e4, attention_bias=True, mlp_bias=True),
    "llama3": _build_config("llama", 2, 96, 160, 4, 2, 24, tied=True, rope_theta=5e4, rope_scaling=_LLAMA3),
    "qwen2": _build_config("qwen2", 2, 72, 100, 3, 1, 24, rope_theta=1e6),  # no row is a multiple of 32
    "qwen2-yarn": _build_config("qwen2", 2, 96, 160, 3, 3, 32, tied=True, rope_theta=1e4, rope_scaling=_YARN),
    "qwen3": _build_config("qwen3", 2, 96, 160, 2, 1, 80, rope_parameters={"rope_type": "default", "rope_theta": 1e5}),
    "gemma3": _build_config(
        "gemma3_text", 4, 96, 160, 2, 1, 32, tied=True, query_pre_attn_scalar=32, final_logit_softcapping=6.0,
        sliding_window=5, sliding_window_pattern=3,
        rope_theta=1e5, rope_local_base_freq=1e3, rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma3-yarn": _build_config(
        "gemma3_text", 4, 96, 160, 6, 2, 16, query_pre_attn_scalar=16,
        sliding_window=37, layer_types=[_GLOBAL, _LOCAL, _LOCAL, _GLOBAL],
        rope_parameters={
            _GLOBAL: _YARN | {"rope_theta": 2e4, "beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.25},
            _LOCAL: {"rope_type": "default", "rope_theta": 1e4},
        },
    ),
    "gemma3-27b": _build_config(
        "gemma3_text", 62, 64, 32, 2, 1, 16, tied=True, query_pre_attn_scalar=32,
        sliding_window=9, sliding_window_pattern=6,
        rope_theta=1e6, rope_local_base_freq=1e4, rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
}
# fmt: on
MODELS = list(CONFIGS)

# GGUF metadata other than the sizes, without the prefix `<architecture>.`
_GGUF_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
_GGUF_LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_GGUF_KEYS = {
    "llama": {"rope.freq_base": 1e4},
    "llama3": {"rope.freq_base": 5e4},
    "qwen2": {"rope.freq_base": 1e6},
    "qwen2-yarn": {"rope.freq_base": 1e4, **_GGUF_YARN},
    "qwen3": {"rope.freq_base": 1e5},
    "gemma3": {
        "rope.freq_base": 1e5,
        "rope.freq_base_swa": 1e3,
        **_GGUF_LINEAR,
        "attention.sliding_window": 5,
        "attention.sliding_window_pattern": 3,
        "final_logit_softcapping": 6.0,
    },
    "gemma3-yarn": {
        "rope.freq_base": 2e4,
        **_GGUF_YARN,
        "rope.scaling.yarn_beta_fast": 8.0,
        "rope.scaling.yarn_beta_slow": 2.0,
        "rope.scaling.attn_factor": 1.25 / (1 + 0.1 * math.log(4)),
        "attention.sliding_window": 37,
        "attention.sliding_window_pattern": [False, True, True, False],
    },
    "gemma3-27b": {"rope.freq_base": 1e6, **_GGUF_LINEAR, "attention.sliding_window": 9},
}


def generate_uniform(seed, *shape):
    """Return values with mean 0 and variance 1, scaled from raw bits, the only stream that NumPy keeps stable."""
    bits = np.random.PCG64(zlib.crc32(seed.encode())).random_raw(math.prod(shape))
    return (((bits >> np.uint64(40)) / 2**23 - 1) * math.sqrt(3)).reshape(shape)


def get_architecture(name):
    return CONFIGS[name]["model_type"].removesuffix("_text")


@cache
def build_hf_weights(name):
    """Return the model's float32 tensors, as transformers names and stores them. Shared: do not change them."""
    config = CONFIGS[name]
    architecture = get_architecture(name)
    tensors = {}
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    head_size = config["head_dim"]
    query_size = config["num_attention_heads"] * head_size
    kv_size = config["num_key_value_heads"] * head_size
    is_gemma = architecture == "gemma3"
    layer_count = config["num_hidden_layers"]

    def add_tensor(tensor, shape, std, mean=0.0):
        tensors[tensor] = (mean + std * generate_uniform(f"{name}/{tensor}", *shape)).astype(np.float32)

    def add_norm(module, size, gain=1.0):
        add_tensor(f"{module}.weight", (size,), 0.2 * gain, mean=gain - is_gemma)  # Gemma multiplies by 1 + weight

    def add_linear(module, output_size, input_size, gain=1.0, bias=False):
        add_tensor(f"{module}.weight", (output_size, input_size), gain / math.sqrt(input_size))
        if bias:
            add_tensor(f"{module}.bias", (output_size,), 0.3)

    qk_gain = 1.5  # on both queries and keys, so scores have a standard deviation of about 2
    residual_gain = min(1.0, math.sqrt(4 / layer_count))  # keeps a deep model from amplifying rounding errors
    add_linear("model.embed_tokens", VOCAB_SIZE, hidden_size, gain=2.0)
    for layer in (f"model.layers.{index}" for index in range(layer_count)):
        bias = config.get("attention_bias", False)
        for projection, output_size, gain in (("q", query_size, qk_gain), ("k", kv_size, qk_gain), ("v", kv_size, 1.0)):
            add_linear(
                f"{layer}.self_attn.{projection}_proj", output_size, hidden_size, gain, bias or architecture == "qwen2"
            )
        add_linear(f"{layer}.self_attn.o_proj", hidden_size, query_size, bias=bias)
        for projection, shape in (
            ("gate", (intermediate_size, hidden_size)),
            ("up", (intermediate_size, hidden_size)),
            ("down", (hidden_size, intermediate_size)),
        ):
            add_linear(f"{layer}.mlp.{projection}_proj", *shape, bias=config.get("mlp_bias", False))
        add_norm(f"{layer}.input_layernorm", hidden_size)
        add_norm(f"{layer}.post_attention_layernorm", hidden_size, residual_gain)
        if architecture in ("qwen3", "gemma3"):
            add_norm(f"{layer}.self_attn.q_norm", head_size, qk_gain)
            add_norm(f"{layer}.self_attn.k_norm", head_size, qk_gain)
        if is_gemma:
            add_norm(f"{layer}.pre_feedforward_layernorm", hidden_size)
            add_norm(f"{layer}.post_feedforward_layernorm", hidden_size, residual_gain)
    add_norm("model.norm", hidden_size)
    if not config["tie_word_embeddings"]:
        add_linear("lm_head", VOCAB_SIZE, hidden_size, gain=2.0)
    return tensors


def write_hf_model(name, path, shards=1):
    """Write the model as transformers saves it, with a tokenizer but no chat template."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(CONFIGS[name]))

    tensors = build_hf_weights(name)
    if shards == 1:
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    else:
        files = {key: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, key in enumerate(tensors)}
        for file in set(files.values()):
            save_file({key: tensors[key] for key in files if files[key] == file}, path / file, {"format": "pt"})
        (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    write_hf_tokenizer(path)
    return path


def write_hf_tokenizer(path):
    tokenizer = Tokenizer(BPE({token: token_id for token_id, token in enumerate(TOKENS)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(path / "tokenizer.json"))
    special = {"bos_token": TOKENS[BOS], "eos_token": TOKENS[EOS], "add_bos_token": False}
    (path / "tokenizer_config.json").write_text(json.dumps(special))


def build_gguf_metadata(name):
    config = CONFIGS[name]
    architecture = get_architecture(name)
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        **_GGUF_KEYS[name],
    }
    if architecture != "qwen2":
        keys |= {"attention.key_length": config["head_dim"], "attention.value_length": config["head_dim"]}
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [3 if token in CONTROL_TOKENS else 1 for token in TOKENS],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in MERGES],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": False,
    }


def build_gguf_tensors(name):
    """Return the model's float32 tensors, as llama.cpp's converter names and stores them."""
    config = CONFIGS[name]
    architecture = get_architecture(name)
    tensors = {}
    head_size = config["head_dim"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    for key, values in build_hf_weights(name).items():
        if architecture == "gemma3" and key.endswith("norm.weight"):
            values = values + 1
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            values = values[
                [row - row % head_size + row % head_size // 2 + row % 2 * head_size // 2 for row in range(len(values))]
            ]
        tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))] = values
    if name == "llama3":
        wavelengths = [2 * math.pi * config["rope_theta"] ** (i / head_size) for i in range(0, head_size, 2)]
        tensors["rope_freqs.weight"] = np.array([_compute_llama3_factor(length) for length in wavelengths], np.float32)
    return tensors


def _compute_llama3_factor(wavelength):
    rotation_count = _LLAMA3["original_max_position_embeddings"] / wavelength
    low = _LLAMA3["low_freq_factor"]
    high = _LLAMA3["high_freq_factor"]
    factor = _LLAMA3["factor"]
    blend = (rotation_count - low) / (high - low)
    return 1 if rotation_count > high else factor if rotation_count < low else 1 / ((1 - blend) / factor + blend)


def write_gguf(name, path, type="F32", metadata=None, tensors=None, **writer_options):
    """Write the model with matrices of `type`, or F16 where their rows are no multiple of the block size.

    `metadata` and `tensors` override what the model has, and None deletes an entry. A tensor is float values,
    or a pair of a type's name and its bytes [..., row bytes]. `split_max_tensors=N` writes a split model.
    Returns the path of the (first) file.
    """
    keys = {key: value for key, value in (build_gguf_metadata(name) | (metadata or {})).items() if value is not None}
    writer = gguf.GGUFWriter(path, "", **writer_options)
    writer.kv_data[0].clear()  # the architecture is among `keys`, so that it too can be overridden
    for key, value in keys.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        unsigned = value.__class__ is int and value >= 0  # llama.cpp requires uint32 for counts
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value))
    for key, tensor in (build_gguf_tensors(name) | (tensors or {})).items():
        if tensor is not None:
            stored_type, data = tensor if isinstance(tensor, tuple) else _quantize_tensor(tensor, type)
            writer.add_tensor(key, data, raw_dtype=GGML_TYPES[stored_type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def _quantize_tensor(values, type):
    if values.ndim == 1:
        type = "F32"
    elif values.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][0]:
        type = "F16"
    return type, gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[type])


# Recorded rows: the start, both sides of window, page and chunk boundaries, and the end.
REFERENCE_ROWS = np.r_[0:12, 15:18, 31:34, 36:39, 63:66, 100, 126:131, 147:150]
REFERENCE_TOKENS = [int((value / math.sqrt(12) + 0.5) * VOCAB_SIZE) for value in generate_uniform("tokens", 150)]


def load_reference(name):
    """Return (tokens, rows, logits[rows]) as transformers computed them; see scripts/record_references.py."""
    with np.load(REFERENCES) as recorded:
        return recorded["tokens"].tolist(), recorded["rows"], recorded[name]
