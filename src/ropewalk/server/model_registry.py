"""The models that clients may request. A client's model name is only compared with theirs, never used as a path."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ropewalk.engine.loader import get_preset_adapter
from ropewalk.errors import Error, InputError, ModelNotFoundError
from ropewalk.formats.gguf_reader import SHARD_SUFFIX
from ropewalk.formats.lora import read_adapter_template
from ropewalk.formats.stores.ollama import normalize_ollama_name
from ropewalk.formats.stores.resolver import find_stored_model, list_stored_models, resolve_model
from ropewalk.formats.stores.stored_model import StoredModel, format_name_suggestion
from ropewalk.models import ARCHITECTURES
from ropewalk.tasks.describe import ModelDescription, describe_model

logger = logging.getLogger("ropewalk.server")


@dataclass(frozen=True)
class ModelEntry:
    """A served name, and the base model and optional adapter that it refers to."""

    name: str
    source: Path | StoredModel
    lora: str | os.PathLike[str] | None
    modified_time: float
    lora_scale: float = 1.0
    parent: str = ""  # for an adapter, the name of its base model
    pinned: bool = False  # whether it stays loaded when idle

    @property
    def weights_key(self) -> tuple[Any, ...]:
        """Entries with equal keys share one loaded base model."""
        source = self.source
        if isinstance(source, Path):
            return (source,)
        return source.path, source.projector, source.preset.context_length

    @property
    def digest(self) -> str:
        """A hash that identifies this entry, to clients and in the server's caches."""
        if isinstance(self.source, StoredModel) and not self.pinned:
            return self.source.digest
        version = self.source.digest if isinstance(self.source, StoredModel) else self.source
        return hashlib.sha256(f"{self.name} {version} {self.lora}".encode(errors="replace")).hexdigest()


