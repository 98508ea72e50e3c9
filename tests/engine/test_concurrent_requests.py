"""Random concurrent requests of every type, under memory pressure, against the same requests run serially."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support.adapters import make_random_lora_pairs, write_peft
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt

CASES = [(1, 128, 4), (8, 129, 5), (128, 257, 6), (129, 520, 9), (8, 1, 2), (2, 5, 3)]


def make_random_call(rng, context_length, history):
    previous = rng.choice(history)
    prefix_length = rng.choice([len(previous), rng.randrange(len(previous) + 1), 127, 128, 129, 256])
    tokens = previous[:prefix_length] + rng.choice(
        [make_prompt(rng.choice([0, 1, 140]), rng.randrange(3)), [5, 6, 7] * 9]
    ) or [7]
    history.append(tokens)
    request_type = rng.choice(["generate", "generate", "shift", "shift", "schema", "score", "blocks", "cancel"])
    options = {"max_tokens": rng.choice([1, 9, 150]), "temperature": rng.choice([0, 1]), "seed": 1}
    options |= rng.choice([{}, {"logprobs": 1}, {"repeat_penalty": 1.3, "logit_bias": {5: -3}}, {"logit_bias": {6: 9}}])
    options |= {"regex": "(abc [0-9]{2} ){12}"} if request_type == "schema" else {"ignore_eos": True}
    context_shift = request_type in ("shift", "schema")
    tokens = tokens if context_shift else tokens[:context_length]

    def run_request(model, **overrides):
        if request_type == "score":
            return model.score(tokens).tolist()
        if request_type == "blocks":
            return np.concatenate(list(model.logit_blocks(tokens))).tobytes()
        if request_type == "cancel":  # the stream is dropped
            return next(model.generate(tokens, stream=True, context_shift=True, **REPRODUCIBLE)).logprobs
        return model.generate(tokens, context_shift=context_shift, **options, **overrides)

    return run_request


@pytest.mark.parametrize(("window", "context_length", "page_count"), CASES)
def test_concurrent_requests_match_serial_outputs_and_free_pages(
    window, context_length, page_count, load_tiny, tmp_path
):
    rng = random.Random(window * context_length + page_count)
    lora = write_peft(tmp_path / "adapter", make_random_lora_pairs("gemma3"))
    load = partial(load_tiny, "gemma3", "Q8_0", {"gemma3.attention.sliding_window": window}, ctx_size=context_length)
    recorder = EngineRecorder(load(), page_count)
    uncached = load(cache_size=0)
    model_pairs = [(recorder.model, uncached), (recorder.model.with_adapter(lora), uncached.with_adapter(lora))]
    history = [make_prompt(context_length)]
    for _ in range(2):
        calls = [(make_random_call(rng, context_length, history), *rng.choice(model_pairs)) for _ in range(7)]
        with ThreadPoolExecutor(len(calls)) as executor:
            futures = [executor.submit(call, model) for call, model, _ in calls]
            assert [future.result(60) for future in futures] == [
                call(reference, speculate=False) for call, _, reference in calls
            ]
        recorder.wait_until_idle()
