"""Makes a model's files available to workers that share no file system with the driver."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ropewalk.formats.atomic_write import StrPath, write_atomically
from ropewalk.formats.cache_directory import get_cache_directory
from ropewalk.formats.gguf_reader import SHARD_SUFFIX
from ropewalk.formats.stores.stored_model import StoredModel
from ropewalk.models import open_checkpoint, open_projector

_CHUNK_BYTES = 32 << 20


def _get_version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, int(path.stat().st_mtime)) if path.is_file() else None


def list_source_files(source: StrPath) -> list[Path]:
    """Return the files of a stored model, of a directory, or of a GGUF file and its other shards."""
    if isinstance(source, StoredModel):
        return [*source.files, *source.preset.adapters]
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return [file for file in path.rglob("*") if file.is_file() and ".git" not in file.relative_to(path).parts]
    stem = SHARD_SUFFIX.sub("", path.name)
    return [path, *(file for file in path.parent.iterdir() if SHARD_SUFFIX.subn("", file.name) == (stem, 1))]


class _FileServer:
    """An actor on the driver's node, which reads only the files that it was given."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths

    def read_chunk(self, file_index: int, offset: int) -> bytes:
        with self._paths[file_index].open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)


class SharedFiles:
    """The driver's resolved `models` and other `sources`, such as adapters. It can be passed to a worker."""

    def __init__(self, models: Iterable[StrPath], sources: Iterable[StrPath | None] = ()) -> None:
        sources = list(sources)
        for model in models:
            projector = open_projector(open_checkpoint(model)) if Path(model).is_file() else None
            sources += model, projector.path if projector else None
        self._versions = {
            path: _get_version(path) for source in filter(None, sources) for path in list_source_files(source)
        }
        self._working_directory = Path.cwd()
        placement = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._server: Any = (
            ray.remote(_FileServer).options(num_cpus=0, scheduling_strategy=placement).remote([*self._versions])
        )

    def fetch_source[Source: StrPath | None](self, source: Source) -> Source:
        """On a worker, return `source` at a path that it can read. The files are copied unless they are all there."""
        if source is None:
            return source
        is_shared = all(_get_version(path) == version for path, version in self._versions.items())
        root = get_cache_directory() / "cluster"

        def translate_path(path: StrPath) -> Path:
            absolute_path = Path(os.path.abspath(self._working_directory / path))
            return absolute_path if is_shared else root.joinpath(*absolute_path.parts[1:])

        for file_index, (path, version) in enumerate(self._versions.items()):
            if version and _get_version(local_path := translate_path(path)) != version:
                self._copy_file(file_index, local_path, *version)
        if not isinstance(source, StoredModel):
            return translate_path(source)  # type: ignore[return-value]
        return replace(
            source,
            path=translate_path(source.path),
            projector=source.projector and translate_path(source.projector),
            files=tuple(map(translate_path, source.files)),
            preset=replace(source.preset, adapters=tuple(map(translate_path, source.preset.adapters))),
        )

    def _copy_file(self, file_index: int, local_path: Path, size: int, modified_time: int) -> None:
        from filelock import FileLock

        local_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(
            get_cache_directory() / "cluster.lock"
        ):  # another worker of this node may be copying or loading it
            if _get_version(local_path) == (size, modified_time):
                return
            with write_atomically(local_path) as temporary_path:
                with temporary_path.open("wb") as file:
                    for offset in range(0, size, _CHUNK_BYTES):
                        file.write(ray.get(self._server.read_chunk.remote(file_index, offset)))
                os.utime(temporary_path, (modified_time, modified_time))
