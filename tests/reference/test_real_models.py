"""Real weights against transformers and llama.cpp. ROPEWALK_TEST_GEMMA is the path of a Gemma 3 GGUF file.

Run with -s to print the measured errors.
"""

import os

import numpy as np
import pytest
from support.comparisons import compute_mean_kl
from support.real_models import SMOLLM, TEXTS

import ropewalk

pytestmark = pytest.mark.reference


def test_smollm_matches_transformers_in_exact_mode():
    import torch
    from transformers import AutoModelForCausalLM

    with ropewalk.load(SMOLLM, exact=True) as model:
        tokens = model.tokenize("\n\n".join(TEXTS))
        logits = model.logits(tokens)
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    error = abs(logits - expected).max()
    kl = compute_mean_kl(expected, logits)
    print(f"\nSmolLM2, {len(tokens)} tokens: maximum logit error {error:.2g}, mean KL {kl:.2g}")
    assert error < 2e-3
    assert kl < 1e-8


@pytest.mark.parametrize("quant", [None, "Q8_0", "Q4_0"])
def test_smollm_answers_factual_question(quant):
    with ropewalk.load(SMOLLM, quant=quant) as model:
        reply = model.chat(
            [{"role": "user", "content": "What is the capital of France?"}], max_tokens=30, temperature=0
        )
    assert "Paris" in reply.text


@pytest.mark.skipif("ROPEWALK_TEST_GEMMA" not in os.environ, reason="ROPEWALK_TEST_GEMMA is not set")
def test_gemma_kl_from_exact_mode_is_at_most_llama_cpp():
    from llama_cpp import Llama

    path = os.environ["ROPEWALK_TEST_GEMMA"]
    divergences = []
    llama = Llama(path, n_ctx=256, logits_all=True, verbose=False)
    with ropewalk.load(path, exact=True) as exact, ropewalk.load(path) as default:
        for tokens in map(exact.tokenize, TEXTS):
            llama.reset()
            llama.eval(tokens)
            expected = exact.logits(tokens)
            divergences.append(
                [compute_mean_kl(expected, logits) for logits in (default.logits(tokens), llama.scores[: len(tokens)])]
            )
    ropewalk_kl, llama_cpp_kl = np.mean(divergences, axis=0)
    print(f"\nGemma, mean KL from exact mode: ropewalk {ropewalk_kl:.2g}, llama.cpp {llama_cpp_kl:.2g}")
    assert ropewalk_kl <= llama_cpp_kl < 0.02  # the bound on llama.cpp's is a check on exact mode itself
