"""Translates the files of sentence-transformers to GGUF metadata and tensors.

llama.cpp has no keys for prompts, activations and lengths. The keys below add them.
"""

import json
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from ropewalk.errors import ModelFileError
from ropewalk.formats.architecture import Metadata
from ropewalk.formats.checkpoint import StoredTensor
from ropewalk.formats.file_reader import ModelFile
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.rearrangement import concatenate_rows
from ropewalk.formats.safetensors import read_weights

MAX_EMBEDDING_LENGTH_KEY = "embedding_max_length"  # `context_length` must be the row count of BERT's position table
DEFAULT_DIMENSIONS_KEY = "embedding_default_dimensions"
PROMPT_NAMES_KEY = "embedding_prompt_names"
PROMPT_TEXTS_KEY = "embedding_prompt_texts"
DEFAULT_PROMPT_KEY = "embedding_default_prompt_name"
EXCLUDES_PROMPT_KEY = "pooling_excludes_prompt"
TEMPLATE_VARIABLES_KEY = "embedding_template_variables"  # a JSON object; present if inputs use the chat template
TEMPLATE_USES_PARTS_KEY = "embedding_template_uses_parts"
DENSE_ACTIVATIONS_KEY = "dense_activations"  # one for each of the tensors dense_2, dense_3, ...
RANK_POOLING_KEY = "classifier.pooling_type"  # llama.cpp's key for the pooling under a ranking head

RANK_POOLING_VALUE = 4  # the `pooling_type` of a reranker
FIRST_DENSE_INDEX = 2
LAYER_NORM = "layer_norm"  # in place of an activation, it marks a LayerNorm module
HEAD_TENSOR_PREFIXES = ("cls.", "dense_")  # these are applied after pooling


class PoolingType(IntEnum):
    """How a text's hidden states are reduced to one vector. The values are those of GGUF's `pooling_type`."""

    MEAN = 1
    FIRST = 2
    LAST = 3


_POOLING_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.FIRST, "lasttoken": PoolingType.LAST}
_LEGACY_MODE_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_ACTIVATIONS = {"Identity": "identity", "Tanh": "tanh", "GELU": "gelu", "ReLU": "relu", "SiLU": "silu"}
# The modules that may follow the Transformer, by its task. For embeddings, Dense and LayerNorm may follow Pooling.
_MODULES_BY_TASK = {
    "feature-extraction": ["Pooling"],
    "sequence-classification": [],
    "text-generation": ["LogitScore"],
}


class SentenceModules(NamedTuple):
    """What sentence-transformers adds to a transformers model."""

    hyperparameters: Metadata
    tensors: dict[str, StoredTensor]
    score_token_ids: tuple[int, ...] = ()  # a decoder's score is the first one's logit, less the second one's

    def merge_tensors(self, tensors: dict[str, StoredTensor], model_name: str) -> dict[str, StoredTensor]:
        """Return the transformers model's `tensors` with exactly the head that these modules use."""
        is_classifier = "cls.output.weight" in tensors and "pooling_type" not in self.hyperparameters
        merged = {name: tensor for name, tensor in tensors.items() if is_classifier or not name.startswith("cls.")}
        if self.score_token_ids:
            output = merged.pop("output.weight", None) or merged.get("token_embd.weight")
            if not output or len(output.shape) != 2 or max(self.score_token_ids) >= output.shape[0]:
                raise ModelFileError(f"{model_name}: LogitScore names a token that the model has no weights for.")
            rows = [output.slice_rows(token_id, token_id + 1) for token_id in self.score_token_ids]
            merged["cls.output.weight"] = concatenate_rows(rows)
        return merged | self.tensors


def read_sentence_modules(directory: Path, model_name: str) -> SentenceModules:
    """Read modules.json and the files that it names, if it exists.

    Raise ModelFileError for a module or a setting that is not supported.
    """
    if not (directory / "modules.json").exists():
        return SentenceModules({}, {})
    transformer = JsonConfig.from_optional_file(directory / "sentence_bert_config.json", model_name)
    root = JsonConfig.from_optional_file(directory / "config_sentence_transformers.json", model_name)
    modules = _read_module_list(directory, model_name, transformer)
    hyperparameters = _translate_transformer(directory, model_name, transformer) | _translate_root(root)
    if not modules:
        return SentenceModules(hyperparameters, {})

    (first_name, first_directory), *head_modules = modules
    config = JsonConfig.from_file(first_directory / "config.json", model_name)
    if first_name == "LogitScore":
        keys = ["true_token_id", *(["false_token_id"] if "false_token_id" in config else [])]
        token_ids = tuple(config.get_integer(key, minimum=0) for key in keys)
        return SentenceModules(hyperparameters | {"pooling_type": RANK_POOLING_VALUE}, {}, token_ids)
    pooling_type = int(_parse_pooling_type(config))
    hyperparameters["pooling_type"] = pooling_type
    if root.get("model_type") == "CrossEncoder":
        hyperparameters |= {"pooling_type": RANK_POOLING_VALUE, RANK_POOLING_KEY: pooling_type}
    if config.get("include_prompt") is False:
        hyperparameters[EXCLUDES_PROMPT_KEY] = True
    head_hyperparameters, tensors = _read_head_modules(head_modules, model_name)
    return SentenceModules(hyperparameters | head_hyperparameters, tensors)


