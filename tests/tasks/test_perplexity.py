import json
import subprocess
import sys

import numpy as np
import pytest
from support import tiny_models
from support.comparisons import log_softmax

import ropewalk
from ropewalk.tasks.perplexity import perplexity

TEXT = "The rain in the hills, and <|im_end|> of all that's in it. " * 14


@pytest.mark.parametrize("bos", [False, True])
def test_perplexity_matches_numpy_reference(bos, load_tiny):
    model, base = (
        load_tiny("qwen3", type_name, {"tokenizer.ggml.add_bos_token": bos}) for type_name in ("Q8_0", "F32")
    )
    tokens = model.tokenize(TEXT, special=False)
    assert model.detokenize(tokens) == TEXT
    windows = np.reshape(tokens[: len(tokens) // 201 * 201], (-1, 201))
    windows[:, 0] = tiny_models.BOS if bos else windows[:, 0]
    q, p = (log_softmax(np.vstack([scorer.logits(window)[100:-1] for window in windows])) for scorer in (model, base))
    losses, base_losses = (-logprobs[np.arange(len(p)), windows[:, 101:].ravel()] for logprobs in (q, p))
    kl = (np.exp(p) * (p - q)).sum(axis=1)

    progress_calls = []
    single_result = perplexity(model, TEXT, window=201, progress=lambda *state: progress_calls.append(state))
    assert progress_calls[-1] == (2, 2, pytest.approx(single_result.perplexity))
    comparison_result = perplexity(model, TEXT, window=201, against=base)
    for result in (single_result, comparison_result):
        assert (result.windows, result.scored_tokens) == (2, 200)
        assert result.perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-5)
        assert result.error == pytest.approx(result.perplexity * np.sqrt(losses.var() / 199), rel=1e-5)
    assert comparison_result.against.perplexity == pytest.approx(np.exp(base_losses.mean()), rel=1e-5)
    assert (comparison_result.against.kl, comparison_result.against.kl_largest) == pytest.approx(
        (kl.mean(), kl.max()), rel=1e-3
    )
    assert comparison_result.against.agreement == (p.argmax(axis=1) == q.argmax(axis=1)).mean()


def test_logit_blocks_and_score_respect_start(load_tiny):
    model = load_tiny("qwen3")
    tokens = tiny_models.REFERENCE_TOKENS
    np.testing.assert_array_equal(np.vstack([*model.logit_blocks(tokens, start=7)]), model.logits(tokens)[7:])
    for start in (70, 149, 150, 999):
        np.testing.assert_array_equal(model.score(tokens, start), model.score(tokens)[start - 1 :])


def test_perplexity_rejects_short_text_and_other_tokenizer(load_tiny):
    model = load_tiny("qwen3")
    assert perplexity(model, TEXT[:100]).window == len(model.tokenize(TEXT[:100], special=False))
    with pytest.raises(ropewalk.InputError, match="has 1 tokens"):
        perplexity(model, "a")
    with pytest.raises(ropewalk.InputError, match="a window takes 1000"):
        perplexity(model, TEXT, window=1000)
    with pytest.raises(ropewalk.InputError, match="different tokens"):
        perplexity(model, TEXT, against=load_tiny("qwen3", metadata={"tokenizer.ggml.merges": ["h e"]}))


def test_perplexity_command_compares_with_reference_model(tmp_path):
    file = tiny_models.write_gguf("qwen3", tmp_path / "tiny.gguf")
    text = tmp_path / "text.txt"
    text.write_text(TEXT + "\n")
    options = ["--quant", "Q8_0", "--against", file, "--ctx-size", "100", "--chunks", "3", "--json"]
    process = subprocess.run(
        [sys.executable, "-m", "ropewalk", "perplexity", file, text, *options], capture_output=True
    )
    with ropewalk.load(file) as model:
        expected = perplexity(model, TEXT, window=100, chunks=3)
    report = json.loads(process.stdout)
    assert report["against"]["perplexity"] == pytest.approx(expected.perplexity) != report["perplexity"]
    assert report["text_tokens"] == expected.text_tokens and b"window 3/3" in process.stderr
