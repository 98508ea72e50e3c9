"""Prefix caching: cache hits, eviction, and outputs that are identical to those without a cache."""

import random
from functools import partial

import pytest
from support.adapters import make_random_lora_pairs, write_peft
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt

from ropewalk import Error


@pytest.fixture
def make_recorder(load_tiny):
    def load_recorder(page_count=None, window=8, **options):
        metadata = {"gemma3.attention.sliding_window": window}
        return EngineRecorder(load_tiny("gemma3", "Q8_0", metadata, ctx_size=8000, **options), page_count)

    return load_recorder


def generate_and_wait(recorder, tokens, max_tokens=5, **options):
    result = recorder.model.generate(tokens, max_tokens=max_tokens, **REPRODUCIBLE | options)
    recorder.wait_until_idle()
    return result


@pytest.mark.parametrize("window", [8, 300])
def test_prefix_cache_hits_are_token_exact(window, make_recorder):
    recorder = make_recorder(window=window)
    uncached = make_recorder(window=window, cache_size=0)
    first = make_prompt(1300)
    answer = generate_and_wait(recorder, first, 20)
    assert answer.usage.cached_tokens == 0
    cases = [
        (first, 1299),
        ([*first, *answer.tokens, 1, 2], 1319),
        ([*first[:1200], 300], 1200),
        ([*first[:40], 300], 40),
    ]
    for tokens, cached_count in cases:
        recorder.steps.clear()
        actual = generate_and_wait(recorder, tokens, 1)
        expected = generate_and_wait(uncached, tokens, 1)
        assert actual == expected
        assert (actual.usage.cached_tokens, expected.usage.cached_tokens) == (cached_count, 0)
        assert recorder.steps == [[(cached_count, len(tokens) - cached_count)]]


@pytest.mark.parametrize("window", [8, 300])
def test_isolated_prompts_share_whole_pages_or_continuations(window, make_recorder):
    recorder = make_recorder(window=window)
    uncached = make_recorder(window=window, cache_size=0)
    recorder.model.isolate_prompts()
    first = make_prompt(384)
    answer = generate_and_wait(recorder, first, 20)
    cases = [
        ([*first[:300], 300], 256),
        ([*first[:40], 300], 0),
        (first, 383),
        ([*first, *answer.tokens, 1, 2], 403),
    ]
    for tokens, cached_count in cases:
        actual = generate_and_wait(recorder, tokens, 1)
        assert actual == generate_and_wait(uncached, tokens, 1)
        assert actual.usage.cached_tokens == cached_count


@pytest.mark.parametrize("secret_index", [10, 140])
def test_isolated_prompt_hits_do_not_depend_on_guessed_tokens(secret_index, make_recorder):
    """A caller extends and repeats its own prompts, each of which earns a token-exact match with itself."""

    def count_cached_tokens(guess_offset):
        recorder = make_recorder()
        recorder.model.isolate_prompts()
        secret = make_prompt(secret_index + 20)
        generate_and_wait(recorder, secret)
        known = secret[:secret_index]
        guess = [*known, *((token + guess_offset) % 200 for token in secret[secret_index : secret_index + 3])]
        prompts = (known, guess, guess, [*guess, 7])
        return [generate_and_wait(recorder, prompt, 1).usage.cached_tokens for prompt in prompts]

    assert count_cached_tokens(0) == count_cached_tokens(1)


def test_cache_salt_and_cache_prompt_separate_requests(make_recorder):
    recorder = make_recorder()
    prompt = make_prompt(200)
    options = [{"cache_prompt": False}, {}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_prompt": False}]
    replies = [generate_and_wait(recorder, prompt, **keywords) for keywords in [*options, {"cache_salt": "a"}, {}]]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 0, 0, 0, 199, 199]
    assert all(reply == replies[0] for reply in replies)


def test_prefix_cache_evicts_least_recently_used(make_recorder):
    recorder = make_recorder(page_count=5)
    a, b, c = (make_prompt(250, seed) for seed in range(3))
    expected = [generate_and_wait(recorder, prompt) for prompt in (a, b, a, c)]
    repeated = [generate_and_wait(recorder, prompt) for prompt in (a, b)]
    assert repeated == expected[:2]
    assert repeated[0].usage.cached_tokens == 249 and repeated[1].usage.cached_tokens < 249


