"""Opens a transformers directory as the GGUF file that llama.cpp's converter would make of it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ropewalk.errors import ModelFileError
from ropewalk.formats.architecture import FormatSpec, FormatSpecs
from ropewalk.formats.checkpoint import Checkpoint, StoredTensor
from ropewalk.formats.expert_layout import ROUTER_PATTERN, split_gate_up
from ropewalk.formats.hf.config import TranslatedConfig, read_config, read_generation_config
from ropewalk.formats.hf.experts import stack_expert_tensors
from ropewalk.formats.hf.pooling import RANK_POOLING_VALUE, PoolingType, read_sentence_modules
from ropewalk.formats.hf.quantization import combine_quantized_tensors
from ropewalk.formats.hf.vision import VISION_PREFIX_PATTERN
from ropewalk.formats.qkv_layout import ROTARY_HEAD_COUNT_KEYS, interleave_rotary_pairs
from ropewalk.formats.rearrangement import concatenate_rows, rearrange_tensors
from ropewalk.formats.safetensors import read_weights

# Multimodal models put `language_model.` before or after `model.`, depending on the version that saved them.
_TENSOR_NAME_PATTERN = re.compile(
    r"(?:(?:language_|text_)?model\.|(?:bert|roberta|mpnet)\.)*(?:(?:layers|encoder\.layer)\.(?P<layer>\d+)\.)?"
    r"(?P<module>.+?)(?:\.(?P<parameter>weight|bias|gamma|beta))?"
)
_UNUSED_TENSORS = (
    r".*\.rotary_emb\.inv_freq$|(\w+\.)?embeddings\.position_ids$"
    r"|cls\.(predictions|seq_relationship)\.|lm_head\.(dense|layer_norm|decoder)\.|decoder\.(weight|bias)$"
    r"|(model\.)?(audio_tower|embed_audio)\."
    r"|(model\.)?mtp\.|.*\.ple_embedding\.(layer_multipliers|ngram_heads_\w+)$"  # the latter become metadata
)
NON_TEXT_TENSOR_PATTERN = re.compile(f"{VISION_PREFIX_PATTERN.pattern}|{_UNUSED_TENSORS}")
_ROW_SHARD_PATTERN = re.compile(r"(?P<module>.+)\.shard_(?P<index>\d{1,9})\.weight")
_LEGACY_PARAMETER_NAMES = {"gamma": "weight", "beta": "bias"}


def open_hf_checkpoint(directory: Path, model_name: str, architectures: FormatSpecs) -> Checkpoint:
    """Open the text model in `directory`, which error messages call `model_name`.

    Raise ModelFileError if it is none of `architectures`, or if its files are invalid.
    """
    if not (directory / "config.json").exists():
        gguf_path = min(directory.glob("*.gguf"), default=None)
        advice = f" To run a GGUF file, name the file itself: {gguf_path}" if gguf_path else ""
        raise ModelFileError(f"{directory} is not a model directory: it has no config.json.{advice}")
    spec, config = read_config(directory, model_name, architectures)
    modules = read_sentence_modules(directory, model_name)
    hyperparameters = config.hyperparameters | modules.hyperparameters
    metadata = {
        "general.architecture": spec.name,
        **{f"{spec.name}.{key}": value for key, value in hyperparameters.items()},
        **read_generation_config(directory, model_name, config),
    }
    tensors: dict[str, StoredTensor] = {}
    checkpoint = Checkpoint(name=model_name, path=directory, metadata=metadata, tensors=tensors, spec=spec)

    hf_tensors = read_weights(directory, lambda name: not NON_TEXT_TENSOR_PATTERN.match(name), quantized=True)
    hf_tensors = _join_row_shards(hf_tensors, checkpoint)
    hf_tensors = combine_quantized_tensors(hf_tensors, config.scale_block_shape, checkpoint.build_error)
    for hf_name, hf_tensor in stack_expert_tensors(hf_tensors, checkpoint.build_error).items():
        translated = _translate_tensor(checkpoint, config, hf_name, hf_tensor)
        for gguf_name, tensor in split_gate_up(*translated, checkpoint.build_error, spec.interleaves_gate_up).items():
            if tensors.setdefault(gguf_name, tensor) is not tensor:
                raise checkpoint.build_error(f"tensor {hf_name} is stored under two names")
    if config.tie_word_embeddings:
        tensors.pop("output.weight", None)  # some checkpoints store the tied matrix twice
    elif "output.weight" not in tensors and "pooling_type" not in hyperparameters:
        raise checkpoint.build_error("tensor lm_head.weight is missing, and tie_word_embeddings is off")
    if (factors := config.rope_frequency_factors) is not None:
        tensors["rope_freqs.weight"] = StoredTensor.from_float32_factory(factors.shape, factors.copy)
    tensors = modules.merge_tensors(tensors, model_name)
    if hyperparameters.get("attention.causal") is False:  # sentence-transformers' default without modules is the mean
        default_pooling = RANK_POOLING_VALUE if "cls.output.weight" in tensors else int(PoolingType.MEAN)
        metadata.setdefault(f"{spec.name}.pooling_type", default_pooling)
    rearrangements = spec.build_hf_rearrangements(checkpoint)
    return replace(checkpoint, tensors=rearrange_tensors(tensors, rearrangements, checkpoint.build_error))


def _join_row_shards(tensors: Mapping[str, StoredTensor], checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Return `tensors` with the parts `NAME.shard_N.weight` of a large table concatenated in numeric order."""
    joined: dict[str, StoredTensor] = {}
    tables: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _ROW_SHARD_PATTERN.fullmatch(name):
            tables[f"{match['module']}.weight"][int(match["index"])] = tensor
        else:
            joined[name] = tensor
    for name, shards in tables.items():
        row_layouts = {(shard.type, shard.shape[1:]) for shard in shards.values()}
        if name in joined or max(shards) >= len(shards) or len(row_layouts) > 1 or len(shards[0].shape) != 2:
            raise checkpoint.build_error(f"the shards of {name} are not numbered from 0, or differ in type or row size")
        joined[name] = concatenate_rows([shards[index] for index in range(len(shards))])
    return joined