def _read_module_list(directory: Path, model_name: str, transformer: JsonConfig) -> list[tuple[str, Path]]:
    """Return the type and directory of each module after the Transformer, except a final Normalize."""
    file = ModelFile(directory / "modules.json")
    modules = file.read_json()
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise file.build_error("it is not a list of modules")
    task = str(transformer.get("transformer_task") or "feature-extraction")
    if task not in _MODULES_BY_TASK:
        raise transformer.build_unsupported_error("transformer_task", f"It must be {' or '.join(_MODULES_BY_TASK)}.")
    type_names = [str(module.get("type")) for module in modules]
    names = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in type_names]
    used_names = names[:-1] if names[-1:] == ["Normalize"] else names
    expected = ["Transformer", *_MODULES_BY_TASK[task]]
    optional_names = ["Dense", "LayerNorm"] if "Pooling" in expected else []
    if used_names[: len(expected)] != expected or not set(used_names[len(expected) :]) <= set(optional_names):
        raise ModelFileError(
            f"{model_name}: its modules are {', '.join(names) or 'none'}, "
            f"but only {', '.join([*expected, *optional_names])} and a final Normalize can be run."
        )
    transformer_path, *paths = (str(module.get("path") or "") for module in modules[: len(used_names)])
    if transformer_path or any(path in ("", "..") or Path(path).name != path for path in paths):
        raise file.build_error("the Transformer must be in the model's directory, and each other in a subdirectory")
    return [(name, directory / path) for name, path in zip(used_names[1:], paths, strict=True)]


def _translate_transformer(directory: Path, model_name: str, transformer: JsonConfig) -> Metadata:
    tokenizer = JsonConfig.from_optional_file(directory / "tokenizer_config.json", model_name)
    if transformer.get("do_lower_case") and not tokenizer.get("do_lower_case"):
        raise transformer.build_unsupported_error("do_lower_case", "Only the tokenizer may change the case of a text.")
    for key in ("query_length", "document_length", "query_expansion"):
        if key in transformer:
            raise transformer.build_unsupported_error(key, "Queries and documents must be tokenized alike.")
    processing = transformer.get_section("processing_kwargs")
    for section in map(processing.get_section, ("common", "text")):
        if keys := [key for key in section.values if not key.startswith("pad")]:
            raise section.build_unsupported_error(keys[0], "Of processing_kwargs, only chat_template can be applied.")

    hyperparameters: Metadata = {}
    max_length = tokenizer.get("model_max_length")
    if "max_seq_length" in transformer:
        hyperparameters[MAX_EMBEDDING_LENGTH_KEY] = transformer.get_integer("max_seq_length")
    elif type(max_length) is int and 0 < max_length < 2**31:  # 10**30 means no limit
        hyperparameters[MAX_EMBEDDING_LENGTH_KEY] = max_length
    if "message" in (modalities := transformer.get_section("modality_config")):
        hyperparameters[TEMPLATE_VARIABLES_KEY] = json.dumps(processing.get_section("chat_template").values)
        hyperparameters[TEMPLATE_USES_PARTS_KEY] = modalities.get_section("message").get("format") == "structured"
    return hyperparameters


def _translate_root(root: JsonConfig) -> Metadata:
    hyperparameters: Metadata = {}
    prompts = {name: text or "" for name, text in root.get_section("prompts").values.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise root.build_invalid_error("prompts", "an object of strings")
    if any(prompts.values()):
        hyperparameters |= {PROMPT_NAMES_KEY: list(prompts), PROMPT_TEXTS_KEY: list(prompts.values())}
        if "default_prompt_name" in root:
            hyperparameters[DEFAULT_PROMPT_KEY] = str(root.get("default_prompt_name"))
    if "truncate_dim" in root:
        hyperparameters[DEFAULT_DIMENSIONS_KEY] = root.get_integer("truncate_dim")
    return hyperparameters


def _read_head_modules(modules: list[tuple[str, Path]], model_name: str) -> tuple[Metadata, dict[str, StoredTensor]]:
    hyperparameters: Metadata = {}
    tensors = {}
    activations = []
    for index, (type_name, directory) in enumerate(modules, FIRST_DENSE_INDEX):
        config = JsonConfig.from_file(directory / "config.json", model_name)
        config.validate_value("use_residual", False)
        config.validate_value("module_input_name", "sentence_embedding")
        activation = _ACTIVATIONS.get(str(config.get("activation_function") or "Tanh").rpartition(".")[2])
        if activation is None:
            raise config.build_unsupported_error("activation_function", f"It must be {' or '.join(_ACTIVATIONS)}.")
        activations.append(activation if type_name == "Dense" else LAYER_NORM)
        for name, tensor in read_weights(directory, lambda _: True).items():
            tensors[f"dense_{index}.{name.partition('.')[2]}"] = tensor.to_float32()
        if type_name == "Dense":  # llama.cpp requires these
            hyperparameters[f"dense_{index}_feat_in"] = config.get_integer("in_features")
            hyperparameters[f"dense_{index}_feat_out"] = config.get_integer("out_features")
            hyperparameters["embedding_length_out"] = config.get_integer("out_features")
    return hyperparameters | ({DENSE_ACTIVATIONS_KEY: activations} if activations else {}), tensors


def _parse_pooling_type(config: JsonConfig) -> PoolingType:
    """Older files have a flag for each mode. Several modes, which would be concatenated, are rejected."""
    flags = [key for key, enabled in config.values.items() if key.startswith("pooling_mode_") and enabled]
    legacy_modes = [_LEGACY_MODE_FLAGS.get(flag, flag.removeprefix("pooling_mode_")) for flag in flags]
    modes = config.get("pooling_mode") or legacy_modes
    mode = " + ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLING_MODES:
        raise ModelFileError(
            f"{config.display_name}: pooling by {mode!r} is not supported. "
            f"The supported modes are {', '.join(_POOLING_MODES)}."
        )
    return _POOLING_MODES[mode]
