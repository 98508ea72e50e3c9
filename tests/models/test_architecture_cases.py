"""Every feature on every case in `support/architectures/`. Select one with `-k NAME`."""

from functools import partial

import numpy as np
import pytest
from support import finetuning
from support.adapters import write_peft
from support.architectures import GRADIENT_SEQUENCES, LOGIT_ROWS, LORA_RANK, TOKENS, get_cases
from support.comparisons import assert_bitwise_equal, compute_mean_kl
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt

import ropewalk
from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.engine.loader import ModelLoader
from ropewalk.formats.lora import open_adapter
from ropewalk.formats.row_reader import DISK_TABLE_NAME
from ropewalk.models import open_checkpoint


@pytest.fixture(scope="module", params=get_cases())
def case(request):
    return get_cases()[request.param]


@pytest.fixture(scope="module")
def hf_directory(case, tmp_path_factory):
    return case.write_hf_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def exact_logits(hf_directory):
    with ropewalk.load(hf_directory, exact=True, threads=1) as model:
        return model.logits(TOKENS)


@pytest.fixture(scope="module")
def uncached_model(hf_directory):
    """Q8_0, on one thread and without a prefix cache."""
    source = hf_directory
    if DISK_TABLE_NAME in open_checkpoint(hf_directory).tensors:  # `quant` does not apply to a table on disk
        source = ropewalk.convert(hf_directory, hf_directory / "uncached.gguf", quant="Q8_0")
    with ropewalk.load(source, quant="Q8_0", threads=1, cache_size=0) as model:
        yield model


@pytest.fixture(scope="module")
def recorder(hf_directory):
    """The converted Q8_0 file, on two threads and with a prefix cache."""
    with ropewalk.load(ropewalk.convert(hf_directory, hf_directory / "q8_0.gguf", quant="Q8_0"), threads=2) as model:
        yield EngineRecorder(model)


def test_logits_match_transformers_in_exact_mode(case, exact_logits):
    assert abs(exact_logits[LOGIT_ROWS] - case.load_reference()["logits"]).max() < case.tolerance


def test_converted_file_matches_its_source(hf_directory, exact_logits, tmp_path):
    with ropewalk.load(ropewalk.convert(hf_directory, tmp_path / "f32.gguf"), exact=True, threads=1) as model:
        np.testing.assert_allclose(model.logits(TOKENS), exact_logits, atol=1e-4)  # metadata is rounded to float32


def test_quantization_bounds_kl_divergence(case, exact_logits, uncached_model):
    # The median, because rounding may select another expert for a few tokens.
    divergences = list(map(compute_mean_kl, exact_logits, uncached_model.logits(TOKENS), strict=True))
    assert 0 < np.median(divergences) < case.max_quantized_kl


def test_logits_are_independent_of_threads_and_later_tokens(uncached_model, recorder):
    expected = uncached_model.logits(make_prompt(530))  # more than one step
    for length in (1, 2, 7, 129, 530):
        assert_bitwise_equal(recorder.model.logits(make_prompt(530)[:length]), expected[:length])


def test_decode_matches_prefill(uncached_model):
    reply = uncached_model.generate(make_prompt(120), max_tokens=20, **REPRODUCIBLE)
    decode_logprobs = np.array([token.logprob for token in reply.logprobs], np.float32)
    assert_bitwise_equal(decode_logprobs, uncached_model.score(make_prompt(120) + reply.tokens)[119:])


def test_batched_requests_match_serial_requests(uncached_model, recorder):
    prompts = [make_prompt(length, seed=10 + length) for length in (140, 1, 3, 17, 30)]
    futures = recorder.run_concurrently(recorder.make_generate_calls(prompts, max_tokens=10))
    expected = [uncached_model.generate(prompt, max_tokens=10, **REPRODUCIBLE) for prompt in prompts]
    assert [future.result() for future in futures] == expected
    assert max(map(len, recorder.steps)) >= len(prompts)


def test_prefix_cache_preserves_output(uncached_model, recorder):
    options = {"max_tokens": 5, **REPRODUCIBLE}
    first_turn = make_prompt(150, seed=1)
    next_turn = [*first_turn, *recorder.model.generate(first_turn, **options).tokens, 7, 8]
    for prompt, min_cached_count in ((next_turn, 150), (first_turn, 0), ([*first_turn[:140], 9], 0)):
        recorder.wait_until_idle()
        reply = recorder.model.generate(prompt, **options)
        assert reply == uncached_model.generate(prompt, **options)
        assert reply.usage.cached_tokens >= min_cached_count


def test_speculation_preserves_output(recorder):
    # With only two likely tokens, n-grams recur, and their drafts are both accepted and rejected.
    options = {"max_tokens": 90, "temperature": 3, "logit_bias": {20: 90, 21: 90}, **REPRODUCIBLE}
    generate = partial(recorder.model.generate, make_prompt(70, seed=2), **options)
    expected = generate(speculate=False)
    recorder.steps.clear()
    assert generate() == expected
    assert any(start >= 70 and token_count > 1 for step in recorder.steps for start, token_count in step)


def test_gradients_match_pytorch(case, hf_directory, tmp_path):
    loader = ModelLoader(hf_directory, quant=None, threads=1, exact=True)
    adapters = []  # one for each of transformers' layers, which may be several matrices in GGUF
    for name, pair in case.build_lora_pairs().items():
        directory = write_peft(tmp_path / name, {name: pair}, r=LORA_RANK, lora_alpha=LORA_RANK)
        adapters.append(open_adapter(directory, loader.checkpoint))
    token_ids = np.concatenate(GRADIENT_SEQUENCES, dtype=np.int32)
    positions = np.concatenate([np.arange(len(tokens)) for tokens in GRADIENT_SEQUENCES], dtype=np.int32)
    has_label = np.float32(np.roll(positions, -1) > 0)

    def compute_loss(multipliers):
        pairs = {
            name: (T.array(lora.a), T.array(lora.b.T) * multiplier)
            for adapter, multiplier in zip(adapters, multipliers, strict=True)
            for name, lora in adapter.items()
        }
        decoder = loader.load_decoder(pairs)
        logits = decoder(nn.PackedBatch(T.array(token_ids), T.array(positions)))
        return (T.cross_entropy(logits, T.array(np.roll(token_ids, -1))) * has_label).sum()

    multipliers = T.placeholder((len(adapters),))
    program = T.Program(loader.backend, [multipliers], T.value_and_grad(compute_loss)(multipliers))
    loss, gradient = program(np.ones(len(adapters), np.float32))
    reference = case.load_reference()
    assert loss == pytest.approx(reference["loss"], rel=1e-5)
    np.testing.assert_allclose(gradient, reference["gradient"], atol=case.tolerance * abs(reference["gradient"]).max())


def test_trained_adapter_lowers_loss_and_fuses(hf_directory, tmp_path):
    options = {"data": finetuning.CHATS, "chat_template": finetuning.TEMPLATE, "learning_rate": 3e-3, "threads": 1}
    result = ropewalk.train(hf_directory, out=tmp_path / "adapter.gguf", steps=4, exact=True, **options)
    assert result.losses[-1] < 0.95 * result.losses[0]
    fused = ropewalk.fuse(hf_directory, result.out, tmp_path / "fused.gguf", threads=1)
    assert fused.fused.kl < 1e-3 * fused.base.kl
