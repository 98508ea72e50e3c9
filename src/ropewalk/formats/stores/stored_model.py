"""A fully downloaded model in a local store: the Hugging Face cache or Ollama's store."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Preset:
    """The settings of an Ollama Modelfile."""

    system: str | None = None
    messages: tuple[Mapping[str, Any], ...] = ()  # prepended to every conversation
    options: Mapping[str, Any] = field(default_factory=dict)  # keyed by Ollama's parameter names
    adapters: tuple[Path, ...] = ()
    template: str | None = None  # a Go template; None if Ollama renders the model's native format with built-in code

    @property
    def context_length(self) -> int | None:
        """The value of `num_ctx`, or None if it is absent or invalid."""
        length = self.options.get("num_ctx")
        return length if type(length) is int and 0 < length < 2**31 else None


@dataclass(frozen=True)
class StoredModel:
    """A resolved model. Every function that takes a model name also accepts this, and then skips name resolution."""

    name: str
    store: Literal["hub", "ollama"]
    path: Path  # the safetensors directory, or the first GGUF file
    projector: Path | None
    files: tuple[Path, ...]
    digest: str  # 64 hexadecimal digits that identify this version of the model
    modified: float  # POSIX timestamp
    preset: Preset = field(default_factory=Preset)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        """The total size of the files, in bytes."""
        return sum(file.stat().st_size for file in self.files)

    def strip_preset(self) -> StoredModel:
        """Return a copy whose preset has only `num_ctx`, the one setting that loading the weights depends on."""
        options = {key: value for key, value in self.preset.options.items() if key == "num_ctx"}
        return replace(self, preset=Preset(options=options))


def format_name_suggestion(query: str, names: Iterable[str]) -> str:
    """Return " Did you mean NAME?" for the entry of `names` most similar to `query`, or "" if none is similar."""
    names_by_alias: dict[str, str] = {}
    for name in names:  # users often omit the owner and the tag
        for alias in (name, name.partition(":")[0]):
            names_by_alias.setdefault(alias.lower(), name)
            names_by_alias.setdefault(alias.lower().rpartition("/")[2], name)
    query = query[:256].lower()
    matches = difflib.get_close_matches(query, names_by_alias, n=1, cutoff=0.75)
    matches = matches or sorted(alias for alias in names_by_alias if len(query) > 3 and alias.startswith(query))
    return f" Did you mean {names_by_alias[matches[0]]}?" if matches else ""
