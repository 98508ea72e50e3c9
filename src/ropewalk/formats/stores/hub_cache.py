"""Lists and removes models in the standard Hugging Face cache.

The cache does not record whether a snapshot is complete. So before a download starts, the repository's file list is
saved as a manifest, and the hub is contacted again only if a required file is missing. A snapshot with a manifest is
"tracked"; one that another program downloaded is "untracked".
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, constants

from ropewalk.errors import Error
from ropewalk.formats.gguf_filenames import rank_projectors
from ropewalk.formats.stores.hub_files import list_gguf_tags, select_model_files
from ropewalk.formats.stores.stored_model import StoredModel

MANIFEST_DIRECTORY = "ropewalk"  # inside a repository's cache directory; contains <commit>.json


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit."""

    repo: str
    directory: Path  # contains the files that have been downloaded
    files: list[str]  # every file of the commit, relative to `directory`

    def find_model(self, tag: str | None) -> StoredModel | None:
        """Return the model that `tag` selects, or None if this commit lacks it or a file is not downloaded."""
        with suppress(Error, OSError):  # a later commit may have the model
            filenames = select_model_files(self.repo, tag, self.files)
            paths = tuple(self.directory / filename for filename in filenames)
            if all(path.is_file() for path in paths):
                projectors = rank_projectors(filenames[0], filenames)
                return StoredModel(
                    name=f"{self.repo}:{tag}" if tag else self.repo,
                    store="hub",
                    path=self.directory if filenames[0] == "config.json" else paths[0],
                    projector=self.directory / projectors[0] if projectors else None,
                    files=paths,
                    digest=hashlib.sha256(f"{self.directory.name} {filenames}".encode()).hexdigest(),
                    modified=max(path.stat().st_mtime for path in paths),
                )
        return None

    def iter_models(self) -> Iterator[StoredModel]:
        """Yield the fully downloaded models: the safetensors model first, then the GGUF models."""
        default_model = self.find_model(None)
        if default_model and default_model.path.is_dir():
            yield default_model
        yield from filter(None, map(self.find_model, list_gguf_tags(self.files)))


def get_repo_cache_directory(repo: str) -> Path:
    """Return the cache directory of `repo`, which may not exist."""
    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"


def iter_tracked_snapshots(repo: str) -> Iterator[Snapshot]:
    """Yield the snapshots of `repo` that have a manifest, newest first."""
    repo_directory = get_repo_cache_directory(repo)
    for manifest in _sort_newest_first(repo_directory.glob(f"{MANIFEST_DIRECTORY}/*.json")):
        with suppress(OSError, ValueError, TypeError):  # a corrupt manifest is downloaded again
            files = [str(filename) for filename in json.loads(manifest.read_bytes())]
            yield Snapshot(repo=repo, directory=repo_directory / "snapshots" / manifest.stem, files=files)


def iter_untracked_snapshots(repo: str) -> Iterator[Snapshot]:
    """Yield the snapshots of `repo` that have no manifest, newest first. They are assumed to be complete."""
    repo_directory = get_repo_cache_directory(repo)
    for directory in _sort_newest_first(repo_directory.glob("snapshots/*")):
        if not (repo_directory / MANIFEST_DIRECTORY / f"{directory.name}.json").exists():
            files = [path.relative_to(directory).as_posix() for path in directory.rglob("*")]
            yield Snapshot(repo=repo, directory=directory, files=files)


def iter_snapshots(repo: str) -> Iterator[Snapshot]:
    """Yield the tracked snapshots of `repo`, then the untracked ones."""
    return chain(iter_tracked_snapshots(repo), iter_untracked_snapshots(repo))


def list_cached_repos() -> list[str]:
    """Return the sorted `owner/repo` names of the model repositories in the cache."""
    directories = Path(constants.HF_HUB_CACHE).glob("models--*--*")
    return sorted(directory.name.removeprefix("models--").replace("--", "/", 1) for directory in directories)


def iter_model_versions(repo: str) -> Iterator[StoredModel]:
    """Yield every cached version of every model in `repo`, newest first."""
    for snapshot in iter_snapshots(repo):
        yield from snapshot.iter_models()


def list_cached_models() -> list[StoredModel]:
    """Return the newest complete version of each cached model."""
    models: dict[str, StoredModel] = {}
    for model in chain.from_iterable(map(iter_model_versions, list_cached_repos())):
        models.setdefault(model.name, model)
    return list(models.values())


def remove_cached_model(repo: str, name: str | None = None) -> int:
    """Remove every version of the model `name`, or all of `repo` if `name` is None. Return the bytes freed."""
    repo_directory = get_repo_cache_directory(repo)
    entries = {path for path in repo_directory.glob("snapshots/**/*") if not path.is_dir()}
    links = entries
    if name is not None:
        versions = list(iter_model_versions(repo))
        retained_files = {file for model in versions if model.name != name for file in model.files}
        links = {file for model in versions for file in model.files} - retained_files  # models can share a projector
    # An entry links to a blob of the repository. With Xet, that links to a store that repositories share.
    sizes = {path.resolve(): path.stat().st_size for path in repo_directory.rglob("*") if path.is_file()}
    unused_targets = {link.resolve() for link in links} - {entry.resolve() for entry in entries - links}
    DeleteCacheStrategy(
        expected_freed_size=0,
        files=frozenset(links),
        blobs=frozenset(
            blob for blob in repo_directory.glob("blobs/*") if entries - links and blob.resolve() in unused_targets
        ),
        repos=frozenset([] if entries - links else [repo_directory]),  # other programs' files are kept
        refs=frozenset(),
        snapshots=frozenset(),
        cache_dir=repo_directory.parent,
    ).execute()
    return sum(size for path, size in sizes.items() if not path.exists())


def _sort_newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)
