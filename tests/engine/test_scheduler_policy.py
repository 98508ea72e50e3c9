"""Scheduling order, chunked prefill and preemption, with a fake runner in place of a compiled model."""

import numpy as np
import pytest
from support.engine_recorder import limit_page_count

from ropewalk import nn
from ropewalk.backends import open_backend
from ropewalk.backends.interface import PAGE_SIZE
from ropewalk.engine.core import EngineCore
from ropewalk.engine.kv_cache.context_shift import ContextShifter
from ropewalk.engine.kv_cache.manager import KVCacheManager
from ropewalk.engine.model_runner import MAX_BATCHED_TOKENS, MAX_LOGIT_ROWS, StepOutput
from ropewalk.engine.multimodal import Prompt
from ropewalk.engine.outputs import OutputStream
from ropewalk.engine.request import LogitsRequest, Request
from ropewalk.engine.scheduler import Scheduler

CONTEXT_LENGTH = 2048


class FakeRunner:
    """Outputs one column for each requested row: the token's index in its sequence."""

    max_output_rows = MAX_LOGIT_ROWS
    bidirectional = False
    cache_salt = b""
    encoder_runner = None

    def execute_step(self, chunks):
        stops = [(chunk.start + len(chunk.tokens), len(chunk.candidate_counts)) for chunk in chunks]
        indices = [index for stop, row_count in stops for index in range(stop - row_count, stop)]
        return StepOutput(np.array(indices, np.float32).reshape(-1, 1))

    def cancel_step(self):
        pass


@pytest.fixture
def scheduler():
    backend = open_backend(1, False)
    specs = [nn.KVCacheSpec(head_count=1, head_size=32)]
    kv_cache = KVCacheManager(backend, specs, CONTEXT_LENGTH, MAX_LOGIT_ROWS, budget_bytes=1 << 26, cache_size=0)
    return Scheduler(kv_cache, ContextShifter(backend, [], kv_cache), CONTEXT_LENGTH)


def make_request(runner, token_count):
    request = Request(Prompt([7] * token_count))
    request.runner = runner
    return request


def simulate_step(scheduler, requests):
    """Schedule a step, and append a token to each request that finished its prefill. Return the chunk lengths."""
    batch = scheduler.schedule_step(requests)
    for request, chunk in batch.items():
        request.computed_token_count += len(chunk.tokens)
        if not request.remaining_token_count:
            request.tokens.append(7)
    return [len(batch[request].tokens) if request in batch else 0 for request in requests]


def test_prefill_is_chunked_by_token_budget(scheduler):
    requests = [make_request(FakeRunner(), MAX_BATCHED_TOKENS + 10)]
    assert [simulate_step(scheduler, requests) for _ in range(3)] == [[MAX_BATCHED_TOKENS], [10], [1]]


def test_decode_request_reduces_prefill_budget(scheduler):
    runner = FakeRunner()
    decode_request = make_request(runner, 5)
    simulate_step(scheduler, [decode_request])
    assert simulate_step(scheduler, [make_request(runner, 1000), decode_request]) == [63, 1]


def test_scheduler_alternates_between_runners(scheduler):
    requests = [make_request(FakeRunner(), 1) for _ in range(2)]
    assert [simulate_step(scheduler, requests) for _ in range(4)] == [[1, 0], [0, 1], [1, 0], [0, 1]]


def test_preemption_selects_newest_request(scheduler):
    limit_page_count(scheduler.kv_cache, 3)
    runner = FakeRunner()
    requests = [make_request(runner, token_count) for token_count in (PAGE_SIZE, 10, 10)]
    assert simulate_step(scheduler, requests) == [PAGE_SIZE, 10, 10]
    assert simulate_step(scheduler, requests) == [1, 1, 0]  # the oldest request needs a second page
    assert scheduler.stats.preemption_count == 1
    assert requests[2].computed_token_count == 0


def test_engine_core_delivers_rows_of_injected_runner(scheduler):
    core = EngineCore(scheduler)
    request = LogitsRequest(Prompt([7] * 150), start=20)
    try:
        blocks = list(
            OutputStream(request, lambda request: core.submit_request(request, FakeRunner()), core.wake_thread)
        )
    finally:
        core.stop_thread()
    assert [len(block) for block in blocks] == [64, 64, 2]
    assert np.concatenate(blocks).ravel().tolist() == list(range(20, 150))
