"""Continuous batching in a running engine: KV pages, streams, and isolation between requests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import tiny_models
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt
from support.polling import wait_until

from ropewalk import Error, NonFiniteError, OutOfMemoryError
from ropewalk.backends.interface import PAGE_SIZE
from ropewalk.text import IncrementalDetokenizer

WINDOW = tiny_models.CONFIGS["gemma3"]["sliding_window"]


@pytest.fixture
def make_recorder(load_tiny):
    return lambda page_count=None, **options: EngineRecorder(load_tiny("gemma3", "Q8_0", **options), page_count)


def test_kv_cache_commits_pages_lazily_and_reuses_window_pages(make_recorder):
    recorder = make_recorder(ctx_size=2**31 - 1, cache_size=0)
    assert recorder.get_pool(None).committed_page_count == recorder.get_pool(WINDOW).committed_page_count == 0
    for page_count in (1, 2, 6):
        recorder.model.generate([7], max_tokens=page_count * PAGE_SIZE, speculate=False, **REPRODUCIBLE)
        recorder.wait_until_idle()
        assert (recorder.get_pool(None).committed_page_count, recorder.get_pool(WINDOW).committed_page_count) == (
            page_count,
            min(page_count, 2),
        )


def test_long_prefill_is_chunked_during_decode(make_recorder):
    recorder = make_recorder(ctx_size=2000)
    for future in recorder.run_concurrently(recorder.make_generate_calls([[7], make_prompt(1500)], max_tokens=9)):
        future.result()
    assert [len(step) for step in recorder.steps[1:4]] == [2, 2, 2]
    assert max(sum(length for _, length in step) for step in recorder.steps[1:8]) <= 64


def test_short_prefill_does_not_wait_for_long_prefill(make_recorder):
    recorder = make_recorder(ctx_size=4000)
    for future in recorder.run_concurrently(
        recorder.make_generate_calls([make_prompt(3900), make_prompt(77, 1)], max_tokens=1)
    ):
        future.result()
    assert any((0, 77) in step for step in recorder.steps[:3])


def test_cached_prefill_does_not_wait_for_shorter_uncached_prompt(make_recorder):
    recorder = make_recorder(ctx_size=4000)
    recorder.model.generate(make_prompt(2600), max_tokens=1)
    recorder.wait_until_idle()
    recorder.steps.clear()
    for future in recorder.run_concurrently(
        recorder.make_generate_calls([make_prompt(2500, 1), [*make_prompt(2600), 1, 2]], max_tokens=1)
    ):
        future.result()
    assert any((2600, 2) in step for step in recorder.steps[:3])


def test_stream_close_from_other_thread_stops_prefill(make_recorder):
    recorder = make_recorder(ctx_size=4000)
    recorder.steps_allowed.clear()
    stream = recorder.model.generate(make_prompt(3900), stream=True)
    with ThreadPoolExecutor(1) as executor:
        chunks = executor.submit(list, stream)
        wait_until(lambda: recorder.steps)
        stream.close()
        assert chunks.result() == []
    recorder.steps_allowed.set()
    recorder.wait_until_idle()
    assert len(recorder.steps) == 1


def test_stream_supports_async_iteration(make_recorder):
    calls = make_recorder().make_generate_calls([make_prompt(30, seed) for seed in range(3)], max_tokens=300)

    async def collect_tokens(call):
        return [token async for chunk in call(stream=True) for token in chunk.tokens]

    async def gather_streams():
        return await asyncio.gather(*map(collect_tokens, calls))

    assert asyncio.run(gather_streams()) == [call().tokens for call in calls]


@pytest.mark.parametrize("options", [{"max_tokens": 300}, {"max_tokens": 0}, {"stop": ["er", "in"]}])
def test_stream_chunks_join_to_complete_reply(options, make_recorder):
    generate = partial(make_recorder().model.generate, "Hello", **options, **REPRODUCIBLE)
    complete = generate()
    chunks = list(generate(stream=True))
    assert "".join(chunk.text for chunk in chunks) == complete.text
    assert [token for chunk in chunks for token in chunk.tokens] == complete.tokens
    assert [logprob for chunk in chunks for logprob in chunk.logprobs] == complete.logprobs
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(complete.tokens) - 1) + [complete.finish_reason]
    assert chunks[-1].usage == complete.usage


def test_dropped_stream_cancels_request_and_frees_pages(make_recorder):
    recorder = make_recorder()
    for _ in recorder.model.generate(make_prompt(200), stream=True, **REPRODUCIBLE):
        assert recorder.kv_cache.used_page_count > 0
        break
    recorder.wait_until_idle()
    assert len(recorder.steps) < 300  # the context length would allow 824


def start_paused_stream(recorder):
    """Return a stream's first chunk, and the stream once its output queue is full."""
    stream = recorder.model.generate([7], stream=True, max_tokens=500, speculate=False, **REPRODUCIBLE)
    first = next(stream)
    wait_until(lambda: len(recorder.steps) >= 256)
    return first, stream


