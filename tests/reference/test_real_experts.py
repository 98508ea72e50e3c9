"""Granite 3.1 1B-A400M, a real mixture of experts, against transformers and llama.cpp. Run with -s for the figures."""

from pathlib import Path

import numpy as np
import pytest
from support.comparisons import compute_mean_kl
from support.real_models import TEXTS, compute_llama_cpp_logits, load_llama_cpp
from test_real_training import FACTS_PATH, evaluate_recall

import ropewalk
from ropewalk.models import ARCHITECTURES

pytestmark = pytest.mark.reference

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGES = [*TEXTS, *(path.read_text("utf-8") for path in sorted(Path(__file__).parents[2].glob("benchmarks/texts/*")))]


@pytest.fixture(scope="module")
def quantized_path(tmp_path_factory):
    return ropewalk.convert(GRANITE, tmp_path_factory.mktemp("granite") / "q4_k_m.gguf", quant="Q4_K_M")


def compute_exact_logits(source, passages):
    """Return each passage's tokens, and their logits with float32 activations."""
    with ropewalk.load(source, exact=True) as model:
        return [(tokens, model.logits(tokens)) for tokens in (model.tokenize(text)[:200] for text in passages)]


def test_granite_matches_transformers_in_exact_mode():
    import torch
    from transformers import AutoModelForCausalLM

    def convert_layer(layer, dtype):
        layer.to(dtype)

    ((tokens, logits),) = compute_exact_logits(GRANITE, PASSAGES[:1])
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()
    for layer in model.model.layers:  # only the running layer is in float32, which halves the memory
        layer.register_forward_pre_hook(lambda layer, _: convert_layer(layer, torch.float32))
        layer.register_forward_hook(lambda layer, *_: convert_layer(layer, torch.bfloat16))
    with torch.no_grad():
        error = abs(model(torch.tensor([tokens])).logits[0].numpy() - logits).max()
    print(f"\nGranite, {len(tokens)} tokens: maximum logit error {error:.2g}")
    assert error < 2e-3


def test_granite_kl_from_float32_is_at_most_llama_cpp(quantized_path):
    references = compute_exact_logits(quantized_path, PASSAGES)
    llama_cpp_model = load_llama_cpp(quantized_path)
    divergences = []
    with ropewalk.load(quantized_path) as model:
        for tokens, expected in references:
            llama_cpp_model.reset()
            results = model.logits(tokens), compute_llama_cpp_logits(llama_cpp_model, tokens)
            divergences.append([compute_mean_kl(expected, logits) for logits in results])
    ropewalk_kl, llama_cpp_kl = np.mean(divergences, axis=0)
    print(f"\nGranite, mean KL from exact mode: ropewalk {ropewalk_kl:.3g}, llama.cpp {llama_cpp_kl:.3g}")
    assert ropewalk_kl <= llama_cpp_kl < 0.05


@pytest.mark.parametrize(
    ("question", "answer"), [("What is the capital of France?", "Paris"), ("What is 7 * 8?", "56")]
)
def test_granite_answers_factual_question(question, answer, quantized_path):
    with ropewalk.load(quantized_path) as model:
        assert answer in model.chat([{"role": "user", "content": question}], max_tokens=30, temperature=0).text


def test_granite_recalls_facts_with_expert_adapter(quantized_path, tmp_path):
    template = ARCHITECTURES["granitemoe"].default_template  # without the long default system message
    options = {"targets": "text,experts", "epochs": 6, "learning_rate": 1e-3, "chat_template": template}
    result = ropewalk.train(quantized_path, data=FACTS_PATH, out=tmp_path / "adapter.gguf", **options)
    print(f"\nGranite: loss {result.losses[0]:.3f} to {result.losses[-1]:.3f} in {result.steps} steps")
    assert (evaluate_recall("Adapter", quantized_path, lora=result.out) >= [13, 10]).all()
