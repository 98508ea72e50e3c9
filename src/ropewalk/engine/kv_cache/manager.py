"""Allocation of KV pages and recurrent state to sequences."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ropewalk import nn
from ropewalk.backends.interface import PAGE_SIZE, Backend, PageShape, PoolStorage
from ropewalk.engine.kv_cache.page_pool import PageAllocator, PagePool, count_pages
from ropewalk.engine.kv_cache.prefix_cache import PageHasher, find_longest_cache_hit, get_first_visible_page
from ropewalk.engine.kv_cache.recurrent_state import (
    SNAPSHOT_STRIDE,
    SNAPSHOTS_PER_SEQUENCE,
    RecurrentStateManager,
    SnapshotHints,
    StateAllocation,
    StateStep,
    compute_state_offsets,
    hash_prefix,
)

_RETAINED_EDGE_PAGES = 16  # cached at both ends of a prompt after leaving a sliding window, since prompts diverge there


@dataclass
class PageTable:
    """A sequence's pages in one pool."""

    pages: list[int] = field(default_factory=list)
    first_page_index: int = 0  # the index of `pages[0]` in the sequence; earlier pages have left the sliding window


@dataclass
class KVAllocation:
    """A sequence's pages in all pools."""

    page_hasher: PageHasher | None  # None excludes the sequence from prefix caching
    prompt_page_count: int
    frees_outside_window: bool = True  # whether pages that leave a sliding window are released
    page_tables: list[PageTable] = field(default_factory=list)  # one per pool, or none while it is not allocated
    hashed_page_count: int = 0  # leading pages that were offered to the prefix cache
    divergence_index: int = 0  # the token index at which it diverges from all cached sequences
    snapshot_hints: SnapshotHints = field(default_factory=SnapshotHints)
    state: StateAllocation | None = None  # in a recurrent model, while it is allocated

    @property
    def is_allocated(self) -> bool:
        """Whether it lies between `attach_cached_prefix` and `free_allocation`."""
        return bool(self.page_tables or self.state)

    @property
    def holds_memory(self) -> bool:
        return any(table.pages for table in self.page_tables) or bool(self.state and self.state.slot is not None)

    def should_retain_page(self, page_index: int, window: int | None) -> bool:
        """Return whether a later prompt is likely to need this page, which has left the sliding window."""
        tail_start = self.prompt_page_count - count_pages(window or 0) - _RETAINED_EDGE_PAGES
        first_divergence_page = get_first_visible_page(self.divergence_index, window)
        is_at_divergence = first_divergence_page <= page_index <= self.divergence_index // PAGE_SIZE
        return is_at_divergence or not _RETAINED_EDGE_PAGES <= page_index < tail_start


def plan_page_storage(
    backend: Backend, spec: nn.KVCacheSpec, layer_count: int
) -> tuple[Callable[[int], PoolStorage], int]:
    """Return the function that reserves a number of pages for `layer_count` caches of `spec`, and one page's bytes."""
    if isinstance(spec, nn.BlockKeySpec):
        float_count = layer_count * PAGE_SIZE // spec.block_size * spec.head_size
        return partial(backend.reserve_slots, float_count), 4 * float_count
    shape = PageShape(layer_count=layer_count, head_count=spec.head_count, head_size=spec.head_size)
    return partial(backend.reserve_pages, shape), backend.get_page_bytes(shape)


