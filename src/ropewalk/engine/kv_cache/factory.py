"""Creates the KV cache of a model within the memory that its weights leave."""

from ropewalk.backends import get_free_address_space
from ropewalk.backends.interface import Backend
from ropewalk.engine.kv_cache.manager import KVCacheManager
from ropewalk.engine.model_runner import MAX_LOGIT_ROWS
from ropewalk.models import Network

_KV_CACHE_FRACTION = 0.85  # of the memory that is available after the weights


def create_kv_cache(
    backend: Backend, network: Network, context_length: int, available_bytes: int, cache_size: int | None
) -> KVCacheManager:
    """Return the cache for sequences of up to `context_length` tokens. `cache_size` bounds the prefix cache."""
    # Each pool reserves address space for the whole budget. One more share is left for the heap.
    address_space_share = get_free_address_space() // (len(set(network.cache_specs)) + bool(network.state_specs) + 1)
    return KVCacheManager(
        backend,
        network.cache_specs,
        context_length,
        max_sequences=MAX_LOGIT_ROWS,
        budget_bytes=min(int(available_bytes * _KV_CACHE_FRACTION), address_space_share),
        cache_size=cache_size,
        state_specs=network.state_specs,
    )