@pytest.mark.parametrize("page_count", [None, 5])
def test_unread_stream_pauses_without_blocking_others(page_count, make_recorder):
    recorder = make_recorder(page_count, cache_size=0)
    first, stream = start_paused_stream(recorder)
    recorder.model.generate([8], max_tokens=700, **REPRODUCIBLE)
    assert sum(map(len, recorder.steps)) < 700 + 300
    logprobs = [logprob for chunk in (first, *stream) for logprob in chunk.logprobs]
    assert recorder.count_restarts(call_count=2) == (1 if page_count else 0)
    assert logprobs == recorder.model.generate([7], max_tokens=500, **REPRODUCIBLE).logprobs


def test_model_close_fails_paused_stream(make_recorder):
    recorder = make_recorder()
    _, stream = start_paused_stream(recorder)
    recorder.model.close()
    with pytest.raises(Error, match="closed"):
        list(stream)


def test_oversized_request_fails_without_affecting_others(make_recorder):
    recorder = make_recorder(page_count=3)
    calls = recorder.make_generate_calls([make_prompt(20), make_prompt(900), make_prompt(30)], max_tokens=20)
    before, large, after = recorder.run_concurrently(calls)
    with pytest.raises(OutOfMemoryError, match="KV cache"):
        large.result()
    assert [before.result(), after.result()] == [calls[0](), calls[2]()]
    recorder.wait_until_idle()


def test_oversized_prompt_fails_before_any_step(make_recorder):
    recorder = make_recorder(page_count=3, ctx_size=8000)
    with pytest.raises(OutOfMemoryError, match="7000 tokens"):
        recorder.model.generate(make_prompt(7000))
    assert not recorder.steps


def test_kv_budget_moves_between_pools(make_recorder):
    """Short sequences use both pools equally, while a long one needs few sliding-window pages."""
    recorder = make_recorder(page_count=4)
    for future in recorder.run_concurrently(recorder.make_generate_calls([[7]] * 4, max_tokens=5)):
        future.result()
    assert recorder.model.generate([7], **REPRODUCIBLE) == make_recorder(page_count=4).model.generate(
        [7], **REPRODUCIBLE
    )


def test_prefill_fits_wherever_decode_fits(make_recorder):
    recorder = make_recorder(page_count=4)
    tokens = [7, *recorder.model.generate([7], max_tokens=1000, **REPRODUCIBLE).tokens]
    assert recorder.model.generate(tokens[:-1], max_tokens=1, **REPRODUCIBLE).tokens == tokens[-1:]


def test_nan_request_fails_without_affecting_others(load_tiny):
    embeddings = tiny_models.build_gguf_tensors("llama")["token_embd.weight"].copy()
    embeddings[0] = np.nan
    recorder = EngineRecorder(load_tiny("llama", tensors={"token_embd.weight": embeddings}))
    calls = recorder.make_generate_calls([[7, 8], [0] * 100, [9]], max_tokens=5)
    expected = [calls[0](), calls[2]()]
    before, failed, after = recorder.run_concurrently(calls)
    with pytest.raises(NonFiniteError):
        failed.result()
    assert [before.result(), after.result()] == expected == [calls[0](), calls[2]()]


def test_request_exception_reaches_only_its_caller(make_recorder, monkeypatch):
    recorder = make_recorder()
    take_delta = IncrementalDetokenizer.take_delta
    calls = [*recorder.make_generate_calls([[7]], max_tokens=9), *recorder.make_generate_calls([[8]], max_tokens=2)]
    expected = calls[0]()
    failures = [RuntimeError("injected failure")]

    def fail_once(detokenizer, final):
        if failures:
            raise failures.pop()
        return take_delta(detokenizer, final=final)

    monkeypatch.setattr(IncrementalDetokenizer, "take_delta", fail_once)
    long, short = recorder.run_concurrently(calls)
    with pytest.raises(RuntimeError, match="injected failure"):
        short.result()
    assert long.result() == expected