def translate_tensor_name(spec: FormatSpec, hf_name: str) -> str | None:
    """Return GGUF's name for a text model's tensor, or None if the architecture has no such tensor."""
    match = _TENSOR_NAME_PATTERN.fullmatch(hf_name)
    names = spec.hf_module_names if match and match["parameter"] else spec.hf_parameter_names
    if not match or not (module := names.get(match["module"])):
        return None
    layer_prefix = f"blk.{match['layer']}." if match["layer"] else ""
    if not match["parameter"]:
        return layer_prefix + module
    parameter = _LEGACY_PARAMETER_NAMES.get(match["parameter"], match["parameter"])
    return f"{layer_prefix}{module}.{parameter}"


def _translate_tensor(
    checkpoint: Checkpoint, config: TranslatedConfig, hf_name: str, tensor: StoredTensor
) -> tuple[str, StoredTensor]:
    spec = checkpoint.spec
    if not (gguf_name := translate_tensor_name(spec, hf_name)):
        raise ModelFileError(f"{checkpoint.name}: tensor {hf_name} is not part of a {spec.name} model.")
    module = gguf_name.split(".")[-2]

    if len(tensor.shape) == 1:  # GGUF stores vectors in float32
        tensor = tensor.to_float32(addend=spec.norm_weight_offset if re.search(spec.offset_norm_pattern, module) else 0)
    elif gguf_name.endswith((".bias", ".scale")) or ROUTER_PATTERN.fullmatch(gguf_name):
        tensor = tensor.to_float32()
    if spec.interleaves_qk and module in ROTARY_HEAD_COUNT_KEYS:
        head_count = config.hyperparameters[ROTARY_HEAD_COUNT_KEYS[module]]
        row_count = head_count * config.hyperparameters["attention.key_length"]
        if tensor.shape[0] != row_count:
            raise checkpoint.build_error(
                f"tensor {hf_name} has {tensor.shape[0]} rows, but config.json implies {row_count}"
            )
        tensor = interleave_rotary_pairs(tensor, head_count)
    return gguf_name, tensor
