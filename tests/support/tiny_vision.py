"""Tiny random multimodal models, as transformers directories, as GGUF with an mmproj file, and as Ollama's single file.

Their text models are those of tiny_models.py, with more tokens. Nothing here uses ropewalk.
"""

import json
import math
import re
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from support import tiny_models

REFERENCES = Path(__file__).parents[1] / "references" / "vision.npz"

_MARKERS = [
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
]
MERGES = [*tiny_models.MERGES, ("Ċ", "Ċ")]  # two line feeds, which image markup shares with the text around it
TOKENS = [*tiny_models.TOKENS, "ĊĊ", *_MARKERS]
TOKEN_IDS = {token: token_id for token_id, token in enumerate(TOKENS)}

_TEXT_MODELS = {"qwen2-vl": "qwen2", "qwen2.5-vl": "qwen2-yarn", "gemma3": "gemma3", "smolvlm": "llama"}
MODELS = list(_TEXT_MODELS)
_SECTIONS = {"qwen2-vl": [2, 5, 5], "qwen2.5-vl": [4, 6, 6]}
_SIGLIP = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "patch_size": 4,
}
_QWEN_IDS = {
    "vision_start_token_id": TOKEN_IDS["<|vision_start|>"],
    "vision_end_token_id": TOKEN_IDS["<|vision_end|>"],
    "image_token_id": TOKEN_IDS["<|image_pad|>"],
    "video_token_id": TOKEN_IDS["<|video_pad|>"],
}


def _build_text_config(name, **overrides):
    return tiny_models.CONFIGS[_TEXT_MODELS[name]] | {"vocab_size": len(TOKENS)} | overrides


# Qwen2-VL has the config keys and tensor names of transformers 4, and Qwen2.5-VL those of version 5.
# fmt: off
CONFIGS = {
    "qwen2-vl": _build_text_config(
        "qwen2-vl", model_type="qwen2_vl", **_QWEN_IDS, rope_theta=1e4,
        rope_scaling={"type": "mrope", "mrope_section": _SECTIONS["qwen2-vl"]},
        vision_config={"depth": 2, "embed_dim": 96, "mlp_ratio": 2, "num_heads": 4, "hidden_size": 72},
    ),
    "qwen2.5-vl": {
        "model_type": "qwen2_5_vl", **_QWEN_IDS, "tie_word_embeddings": True,
        "text_config": _build_text_config(
            "qwen2.5-vl", model_type="qwen2_5_vl_text", rope_scaling=None,
            rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": _SECTIONS["qwen2.5-vl"]},
        ),
        "vision_config": {
            "depth": 4, "hidden_size": 96, "intermediate_size": 100, "num_heads": 4, "out_hidden_size": 96,
            "fullatt_block_indexes": [1, 3], "tokens_per_second": 2,
        },
    },
    "gemma3": {
        "model_type": "gemma3", "mm_tokens_per_image": 16, "image_token_index": TOKEN_IDS["<image_soft_token>"],
        "boi_token_index": TOKEN_IDS["<start_of_image>"], "eoi_token_index": TOKEN_IDS["<end_of_image>"],
        "text_config": _build_text_config("gemma3", final_logit_softcapping=None),  # window < image tokens
        "vision_config": _SIGLIP | {"image_size": 48, "vision_use_head": False},
    },
    "smolvlm": {
        "model_type": "idefics3", "scale_factor": 2, "image_token_id": TOKEN_IDS["<image>"],
        "tie_word_embeddings": False,
        "text_config": _build_text_config("smolvlm"),
        "vision_config": _SIGLIP | {"image_size": 32},
    },
}
# fmt: on

