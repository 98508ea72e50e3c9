"""Continuous batching: selects each step's decode tokens and prefill chunks, and preempts when KV pages run out.

The scheduler handles only tokens and pages, never a tensor.
"""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ropewalk.backends.interface import PAGE_SIZE
from ropewalk.backends.recurrent_state import MAX_LOGGED_TOKENS
from ropewalk.engine.kv_cache.context_shift import ContextShifter, get_retained_prefix_length
from ropewalk.engine.kv_cache.manager import KVAllocation, KVCacheManager
from ropewalk.engine.kv_cache.page_pool import count_pages
from ropewalk.engine.kv_cache.prefix_cache import PageHasher
from ropewalk.engine.kv_cache.recurrent_state import SnapshotHints, find_snapshot_hints
from ropewalk.engine.model_runner import MAX_BATCHED_TOKENS, MAX_LOGIT_ROWS, MultimodalInputs, Runner, ScheduledChunk
from ropewalk.engine.request import Request
from ropewalk.errors import OutOfMemoryError
from ropewalk.nn.lookup_table import MAX_HISTORY_LENGTH

_MIXED_STEP_TOKENS = 64  # the budget of a step that delays decode requests: one matmul tile, so no less efficient
_MAX_SPECULATIVE_ROWS = 16  # a step with this many rows is compute-bound, so more draft tokens are not cheap


@dataclass
class SchedulerStats:
    """Totals since the scheduler was created."""

    step_count: int = 0  # calls of `schedule_step`, including those that returned an empty batch
    preemption_count: int = 0


@dataclass
class _RunnerHistory:
    last_scheduled_step: int = 0
    step_count: int = 0


