"""Whole models through the public API, on the GPU and on the CPU."""

import numpy as np
import pytest
from support import tiny_bert, tiny_models, tiny_vision
from support.architectures import TOKENS, get_cases
from support.comparisons import compute_mean_kl
from support.gpu_devices import HAS_GPU, compute_relative_error
from support.gpu_emulator import EmulatedDevice
from support.real_models import SMOLLM, TEXTS

import ropewalk
from ropewalk.backends.cuda import driver

slow_on_emulator = (lambda test: test) if HAS_GPU else pytest.mark.matrix
pytestmark = pytest.mark.usefixtures("cuda_device")


@pytest.mark.parametrize("name", tiny_models.MODELS if HAS_GPU else ["llama"])
def test_logits_are_closer_to_exact_than_the_cpus_and_batch_invariant(load_tiny, name):
    tokens = tiny_models.REFERENCE_TOKENS[: 150 if HAS_GPU else 6]
    expected = load_tiny(name, "Q8_0", exact=True, device="cpu").logits(tokens)
    cpu_error = compute_relative_error(load_tiny(name, "Q8_0", device="cpu").logits(tokens), expected)
    model = load_tiny(name, "Q8_0", device="cuda")
    actual = model.logits(tokens)
    assert compute_relative_error(actual, expected) < cpu_error
    np.testing.assert_array_equal(model.logits(tokens[:2]), actual[:2])
    assert model.generate(tokens, max_tokens=1, temperature=0).tokens == [actual[-1].argmax()]


@slow_on_emulator
def test_training_steps_match_cpu(tmp_path):
    path = tiny_models.write_gguf("llama", tmp_path / "model.gguf", "Q8_0")
    options = {"data": [{"text": "the rope and the walk"}], "steps": 2, "learning_rate": 1e-2}
    actual = ropewalk.train(path, out=tmp_path / "gpu.gguf", device="cuda", **options).losses
    expected = ropewalk.train(path, out=tmp_path / "cpu.gguf", device="cpu", exact=True, **options).losses
    assert actual[1] < 0.95 * actual[0]
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("name", get_cases())
@slow_on_emulator
def test_architecture_is_within_the_cpus_kl_bound(name, tmp_path):
    case = get_cases()[name]
    path = ropewalk.convert(case.write_hf_model(tmp_path), tmp_path / "model.gguf", quant="Q8_0")
    tokens = TOKENS if HAS_GPU else TOKENS[:7]
    with ropewalk.load(path, device="cpu", exact=True) as model:
        expected = model.logits(tokens)
    with ropewalk.load(path, device="cuda") as model:
        actual = model.logits(tokens)
        np.testing.assert_array_equal(model.logits(tokens[:2]), actual[:2])
    assert np.median(list(map(compute_mean_kl, expected, actual, strict=True))) < case.max_quantized_kl


@pytest.mark.parametrize("name", tiny_vision.MODELS)
@slow_on_emulator
def test_reply_to_an_image_matches_cpu(name, tmp_path):
    directory = tiny_vision.write_hf_model(name, tmp_path / "model")
    messages = [{"role": "user", "content": [{"type": "image", "image": tiny_vision.make_image(60, 40)}]}]
    logprobs = []
    for device in ("cuda", "cpu"):
        with ropewalk.load(directory, device=device, image_max_tokens=64) as model:
            reply = model.chat(messages, max_tokens=1, temperature=0, logprobs=5, ignore_eos=True)
        logprobs.append([logprob for _, logprob in reply.logprobs[0].top])
    np.testing.assert_allclose(*logprobs, atol=0.02)


@slow_on_emulator
def test_embeddings_match_cpu(tmp_path):
    path = tiny_bert.write_gguf(tmp_path / "bert.gguf")
    with ropewalk.load(path, device="cuda") as gpu_model, ropewalk.load(path, device="cpu") as cpu_model:
        assert compute_relative_error(*(model.embed(tiny_bert.TEXTS[:2]) for model in (gpu_model, cpu_model))) < 2e-3


@pytest.mark.reference
def test_smollm_kl_from_exact_mode_is_at_most_the_cpus(monkeypatch):
    """Run with -s to print both divergences. On the emulator this takes some minutes."""
    if not HAS_GPU:
        monkeypatch.setattr(driver, "open_device", lambda index: EmulatedDevice(capacity=1 << 30))
    logits = []
    for options in ({"device": "cpu", "exact": True}, {"device": "cpu"}, {"device": "cuda"}):
        with ropewalk.load(SMOLLM, quant="Q4_K_M", **options) as model:
            logits.append(model.logits(model.tokenize(TEXTS[0])[: None if HAS_GPU else 16]))
    cpu_kl, gpu_kl = (compute_mean_kl(logits[0], other) for other in logits[1:])
    print(f"\nSmolLM2 at Q4_K_M, mean KL from exact mode: CPU {cpu_kl:.2g}, GPU {gpu_kl:.2g}")
    assert 0 < gpu_kl <= cpu_kl
