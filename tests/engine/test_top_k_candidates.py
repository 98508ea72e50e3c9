"""Sampling from the program's top-k candidates returns the same tokens as sampling from all logits."""

import numpy as np
import pytest
from support import tiny_models
from support.engine_recorder import make_prompt

from ropewalk import NonFiniteError

SAMPLING_OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "repeat_penalty": 1.5},
    {"temperature": 2, "top_k": 5},
    {"temperature": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "repeat_penalty": 1.3},
    {"temperature": 2, "top_k": 100, "presence_penalty": 1, "frequency_penalty": 0.5},  # soon exceeds the top-k limit
]


@pytest.mark.parametrize("options", SAMPLING_OPTIONS, ids=str)
def test_top_k_candidates_match_full_logit_sampling(load_tiny, options):
    hidden_size = tiny_models.build_gguf_tensors("llama3")["token_embd.weight"].shape[1]
    embeddings = (
        np.random.default_rng(0).standard_normal((9000, hidden_size), np.float32) / 8
    )  # large enough for the top-k matmul
    model = load_tiny("llama3", "Q8_0", tensors={"token_embd.weight": embeddings})
    from_candidates, from_all_logits = (
        model.generate(make_prompt(9), max_tokens=100, ignore_eos=True, seed=3, logprobs=logprobs, **options)
        for logprobs in (None, 0)
    )
    assert from_candidates.tokens == from_all_logits.tokens


@pytest.mark.parametrize("options", SAMPLING_OPTIONS, ids=str)
def test_nan_logit_raises_non_finite_error(load_tiny, options):
    output = tiny_models.build_gguf_tensors("llama")["output.weight"].copy()
    output[200] = np.nan
    with pytest.raises(NonFiniteError, match="nan"):
        load_tiny("llama", tensors={"output.weight": output}).generate(make_prompt(9), max_tokens=1, **options)
