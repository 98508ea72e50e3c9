"""Selects the files of a hub repository that make up the requested model."""

import re
from collections.abc import Collection

from ropewalk.errors import ModelFileError, ModelNotFoundError
from ropewalk.formats.gguf_filenames import parse_quant_tag, rank_projectors
from ropewalk.formats.gguf_reader import SHARD_SUFFIX
from ropewalk.formats.safetensors import INDEX_FILENAME, PICKLE_SUFFIXES, WEIGHTS_FILENAME

_CONFIG_FILENAMES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tiktoken.model",
    "tokenizer-compat/tokenizer.json",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "vocab.txt",
)
_SENTENCE_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
_SAFETENSORS_SHARD = re.compile(r"(?!consolidated|adapter)[^/]+-\d+-of-\d+\.safetensors")
# Projectors, importance matrices and draft models. A complete model may have "MTP" later in its name.
_AUXILIARY_GGUF = re.compile(
    r"mmproj|[._-]imatrix\.gguf$|(^|/)(dflash|dspark|eagle3?|mtp)[-_./]|(^|/)imatrix[^/]*$", re.IGNORECASE
)
_PREFERRED_TAGS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "BF16", "F16", "FP16", "F32")


def select_model_files(repo: str, tag: str | None, files: Collection[str]) -> list[str]:
    """Return the entries of `files` that the model `repo:tag` needs.

    For safetensors, config.json comes first. For GGUF, the shards come in order, followed by the projector if any.
    Raise ModelNotFoundError if `tag` is unknown or is required, and ModelFileError if no format is supported.
    """
    if tag is None and "config.json" in files and (weight_files := _select_safetensors_files(files)):
        weight_files = sorted(filter(_SENTENCE_MODULE_FILE.fullmatch, files)) + weight_files
        return [filename for filename in _CONFIG_FILENAMES if filename in files] + weight_files
    if tag in files and tag and _AUXILIARY_GGUF.search(tag):  # a draft model is selected by its file name
        return [tag]
    if models := _group_gguf_shards(files):
        model = _select_gguf_model(repo, tag, models)
        return models[model] + rank_projectors(model, files)[:1]
    if tag is not None:
        raise ModelNotFoundError(f"{repo} has no GGUF files, so it has no {tag}. Try it without the tag.")
    if pickle_files := sorted(filename for filename in files if filename.endswith(PICKLE_SUFFIXES)):
        raise ModelFileError(f"{repo} has only pickled weights ({pickle_files[0]}). Use a copy in safetensors or GGUF.")
    raise ModelFileError(f"{repo} has neither GGUF files nor a config.json with safetensors.")


def list_gguf_tags(files: Collection[str]) -> list[str]:
    """Return a tag for each GGUF model in `files`: its quantization, or its file name if another model has that tag."""
    models = _group_gguf_shards(files)
    tags = {model: tag for tag, model in _index_by_tag(models).items()}
    return [tags.get(model, model) for model in models]


def _select_safetensors_files(files: Collection[str]) -> list[str]:
    if WEIGHTS_FILENAME in files:
        return [WEIGHTS_FILENAME]
    return [INDEX_FILENAME, *sorted(filter(_SAFETENSORS_SHARD.fullmatch, files))] if INDEX_FILENAME in files else []


def _group_gguf_shards(files: Collection[str]) -> dict[str, list[str]]:
    """Return each model's files, keyed by its file name without the shard suffix."""
    models: dict[str, list[str]] = {}
    for filename in sorted(files):
        if filename.lower().endswith(".gguf") and not _AUXILIARY_GGUF.search(filename):
            models.setdefault(SHARD_SUFFIX.sub(".gguf", filename), []).append(filename)
    # Some repositories have the same model both as a single file and as shards.
    return {model: [model] if model in shards else shards for model, shards in models.items()}


def _index_by_tag(models: Collection[str]) -> dict[str, str]:
    models_by_tag: dict[str, str] = {}
    for model in sorted(models, key=len):  # among models with the same tag, the shortest name has priority
        models_by_tag.setdefault(parse_quant_tag(model), model)
    return models_by_tag


def _select_gguf_model(repo: str, tag: str | None, models: Collection[str]) -> str:
    models_by_tag = _index_by_tag(models)
    choices = ", ".join(sorted(models_by_tag))
    # Unsloth's "UD-" prefix is optional, unless the repository also has the plain tag.
    aliases = {name.removeprefix("UD-"): model for name, model in models_by_tag.items()}
    models_by_key = {model.upper(): model for model in models} | aliases | models_by_tag

    if tag is None and len(models_by_tag) == 1:
        (tag,) = models_by_tag
    if tag is None:
        tag = next((preferred for preferred in _PREFERRED_TAGS if preferred in models_by_key), None)
    if tag is None:
        raise ModelNotFoundError(f"{repo} has several models. Select one as {repo}:TAG, from {choices}.")
    if tag.upper() not in models_by_key:
        raise ModelNotFoundError(f"{repo} has no {tag}. It has {choices}.")
    return models_by_key[tag.upper()]
