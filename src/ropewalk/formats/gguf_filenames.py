"""GGUF file name conventions: quantization tags, and matching a vision projector to its model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ropewalk.formats.gguf_reader import SHARD_SUFFIX

_QUANT_TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4)(?![A-Z0-9])")
_GENERIC_WORDS = re.compile(r"MMPROJ|GGUF|GGML|MODEL|VISION|[\W_]")
_PREFERRED_PROJECTOR_TAGS = ("Q8_0", "F16", "FP16", "BF16", "F32")


def parse_quant_tag(path: str) -> str:
    """Return the last quantization tag in `path`, or the file's stem if there is none, in upper case."""
    tags = _QUANT_TAG.findall(path.upper())
    return tags[-1] if tags else PurePosixPath(path).stem.upper()


def get_projector_filename(model_filename: str) -> str:
    """Return the name of the projector file that is written beside `model_filename`."""
    return f"mmproj-{model_filename}"


def rank_projectors(model_path: str, paths: Iterable[str]) -> list[str]:
    """Return the projector files among `paths`, with the best match for `model_path` first."""
    model_filename = PurePosixPath(model_path).name

    def get_sort_key(path: str) -> tuple[bool, int, bool, int, str]:
        filename = PurePosixPath(path).name
        tag = parse_quant_tag(path)
        return (
            filename != get_projector_filename(model_filename),
            {True: 0, None: 1, False: 2}[is_same_model(filename, model_filename)],
            tag != parse_quant_tag(model_filename),
            (*_PREFERRED_PROJECTOR_TAGS, tag).index(tag),
            path,
        )

    return sorted((path for path in paths if re.search(r"mmproj[^/]*\.gguf$", path, re.IGNORECASE)), key=get_sort_key)


def is_same_model(first: str | None, second: str | None) -> bool | None:
    """Return whether two file or metadata names refer to one model, or to a model and its fine-tune.

    Return None if either name is missing or consists only of generic words and tags.
    """
    shorter, longer = sorted(map(_normalize_model_name, (first or "", second or "")), key=len)
    return shorter in longer if shorter else None


def remove_file_tags(name: str) -> str:
    """Return `name` in upper case, without its shard suffix, extension and quantization tag."""
    return _QUANT_TAG.sub("", SHARD_SUFFIX.sub("", name).upper().removesuffix(".GGUF"))


def _normalize_model_name(name: str) -> str:
    return _GENERIC_WORDS.sub("", remove_file_tags(name))
