"""Pools of pages, and their shared memory budget.

A page is in use (referenced by a sequence), evictable (unreferenced, but retained by the prefix cache) or free.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping

from ropewalk.backends.interface import PAGE_SIZE, PoolStorage
from ropewalk.engine.kv_cache.prefix_cache import PageHash, PrefixCache
from ropewalk.integer_math import ceil_div

# Without `cache_size`, evictable pages may take this many bytes, or this many times the longest sequence so far.
_DEFAULT_CACHE_BYTES = 512 << 20
_DEFAULT_CACHED_SEQUENCES = 2
_MAX_FREE_BYTES = 256 << 20  # of free pages that stay committed while the engine is idle


def count_pages(token_count: int) -> int:
    """Return the number of pages that `token_count` tokens occupy."""
    return ceil_div(token_count, PAGE_SIZE)


class PagePool:
    """Pages of `page_bytes` each: those of all layers that have the same cache spec, or slots of recurrent state."""

    def __init__(self, storage: PoolStorage, page_bytes: int, sliding_window: int | None = None) -> None:
        self.storage = storage
        self.page_bytes = page_bytes
        self.sliding_window = sliding_window
        self.committed_page_count = 0  # pages backed by memory: in use, evictable or free
        self.ref_counts: Counter[int] = Counter()
        self.prefix_cache = PrefixCache()
        self.free_pages: list[int] = []
        self._decommitted_pages: list[int] = []

    def commit_free_pages(self, count: int) -> None:
        """Commit pages until `count` are free. Raises OutOfMemoryError if the device has no memory left."""
        while len(self.free_pages) < count:
            page = self._decommitted_pages[-1] if self._decommitted_pages else self.committed_page_count
            self.storage.commit_page(page)
            del self._decommitted_pages[-1:]
            self.committed_page_count += 1
            self.free_pages.insert(0, page)

    def allocate_page(self) -> int:
        """Return a free page, with a reference count of 1."""
        page = self.free_pages.pop()
        self.ref_counts[page] = 1
        return page

    def decommit_free_pages(self) -> None:
        """Return the memory of all free pages to the operating system."""
        for page in self.free_pages:
            self.storage.discard_page(page)
        self.committed_page_count -= len(self.free_pages)
        self._decommitted_pages += self.free_pages
        self.free_pages = []

    def free_all_pages(self) -> None:
        """Mark every committed page as free, and empty the prefix cache."""
        self.ref_counts = Counter()
        self.prefix_cache = PrefixCache()
        all_pages = range(self.committed_page_count + len(self._decommitted_pages))
        self.free_pages = sorted(set(all_pages) - set(self._decommitted_pages))


class PageAllocator:
    """Allocates pages from several pools, and evicts cached ones in LRU order.

    `budget_bytes` limits all pools together, and `cache_size` their evictable pages. 0 disables prefix caching.
    """

    def __init__(self, budget_bytes: int, cache_size: int | None) -> None:
        self.budget_bytes = budget_bytes
        self.enable_prefix_caching = cache_size != 0
        self.evictable_bytes = 0
        self._is_cache_size_adaptive = cache_size is None
        self._max_evictable_bytes = _DEFAULT_CACHE_BYTES if cache_size is None else cache_size
        self._all_pools: list[PagePool] = []
        self._evictable_pages: OrderedDict[tuple[PagePool, int], None] = OrderedDict()  # least recently used first

    @property
    def used_page_count(self) -> int:
        """The number of pages that sequences reference, over all pools."""
        return sum(len(pool.ref_counts) for pool in self._all_pools)

    def create_pool(
        self, reserve: Callable[[int], PoolStorage], page_bytes: int, max_used_pages: int, window: int | None = None
    ) -> PagePool:
        """Add a pool whose storage is `reserve(page_count)`, for `max_used_pages` in use and a full prefix cache."""
        page_count = min(max_used_pages + self._max_evictable_bytes // page_bytes, self.budget_bytes // page_bytes)
        self._all_pools.append(PagePool(reserve(max(1, page_count)), page_bytes, window))
        return self._all_pools[-1]

    def grow_cache_size(self, sequence_bytes: int) -> None:
        """Unless `cache_size` was given, let the prefix cache hold a few sequences of `sequence_bytes`."""
        if self._is_cache_size_adaptive:
            self._max_evictable_bytes = max(self._max_evictable_bytes, _DEFAULT_CACHED_SEQUENCES * sequence_bytes)

    def cache_page(self, pool: PagePool, page_hash: PageHash, page: int) -> None:
        """Add `page` to the prefix cache, and evict the pages that it makes redundant."""
        for redundant_page in pool.prefix_cache.add_page(page_hash, page):
            if (pool, redundant_page) in self._evictable_pages:
                self._evict_page(pool, redundant_page)

    def trim_free_pages(self) -> None:
        """Decommit the free pages if they exceed _MAX_FREE_BYTES. The engine calls this when it becomes idle."""
        if sum(len(pool.free_pages) * pool.page_bytes for pool in self._all_pools) > _MAX_FREE_BYTES:
            self._decommit_free_pages()

    def free_all_pages(self) -> None:
        """Discard all allocations and cached prefixes."""
        self._evictable_pages = OrderedDict()
        self.evictable_bytes = 0
        for pool in self._all_pools:
            pool.free_all_pages()

    def allocate_pages(self, requested: Mapping[PagePool, int]) -> list[list[int]] | None:
        """Return the `requested` new pages of each pool, evicting cached ones as needed, or None if they do not fit."""
        used_counts = {pool: len(pool.ref_counts) + requested.get(pool, 0) for pool in self._all_pools}
        used_bytes = sum(count * pool.page_bytes for pool, count in used_counts.items())
        if used_bytes > self.budget_bytes or any(count > pool.storage.count for pool, count in used_counts.items()):
            return None
        self._evict_to_size(self.budget_bytes - used_bytes)
        for pool, count in requested.items():
            while pool.committed_page_count - len(pool.free_pages) + count > pool.storage.count:
                self._evict_page(*next(entry for entry in self._evictable_pages if entry[0] is pool))
            pool.commit_free_pages(count)  # before any page is referenced, so that a failure leaks none
        pages = [[pool.allocate_page() for _ in range(count)] for pool, count in requested.items()]
        if sum(pool.committed_page_count * pool.page_bytes for pool in self._all_pools) > self.budget_bytes:
            self._decommit_free_pages()  # the memory of one pool's free pages is needed by another pool
        return pages

    def acquire_page(self, pool: PagePool, page: int) -> int:
        """Add a reference to `page`, which is in use or evictable, and return it."""
        if not pool.ref_counts[page]:
            del self._evictable_pages[pool, page]
            self.evictable_bytes -= pool.page_bytes
        pool.ref_counts[page] += 1
        return page

    def release_page(self, pool: PagePool, page: int, retain: bool = True) -> None:
        """Drop a reference to `page`. If none remains, it stays in the prefix cache if `retain` allows."""
        pool.ref_counts[page] -= 1
        if pool.ref_counts[page]:
            return
        del pool.ref_counts[page]
        self._evictable_pages[pool, page] = None
        self.evictable_bytes += pool.page_bytes
        if not retain or page not in pool.prefix_cache:
            self._evict_page(pool, page)
        self._evict_to_size(self._max_evictable_bytes)

    def refresh_page(self, pool: PagePool, page_hash: PageHash) -> None:
        """Mark the cached page that best matches `page_hash` as the most recently used."""
        token_count, page = pool.prefix_cache.find_best_match(page_hash)
        if token_count and (pool, page) in self._evictable_pages:
            self._evictable_pages.move_to_end((pool, page))

    def _evict_to_size(self, max_bytes: int) -> None:
        while self.evictable_bytes > max_bytes:
            self._evict_page(*next(iter(self._evictable_pages)))

    def _evict_page(self, pool: PagePool, page: int) -> None:
        del self._evictable_pages[pool, page]
        self.evictable_bytes -= pool.page_bytes
        if page in pool.prefix_cache:
            pool.prefix_cache.remove_page(page)
        pool.free_pages.append(page)

    def _decommit_free_pages(self) -> None:
        for pool in self._all_pools:
            pool.decommit_free_pages()
