"""Tiny random embedding models: BERT in transformers' format and in GGUF, Nomic's variant, and pooled decoders."""

import json
import string
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

from support import tiny_models

REFERENCES = Path(__file__).parents[1] / "references" / "embeddings.npz"
LETTERS = [*string.ascii_lowercase, *string.digits]
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TOKENS = [
    *SPECIAL_TOKENS,
    *LETTERS,
    *(f"##{letter}" for letter in LETTERS),
    *".,'#日",
    "the",
    "play",
    "##ing",
    "##ay",
    "The",
    "é",
]
HIDDEN_SIZE = 96
INTERMEDIATE_SIZE = 160
LAYER_COUNT = 2
HEAD_COUNT = 4
MAX_POSITIONS = 600
CONFIG = {
    "model_type": "bert",
    "vocab_size": len(TOKENS),
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": INTERMEDIATE_SIZE,
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": HEAD_COUNT,
    "max_position_embeddings": MAX_POSITIONS,
    "layer_norm_eps": 1e-3,
}
# The last two are longer than a KV page and a default step.
TEXTS = ["a", "The cat's Playing, 日本 [MASK] café.", "x" * 101 + " ##ing ▁a", "play 12 " * 50, "a, b9 the. " * 90]
CASES = ["bert/mean", "bert/cls", "qwen3/lasttoken", "gemma3/mean"]


def build_hf_weights():
    tensors = {}

    def add_module(module, *shape, gain=1.0, bias=True):
        values = tiny_models.generate_uniform(module, *shape)
        tensors[f"{module}.weight"] = values * gain / np.sqrt(shape[1]) if len(shape) > 1 else 1 + 0.2 * values
        if bias:
            tensors[f"{module}.bias"] = 0.1 * tiny_models.generate_uniform(f"{module}.bias", shape[0])

    for table, rows in (("word", len(TOKENS)), ("position", MAX_POSITIONS), ("token_type", 2)):
        add_module(f"embeddings.{table}_embeddings", rows, HIDDEN_SIZE, bias=False)
    add_module("embeddings.LayerNorm", HIDDEN_SIZE)
    for layer in (f"encoder.layer.{number}" for number in range(LAYER_COUNT)):
        for module in ("self.query", "self.key", "self.value", "output.dense"):
            add_module(f"{layer}.attention.{module}", HIDDEN_SIZE, HIDDEN_SIZE, gain=1.5)
        add_module(f"{layer}.intermediate.dense", INTERMEDIATE_SIZE, HIDDEN_SIZE)
        add_module(f"{layer}.output.dense", HIDDEN_SIZE, INTERMEDIATE_SIZE)
        add_module(f"{layer}.attention.output.LayerNorm", HIDDEN_SIZE)
        add_module(f"{layer}.output.LayerNorm", HIDDEN_SIZE)
    add_module("pooler.dense", HIDDEN_SIZE, HIDDEN_SIZE)
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_hf_model(case, path, length=MAX_POSITIONS, modules=("Transformer", "Pooling", "Normalize")):
    """Write a sentence-transformers directory. A decoder has no output matrix, and appends EOS to each text."""
    architecture, pooling = case.split("/")
    if architecture == "bert":
        write_json(path / "config.json", CONFIG)
        write_json(path / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
        (path / "vocab.txt").write_text("\n".join(TOKENS) + "\n", "utf-8")
        tensors = build_hf_weights()
    else:
        tiny_models.write_hf_model(architecture, path)
        tensors = {
            name.removeprefix("model."): values
            for name, values in tiny_models.build_hf_weights(architecture).items()
            if "lm_head" not in name
        }
        tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
        eos_token = tiny_models.TOKENS[tiny_models.EOS]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {eos_token}", special_tokens=[(eos_token, tiny_models.EOS)]
        )
        tokenizer.save(str(path / "tokenizer.json"))
        special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos_token, "pad_token": eos_token}
        write_json(path / "tokenizer_config.json", special)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    module_entries = [
        {"idx": n, "name": str(n), "path": f"{n}_{name}" if n else "", "type": f"sentence_transformers.models.{name}"}
        for n, name in enumerate(modules)
    ]
    write_json(path / "modules.json", module_entries)
    write_json(path / "sentence_bert_config.json", {"max_seq_length": length})
    flag = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}.get(pooling, pooling)
    write_json(
        path / "1_Pooling" / "config.json", {"word_embedding_dimension": HIDDEN_SIZE, f"pooling_mode_{flag}": True}
    )
    return path


def write_gguf(path, architecture="bert", type="F32", **overrides):
    """Write llama.cpp's format. Nomic's variant has BERT's weights without biases, a fused QKV, and a gate."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, LAYER_COUNT)
    encoder_weights = {name: values for name, values in build_hf_weights().items() if not name.startswith("pooler")}
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): values for name, values in encoder_weights.items()
    }
    tensors |= {name: ("F32", tensors[name]) for name in ("token_types.weight", "position_embd.weight")}
    keys = {
        "block_count": LAYER_COUNT,
        "context_length": MAX_POSITIONS,
        "embedding_length": HIDDEN_SIZE,
        "pooling_type": 1,
    }
    keys |= {
        "feed_forward_length": INTERMEDIATE_SIZE,
        "attention.head_count": HEAD_COUNT,
        "attention.layer_norm_epsilon": 1e-3,
    }
    keys |= {"attention.causal": False, **overrides}
    if architecture == "nomic-bert":
        keys["rope.freq_base"] = 1000.0
        tensors = {
            key: values
            for key, values in tensors.items()
            if "norm" in key or not key.endswith(("bias", "position_embd.weight"))
        }
        for block in (f"blk.{layer}." for layer in range(LAYER_COUNT)):
            tensors[block + "attn_qkv.weight"] = np.vstack(
                [tensors.pop(f"{block}attn_{projection}.weight") for projection in "qkv"]
            )
            tensors[block + "ffn_gate.weight"] = tensors[block + "ffn_up.weight"][::-1]
    gguf_tokens = [
        *SPECIAL_TOKENS,
        *(token[2:] if token.startswith("##") else f"▁{token}" for token in TOKENS[len(SPECIAL_TOKENS) :]),
    ]
    tokenizer = {
        "model": "bert",
        "tokens": gguf_tokens,
        "token_type": [3 if token in SPECIAL_TOKENS else 1 for token in TOKENS],
    }
    tokenizer |= {"token_type_count": 2, "bos_token_id": 2, "seperator_token_id": 3, "unknown_token_id": 1}
    metadata = dict.fromkeys(tiny_models.build_gguf_metadata("llama")) | {"general.architecture": architecture}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in (tokenizer | {"mask_token_id": 4}).items()}
    return tiny_models.write_gguf(
        "llama", path, type, metadata, dict.fromkeys(tiny_models.build_gguf_tensors("llama")) | tensors
    )


def load_reference(case):
    """Return the embeddings of TEXTS; see scripts/record_embeddings.py."""
    with np.load(REFERENCES) as recorded:
        return recorded[case]