class KVCacheManager(PageAllocator):
    """Allocates each sequence pages from one pool per KVCacheSpec, and a state slot if there are `state_specs`."""

    def __init__(
        self,
        backend: Backend,
        cache_specs: Sequence[nn.KVCacheSpec],
        context_length: int,
        max_sequences: int,
        budget_bytes: int,
        cache_size: int | None = None,
        state_specs: Sequence[nn.RecurrentStateSpec] = (),
    ) -> None:
        super().__init__(budget_bytes, cache_size)
        max_used_pages = max_sequences * (count_pages(context_length) + 1)
        self.pools: dict[nn.KVCacheSpec, PagePool] = {}
        for spec, layer_count in Counter(cache_specs).items():
            reserve, page_bytes = plan_page_storage(backend, spec, layer_count)
            self.pools[spec] = self.create_pool(reserve, page_bytes, max_used_pages, spec.sliding_window)
        max_pool_pages = max((pool.storage.count for pool in self.pools.values()), default=0)
        self.max_table_size = min(max_used_pages, max_sequences * max_pool_pages)  # page table entries in a step
        self.states: RecurrentStateManager | None = None
        if state_specs:
            float_count = compute_state_offsets(state_specs)[-1]
            max_used_slots = max_sequences + 2 * SNAPSHOTS_PER_SEQUENCE
            pool = self.create_pool(partial(backend.reserve_slots, float_count), 4 * float_count, max_used_slots)
            self.states = RecurrentStateManager(self, pool)

    def can_fit_sequence(self, token_count: int) -> bool:
        """Return whether a sequence could reach `token_count` tokens if it had the entire budget."""
        required_bytes = sum(
            (count_pages(token_count) - get_first_visible_page(token_count - 1, pool.sliding_window)) * pool.page_bytes
            for pool in self.pools.values()
        )
        return required_bytes + (self.states.pool.page_bytes if self.states else 0) <= self.budget_bytes

    def count_cached_tokens(self, allocation: KVAllocation, max_tokens: int) -> int:
        """Return the length of the cached prefix, up to `max_tokens`, without referencing its pages."""
        return self._find_cached_prefix(allocation, max_tokens)[0]

    def attach_cached_prefix(self, allocation: KVAllocation, max_tokens: int) -> int:
        """Initialize `allocation` with the pages of its cached prefix, up to `max_tokens`. Return the prefix length."""
        allocation.page_tables = [PageTable() for _ in self.pools]
        allocation.hashed_page_count = 0
        length, pool_matches = self._find_cached_prefix(allocation, max_tokens)
        match_ends = (
            page_index * PAGE_SIZE + token_count
            for matches in pool_matches
            for page_index, (token_count, _) in enumerate(matches)
            if token_count
        )
        allocation.divergence_index = max(match_ends, default=0)
        for (pool, table), matches in zip(self._get_pool_tables(allocation), pool_matches, strict=True):
            table.first_page_index = get_first_visible_page(length, _get_window(pool, allocation))
            visible_matches = matches[table.first_page_index : count_pages(length)]
            table.pages = [self.acquire_page(pool, page) for _, page in visible_matches]
        allocation.hashed_page_count = length // PAGE_SIZE
        if self.states:
            allocation.state = self.states.create_allocation(
                allocation.page_hasher, length, allocation.snapshot_hints, allocation.divergence_index
            )
        if length % PAGE_SIZE and not self._copy_last_page(allocation):
            self.free_allocation(allocation, 0)
            return self.attach_cached_prefix(allocation, length - length % PAGE_SIZE)
        return length

    def allocate_slots(self, allocation: KVAllocation, token_count: int) -> bool:
        """Extend `allocation` to `token_count` tokens in all. If memory is short, change nothing and return False."""
        page_count = count_pages(token_count)
        missing_counts = {
            pool: max(0, page_count - table.first_page_index - len(table.pages))
            for pool, table in self._get_pool_tables(allocation)
        }
        state = allocation.state
        if self.states and state and state.slot is None:
            missing_counts[self.states.pool] = 1
        if not any(missing_counts.values()):
            return True
        if (new_pages := self.allocate_pages(missing_counts)) is None:
            return False
        if state and state.slot is None:
            [state.slot] = new_pages.pop()
        for table, pages in zip(allocation.page_tables, new_pages, strict=True):
            table.pages += pages
        return True

    def plan_state_step(self, allocation: KVAllocation, start: int, stop: int) -> StateStep | None:
        """Return how a step that computes the tokens [start, stop), and possibly drafts, uses the recurrent state.

        `commit_tokens` must follow the step, or else the state is lost.
        """
        if not self.states or not allocation.state:
            return None
        return self.states.plan_step(allocation.state, allocation.page_hasher, start, stop)

    def commit_tokens(self, allocation: KVAllocation, token_count: int) -> None:
        """Record that `token_count` tokens are computed: cache the full pages, and release those outside a window."""
        self._cache_pages(allocation, token_count, token_count // PAGE_SIZE)
        if self.states and allocation.state:
            self.states.commit_step(allocation.state, allocation.page_hasher, token_count)
        if not allocation.frees_outside_window:
            return
        for pool, table in self._get_pool_tables(allocation):
            while table.pages and table.first_page_index < get_first_visible_page(token_count, pool.sliding_window):
                retain = allocation.should_retain_page(table.first_page_index, pool.sliding_window)
                self.release_page(pool, table.pages.pop(0), retain)
                table.first_page_index += 1

    def free_allocation(self, allocation: KVAllocation, token_count: int) -> None:
        """Release all pages of `allocation`, leaving its first `token_count` tokens in the prefix cache."""
        self._cache_pages(allocation, token_count, count_pages(token_count))
        entries = [
            (page_index, pool, page)
            for pool, table in self._get_pool_tables(allocation)
            for page_index, page in enumerate(table.pages, table.first_page_index)
        ]
        state = allocation.state
        snapshot_count = SNAPSHOTS_PER_SEQUENCE + token_count // SNAPSHOT_STRIDE
        snapshot_bytes = snapshot_count * self.states.pool.page_bytes if self.states else 0
        self.grow_cache_size(snapshot_bytes + sum(pool.page_bytes for _, pool, _ in entries))
        if self.states and state:
            self.states.free_allocation(state, allocation.page_hasher, token_count)
        # Later pages are evicted first, because they are useless without the earlier ones.
        for _, pool, page in sorted(entries, key=lambda entry: -entry[0]):
            self.release_page(pool, page)
        if state and state.turn_start and allocation.page_hasher:
            for pool in self.pools.values():  # an isolated prompt's last page is not replaced by this sequence's
                self.refresh_page(pool, hash_prefix(allocation.page_hasher, state.turn_start))
        allocation.page_tables = []
        allocation.state = None

    def fork_allocation(self, parent: KVAllocation, shared_page_count: int, token_count: int) -> KVAllocation:
        """Return an uncached allocation, to be extended to `token_count`, that shares the first pages of `parent`."""
        child = KVAllocation(page_hasher=None, prompt_page_count=0, frees_outside_window=parent.frees_outside_window)
        for pool, table in self._get_pool_tables(parent):
            first_page_index = get_first_visible_page(token_count, _get_window(pool, parent))
            pages = [
                self.acquire_page(pool, table.pages[page_index - table.first_page_index])
                for page_index in range(first_page_index, shared_page_count)
            ]
            child.page_tables.append(PageTable(pages, first_page_index))
        return child

    def _get_pool_tables(self, allocation: KVAllocation) -> list[tuple[PagePool, PageTable]]:
        return list(zip(self.pools.values(), allocation.page_tables, strict=False))

    def _find_cached_prefix(self, allocation: KVAllocation, max_tokens: int) -> tuple[int, list[list[tuple[int, int]]]]:
        """Return the reusable prefix length, and the best (token count, page) match for each pool and page index."""
        hasher = allocation.page_hasher
        hashes = [hasher.hash_page(index, max_tokens) for index in range(count_pages(max_tokens))] if hasher else []
        pools = self.pools.values()
        pool_matches = [[pool.prefix_cache.find_best_match(page_hash) for page_hash in hashes] for pool in pools]
        windows = [_get_window(pool, allocation) for pool in pools]

        def find_kv_hit(max_length: int) -> int:
            page_limits = range(max_length, 0, -PAGE_SIZE)
            match_counts = [
                [min(token_count, limit) for (token_count, _), limit in zip(matches, page_limits, strict=False)]
                for matches in pool_matches
            ]
            return find_longest_cache_hit(match_counts, windows) if pools else max_length

        length = find_kv_hit(max_tokens) if hasher else 0
        while hasher and self.states and (snapshot_length := self.states.find_snapshot_length(hasher, length)) < length:
            length = find_kv_hit(snapshot_length)
        return length, pool_matches

    def _copy_last_page(self, allocation: KVAllocation) -> bool:
        """Copy the partially matched last page, since shared pages are immutable. Return False if memory is short."""
        copies = self.allocate_pages(
            {pool: int(bool(table.pages)) for pool, table in self._get_pool_tables(allocation)}
        )
        if copies is None:
            return False
        for (pool, table), pages in zip(self._get_pool_tables(allocation), copies, strict=True):
            for page in pages:
                pool.storage.copy_page(table.pages[-1], page)
                self.release_page(pool, table.pages[-1])
                table.pages[-1] = page
        return True

    def _cache_pages(self, allocation: KVAllocation, token_count: int, page_count: int) -> None:
        """Add the first `page_count` pages to the prefix cache."""
        if allocation.page_hasher is None:
            return
        for page_index in range(allocation.hashed_page_count, page_count):
            page_hash = allocation.page_hasher.hash_page(page_index, token_count)
            allocation.hashed_page_count = page_index + 1
            for pool, table in self._get_pool_tables(allocation):
                if page_index < table.first_page_index:
                    continue
                self.cache_page(pool, page_hash, table.pages[page_index - table.first_page_index])


def _get_window(pool: PagePool, allocation: KVAllocation) -> int | None:
    """Return the window outside which `allocation` needs no pages of `pool`, or None if it needs them all."""
    return pool.sliding_window if allocation.frees_outside_window else None
