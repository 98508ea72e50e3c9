"""Allocation of recurrent state: one slot for each sequence, and snapshots for prefix caching.

Recurrent state cannot be truncated, so a prompt resumes only where a snapshot was taken. Snapshots are pages of a pool
like any other, and share the KV cache's budget and its eviction order.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from ropewalk.backends.interface import PAGE_SIZE
from ropewalk.backends.recurrent_state import align_state_size
from ropewalk.engine.kv_cache.page_pool import PageAllocator, PagePool, count_pages
from ropewalk.engine.kv_cache.prefix_cache import PageHash, PageHasher
from ropewalk.nn.cache_spec import RecurrentStateSpec

SNAPSHOT_STRIDE = 32 * PAGE_SIZE  # at this interval, snapshots take about half as much memory as the keys and values
SNAPSHOTS_PER_SEQUENCE = 4  # besides those: where its turn and its last message start, and its prompt and reply end
_MIN_SNAPSHOT_GAIN = 64  # tokens that an optional snapshot must be ahead of the cache hit
_MIN_SNAPSHOT_LENGTH = 8  # fewer tokens are not worth a slot
_MAX_GENERATION_PROMPT_TOKENS = 16


class SnapshotHints(NamedTuple):
    """The token indices at which later prompts are likely to diverge from a prompt."""

    prompt_end: int = 0  # before the generation prompt, which a template may render differently in the next turn
    last_message_start: int = 0  # such as the end of a system prompt
    continues_turn: bool = False  # whether the last message is a tool's result


def find_snapshot_hints(tokens: Sequence[int], end_ids: Collection[int], continues_turn: bool) -> SnapshotHints:
    """Return the hints for the prompt `tokens`, in which each message ends with one of `end_ids`."""
    last_index = len(tokens) - 1  # a retry must compute this token, for its logits
    message_ends = (index for index in range(last_index, 0, -1) if tokens[index - 1] in end_ids)
    last_end = next(message_ends, 0)
    if last_end and len(tokens) - last_end <= _MAX_GENERATION_PROMPT_TOKENS:
        return SnapshotHints(last_end, next(message_ends, 0), continues_turn)
    return SnapshotHints(last_index, last_end, continues_turn)


def compute_state_offsets(specs: Sequence[RecurrentStateSpec]) -> list[int]:
    """Return the offset of each spec's region within a slot, and then the slot's size, in floats."""
    return list(accumulate((align_state_size(spec.float_count) for spec in specs), initial=0))


class StateStep(NamedTuple):
    """How a step uses one sequence's state."""

    slot: int
    replay_count: int  # see SequenceField
    committed_length: int  # tokens that the state covers afterwards, without drafts
    snapshot_slots: dict[int, int]  # by the number of tokens that the snapshot covers


@dataclass
class StateAllocation:
    """A sequence's recurrent state."""

    slot: int | None = None  # None until memory is allocated
    replay_count: int = -1  # accepted drafts that are still in the slot's log; -1 while the state is zero
    pending_step: StateStep | None = None  # until it is committed, the contents of `slot` are undefined
    snapshot_lengths: list[int] = field(default_factory=list)  # where snapshots are due, besides the stride
    # The end of the last prompt whose final message was the user's. Templates drop the reasoning of all the tool calls
    # that follow it once the user writes again, so the next turn resumes here.
    turn_start: int = 0


class _Snapshot(NamedTuple):
    replay_count: int
    turn_start: int


