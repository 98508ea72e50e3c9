"""Context shift: retain a sequence's prefix, drop its middle, and move the remainder down in the KV cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.backends.interface import INDEX_DTYPE, PAGE_SIZE
from ropewalk.engine.kv_cache.manager import KVAllocation, KVCacheManager
from ropewalk.engine.multimodal import Prompt
from ropewalk.errors import ContextLengthError
from ropewalk.integer_math import ceil_div

_PREFIX_DIVISOR = 4  # the retained prefix is at most context_length // _PREFIX_DIVISOR tokens


def get_retained_prefix_length(prompt: Prompt, context_length: int) -> int:
    """Return the number of leading tokens that a context shift never drops."""
    return prompt.find_boundary_before(min(len(prompt.tokens), context_length // _PREFIX_DIVISOR))


def truncate_prompt(prompt: Prompt, context_length: int) -> Prompt:
    """Return `prompt`, without its middle if it exceeds `context_length`.

    Tokens are dropped in large fixed strides, so that a chat's next turn still hits the prefix cache. Raises
    ContextLengthError if the last image cannot fit.
    """
    excess = len(prompt.tokens) - context_length
    if excess <= 0:
        return prompt
    prefix_length = get_retained_prefix_length(prompt, context_length)
    stride = max(1, (context_length - prefix_length) // 2)
    stop = prompt.find_boundary_after(prefix_length + ceil_div(excess, stride) * stride)
    if prompt.placeholders and prefix_length < prompt.placeholders[-1].stop == stop:
        image_token_count = len(prompt.placeholders[-1].token_indices)
        if image_token_count > context_length - prefix_length:
            raise ContextLengthError(
                f"An image has {image_token_count} tokens, too many for a context length of {context_length}."
            )
    return prompt.drop_range(prefix_length, stop)


class ContextShifter:
    """Copies keys and values between two allocations, re-rotating the keys with each layer's RoPE."""

    def __init__(self, backend: T.Backend, layers: Sequence[nn.Attention], kv_cache: KVCacheManager) -> None:
        self._backend = backend
        self._kv_cache = kv_cache
        writers = {layer.cache_spec.cache_index: layer for layer in layers if layer.k}.values()
        self._ropes = {spec: [layer.rope for layer in writers if layer.cache_spec == spec] for spec in kv_cache.pools}

    def copy_shifted_kv(
        self,
        source: KVAllocation,
        target: KVAllocation,
        *,
        prefix_length: int,
        token_count: int,
        index_shift: int,
        position_shift: int,
    ) -> None:
        """Fill `target` up to `token_count` tokens.

        From index `prefix_length` on, a token's index in `source` is `index_shift` higher, and its rotary position
        there is `position_shift` higher.
        """
        tables = zip(self._programs, source.page_tables, target.page_tables, strict=True)
        for program, source_table, target_table in tables:
            page_table = np.array(source_table.pages + target_table.pages, INDEX_DTYPE)
            source_offset = -source_table.first_page_index
            target_offset = len(source_table.pages) - target_table.first_page_index
            first_page_index = max(target_table.first_page_index, prefix_length // PAGE_SIZE)
            for start in range(first_page_index * PAGE_SIZE, token_count, PAGE_SIZE):
                indices = np.arange(start, min(start + PAGE_SIZE, token_count))
                is_shifted = indices >= prefix_length
                # Tokens before the source's first page are outside the window, so their values do not matter.
                source_indices = np.maximum(
                    indices + is_shifted * index_shift, source_table.first_page_index * PAGE_SIZE
                )
                source_slots = np.full_like(indices, source_offset), source_indices
                target_slots = np.full_like(indices, target_offset), indices
                inputs = is_shifted * -position_shift, *source_slots, *target_slots
                program(page_table, *(values.astype(INDEX_DTYPE) for values in inputs))

    @cached_property
    def _programs(self) -> list[T.Program]:
        """One program per pool, which copies up to a page of tokens in all of its layers."""
        programs = []
        for spec, pool in self._kv_cache.pools.items():
            token_dim = T.SymbolicDim("tokens", PAGE_SIZE)
            pages = T.wrap_storage(pool.storage)
            page_table = T.placeholder((T.SymbolicDim("pages", 2 * self._kv_cache.max_table_size),), INDEX_DTYPE)
            rotations, *slot_inputs = (T.placeholder((token_dim,), INDEX_DTYPE) for _ in range(5))
            source_slots = T.SlotMapping(*slot_inputs[:2])
            target_slots = T.SlotMapping(*slot_inputs[2:])
            stores = []
            for layer, rope in enumerate(self._ropes[spec]):
                keys, values = T.load_kv(pages, page_table, source_slots, layer)
                if rope:  # the cached keys are already scaled by the RoPE's magnitude
                    unit_rope = replace(rope, attention_factor=rope.attention_factor / rope.magnitude)
                    keys = T.rope(keys, rotations, unit_rope)
                stores.append(T.store_kv(keys, values, pages, page_table, target_slots, layer))
            programs.append(T.Program(self._backend, [page_table, rotations, *slot_inputs], stores))
        return programs