_CLIP_NORMALIZATION = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_HALF_NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSORS = {
    "qwen2-vl": _CLIP_NORMALIZATION | {"min_pixels": 4 * 784, "max_pixels": 40 * 784},
    "qwen2.5-vl": _CLIP_NORMALIZATION | {"size": {"shortest_edge": 4 * 784, "longest_edge": 40 * 784}},
    "gemma3": _HALF_NORMALIZATION | {"size": {"height": 48, "width": 48}, "resample": 2},
    "smolvlm": _HALF_NORMALIZATION
    | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}, "resample": 1},
}


def build_template(bos, turn_prefix, image, video, turn_suffix, generation_prompt):
    part = f"{{{{ p.text if p.type == 'text' else '{image}' if p.type == 'image' else '{video}' }}}}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}" + part
    turns = (
        "{% for m in messages %}{{ "
        + turn_prefix
        + " }}"
        + content
        + "{% endfor %}{% endif %}{{ '"
        + turn_suffix
        + "' }}"
    )
    return bos + turns + "{% endfor %}{% if add_generation_prompt %}{{ '" + generation_prompt + "' }}{% endif %}"


_PADS = (f"<|vision_start|><|{media_type}_pad|><|vision_end|>" for media_type in ("image", "video"))
_CHATML = build_template("", "'<|im_start|>' + m.role + '\n'", *_PADS, "<|im_end|>\n", "<|im_start|>assistant\n")
TEMPLATES = {
    "qwen2-vl": _CHATML,
    "qwen2.5-vl": _CHATML,
    "gemma3": build_template(
        "<s>", "'<start_of_turn>' + m.role + '\n'", "<start_of_image>", "", "<end_of_turn>\n", "<start_of_turn>model\n"
    ),
    "smolvlm": build_template("<s>", "m.role | capitalize + ':'", "<image>", "", "<end_of_utterance>\n", "Assistant:"),
}


def _get_configs(name):
    """Return the text config and the vision config."""
    return CONFIGS[name].get("text_config", CONFIGS[name]), CONFIGS[name]["vision_config"]


def _append_marker_rows(key, values):
    extra = tiny_models.generate_uniform(f"markers/{key}", len(TOKENS) - len(values), values.shape[1]) * values.std()
    return np.concatenate([values, extra.astype(np.float32)])


