"""Selects the files of one split of a dataset, in a directory or on the Hugging Face hub."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from huggingface_hub import constants

from ropewalk.errors import InputError, ModelNotFoundError
from ropewalk.formats.stores.hub import clamp_timeouts, translate_hub_errors

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(ing)?(?![a-z])", re.IGNORECASE)
_SHARD_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_DEFAULT_SUBSETS = ("default", "data", ".")
_INFO_TIMEOUT_SECONDS = 20


def download_dataset(
    repo: str, split: str, default_splits: Sequence[str], is_data_file: Callable[[str], bool]
) -> list[Path]:
    """Download the files of `split`, which is "", "SPLIT" or "SUBSET/SPLIT", and return their paths in the cache.

    Raise InputError if the dataset is unknown or unreachable, or if `split` does not identify one split.
    """
    from huggingface_hub import HfApi

    clamp_timeouts()
    api = HfApi(library_name="ropewalk")
    try:
        with translate_hub_errors(repo):
            info = api.dataset_info(repo, timeout=_INFO_TIMEOUT_SECONDS)
            files = sorted(filter(is_data_file, (file.rfilename for file in info.siblings or [])))
            subset, _, split = split.rpartition("/")
            selected = select_split_files(repo, _select_subset(repo, files, subset), split, default_splits)
            options = {"repo_type": "dataset", "revision": info.sha, "cache_dir": constants.HF_HUB_CACHE}
            return [Path(api.hf_hub_download(repo, file, **options)) for file in selected]  # type: ignore[call-overload]
    except ModelNotFoundError as error:
        raise InputError(str(error)) from error


def select_split_files(name: str, files: Sequence[str], split: str, default_splits: Sequence[str]) -> list[str]:
    """Return the relative paths in `files` that belong to `split`, or by default to one of `default_splits`.

    Without `split`, files that are not divided into splits are all returned. Raise InputError if none is selected.
    """
    if not files:
        raise InputError(f"{name} has no data files, such as JSONL, CSV, Parquet or text files.")
    files_by_split: dict[str, list[str]] = {}
    for file in files:
        files_by_split.setdefault(_get_split_name(file), []).append(file)
    if not split and "train" not in files_by_split and ("" in files_by_split or len(files_by_split) == 1):
        return list(files)
    if not split and "" in files_by_split:
        raise InputError(
            f"{name} has splits, but {files_by_split[''][0]} belongs to none. Name the files, or pass {name}:SPLIT."
        )
    for candidate in [split.lower()] if split else default_splits:
        if candidate in files_by_split:
            return files_by_split[candidate]
    choices = ", ".join(filter(None, files_by_split)) or "none"
    raise InputError(
        f"{name} has no split {split or default_splits[0]!r}. Pass {name}:SPLIT; its splits are {choices}."
    )


def _get_split_name(file: str) -> str:
    if (shard := _SHARD_NAME.match(PurePosixPath(file).name)) and shard[1] != "data":
        return shard[1].lower()
    word = _SPLIT_WORD.search(file)
    return word[1].lower() if word else ""


def _select_subset(repo: str, files: Sequence[str], subset: str) -> list[str]:
    """A subset, which the hub also calls a configuration, is a directory that is not named after a split."""
    files_by_subset: dict[str, list[str]] = {}
    for file in files:
        parts = [part for part in PurePosixPath(file).parent.parts if not _SPLIT_WORD.fullmatch(part)]
        files_by_subset.setdefault("/".join(parts) or ".", []).append(file)
    if not subset and len(files_by_subset) <= 1:
        return list(files)
    for candidate in (subset, f"data/{subset}") if subset else _DEFAULT_SUBSETS:
        if candidate in files_by_subset:
            return files_by_subset[candidate]
    raise InputError(f"Select a subset of {repo} as {repo}:SUBSET/SPLIT. Its subsets are {', '.join(files_by_subset)}.")