def hash_prefix(hasher: PageHasher, length: int) -> PageHash:
    """Return the key of the page with the last of `length` tokens, as a sequence of only those tokens would have it."""
    page_hash = hasher.hash_page((length - 1) // PAGE_SIZE, length)
    return page_hash._replace(sequence_bytes=page_hash.token_bytes, required_bytes=page_hash.token_bytes)


class RecurrentStateManager:
    """Owns the lookup, allocation and rollback of the slots in `pool`. A `hasher` of None disables snapshots."""

    def __init__(self, allocator: PageAllocator, pool: PagePool) -> None:
        self.pool = pool
        self._allocator = allocator
        self._snapshots: dict[int, _Snapshot] = {}  # by slot; valid while the slot is in the prefix cache

    def find_snapshot_length(self, hasher: PageHasher, max_length: int) -> int:
        """Return the most tokens, up to `max_length`, that a snapshot of the sequence covers."""
        for page_index in reversed(range(count_pages(max_length))):
            start = page_index * PAGE_SIZE
            page_hash = hash_prefix(hasher, min(max_length, start + PAGE_SIZE))
            if token_count := self.pool.prefix_cache.find_best_match(page_hash)[0]:
                return start + token_count
        return 0

    def create_allocation(
        self, hasher: PageHasher | None, length: int, hints: SnapshotHints, divergence_index: int
    ) -> StateAllocation:
        """Return the state of a sequence that resumes after `length` tokens, which is 0 or has a snapshot."""
        optional_lengths = [
            index
            for index in (hints.last_message_start, divergence_index)
            if length + _MIN_SNAPSHOT_GAIN <= index < hints.prompt_end
        ]
        state = StateAllocation(snapshot_lengths=[*optional_lengths, hints.prompt_end], turn_start=hints.prompt_end)
        if not hasher or not length:
            return state
        _, snapshot_slot = self.pool.prefix_cache.find_best_match(hash_prefix(hasher, length))
        self._allocator.acquire_page(self.pool, snapshot_slot)
        snapshot = self._snapshots[snapshot_slot]
        state.replay_count = snapshot.replay_count
        if hints.continues_turn and snapshot.turn_start <= length:
            state.turn_start = snapshot.turn_start
        if copies := self._allocator.allocate_pages({self.pool: 1}):
            [[state.slot]] = copies
            self.pool.storage.copy_page(snapshot_slot, state.slot)
            self._allocator.release_page(self.pool, snapshot_slot)
        else:  # without memory for a copy, the sequence takes over the snapshot
            self.pool.prefix_cache.remove_page(snapshot_slot)
            state.slot = snapshot_slot
        return state

    def plan_step(self, state: StateAllocation, hasher: PageHasher | None, start: int, stop: int) -> StateStep:
        """Return the step that commits the tokens [start, stop), with the snapshots that memory allows."""
        assert state.slot is not None
        snapshot_slots: dict[int, int] = {}
        if hasher:
            for length in sorted({*state.snapshot_lengths, stop // SNAPSHOT_STRIDE * SNAPSHOT_STRIDE}):
                if max(start + 1, _MIN_SNAPSHOT_LENGTH) <= length <= stop and (
                    slots := self._allocator.allocate_pages({self.pool: 1})
                ):
                    snapshot_slots[length] = slots[0][0]
        state.pending_step = StateStep(state.slot, state.replay_count, stop, snapshot_slots)
        return state.pending_step

    def commit_step(self, state: StateAllocation, hasher: PageHasher | None, token_count: int) -> None:
        """Record that the pending step has run, and that `token_count` tokens are valid, accepted drafts included."""
        step = state.pending_step
        assert step
        state.pending_step = None
        state.replay_count = token_count - step.committed_length
        for length, slot in step.snapshot_slots.items():
            self._publish_snapshot(hasher, length, slot, _Snapshot(0, state.turn_start))

    def free_allocation(self, state: StateAllocation, hasher: PageHasher | None, token_count: int) -> None:
        """Release the slots of `state`. The state after `token_count` tokens becomes a snapshot if it is defined."""
        if hasher:
            for length in state.snapshot_lengths:
                self._refresh_snapshot(hasher, length)
        if state.pending_step:
            for slot in (state.pending_step.slot, *state.pending_step.snapshot_slots.values()):
                self._allocator.release_page(self.pool, slot)
        elif state.slot is not None:
            self._publish_snapshot(hasher, token_count, state.slot, _Snapshot(state.replay_count, state.turn_start))
        if hasher:
            self._refresh_snapshot(hasher, state.turn_start)

    def _publish_snapshot(self, hasher: PageHasher | None, length: int, slot: int, snapshot: _Snapshot) -> None:
        if hasher and length >= _MIN_SNAPSHOT_LENGTH:
            self._snapshots[slot] = snapshot
            self._allocator.cache_page(self.pool, hash_prefix(hasher, length), slot)
        self._allocator.release_page(self.pool, slot)

    def _refresh_snapshot(self, hasher: PageHasher, length: int) -> None:
        if length:
            self._allocator.refresh_page(self.pool, hash_prefix(hasher, length))
