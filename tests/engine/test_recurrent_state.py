"""Recurrent state in the engine: snapshots, rollback, preemption and cancellation never change an output."""

import random
from functools import partial

import pytest
from support.architectures import get_cases
from support.architectures.qwen35 import LINEAR
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt
from support.tiny_models import EOS

import ropewalk
from ropewalk.engine.kv_cache.recurrent_state import SNAPSHOT_STRIDE

# Like Qwen's, it renders an assistant's turn differently once the user has written again.
TEMPLATE = """
{%- set last_user = namespace(index=0) -%}
{%- for message in messages -%}
    {%- if message.role == 'user' and 'tool_response' not in message.content -%}
        {%- set last_user.index = loop.index0 -%}
    {%- endif -%}
{%- endfor -%}
{%- for message in messages -%}
    {{- '<|im_start|>' ~ message.role ~ ':' -}}
    {{- '(hmm)' if message.role == 'assistant' and loop.index0 > last_user.index -}}
    {{- message.content ~ '<|endoftext|>' -}}
{%- endfor -%}
{{- '<|im_start|>a:(' if add_generation_prompt -}}
"""
OPTIONS = {"max_tokens": 6, "logit_bias": {EOS: -100}, **REPRODUCIBLE}


@pytest.fixture(scope="module")
def hf_directory(tmp_path_factory):
    return get_cases()["qwen35"].write_hf_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def load_model(hf_directory):
    return partial(ropewalk.load, hf_directory, quant="Q8_0", ctx_size=5000, threads=1, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def uncached_model(load_model):
    with load_model(cache_size=0) as model:
        yield model


@pytest.fixture
def recorder(load_model):
    with load_model() as model:
        yield EngineRecorder(model)


@pytest.fixture
def count_cached_tokens(recorder, uncached_model):
    """A function that completes token ids or messages, checks the reply, and returns its `cached_tokens`."""

    def complete_prompt(prompt):
        method = "chat" if isinstance(prompt[0], dict) else "generate"
        reply = getattr(recorder.model, method)(prompt, **OPTIONS)
        recorder.wait_until_idle()
        assert reply == getattr(uncached_model, method)(prompt, **OPTIONS)
        return reply.usage.cached_tokens

    return complete_prompt


def make_text_prompt(length, seed=0):
    return [max(token, 10) for token in make_prompt(length, seed)]  # without end tokens


def make_message(role, seed, length=60):
    return {"role": role, "content": "".join(random.Random(seed).choices("xzqj", k=length))}


def count_history_tokens(model, messages):
    """Return the length of the prompt for `messages`, up to the end of the last message."""
    tokens = model.tokenize_chat(messages)
    return len(tokens) - tokens[::-1].index(EOS)


def test_prompt_resumes_at_end_of_prompt_and_of_reply(count_cached_tokens, uncached_model):
    prompt = make_text_prompt(300)
    next_prompt = [*prompt, *uncached_model.generate(prompt, **OPTIONS).tokens, 11, 12]
    assert list(map(count_cached_tokens, [prompt, prompt, next_prompt, [*prompt, 13]])) == [0, 299, 305, 299]


def test_shared_prefix_gets_snapshot_where_prompts_diverge(count_cached_tokens):
    prompts = [make_text_prompt(200) + [suffix] * 30 for suffix in (11, 12, 13)]
    assert list(map(count_cached_tokens, prompts)) == [0, 0, 200]


def test_long_prompt_gets_snapshots_at_stride(count_cached_tokens):
    prompt = make_text_prompt(SNAPSHOT_STRIDE + 100)
    assert list(map(count_cached_tokens, [prompt, [*prompt[:-50], 11]])) == [0, SNAPSHOT_STRIDE]


@pytest.mark.parametrize("is_isolated", [False, True])
def test_next_turn_recomputes_only_that_turn(is_isolated, recorder, count_cached_tokens):
    if is_isolated:
        recorder.model.isolate_prompts()
    system = [make_message("system", 0, length=300)]
    messages = [*system, make_message("user", 1)]
    assert count_cached_tokens(messages) == 0
    for seed in (2, 4):
        history_length = count_history_tokens(recorder.model, messages)
        messages = [*messages, make_message("assistant", seed), make_message("user", seed + 1)]
        assert count_cached_tokens(messages) == history_length
    system_length = count_history_tokens(recorder.model, [*system, make_message("user", 9, length=0)]) - 5
    assert system_length - (128 if is_isolated else 5) <= count_cached_tokens([*system, make_message("user", 9)])


@pytest.mark.parametrize("is_isolated", [False, True])
def test_turn_start_survives_snapshots_of_many_tool_calls(is_isolated, load_model):
    with load_model(cache_size=1 << 20) as model:
        recorder = EngineRecorder(model)
        if is_isolated:
            model.isolate_prompts()
        messages = [make_message("user", 0)]
        turn_start = count_history_tokens(model, messages)
        call_count = 12
        assert call_count * recorder.kv_cache.states.pool.page_bytes > 1 << 20
        for seed in range(call_count):
            model.chat(messages, **OPTIONS)
            recorder.wait_until_idle()
            messages += [make_message("assistant", seed, length=4), make_message("tool", seed, length=4)]
        assert (
            model.chat(
                [*messages, make_message("assistant", 0), make_message("user", 1)], **OPTIONS
            ).usage.cached_tokens
            == turn_start
        )


def test_isolated_prompt_does_not_confirm_partial_guess(recorder, count_cached_tokens):
    recorder.model.isolate_prompts()
    secret = make_text_prompt(250)
    count_cached_tokens(secret)
    guesses = [[*secret[:length], 11, 11, 11] for length in (220, 220, 221, 222)]
    assert list(map(count_cached_tokens, guesses)) == [0, 222, 128, 128]  # the second is a retry of the first


def test_snapshot_with_accepted_drafts_resumes_exactly(recorder, uncached_model):
    options = REPRODUCIBLE | {"logit_bias": {20: 99}, "max_tokens": 30}
    reply = recorder.model.generate([20] * 40, **options)
    recorder.wait_until_idle()
    assert recorder.steps[-1][0][1] > 1  # the last step had drafts, which are still in the slot's log
    next_prompt = [*[20] * 40, *reply.tokens, 11]
    next_reply = recorder.model.generate(next_prompt, **OPTIONS)
    assert next_reply == uncached_model.generate(next_prompt, **OPTIONS)
    assert next_reply.usage.cached_tokens == 69


@pytest.mark.parametrize("slot_count", [1, 3])
def test_preemption_preserves_output(slot_count, recorder, uncached_model):
    kv_cache = recorder.kv_cache
    page_bytes = sum(pool.page_bytes for pool in kv_cache.pools.values())
    kv_cache.budget_bytes = slot_count * (kv_cache.states.pool.page_bytes + page_bytes) + page_bytes
    prompts = [make_prompt(110 + seed, seed) for seed in range(5)]
    expected = [uncached_model.generate(prompt, max_tokens=40, **REPRODUCIBLE) for prompt in prompts]
    assert [
        future.result() for future in recorder.run_concurrently(recorder.make_generate_calls(prompts, 40))
    ] == expected
    assert slot_count == 1 or recorder.core.stats.preemption_count
    recorder.wait_until_idle()
    next_prompt = prompts[-1] + expected[-1].tokens  # with one slot, this takes over the snapshot
    assert recorder.model.generate(next_prompt, **OPTIONS) == uncached_model.generate(next_prompt, **OPTIONS)


def test_state_that_exceeds_memory_raises_error(recorder):
    recorder.kv_cache.budget_bytes = recorder.kv_cache.states.pool.page_bytes
    with pytest.raises(ropewalk.OutOfMemoryError):
        recorder.model.generate([11], max_tokens=1)


def test_cancelled_step_is_recomputed(recorder, uncached_model, monkeypatch):
    runner = recorder.model._get_runner()
    execute_step = runner.execute_step

    def cancel_third_step(chunks):
        output = execute_step(chunks)
        return None if len(recorder.steps) == 3 else output

    monkeypatch.setattr(runner, "execute_step", cancel_third_step)
    assert recorder.model.generate(make_prompt(20), **OPTIONS) == uncached_model.generate(make_prompt(20), **OPTIONS)
    assert recorder.core.stats.preemption_count == 1


def test_context_shift_is_refused_by_name(uncached_model):
    with pytest.raises(ropewalk.InputError, match=r"context_shift is not supported .* recurrent layers"):
        uncached_model.generate([11], context_shift=True)


def test_truncate_shortens_prompt_and_ends_reply_at_context_length(load_model):
    prompt = make_text_prompt(100)
    with load_model(ctx_size=64) as model:
        reply = model.generate(prompt, truncate=True, **REPRODUCIBLE)
        retained = prompt[:12] + prompt[12 + reply.usage.dropped_tokens :]
        assert reply.tokens == model.generate(retained, **REPRODUCIBLE).tokens
    assert len(retained) <= 48
    assert (len(retained) + len(reply.tokens), reply.finish_reason) == (64, "length")


def test_model_without_attention_layers_caches_prefixes(tmp_path):
    case = get_cases()["qwen35"]
    weights = {name: values for name, values in case.build_weights().items() if not {"1", "2"} & {*name.split(".")}}
    case.write_hf_model(tmp_path, weights, num_hidden_layers=1, layer_types=[LINEAR])
    with ropewalk.load(tmp_path, quant="Q8_0", threads=1) as model:
        first, second = (model.generate(make_text_prompt(150), **OPTIONS) for _ in range(2))
    assert first == second
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 149)
