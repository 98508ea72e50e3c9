"""Opens the vision encoder of a transformers directory as the mmproj file that llama.cpp's converter would make."""

import math
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from ropewalk.errors import ModelFileError
from ropewalk.formats import mmproj
from ropewalk.formats.architecture import Metadata, ProjectorFormatSpec
from ropewalk.formats.checkpoint import Checkpoint, StoredTensor
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.safetensors import read_weights

# Whether `model.` and `vision_model.` are present depends on the version of transformers that saved the model.
VISION_PREFIX_PATTERN = re.compile(
    r"(model\.)?((vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision"
    r"|vision_(embedder|adapter|projection))\.)+"
)
# A layer that clamps its input and output has the bounds as parameters, and its matrix in a module named `linear`.
_TENSOR_NAME_PATTERN = re.compile(
    r"(?:(?:encoder\.layers|blocks)\.(?P<layer>\d+)\.|deepstack_merger_list\.(?P<merger>\d+)\.)?"
    r"(?P<module>.+?)(?:\.linear)?[._](?P<parameter>weight|bias|(?:input|output)_(?:min|max))"
)
_UNUSED_TENSOR_PATTERN = re.compile(r".*(\.head\.|\.position_ids$|\.inv_freq$)")
_MODULE_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "patch_embed.proj": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "merger.ln_q": "v.post_ln",
    "merger.mlp.0": "mm.0",
    "merger.mlp.2": "mm.2",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
    "mm_input_projection": "mm.input_projection",
    "modality_projection.proj": "mm.model.fc",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "patch_embedder.input_proj": "v.patch_embd",
    "embedding_projection": "mm.input_projection",
    "multimodal_embedder.embedding_projection": "mm.input_projection",
    "patch_dense": "v.patch_embd",
    "patch_ln1": "v.patch_norm.1",
    "patch_ln2": "v.patch_norm.2",
    "pos_norm": "v.patch_norm.3",
}
_PARAMETER_NAMES = {  # for names without a module
    "patch_embedder.position_embedding_table": "v.position_embd.weight",
    "pos_embedding": "v.position_embd.weight",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
}
_DEEPSTACK_MODULE_NAMES = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
# The last axis of these is a patch in (y, x, channel) order. GGUF has (channel, y, x).
_CHANNELS_LAST_PATTERN = re.compile(r".*\.((input_proj|patch_dense)\.weight|patch_ln1\.\w+)")
_LAYER_MODULE_NAMES = {
    **{f"{norm}{number}": f"ln{number}" for norm in ("layer_norm", "norm") for number in "12"},
    **{f"self_attn.{projection}_proj": f"attn_{projection}" for projection in ("q", "k", "v", "out")},
    **{f"mlp.{projection}_proj": f"ffn_{projection}" for projection in ("gate", "up", "down")},
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "self_attn.o_proj": "attn_out",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_ACTIVATION_KEYS = {"gelu_pytorch_tanh": {"clip.use_gelu": True}, "silu": {"clip.use_silu": True}, "quick_gelu": {}}
_RESAMPLING_NAMES = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by the values of Pillow's Resampling


def open_hf_projector(directory: Path, model_name: str, specs: Iterable[ProjectorFormatSpec]) -> Checkpoint | None:
    """Open the vision encoder in `directory`. Return None if it has none of `specs`, or no vision weights.

    Raise ModelFileError for a tensor or a setting that is not supported.
    """
    root = JsonConfig.from_file(directory / "config.json", model_name)
    spec = next((spec for spec in specs if str(root.get("model_type")) in spec.hf_model_types), None)
    if spec is None:
        return None
    hf_tensors = read_weights(directory, _is_vision_weight)
    if not hf_tensors:
        return None
    vision = root.get_section("vision_config").with_defaults({"hidden_act": spec.hf_default_activation})
    processor = _read_processor_config(directory, model_name)
    activation = str(vision.get("hidden_act"))
    if activation not in _ACTIVATION_KEYS:
        explanation = f"A vision encoder requires one of {', '.join(_ACTIVATION_KEYS)}."
        raise vision.build_unsupported_error("hidden_act", explanation)
    hyperparameters = spec.translate_hf_config(root, vision, processor) | _translate_preprocessing(processor)
    metadata = {
        "general.architecture": mmproj.ARCHITECTURE,
        "general.name": model_name,
        mmproj.PROJECTOR_TYPE_KEY: spec.name,
        **_ACTIVATION_KEYS[activation],
        **{mmproj.VISION_KEY_PREFIX + key: value for key, value in hyperparameters.items()},
    }

    tensors: dict[str, StoredTensor] = {}
    for hf_name, tensor in hf_tensors.items():
        if not (gguf_name := translate_vision_tensor_name(hf_name)):
            raise ModelFileError(f"{model_name}: tensor {hf_name} is not part of a {spec.name} vision encoder.")
        if gguf_name in tensors:
            raise ModelFileError(f"{model_name}: tensor {hf_name} is stored under two names.")
        tensors |= _translate_tensor(hf_name, gguf_name, tensor)
    return mmproj.normalize_layouts(Checkpoint(name=model_name, path=directory, metadata=metadata, tensors=tensors))


def translate_vision_tensor_name(hf_name: str) -> str | None:
    """Return llama.cpp's name for a vision encoder's tensor, or None if it has none."""
    prefix = VISION_PREFIX_PATTERN.match(hf_name)
    if not prefix:
        return None
    if name := _PARAMETER_NAMES.get(hf_name[prefix.end() :]):
        return name
    if not (match := _TENSOR_NAME_PATTERN.fullmatch(hf_name, prefix.end())):
        return None
    module_names, module_prefix = _MODULE_NAMES, ""
    if match["layer"]:
        module_names, module_prefix = _LAYER_MODULE_NAMES, f"v.blk.{match['layer']}."
    elif match["merger"]:
        module_names, module_prefix = _DEEPSTACK_MODULE_NAMES, f"v.deepstack.{match['merger']}."
    module = module_names.get(match["module"])
    return f"{module_prefix}{module}.{match['parameter']}" if module else None


def _is_vision_weight(hf_name: str) -> bool:
    return bool(VISION_PREFIX_PATTERN.match(hf_name)) and not _UNUSED_TENSOR_PATTERN.match(hf_name)


def _translate_tensor(hf_name: str, gguf_name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    shape = tensor.shape
    if len(shape) == 5 and shape[2] == 2 and gguf_name == "v.patch_embd.weight":
        return mmproj.split_temporal_kernel(tensor)
    if _CHANNELS_LAST_PATTERN.fullmatch(hf_name) and shape[-1] % 3 == 0:
        tensor = tensor.rearrange_elements(shape, lambda values: values.reshape(*shape[:-1], -1, 3).swapaxes(-1, -2))
    if hf_name.endswith(".pos_embedding") and len(shape) == 3:  # [position, axis, hidden_size]
        tensor = tensor.rearrange_elements((shape[1], shape[0], shape[2]), partial(np.swapaxes, axis1=0, axis2=1))
    if len(shape) == 1:  # GGUF stores vectors in float32, and Gemma's norm with its 1 added
        tensor = tensor.to_float32(addend=1 if gguf_name == "mm.soft_emb_norm.weight" else 0)
    return {gguf_name: tensor}


def _read_processor_config(directory: Path, model_name: str) -> JsonConfig:
    """transformers 5 nests the image processor's config in the processor's; version 4 has a file for it."""
    config = JsonConfig.from_optional_file(directory / "processor_config.json", model_name)
    config = config.get_section("image_processor")
    if not config.values and (legacy_path := directory / "preprocessor_config.json").exists():
        config = JsonConfig.from_file(legacy_path, model_name)
    for key, expected in (("do_resize", True), ("do_rescale", True), ("do_pan_and_scan", False)):
        config.validate_value(key, expected)
    if not math.isclose(config.get_float("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        raise config.build_unsupported_error("rescale_factor", "Pixels are divided by 255.")
    return config


def _translate_preprocessing(processor: JsonConfig) -> Metadata:
    keys: Metadata = {key: processor.get_floats(key) for key in ("image_mean", "image_std") if key in processor}
    if processor.get("do_normalize") is False:
        keys = {"image_mean": np.zeros(3, np.float32), "image_std": np.ones(3, np.float32)}
    if "resample" in processor:
        resample = processor.get_integer("resample", minimum=0)
        if resample not in _RESAMPLING_NAMES:
            raise processor.build_unsupported_error("resample", f"The supported values are {_RESAMPLING_NAMES}.")
        keys["image_resize_algo"] = _RESAMPLING_NAMES[resample]
    return keys