@cache
def build_vision_weights(name):
    """Return the vision tensors in the names and layouts of transformers 4."""
    text, vision = _get_configs(name)
    tensors = {}
    hidden_size = 96

    def add_tensor(key, shape, std, mean=0.0):
        tensors[key] = (mean + std * tiny_models.generate_uniform(f"{name}/{key}", *shape)).astype(np.float32)

    def add_linear(module, *shape, gain=1.0, bias=True):
        add_tensor(f"{module}.weight", shape, gain / math.sqrt(math.prod(shape[1:])))
        if bias:
            add_tensor(f"{module}.bias", shape[:1], 0.2)

    def add_norm(module):
        add_tensor(f"{module}.weight", (hidden_size,), 0.2, mean=1)
        if name != "qwen2.5-vl":
            add_tensor(f"{module}.bias", (hidden_size,), 0.2)

    if name.startswith("qwen"):
        add_linear("visual.patch_embed.proj", hidden_size, 3, 2, 14, 14, bias=False)
        for block in (f"visual.blocks.{layer}" for layer in range(vision["depth"])):
            add_linear(f"{block}.attn.qkv", 3 * hidden_size, hidden_size, gain=1.5)
            add_linear(f"{block}.attn.proj", hidden_size, hidden_size)
            *ups, down = ("fc1", "fc2") if name == "qwen2-vl" else ("gate_proj", "up_proj", "down_proj")
            intermediate_size = vision.get("intermediate_size", 2 * hidden_size)
            for up in ups:
                add_linear(f"{block}.mlp.{up}", intermediate_size, hidden_size)
            add_linear(f"{block}.mlp.{down}", hidden_size, intermediate_size)
            add_norm(f"{block}.norm1")
            add_norm(f"{block}.norm2")
        add_norm("visual.merger.ln_q")
        add_linear("visual.merger.mlp.0", 4 * hidden_size, 4 * hidden_size)
        add_linear("visual.merger.mlp.2", text["hidden_size"], 4 * hidden_size, gain=0.5)
        return tensors

    prefix = "vision_tower.vision_model" if name == "gemma3" else "model.vision_model"
    add_linear(f"{prefix}.embeddings.patch_embedding", hidden_size, 3, 4, 4, gain=2.0)
    add_tensor(f"{prefix}.embeddings.position_embedding.weight", ((vision["image_size"] // 4) ** 2, hidden_size), 0.5)
    for block in (f"{prefix}.encoder.layers.{layer}" for layer in range(vision["num_hidden_layers"])):
        for part in ("q", "k", "v", "out"):
            add_linear(f"{block}.self_attn.{part}_proj", hidden_size, hidden_size, gain=1.5)
        add_linear(f"{block}.mlp.fc1", vision["intermediate_size"], hidden_size)
        add_linear(f"{block}.mlp.fc2", hidden_size, vision["intermediate_size"])
        add_norm(f"{block}.layer_norm1")
        add_norm(f"{block}.layer_norm2")
    add_norm(f"{prefix}.post_layernorm")
    if name == "gemma3":
        add_tensor(
            "multi_modal_projector.mm_soft_emb_norm.weight", (hidden_size,), 0.2
        )  # Gemma multiplies by 1 + weight
        add_tensor("multi_modal_projector.mm_input_projection_weight", (hidden_size, text["hidden_size"]), 0.15)
    else:
        add_linear(
            "model.connector.modality_projection.proj", text["hidden_size"], 4 * hidden_size, gain=0.5, bias=False
        )
    return tensors


def build_hf_weights(name, version=4):
    """Return all tensors, under the names of this `version` of transformers."""
    text = tiny_models.build_hf_weights(_TEXT_MODELS[name]).items()
    text = {
        key: _append_marker_rows("", values) if len(values) == tiny_models.VOCAB_SIZE else values
        for key, values in text
    }
    if name == "smolvlm":
        return {key.replace("model.", "model.text_model."): v for key, v in text.items()} | build_vision_weights(name)
    if version == 4:
        return {"language_model." * (name == "gemma3") + key: v for key, v in text.items()} | build_vision_weights(name)
    vision_weights = {
        "model." + key.replace("vision_model.", ""): values for key, values in build_vision_weights(name).items()
    }
    return {key.replace("model.", "model.language_model."): values for key, values in text.items()} | vision_weights


def write_hf_model(name, path, version=None, config=None, processor=None):
    path = Path(path)
    version = version or (5 if name == "qwen2.5-vl" else 4)
    path.mkdir(parents=True, exist_ok=True)
    save_file(build_hf_weights(name, version), path / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(BPE(TOKEN_IDS, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tiny_models.CONTROL_TOKENS + _MARKERS)
    tokenizer.save(str(path / "tokenizer.json"))
    processor = PROCESSORS[name] | (processor or {})
    files = {
        "config.json": CONFIGS[name] | (config or {}),
        "tokenizer_config.json": {
            "bos_token": TOKENS[tiny_models.BOS],
            "eos_token": TOKENS[tiny_models.EOS],
            "add_bos_token": False,
        },
    }
    if version == 4:
        files |= {"preprocessor_config.json": processor, "chat_template.json": {"chat_template": TEMPLATES[name]}}
    else:
        files["processor_config.json"] = {"image_processor": processor}
        (path / "chat_template.jinja").write_text(TEMPLATES[name])
    for file, values in files.items():
        (path / file).write_text(json.dumps(values))
    return path


def build_text_metadata(name):
    keys = tiny_models.build_gguf_metadata(_TEXT_MODELS[name]) | {
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [3 if token in tiny_models.CONTROL_TOKENS + _MARKERS else 1 for token in TOKENS],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in MERGES],
        "tokenizer.chat_template": TEMPLATES[name],
        "gemma3.final_logit_softcapping": None,
    }
    if name not in _SECTIONS:
        return keys
    keys = {key.replace("qwen2.", "qwen2vl."): value for key, value in keys.items() if ".scaling." not in key}
    rope = {"qwen2vl.rope.freq_base": 1e4, "qwen2vl.rope.dimension_sections": [*_SECTIONS[name], 0]}
    return keys | rope | {"general.architecture": "qwen2vl"}


def build_text_tensors(name):
    tensors = tiny_models.build_gguf_tensors(_TEXT_MODELS[name]).items()
    return {
        key: _append_marker_rows("", values) if len(values) == tiny_models.VOCAB_SIZE else values
        for key, values in tensors
    }


def build_mmproj_metadata(name):
    text, vision = _get_configs(name)
    is_qwen = name.startswith("qwen")
    keys = {
        "embedding_length": 96,
        "feed_forward_length": vision.get("intermediate_size", text["hidden_size"]),  # wrong in Qwen2-VL's files
        "block_count": vision["depth" if is_qwen else "num_hidden_layers"],
        "projection_dim": text["hidden_size"],
        "attention.head_count": 4,
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": vision.get("patch_size", 14),
        "image_size": vision.get("image_size", 560),
        **(
            _CLIP_NORMALIZATION | {"image_min_pixels": 4 * 784, "image_max_pixels": 40 * 784}
            if is_qwen
            else _HALF_NORMALIZATION
        ),
    }
    projector_type, activation, extra_keys = {
        "qwen2-vl": ("qwen2vl_merger", None, {}),
        "qwen2.5-vl": ("qwen2.5vl_merger", "silu", {"n_wa_pattern": 2}),
        "gemma3": ("gemma3", "gelu", {"projector.scale_factor": 3}),
        "smolvlm": ("idefics3", "gelu", {"projector.scale_factor": 2, "preproc_image_size": 96}),
    }[name]
    general = {"general.architecture": "clip", "clip.projector_type": projector_type, "clip.has_vision_encoder": True}
    activation_keys = {f"clip.use_{activation}": True} if activation else {}
    return general | activation_keys | {f"clip.vision.{key}": value for key, value in (keys | extra_keys).items()}


def build_mmproj_tensors(name):
    """Return the vision tensors in the names and layouts of llama.cpp's converter."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    tensors = {}
    for key, values in build_vision_weights(name).items():
        parts = {key.replace("_weight", ".weight"): values + ("soft_emb_norm" in key)}
        if ".qkv." in key:
            parts = {
                key.replace("qkv", letter): third for letter, third in zip("qkv", np.split(values, 3), strict=True)
            }
        if values.ndim == 5:
            tensors |= {"v.patch_embd.weight": values[:, :, 0], "v.patch_embd.weight.1": values[:, :, 1]}
        else:
            tensors |= {names.get_name(part, try_suffixes=(".weight", ".bias")): v for part, v in parts.items()}
    return tensors


def write_file(path, metadata, tensors, type="F32"):
    """Write a GGUF file with exactly these keys and tensors."""
    floats = {
        key: ("F32", np.ascontiguousarray(v)) for key, v in tensors.items() if re.search(r"^v.*embd|input_p", key)
    }
    metadata = dict.fromkeys(tiny_models.build_gguf_metadata("llama")) | metadata
    return tiny_models.write_gguf(
        "llama", path, type, metadata, dict.fromkeys(tiny_models.build_gguf_tensors("llama")) | tensors | floats
    )


def read_file(path):
    """Return the keys and tensors of an unquantized GGUF file, as `write_file` takes them."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def write_mmproj(name, path, type="F32", metadata=None):
    return write_file(path, build_mmproj_metadata(name) | (metadata or {}), build_mmproj_tensors(name), type)


def write_gguf(name, path, type="F32", metadata=None):
    """Write only the text model."""
    return write_file(path, build_text_metadata(name) | (metadata or {}), build_text_tensors(name), type)


def write_gguf_and_mmproj(name, directory, type="F32"):
    """Write the text model and its projector, and return the text model's path."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    write_mmproj(name, Path(directory, f"mmproj-model-{type}.gguf"), type)
    return write_gguf(name, Path(directory, f"{name}-{type}.gguf"), type)


def write_ollama(name, path):
    """Write Gemma 3 or Qwen2.5-VL in one file, with no chat template."""
    shared = ("embedding_length", "block_count", "attention.head_count", "patch_size")
    vision = {key: build_mmproj_metadata(name)[f"clip.vision.{key}"] for key in shared}
    if name == "gemma3":
        architecture = "gemma3"
        keys = build_text_metadata(name) | {"gemma3.mm.tokens_per_image": 16}
        vision["image_size"] = 48
        renames = {"_embd": "_embedding", "post_ln": "post_layernorm", ".ln": ".layer_norm", "mm.": "mm.mm_"}
        renames |= {"attn_out": "attn_output", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    else:
        architecture = "qwen25vl"
        keys = {k.replace("qwen2vl", "qwen25vl"): v for k, v in build_text_metadata(name).items()}
        keys |= {"qwen25vl.rope.dimension_sections": None, "qwen25vl.rope.mrope_section": _SECTIONS[name]}
        vision["fullatt_block_indexes"] = [1, 3]
        renames = {"embd.weight.1": "embd_1.weight", "embd.weight": "embd_0.weight"}
        renames |= {"post_ln": "merger.ln_q", "mm.": "v.merger.mlp."}
    keys |= {"general.architecture": architecture, "tokenizer.chat_template": None}
    tensors = build_mmproj_tensors(name)
    for old, new in renames.items():
        tensors = {key.replace(old, new): values for key, values in tensors.items()}
    return write_file(
        path, keys | {f"{architecture}.vision.{k}": v for k, v in vision.items()}, build_text_tensors(name) | tensors
    )


@cache
def make_image(width, height, seed=0):
    """Return low-frequency plus high-frequency noise, so that both patch position and resampling matter."""
    coarse = (
        tiny_models.generate_uniform(f"coarse{seed}", height // 12 + 1, width // 12 + 1, 3).repeat(12, 0).repeat(12, 1)
    )
    fine = tiny_models.generate_uniform(f"fine{seed}", height, width, 3)
    return Image.fromarray((128 + 50 * coarse[:height, :width] + 20 * fine).astype(np.uint8))


# In Qwen, the first has 7 by 5 tokens, so that windows are ragged both ways, and the second's 70 rounds to even.
IMAGES = [make_image(190, 130), make_image(70, 150, seed=1)]
VIDEO = [make_image(90, 60, seed) for seed in range(5)]
FPS = 1.5
# Sizes whose tokens are recorded: (width, height), including aspect ratios that transformers rejects for Qwen.
SIZES = [(1, 1), (2, 3), (28, 28), (42, 98), (97, 96), (300, 211), (211, 300), (1000, 333), (7, 190), (640, 21)]


def _build_text_part(text):
    return {"type": "text", "text": text}


def build_messages(case="images"):
    first, second = ({"type": "image", "image": image} for image in IMAGES)
    video = {"type": "video", "video": VIDEO, "fps": FPS}
    parts = (
        [first, _build_text_part("and then"), second]
        if case == "images"
        else [_build_text_part("See"), video, _build_text_part("and"), second]
    )
    return [{"role": "user", "content": [*parts, _build_text_part("What is in these?")]}]


PIXEL_STEP = 53
LOGIT_STEP = 7  # of the recorded values, which are a sample


@cache
def load_reference(name):
    """Return the outputs of transformers; see scripts/record_vision.py."""
    with np.load(REFERENCES) as recorded:
        return {key.removeprefix(f"{name}/"): recorded[key] for key in recorded if key.startswith(f"{name}/")}