def test_prefix_cache_respects_size_and_drops_window_pages(make_recorder):
    recorder = make_recorder(cache_size=1 << 20)
    for seed in range(12):
        generate_and_wait(recorder, make_prompt(500, seed))
    assert 0 < recorder.kv_cache.evictable_bytes <= 1 << 20
    recorder = make_recorder()
    generate_and_wait(recorder, make_prompt(7900))
    assert recorder.get_pool(None).committed_page_count == 62 and recorder.get_pool(8).committed_page_count < 40


@pytest.mark.parametrize("seed", range(4))
def test_random_requests_match_uncached_model(seed, make_recorder):
    rng = random.Random(seed)
    recorder = make_recorder(page_count=rng.choice([7, 12, None]))
    uncached = make_recorder(cache_size=0)
    history = [make_prompt(rng.randrange(1, 400), seed)]
    cached_count = 0
    for _ in range(12):
        requests = []
        for _ in range(rng.choice([1, 1, 4])):
            previous = rng.choice(history)
            prefix_length = rng.choice([len(previous), rng.randrange(len(previous) + 1), 128, 256, 257])
            tokens = (previous[:prefix_length] + make_prompt(rng.choice([0, 1, 9, 140]), rng.randrange(3)))[:500] or [7]
            requests.append((tokens, {"max_tokens": rng.randrange(1, 30), "temperature": rng.choice([0, 1])}))
        calls = [partial(recorder.model.generate, tokens, **REPRODUCIBLE, **options) for tokens, options in requests]
        for future, (tokens, options) in zip(recorder.run_concurrently(calls), requests, strict=True):
            assert future.result() == uncached.model.generate(tokens, speculate=False, **REPRODUCIBLE, **options)
            history.append(tokens + future.result().tokens)
            cached_count += future.result().usage.cached_tokens
        recorder.wait_until_idle()
    assert cached_count > 300


def test_adapters_share_engine_but_not_prefixes(make_recorder, tmp_path):
    recorder = make_recorder()
    tokens = make_prompt(200)
    lora = write_peft(tmp_path / "adapter", make_random_lora_pairs("gemma3"))
    models = [recorder.model, recorder.model.with_adapter(lora), recorder.model.with_adapter(lora, 0.5)]
    calls = [partial(model.generate, tokens, max_tokens=20, **REPRODUCIBLE) for model in models]
    replies = [future.result() for future in recorder.run_concurrently(calls)]
    references = [make_recorder(**options) for options in ({}, {"lora": lora}, {"lora": lora, "lora_scale": 0.5})]
    assert replies == [generate_and_wait(reference, tokens, 20) for reference in references]
    assert len({tuple(output.logprobs) for output in replies}) == 3
    assert [output.usage.cached_tokens for output in replies] == [0, 0, 0]
    assert calls[1]().usage.cached_tokens == 199

    models[1].close()
    assert calls[2]() == replies[2]
    recorder.model.close()
    for call in calls:
        with pytest.raises(Error, match="closed"):
            call()


def test_shared_prefix_stays_cached_under_long_suffixes(make_recorder):
    recorder = make_recorder()
    prefix = make_prompt(2400)
    generate_and_wait(recorder, prefix, 1)
    cached_count = [
        generate_and_wait(recorder, [*prefix, seed, *make_prompt(2600, seed)], 1).usage.cached_tokens for seed in (1, 2)
    ]
    assert cached_count == [2400, 2400]


def test_zero_cache_size_disables_sharing_with_running_request(make_recorder):
    recorder = make_recorder(cache_size=0)
    running = recorder.model.generate(make_prompt(256), stream=True, **REPRODUCIBLE)
    next(running)
    assert recorder.model.generate(make_prompt(256)[:129], max_tokens=1).usage.cached_tokens == 0


def test_decode_is_not_starved_by_prefill_of_other_adapter(make_recorder, tmp_path):
    recorder = make_recorder()
    adapted = recorder.model.with_adapter(write_peft(tmp_path / "adapter", make_random_lora_pairs("gemma3")))
    decode_call = partial(adapted.generate, [7], max_tokens=5, speculate=False, **REPRODUCIBLE)
    for future in recorder.run_concurrently(
        [*recorder.make_generate_calls([make_prompt(2000), make_prompt(2001, 1)], max_tokens=1), decode_call]
    ):
        future.result()
    assert any((4, 1) in step for step in recorder.steps[:11])