class Scheduler:
    """Builds the batch of each step, within the token budget and the memory of `kv_cache`.

    `end_ids` are the tokens that end a chat message. They guide the snapshots of recurrent state.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        context_shifter: ContextShifter,
        context_length: int,
        end_ids: Collection[int] = (),
    ) -> None:
        self.kv_cache = kv_cache
        self.stats = SchedulerStats()
        self._context_shifter = context_shifter
        self._context_length = context_length
        self._end_ids = end_ids
        self._histories: weakref.WeakKeyDictionary[Runner, _RunnerHistory] = weakref.WeakKeyDictionary()
        # The state of the step that is being scheduled:
        self._arrival_ranks: dict[Request, int] = {}  # 0 is the oldest request
        self._blocked_rank = 0  # of the oldest request that waits for pages; no newer request may start
        self._batch: dict[Request, ScheduledChunk] = {}

    def schedule_step(self, requests: Sequence[Request]) -> dict[Request, ScheduledChunk]:
        """Return the next step's chunk for each scheduled request, with pages allocated. `requests` are oldest first.

        A step uses one runner (one adapter): the least recently scheduled one that has work.
        """
        self.stats.step_count += 1
        self._arrival_ranks = {request: rank for rank, request in enumerate(requests)}
        self._blocked_rank = len(requests)
        self._batch = {}
        for request in requests:
            if (
                state := request.allocation.state
            ) and state.pending_step:  # a cancelled step has overwritten part of it
                self._preempt_request(request)
        runnable = [request for request in requests if not request.is_paused]
        runnable.sort(key=lambda request: request.last_scheduled_step)
        is_decoding = any(request.remaining_token_count == 1 and request.computed_token_count for request in runnable)
        runners = dict.fromkeys(request.runner for request in runnable)
        histories = {runner: self._histories.setdefault(runner, _RunnerHistory()) for runner in runners}
        for runner, history in sorted(histories.items(), key=lambda item: item[1].last_scheduled_step):
            runner_requests = [request for request in runnable if request.runner is runner]
            self._fill_batch(runner, runner_requests, is_decoding, oldest_first=history.step_count % 2 == 1)
            if self._batch:
                history.last_scheduled_step = self.stats.step_count
                history.step_count += 1
                break
        batch = self._batch
        for request, chunk in batch.items():
            request.last_scheduled_step = self.stats.step_count
            if request.allocation.state:  # after all requests have their pages, since snapshots are optional
                stop = chunk.start + len(chunk.tokens) - chunk.draft_token_count - chunk.lookahead_count
                state_step = self.kv_cache.plan_state_step(request.allocation, chunk.start, stop)
                batch[request] = chunk._replace(state_step=state_step)
        self._arrival_ranks = {}  # so that the scheduler keeps no finished request alive
        self._batch = {}
        return batch

    def free_request(self, request: Request) -> None:
        """Release the pages of `request`, leaving its computed tokens in the prefix cache."""
        self.kv_cache.free_allocation(request.allocation, request.kv_length)

    def _fill_batch(self, runner: Runner, requests: list[Request], is_decoding: bool, oldest_first: bool) -> None:
        """Schedule decode requests, then prefill requests, whose order alternates between oldest and shortest first."""
        decode_requests = [request for request in requests if request.remaining_token_count == 1]
        prefill_requests = [request for request in requests if request.remaining_token_count > 1]
        prefill_requests.sort(key=self._arrival_ranks.__getitem__ if oldest_first else self._estimate_prefill_tokens)
        max_tokens = max(MAX_BATCHED_TOKENS, self._context_length) if runner.bidirectional else MAX_BATCHED_TOKENS
        token_budget = max_tokens
        if is_decoding:
            token_budget = min(max_tokens, _MIXED_STEP_TOKENS * (1 + 2 * len(decode_requests) // _MIXED_STEP_TOKENS))
        max_draft_tokens = 0 if prefill_requests else _MAX_SPECULATIVE_ROWS // len(decode_requests) - 1
        if self.kv_cache.states:
            max_draft_tokens = min(max_draft_tokens, MAX_LOGGED_TOKENS)
        token_count = row_count = 0
        for request in decode_requests + prefill_requests:
            if token_count >= token_budget or row_count == runner.max_output_rows or len(self._batch) == MAX_LOGIT_ROWS:
                return
            is_blocked = self._arrival_ranks[request] > self._blocked_rank and not request.computed_token_count
            if is_blocked or (runner.bidirectional and request.remaining_token_count > token_budget - token_count):
                continue
            try:
                chunk = self._schedule_chunk(
                    request,
                    token_budget=token_budget - token_count,
                    max_tokens=max_tokens - token_count,
                    max_rows=runner.max_output_rows - row_count,
                    max_draft_tokens=max_draft_tokens,
                )
            except Exception as error:  # it must not affect the other requests
                request.finish(error)
                continue
            if chunk:
                self._batch[request] = chunk
                token_count += len(chunk.tokens)
                row_count += len(chunk.candidate_counts)

    def _estimate_prefill_tokens(self, request: Request) -> int:
        """Return the tokens left to compute, excluding a cached prefix: a long chat's next turn counts as short."""
        if request.estimated_cache_hit is None:
            max_tokens = min(request.next_output_index, self._context_length)
            allocation = self._create_allocation(request)
            request.estimated_cache_hit = self.kv_cache.count_cached_tokens(allocation, max_tokens)
        if request.allocation.is_allocated:
            return request.remaining_token_count
        return request.remaining_token_count - request.estimated_cache_hit

    def _schedule_chunk(
        self, request: Request, token_budget: int, max_tokens: int, max_rows: int, max_draft_tokens: int
    ) -> ScheduledChunk | None:
        """Return the next chunk of `request`, or None if it must wait for pages or for the vision encoder.

        The chunk exceeds `token_budget` only to complete a bidirectional image, and then by no more than `max_tokens`.
        """
        if not request.allocation.is_allocated:
            self._admit_request(request)
        if request.kv_length == self._context_length and not self._shift_context(request):
            return None
        start = request.computed_token_count
        dropped_count = request.dropped_token_count
        output_start = max(start, request.next_output_index)
        context_end = dropped_count + self._context_length
        stop = min(len(request.tokens), start + token_budget, output_start + max_rows, context_end)
        if not request.runner.bidirectional and not self._allocate_slots(request, stop):
            # A chunk that ends with the current page may need no new sliding-window page.
            stop = min(stop, start + PAGE_SIZE - request.kv_length % PAGE_SIZE)

        row_count = max(0, stop - output_start)
        lookahead_count = 0
        for placeholder in request.prompt.find_placeholders(start, stop):
            # With bidirectional attention, the tokens of a run need each other's keys.
            run = next(run for run in reversed(placeholder.runs) if run.start < stop)
            image_stop = run.stop
            splits_image = request.prompt.bidirectional and stop < image_stop
            is_encoded = placeholder.image.embeddings is not None
            if not is_encoded or (splits_image and image_stop - start > max_tokens):
                stop = max(start, run.start if is_encoded else placeholder.runs[0].start)
                row_count = max(0, stop - output_start)
                break
            if splits_image:
                lookahead_count = image_stop - stop if row_count else 0
                stop = image_stop
        if stop == start or not self._allocate_with_preemption(request, request.allocation, stop - dropped_count):
            return None

        draft_tokens: list[int] = []
        if max_draft_tokens > 0 and row_count and stop < context_end:
            draft_tokens = request.propose_draft_tokens(min(max_draft_tokens, context_end - stop))
        if draft_tokens and not self._allocate_slots(request, stop + len(draft_tokens)):
            draft_tokens = []
        tokens = request.tokens[start:stop] + draft_tokens
        accepts_images = request.runner.encoder_runner is not None
        return ScheduledChunk(
            page_tables=request.allocation.page_tables,
            start=start - dropped_count,
            tokens=tokens,
            candidate_counts=request.get_candidate_counts(row_count + len(draft_tokens)),
            token_mask=request.token_mask,
            multimodal_inputs=_build_multimodal_inputs(request, start, start + len(tokens)) if accepts_images else None,
            draft_token_count=len(draft_tokens),
            lookahead_count=lookahead_count,
            preceding_tokens=request.tokens[max(0, start - MAX_HISTORY_LENGTH) : start],
        )

    def _allocate_slots(self, request: Request, stop: int) -> bool:
        """Allocate pages for `request.tokens[:stop]` without preemption. Return False if they do not fit."""
        return self.kv_cache.allocate_slots(request.allocation, stop - request.dropped_token_count)

    def _create_allocation(self, request: Request) -> KVAllocation:
        prompt = request.prompt
        # A context shift can move the retained prefix back into a sliding window, and its pages are then needed.
        tail_length = (self._context_length - get_retained_prefix_length(prompt, self._context_length)) // 2
        max_window = max((pool.sliding_window or 0 for pool in self.kv_cache.pools.values()), default=0)
        tail_covers_window = tail_length >= max_window + PAGE_SIZE and not prompt.placeholders
        is_cacheable = (
            self.kv_cache.enable_prefix_caching and not request.needs_all_rows and not request.runner.bidirectional
        )
        page_hasher = None
        hints = SnapshotHints()
        if is_cacheable and request.cache_salt is not None:
            isolated_token_count = len(prompt.tokens) if request.isolates_prompt else 0
            if self.kv_cache.states:
                hints = find_snapshot_hints(prompt.tokens, self._end_ids, prompt.continues_turn)
                if request.isolates_prompt:  # a hit ends at a snapshot, so it confirms no guess of later tokens
                    isolated_token_count = hints.prompt_end
                    hints = hints._replace(last_message_start=hints.last_message_start // PAGE_SIZE * PAGE_SIZE)
            cache_salt = request.runner.cache_salt + request.cache_salt
            page_hasher = PageHasher(cache_salt, request.tokens, isolated_token_count)
        return KVAllocation(
            page_hasher=page_hasher,
            snapshot_hints=hints,
            prompt_page_count=count_pages(len(prompt.tokens)),
            frees_outside_window=not request.allows_context_shift or tail_covers_window,
        )

    def _admit_request(self, request: Request) -> None:
        """Start a new or preempted request from its cached prefix.

        A preempted request repeats its context shifts at the same indices, so its logits do not change.
        """
        prompt_length = len(request.prompt.tokens)
        if not self.kv_cache.can_fit_sequence(prompt_length):  # fail before preempting others to no purpose
            raise self._build_memory_error(prompt_length)
        request.allocation = self._create_allocation(request)
        request.dropped_token_count = request.position_shift = 0
        max_tokens = min(request.next_output_index, self._context_length)
        request.computed_token_count = self.kv_cache.attach_cached_prefix(request.allocation, max_tokens)
        if not request.last_scheduled_step:
            request.cached_token_count = request.computed_token_count

    def _shift_context(self, request: Request) -> bool:
        """Drop the older half of the tokens after the retained prefix. Return False if `request` must wait."""
        prompt = request.prompt
        prefix_length = get_retained_prefix_length(prompt, self._context_length)
        drop_start = prefix_length + request.dropped_token_count
        drop_stop = prompt.find_boundary_after(drop_start + (self._context_length - prefix_length + 1) // 2)
        drop_stop = min(request.computed_token_count, drop_stop)
        index_shift = drop_stop - drop_start
        start_position, stop_position = (prompt.get_rotary_positions(i, i + 1)[0, 0] for i in (drop_start, drop_stop))
        position_shift = int(stop_position - start_position)
        token_count = self._context_length - index_shift
        allocation = self.kv_cache.fork_allocation(request.allocation, prefix_length // PAGE_SIZE, token_count)
        try:
            if not self._allocate_with_preemption(request, allocation, token_count):
                return False
            self._context_shifter.copy_shifted_kv(
                request.allocation,
                allocation,
                prefix_length=prefix_length,
                token_count=token_count,
                index_shift=index_shift,
                position_shift=position_shift,
            )
            request.allocation, allocation = allocation, request.allocation
            request.dropped_token_count += index_shift
            request.position_shift += position_shift
            return True
        finally:  # free the old allocation after a shift, and otherwise the new one
            self.kv_cache.free_allocation(allocation, self._context_length)

    def _allocate_with_preemption(self, request: Request, allocation: KVAllocation, token_count: int) -> bool:
        """Allocate pages for `token_count` tokens, preempting newer or paused requests.

        Return False if `request` must wait for older requests. Raise OutOfMemoryError if it does not fit even alone.
        """
        ranks = self._arrival_ranks
        while not self.kv_cache.allocate_slots(allocation, token_count):
            page_holders = [other for other in ranks if other is not request and other.allocation.holds_memory]
            if not page_holders:
                raise self._build_memory_error(token_count)
            preemptible = [other for other in page_holders if ranks[other] > ranks[request] or other.is_paused]
            if not preemptible:
                self._blocked_rank = min(self._blocked_rank, ranks[request])
                return False
            self._preempt_request(preemptible[-1])
        return True

    def _preempt_request(self, request: Request) -> None:
        """Free the pages of `request`. Its tokens are recomputed later, and batch invariance preserves its output."""
        self._batch.pop(request, None)
        self.free_request(request)
        request.computed_token_count = 0
        self.stats.preemption_count += 1

    def _build_memory_error(self, token_count: int) -> OutOfMemoryError:
        budget = f"{self.kv_cache.budget_bytes / 2**30:.1f} GiB"
        return OutOfMemoryError(f"The KV cache for {token_count} tokens does not fit in the {budget} available.")


def _build_multimodal_inputs(request: Request, start: int, stop: int) -> MultimodalInputs:
    prompt = request.prompt
    image_embeddings = []
    for placeholder in prompt.find_placeholders(start, stop):
        assert placeholder.image.embeddings is not None
        first_row, last_row = placeholder.token_indices.searchsorted((start, stop))
        image_embeddings.append(placeholder.image.embeddings[first_row:last_row])
    return MultimodalInputs(
        positions=prompt.get_rotary_positions(start, stop) - request.position_shift,
        attention_ends=prompt.get_attention_ends(start, stop) - request.dropped_token_count,
        image_embeddings=image_embeddings,
    )
