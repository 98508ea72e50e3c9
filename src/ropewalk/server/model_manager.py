"""Loads models on demand, and evicts them when they are idle or memory is low."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from ropewalk.engine.loader import apply_preset, load
from ropewalk.engine.model import Model
from ropewalk.errors import Error
from ropewalk.formats.stores.stored_model import StoredModel
from ropewalk.server.model_registry import ModelEntry, ModelRegistry
from ropewalk.tasks.describe import get_available_memory

_LOW_MEMORY_BYTES = 256 << 20  # with less available memory, idle models are evicted before they expire
_KV_CACHE_HEADROOM_BYTES = 512 << 20  # to free before a load, beyond the size of the weights
_EVICTION_INTERVAL_SECONDS = 1.0

logger = logging.getLogger("ropewalk.server")


@dataclass(eq=False)
class LoadedModel:
    """A registry entry in memory. `model` is `base_model` with the entry's adapter and preset applied."""

    entry: ModelEntry
    base_model: Model
    model: Model
    keep_alive: float
    ref_count: int = 0
    last_used_time: float = field(default_factory=time.time)

    @property
    def expiry_time(self) -> float:
        """The Unix time at which it is unloaded, unless another request arrives."""
        return (time.time() if self.ref_count else self.last_used_time) + self.keep_alive


class ModelManager:
    """Owns the loaded models. Call it only from the event loop's thread."""

    def __init__(self, registry: ModelRegistry, default_keep_alive: float) -> None:
        self._registry = registry
        self._default_keep_alive = default_keep_alive
        self.loaded_models: dict[str, LoadedModel] = {}  # by digest
        self._load_lock = asyncio.Lock()  # loads are serialized, since each measures the available memory
        self._closed = False

    @property
    def base_models(self) -> set[Model]:
        """The distinct base models in memory."""
        return {loaded.base_model for loaded in self.loaded_models.values()}

    @asynccontextmanager
    async def acquire_model(self, entry: ModelEntry, keep_alive: float | None = None) -> AsyncIterator[Model]:
        """Load `entry` if necessary, and protect it from eviction until the context exits.

        As in Ollama, `keep_alive` (seconds) applies until another value is passed or the model is unloaded.
        """
        while not (loaded := self.loaded_models.get(entry.digest)):
            await asyncio.shield(self._load_entry(entry))  # the loading thread cannot be cancelled
        loaded.ref_count += 1
        if keep_alive is not None:
            loaded.keep_alive = keep_alive
        try:
            yield loaded.model
        finally:
            loaded.ref_count -= 1
            loaded.last_used_time = time.time()
            if not loaded.ref_count and not loaded.keep_alive:
                await self._unload_model(loaded)

    async def unload_when_idle(self, entry: ModelEntry) -> None:
        """Unload every model with the name of `entry` as soon as no request uses it."""
        for loaded in [loaded for loaded in self.loaded_models.values() if loaded.entry.name == entry.name]:
            loaded.keep_alive = 0
            if not loaded.ref_count:
                await self._unload_model(loaded)

    async def evict_idle_models(self) -> None:
        """Until cancelled, periodically unload expired models, and one unpinned idle model if memory is low."""
        while True:
            await asyncio.sleep(_EVICTION_INTERVAL_SECONDS)
            while expired := [loaded for loaded in self._get_idle_models() if loaded.expiry_time <= time.time()]:
                await self._unload_model(expired[0])
            unpinned = [loaded for loaded in self._get_idle_models() if not loaded.entry.pinned]
            if unpinned and get_available_memory() < _LOW_MEMORY_BYTES:
                await self._unload_model(unpinned[0])

    async def close(self) -> None:
        """Unload all models. Running requests end with an error."""
        self._closed = True
        while self.loaded_models:
            await self._unload_model(next(iter(self.loaded_models.values())))

    def _get_idle_models(self) -> list[LoadedModel]:
        """Return the unused models in eviction order: unpinned first, then least recently used."""
        idle_models = [loaded for loaded in self.loaded_models.values() if not loaded.ref_count]
        return sorted(idle_models, key=lambda loaded: (loaded.entry.pinned, loaded.last_used_time))

    def _find_shared_base(self, entry: ModelEntry) -> LoadedModel | None:
        matches = (loaded for loaded in self.loaded_models.values() if loaded.entry.weights_key == entry.weights_key)
        return next(matches, None)

    async def _load_entry(self, entry: ModelEntry) -> None:
        async with self._load_lock:
            self._check_open()
            if entry.digest in self.loaded_models:
                return
            start_time = time.perf_counter()
            for loaded in self._get_idle_models():  # an older version, or one with another context length
                if loaded.entry.name == entry.name and not loaded.ref_count:
                    await self._unload_model(loaded)
            if shared := self._find_shared_base(entry):
                shared.ref_count += 1
                try:
                    base_model, model = await asyncio.to_thread(self._open_model, entry, shared.base_model)
                finally:
                    shared.ref_count -= 1
            else:
                description = await asyncio.to_thread(self._registry.get_description, entry)
                required_bytes = description.weight_bytes + _KV_CACHE_HEADROOM_BYTES
                while get_available_memory() < required_bytes and (idle_models := self._get_idle_models()):
                    await self._unload_model(idle_models[0])
                base_model, model = await asyncio.to_thread(self._open_model, entry, None)
            self.loaded_models[entry.digest] = LoadedModel(
                entry=entry,
                base_model=base_model,
                model=model,
                keep_alive=math.inf if entry.pinned else self._default_keep_alive,
            )
            logger.info(f"Loaded {entry.name} in {time.perf_counter() - start_time:.1f}s")

    def _check_open(self) -> None:
        if self._closed:
            raise Error("The server is stopping.")

    def _open_model(self, entry: ModelEntry, base_model: Model | None) -> tuple[Model, Model]:
        """Return the base model, loading it if `base_model` is None, and the model to serve. Runs on a worker."""
        stored_model = entry.source if isinstance(entry.source, StoredModel) else None
        if base_model is None:
            source = stored_model.strip_preset() if stored_model else entry.source
            # The progress callback aborts the load at shutdown.
            base_model = load(source, **self._registry.load_options, progress=lambda *_: self._check_open())
            base_model.isolate_prompts()
        model = base_model.with_adapter(entry.lora, entry.lora_scale) if entry.lora else base_model
        return base_model, apply_preset(model, stored_model) if stored_model else model

    async def _unload_model(self, loaded: LoadedModel) -> None:
        if self.loaded_models.pop(loaded.entry.digest, None):
            logger.info(f"Unloaded {loaded.entry.name}")
            if loaded.base_model not in self.base_models:
                await asyncio.to_thread(loaded.base_model.close)