@dataclass
class ModelRegistry:
    """The pinned models from the command line or, if there are none, all stored models. Its methods read the disk."""

    pinned_entries: list[ModelEntry] = field(default_factory=list)
    load_options: Mapping[str, Any] = field(default_factory=dict)  # keywords of `ropewalk.load`
    _descriptions: dict[str, ModelDescription] = field(default_factory=dict)  # by digest
    # Clients poll the model list, so a model that cannot be described is tried and logged only once.
    _unsupported_digests: set[str] = field(default_factory=set)

    def add_model(self, argument: str) -> None:
        """Pin the model that `argument` specifies as [NAME=]MODEL. Raise InputError if the name is in use."""
        name, model = _split_name(argument)
        source = resolve_model(model, ARCHITECTURES)
        if isinstance(source, StoredModel):
            entry = _build_stored_entry(source)
        else:
            modified_time = source.stat().st_mtime
            entry = ModelEntry(name=_get_default_name(source), source=source, lora=None, modified_time=modified_time)
        self._add_entry(replace(entry, name=name or entry.name, pinned=True))

    def add_adapter(self, argument: str, scale: float = 1.0) -> None:
        """Pin the adapter that `argument` specifies as [NAME=]ADAPTER[@MODEL]. MODEL defaults to the first model."""
        name, path = _split_name(argument)
        adapter_path, _, base_name = path.rpartition("@")
        if adapter_path and (base := self._find_pinned_entry(base_name)):
            path = adapter_path
        else:
            base = self.pinned_entries[0]
        name = name or _get_default_name(Path(path).absolute())
        self._add_entry(replace(base, name=name, lora=path, lora_scale=scale, parent=base.parent or base.name))

    def list_models(self) -> list[tuple[ModelEntry, ModelDescription]]:
        """Return each entry with its description. Unsupported models, which other programs may store, are skipped."""
        models = []
        for entry in self.pinned_entries or _build_stored_entries([*list_stored_models()]):
            try:
                if entry.digest in self._descriptions or entry.digest not in self._unsupported_digests:
                    models.append((entry, self.get_description(entry)))
            except (Error, OSError) as error:
                self._unsupported_digests.add(entry.digest)
                logger.info(f"Not listing {entry.name}: {error}")
        return models

    def find_entry(self, name: str) -> ModelEntry:
        """Return the entry for `name`. Raise ModelNotFoundError, with a suggestion, if there is none."""
        if entry := self._find_pinned_entry(name):
            return entry
        if not self.pinned_entries and (stored_model := find_stored_model(name)):
            return _build_stored_entry(stored_model)
        names = [model.name for model in self.pinned_entries or list_stored_models()]
        if self.pinned_entries:
            hint = f" This server has {', '.join(names)}."
        else:
            hint = " `ropewalk list` shows the stored models."
        raise ModelNotFoundError(f"The model {name!r} was not found.{format_name_suggestion(name, names) or hint}")

    def find_default_name(self, capability: str = "completion") -> str:
        """Return the model for a request that names none. Raise InputError unless there is exactly one candidate."""
        entries = [entry for entry in self.pinned_entries if not entry.parent]
        names = [
            entry.name
            for entry in entries
            if len(entries) == 1 or capability in self.get_description(entry).capabilities
        ]
        if len(names) != 1:
            raise InputError(f"model is required, unless the server was started with exactly one {capability} model.")
        return names[0]

    def extend_context(self, entry: ModelEntry, min_context_length: int) -> ModelEntry:
        """Return `entry`, without its Modelfile's `num_ctx` if that is what keeps it below `min_context_length`."""
        source = entry.source
        if isinstance(source, Path) or (source.preset.context_length or min_context_length) >= min_context_length:
            return entry
        options = {name: value for name, value in source.preset.options.items() if name != "num_ctx"}
        digest = hashlib.sha256(f"{source.digest} without num_ctx".encode()).hexdigest()
        extended = replace(entry, source=replace(source, preset=replace(source.preset, options=options), digest=digest))
        is_longer = self.get_description(extended).context_length > self.get_description(entry).context_length
        return extended if is_longer else entry

    def get_directories(self, entry: ModelEntry) -> list[str]:
        """Return the directories of the files of `entry`, both as they were specified and as absolute paths."""
        paths = [Path(path) for path in (entry.source, entry.lora, self.load_options.get("mmproj")) if path]
        return [
            str(directory) for path in paths for directory in (path.parent, path.absolute().parent) if directory.name
        ]

    def get_description(self, entry: ModelEntry) -> ModelDescription:
        """Return the description of `entry`, which is read from its file headers once and cached."""
        if entry.digest not in self._descriptions:
            options = {key: self.load_options.get(key) for key in ("mmproj", "quant", "ctx_size", "chat_template")}
            if entry.lora and not options["chat_template"]:
                options["chat_template"] = read_adapter_template(entry.lora)
            description = describe_model(entry.source, **options)
            _ = description.capabilities  # loads the tokenizer here, not on the event loop
            self._descriptions[entry.digest] = description
        return self._descriptions[entry.digest]

    def _find_pinned_entry(self, name: str) -> ModelEntry | None:
        normalized_name = normalize_ollama_name(name)
        aliases = {normalized_name, normalized_name.removeprefix("hf.co/")}
        return next((entry for entry in self.pinned_entries if normalize_ollama_name(entry.name) in aliases), None)

    def _add_entry(self, entry: ModelEntry) -> None:
        if self._find_pinned_entry(entry.name):
            raise InputError(f"Two models would be served as {entry.name}. Give one another name, as NAME=PATH.")
        self.pinned_entries.append(entry)


def _build_stored_entry(model: StoredModel) -> ModelEntry:
    return ModelEntry(name=model.name, source=model, lora=get_preset_adapter(model), modified_time=model.modified)


def _build_stored_entries(models: Sequence[StoredModel]) -> list[ModelEntry]:
    """Return entries for `models`. The parent of an adapter is the first model with the same file and no adapter."""
    base_names = {model.path: model.name for model in reversed(models) if not model.preset.adapters}
    entries = [_build_stored_entry(model) for model in models if len(model.preset.adapters) < 2]
    return [replace(entry, parent=base_names.get(Path(entry.source), "")) if entry.lora else entry for entry in entries]


def _split_name(argument: str) -> tuple[str | None, str]:
    """Split [NAME=]SOURCE, unless `argument` is an existing path that contains "="."""
    name, _, source = argument.partition("=")
    return (name, source) if name and source and not os.path.exists(argument) else (None, argument)


def _get_default_name(path: Path) -> str:
    return SHARD_SUFFIX.sub("", path.name).removesuffix(".gguf")
