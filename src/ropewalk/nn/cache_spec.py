"""What a layer retains between steps: keys and values for every token, or a state of fixed size."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class KVCacheSpec:
    """The shape of one token's key and value. Caches with equal specs share a page pool.

    Layers with the same `cache_index` use one cache. It is not compared, since it does not affect the shape.
    """

    head_count: int
    head_size: int
    sliding_window: int | None = None  # in tokens; None is full attention
    cache_index: int = field(default=0, compare=False)


@dataclass(frozen=True, kw_only=True)
class BlockKeySpec(KVCacheSpec):
    """The index of sparse attention: one float32 key for each block of `block_size` tokens, and no values."""

    block_size: int


@dataclass(frozen=True)
class RecurrentStateSpec:
    """The state that one op retains for a sequence, whatever its length. Its layout is up to the op."""

    name: str  # unique within a model
    float_count: int


def deduplicate_cache_specs(specs: Iterable[KVCacheSpec]) -> list[KVCacheSpec]:
    """Return one spec for each `cache_index`, in order of first use."""
    return list({spec.cache_index: spec for spec in specs}.values())


def get_pool_layer_index(specs: Iterable[KVCacheSpec], spec: KVCacheSpec) -> int:
    """Return the index of the cache `spec` among the caches in `specs` that share its page pool."""
    return [other.cache_index for other in deduplicate_cache_specs(specs) if other == spec].index(spec.cache_index)
