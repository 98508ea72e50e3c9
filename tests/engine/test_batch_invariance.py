"""A token's logits do not depend on the thread count, the chunking, the batch or preemption."""

import numpy as np
import pytest
from support.comparisons import assert_bitwise_equal
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt

# Sliding-window and full attention with quantized activations, and full attention alone with float activations.
parametrize_models = pytest.mark.parametrize(
    ("name", "quant_type"), [("gemma3-yarn", "Q8_0"), ("gemma3", "Q4_0"), ("qwen2", "F32")]
)


@parametrize_models
def test_logits_are_independent_of_thread_count(name, quant_type, load_tiny):
    single_threaded, *multithreaded = (load_tiny(name, quant_type, threads=threads) for threads in (1, 2, 5))
    for model in multithreaded:
        assert_bitwise_equal(model.logits(make_prompt(300)), single_threaded.logits(make_prompt(300)))
        assert model.generate(make_prompt(600), max_tokens=9, **REPRODUCIBLE) == single_threaded.generate(
            make_prompt(600), max_tokens=9, **REPRODUCIBLE
        )


@parametrize_models
def test_logits_are_independent_of_later_tokens(name, quant_type, load_tiny):
    model = load_tiny(name, quant_type)
    tokens = make_prompt(700)
    full_logits = model.logits(tokens)
    for length in (1, 2, 63, 65, 129, 513):
        assert_bitwise_equal(model.logits(tokens[:length]), full_logits[:length])


@parametrize_models
@pytest.mark.parametrize("length", [1, 120, 513, 700])
def test_decode_matches_full_prefill(name, quant_type, length, load_tiny):
    model = load_tiny(name, quant_type)
    reply = model.generate(make_prompt(length), max_tokens=150, **REPRODUCIBLE)
    decode_logprobs = np.array([token.logprob for token in reply.logprobs], np.float32)
    assert_bitwise_equal(decode_logprobs, model.score(make_prompt(length) + reply.tokens)[length - 1 :])


@parametrize_models
@pytest.mark.parametrize("caller_count", [8, 70])
def test_concurrent_calls_are_batched_and_match_serial_calls(name, quant_type, caller_count, load_tiny):
    recorder = EngineRecorder(load_tiny(name, quant_type))
    lengths = [600, 1, 127, 250] + [3 + index % 11 for index in range(caller_count - 5)]
    calls = recorder.make_generate_calls(
        [make_prompt(length, seed) for seed, length in enumerate(lengths)], max_tokens=24
    )
    calls.append(lambda: recorder.model.logits(make_prompt(150)).tobytes())
    assert [future.result() for future in recorder.run_concurrently(calls)] == [call() for call in calls]
    assert max(map(len, recorder.steps)) >= min(caller_count, 64)


@parametrize_models
def test_preempted_requests_match_serial_calls(name, quant_type, load_tiny):
    recorder = EngineRecorder(load_tiny(name, quant_type), page_count=5)
    calls = recorder.make_generate_calls([make_prompt(100 + seed, seed) for seed in range(4)], max_tokens=200)
    calls.append(lambda: recorder.model.score(make_prompt(380)).tobytes())
    results = [future.result() for future in recorder.run_concurrently(calls)]
    assert recorder.core.stats.preemption_count > 0
    assert recorder.count_restarts(len(calls)) > 0
    assert results == [call() for call in calls]
