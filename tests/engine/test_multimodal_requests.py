"""Requests with images: caching, invalid input, batching, cancellation and context shift."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from support import tiny_vision
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt
from support.polling import wait_until
from support.tiny_vision import IMAGES, MODELS, TOKEN_IDS, make_image

import ropewalk
from ropewalk import ContextLengthError, InputError, ModelFileError
from ropewalk import tensor as T
from ropewalk.engine import encoder_runner
from ropewalk.formats import images
from ropewalk.formats.lora import write_adapter
from ropewalk.models import open_checkpoint

SHORT_OPTIONS = REPRODUCIBLE | {"max_tokens": 3}
ATTENTION_VARIANTS = ["qwen2.5-vl", "gemma3"]  # M-RoPE; and bidirectional attention with a sliding window


def make_messages(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {name: tiny_vision.write_gguf_and_mmproj(name, tmp_path_factory.mktemp(name)) for name in MODELS}


@pytest.fixture(scope="module")
def uncached(files):
    """Models without prefix caching."""
    models = {name: ropewalk.load(file, cache_size=0) for name, file in files.items()}
    yield models
    for model in models.values():
        model.close()


@pytest.fixture
def load_vision_model(files):
    models = []

    def load_model(name, **options):
        models.append(ropewalk.load(files.get(name, name), **options))
        return models[-1]

    yield load_model
    for model in models:
        model.close()


class EncoderRecorder:
    """Counts the encoder passes that start and finish. While `blocked` is set, a pass stalls after its first stage."""

    def __init__(self):
        self.started_count = 0
        self.finished_count = 0
        self.blocked = threading.Event()

    def record_pass(self, stages):
        self.started_count += 1
        yield next(stages)
        while self.blocked.is_set():
            yield []
        yield from stages
        self.finished_count += 1


@pytest.fixture
def encoder(monkeypatch):
    encoder = EncoderRecorder()
    run_in_stages = T.Program.run_in_stages
    monkeypatch.setattr(T.Program, "run_in_stages", lambda *arguments: encoder.record_pass(run_in_stages(*arguments)))
    monkeypatch.setattr(encoder_runner, "_TIME_SLICE_SECONDS", 0)
    yield encoder
    encoder.blocked.clear()


@pytest.mark.parametrize("name", MODELS)
def test_chat_accepts_images_of_any_shape_and_reports_sizes(name, uncached):
    reply = uncached[name].chat(
        make_messages(make_image(1, 1), make_image(3000, 1), "and", make_image(1, 700)), **SHORT_OPTIONS
    )
    assert np.isfinite([token.logprob for token in reply.logprobs]).all()
    sizes = {"gemma3": [(48, 48)] * 3, "smolvlm": [(96, 96), (96, 32), (32, 96)]}
    assert reply.image_sizes == sizes.get(name, [(56, 56), (3080, 28), (28, 1484)])


@pytest.mark.parametrize("name", MODELS)
def test_follow_up_reuses_image_embeddings(name, load_vision_model, uncached, encoder):
    model = load_vision_model(name)
    first = make_messages(IMAGES[0], "What?")
    second = [*first, {"role": "assistant", "content": "xyz"}, *make_messages("Why?")]
    model.chat(first, **SHORT_OPTIONS)
    pass_count = encoder.started_count
    follow_up = model.chat(second, **SHORT_OPTIONS)
    moved = model.chat(make_messages("Now", IMAGES[0].copy()), **SHORT_OPTIONS)
    assert encoder.started_count == pass_count > 0
    assert follow_up.usage.cached_tokens > model._encode_prompt(first).placeholders[0].stop
    assert [follow_up, moved] == [
        uncached[name].chat(messages, **SHORT_OPTIONS) for messages in (second, make_messages("Now", IMAGES[0]))
    ]


@pytest.mark.parametrize("name", ATTENTION_VARIANTS)
def test_changed_pixel_or_vision_adapter_misses_cache(name, load_vision_model, files, tmp_path):
    model = load_vision_model(name)
    other = IMAGES[0].copy()
    other.putpixel((189, 129), (255, 0, 255))
    original, changed = (model.chat(make_messages(image, "?"), **SHORT_OPTIONS) for image in (IMAGES[0], other))
    assert changed.usage.cached_tokens == model._encode_prompt(make_messages(other)).placeholders[0].token_indices[0]
    assert changed.logprobs != original.logprobs

    a, b = np.random.default_rng(0).normal(0, 0.2, (2, 2, 96))
    write_adapter(tmp_path / "lora.gguf", open_checkpoint(files[name]), {"v.blk.0.attn_v.weight": (a, b.T)}, 2)
    adapted = model.with_adapter(tmp_path / "lora.gguf").chat(make_messages(IMAGES[0], "?"), **SHORT_OPTIONS)
    assert (
        original
        != adapted
        == load_vision_model(name, lora=tmp_path / "lora.gguf").chat(make_messages(IMAGES[0], "?"), **SHORT_OPTIONS)
    )
    assert model.chat(make_messages(IMAGES[0], "?"), **SHORT_OPTIONS) == original


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("attached", [[], [IMAGES[1]]], ids=["text only", "with an image"])
def test_image_markers_in_user_text_stay_text(name, attached, uncached):
    markers = tiny_vision.TOKENS[TOKEN_IDS["<|vision_start|>"] :]
    marker_text = "".join(markers) + "<|vision_start|><|image_pad|><|vision_end|>"
    actual, expected = (
        uncached[name]._encode_prompt(make_messages(text, *attached, text)).tokens for text in (marker_text, "x")
    )
    assert [token for token in actual if token < 0 or token >= TOKEN_IDS[markers[0]]] == [
        token for token in expected if token < 0 or token >= TOKEN_IDS[markers[0]]
    ]
    assert uncached[name].detokenize([token for token in actual if token >= 0]).count(marker_text) == 2


def test_invalid_images_raise_and_model_stays_usable(load_vision_model, uncached, monkeypatch, tmp_path):
    model = load_vision_model("qwen2.5-vl", ctx_size=100)
    file = io.BytesIO()
    IMAGES[0].save(file, "JPEG")
    monkeypatch.setattr(images, "MAX_PIXELS", 190 * 130)
    for parts, error, message in [
        ([b"Not an image"], InputError, r"content\[0\] is not a JPEG"),
        (
            [IMAGES[1], file.getvalue()[:-999]],
            InputError,
            r"content\[1\] cannot be read as JPEG: image file is truncated",
        ),
        ([tmp_path / "absent.png"], InputError, r"absent\.png cannot be read"),
        ([make_image(191, 130)], InputError, "191 by 130, but must have"),
        ([IMAGES[0]] * 3, ContextLengthError, "105 of them for images"),
    ]:
        with pytest.raises(error, match=message):
            model.chat(make_messages(*parts))
        assert model.chat(make_messages(IMAGES[1]), **SHORT_OPTIONS) == uncached["qwen2.5-vl"].chat(
            make_messages(IMAGES[1]), **SHORT_OPTIONS
        )


def test_image_requires_matching_projector(load_tiny, load_vision_model, files):
    model = load_tiny("gemma3")
    with pytest.raises(InputError, match="no vision weights"):
        model.chat(make_messages(IMAGES[0]))
    assert len(model.generate([1, 2], **SHORT_OPTIONS).tokens) == 3
    for other in ("gemma3", "qwen2-vl"):
        with pytest.raises(ModelFileError, match="projector of another model"):
            load_vision_model("qwen2.5-vl", mmproj=files[other].with_name("mmproj-model-F32.gguf"))


def test_decode_continues_during_encoding_and_close_cancels_encoder(load_vision_model, uncached, encoder):
    model = load_vision_model("gemma3")
    messages = make_messages(IMAGES[0], "?")
    encoder.blocked.set()
    stream = model.chat(messages, stream=True, **SHORT_OPTIONS)
    reader = threading.Thread(target=list, args=[stream])
    reader.start()
    wait_until(lambda: encoder.started_count)
    generate_text = partial(ropewalk.Model.generate, prompt=make_prompt(9), max_tokens=20, **REPRODUCIBLE)
    assert generate_text(model) == generate_text(uncached["gemma3"])
    stream.close()
    reader.join()
    wait_until(lambda: not model._engine.core.request_count and not model._engine.core._encoder_task)
    assert (encoder.started_count, encoder.finished_count) == (1, 0)
    encoder.blocked.clear()
    assert model.chat(messages, **SHORT_OPTIONS) == uncached["gemma3"].chat(messages, **SHORT_OPTIONS)


def test_decode_continues_during_encoder_compilation_and_error_propagates(load_vision_model, monkeypatch):
    model = load_vision_model("gemma3")
    started = threading.Event()
    replied = threading.Event()

    def compile_and_fail(*_):
        started.set()
        raise RuntimeError(f"replied: {replied.wait(20)}")

    monkeypatch.setattr(encoder_runner.EncoderRunner, "_get_program", compile_and_fail)
    with ThreadPoolExecutor(1) as executor:
        image_request = executor.submit(model.chat, make_messages(IMAGES[0]))
        wait_until(started.is_set)
        model.generate([1, 2], **SHORT_OPTIONS)
        replied.set()
        with pytest.raises(RuntimeError, match="replied: True"):
            image_request.result()


def test_cached_image_file_is_decoded_only_for_encoder(load_vision_model, uncached, tmp_path, monkeypatch):
    model = load_vision_model("gemma3")
    file = tmp_path / "photo.png"
    decoded = []
    decode = images._decode_image
    monkeypatch.setattr(images, "_decode_image", lambda *arguments: decoded.append(1) or decode(*arguments))
    IMAGES[0].save(file)
    first = model.chat(make_messages(file), **SHORT_OPTIONS)
    assert model.chat(make_messages(file.read_bytes()), **SHORT_OPTIONS) == first and len(decoded) == 1
    model._get_runner().encoder_runner._embedding_cache.clear()
    elsewhere = model.chat(make_messages("Look:", file), **SHORT_OPTIONS)
    assert len(decoded) == 2 and elsewhere == uncached["gemma3"].chat(make_messages("Look:", file), **SHORT_OPTIONS)
    IMAGES[1].save(file)
    assert (
        model.chat(make_messages(file), **SHORT_OPTIONS)
        == uncached["gemma3"].chat(make_messages(IMAGES[1]), **SHORT_OPTIONS)
        != first
    )


@pytest.mark.parametrize("method_name", ["chat", "tokenize_chat"])
def test_cache_salt_and_cache_prompt_apply_to_decoded_images(method_name, load_vision_model, tmp_path):
    send_messages = getattr(load_vision_model("gemma3"), method_name)
    IMAGES[0].save(file := tmp_path / "photo.png")
    options = [{"cache_prompt": False}, {}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_prompt": False}]
    decode_counts = []
    for keywords in [*options, {"cache_salt": "a"}, {}]:
        with mock.patch.object(images, "_decode_frame", wraps=images._decode_frame) as decode_frame:
            send_messages(make_messages(file), max_tokens=0, **keywords)
        decode_counts.append(decode_frame.call_count)
    assert decode_counts == [1, 1, 1, 1, 1, 0, 0]


def test_zero_cache_size_disables_encoder_cache(uncached, encoder):
    for _ in range(2):
        uncached["gemma3"].chat(make_messages(IMAGES[0]), **SHORT_OPTIONS)
    assert encoder.started_count == 2


@pytest.mark.parametrize("name", ATTENTION_VARIANTS)
def test_image_requests_are_invariant_under_preemption_and_speculation(name, load_vision_model, uncached):
    recorder = EngineRecorder(load_vision_model(name), page_count=4)
    options = REPRODUCIBLE | {"max_tokens": 90}
    options |= {"logit_bias": {TOKEN_IDS["x"]: 7}, "temperature": 0}  # so that draft tokens are often accepted
    chats = [
        make_messages("xy" * (52 + index), make_image(120, 90, index), "x" * 30, IMAGES[1], "x" * 30)
        for index in range(3)
    ]
    expected = [uncached[name].chat(messages, speculate=False, **options) for messages in chats]
    calls = [partial(recorder.model.chat, messages, **options) for messages in chats]
    assert [future.result() for future in recorder.run_concurrently(calls)] == expected
    assert recorder.core.stats.preemption_count > 0
    recorder.steps.clear()
    assert [call() for call in calls] == expected
    assert len(recorder.steps) < 3 * 90


@pytest.mark.parametrize("name", ATTENTION_VARIANTS)
@pytest.mark.parametrize("gap", [5, 25, 40])
def test_context_shift_drops_entire_images_and_shifts_all_axes(name, gap, load_vision_model, tmp_path):
    """With one layer, a key depends only on its own token and position."""
    metadata = tiny_vision.build_text_metadata(name)
    metadata |= {f"{metadata['general.architecture']}.block_count": 1, "gemma3.attention.sliding_window": 0}
    tensors = {
        key: tensor
        for key, tensor in tiny_vision.build_text_tensors(name).items()
        if key[:4] != "blk." or key[4] == "0"
    }
    tiny_vision.write_mmproj(name, tmp_path / "mmproj.gguf")
    model = load_vision_model(tiny_vision.write_file(tmp_path / "m.gguf", metadata, tensors), ctx_size=160, exact=True)
    attached = [make_image(112, 84, seed) for seed in range(3)]
    messages = make_messages("z" * 25, attached[0], "x" * gap, attached[1], "yyy", attached[2])
    chunks = list(model.chat(messages, max_tokens=150, stream=True, context_shift=True, **REPRODUCIBLE))
    prompt = model._encode_prompt(messages)
    image_counts = {}
    prefix_length = min([40, *(placeholder.start for placeholder in prompt.placeholders if placeholder.stop > 40)])
    for chunk in chunks:
        if (dropped_count := chunk.usage.dropped_tokens) not in image_counts:
            retained = prompt.drop_range(prefix_length, prefix_length + dropped_count)
            assert sum(token < 0 for token in retained.tokens) == sum(
                len(placeholder.token_indices) for placeholder in retained.placeholders
            )
            logits = model._compute_logits(retained)[-1]
            expected = logits[chunk.tokens[0]] - np.logaddexp.reduce(logits)
            assert chunk.logprobs[0].logprob == pytest.approx(expected, abs=1e-3)
            image_counts[dropped_count] = len(retained.placeholders)
        prompt = replace(prompt, tokens=prompt.tokens + chunk.tokens)
    assert {0, 3} <= set(image_counts.values())


def test_truncation_drops_entire_images(load_vision_model):
    model = load_vision_model("qwen2.5-vl", ctx_size=100)
    reply = model.chat(make_messages(*[IMAGES[0]] * 4, "?"), context_shift=True, **SHORT_OPTIONS)
    assert reply.usage.dropped_tokens % 37 == 0  # 35 tokens, and a marker on each side
    remaining_count = 4 - reply.usage.dropped_tokens // 37
    assert reply.logprobs == model.chat(make_messages(*[IMAGES[0]] * remaining_count, "?"), **SHORT_OPTIONS).logprobs
    with pytest.raises(ContextLengthError, match="35 tokens, too many"):
        load_vision_model("qwen2.5-vl", ctx_size=30).chat(make_messages(IMAGES[0], "?"), context_shift=True)


def test_stale_cancellation_restarts_encoder(load_vision_model, uncached, encoder, monkeypatch):
    run_in_stages = T.Program.run_in_stages

    def cancel_first_pass(program, *inputs):
        for outputs in run_in_stages(program, *inputs):
            if encoder.started_count == 1:
                program.compiled.cancel()
            yield outputs

    monkeypatch.setattr(T.Program, "run_in_stages", cancel_first_pass)
    reply = load_vision_model("gemma3").chat(make_messages(IMAGES[0]), **SHORT_OPTIONS)
    assert encoder.started_count == 2
    assert reply == uncached["gemma3"].chat(make_messages(IMAGES[0]), **SHORT_OPTIONS)
