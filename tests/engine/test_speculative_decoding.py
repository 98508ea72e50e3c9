"""Speculative decoding reduces the number of steps, and never changes the output."""

from functools import partial

import pytest
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt

from ropewalk.engine.proposers import MAX_DRAFT_TOKENS, NgramProposer


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "logprobs": None},
        {"temperature": 0.1, "top_k": 3, "logprobs": None, "frequency_penalty": 0.01, "repeat_penalty": 1.01},
        {"temperature": 0.1, "top_k": 0, "logit_bias": {5: -100, 9: 1}},
    ],
)
def test_speculation_preserves_output_in_fewer_steps(options, load_tiny):
    recorder = EngineRecorder(load_tiny("llama3", "Q8_0", ctx_size=420))
    generate = partial(recorder.model.generate, make_prompt(20), **REPRODUCIBLE | options)
    expected = generate(speculate=False)
    step_count = len(recorder.steps)
    assert generate() == expected
    assert len(recorder.steps) - step_count < 0.9 * step_count
    assert generate(max_tokens=333).tokens == expected.tokens[:333]


def collect_drafts(prompt, continuation):
    """Return each step's draft tokens, when the model generates `continuation` after `prompt`."""
    tokens = list(prompt)
    drafts = []
    proposer = NgramProposer(tokens)
    sequence = [*prompt, *continuation]
    while len(tokens) < len(sequence):
        drafts.append(proposer.propose_tokens(MAX_DRAFT_TOKENS))
        for draft_token in [*drafts[-1], None]:
            tokens += sequence[len(tokens) : len(tokens) + 1]
            if tokens[-1] != draft_token:
                break
    return drafts


def test_proposer_follows_longest_match():
    text = make_prompt(300)
    assert len(collect_drafts([*text, *text[100:108], 7, 7], text)) < 35
    assert NgramProposer([1, 2, 3, 4, 5, 6, 7, 8, 0, 2, 3, 4, 5, 9, 9, 9, 1, 2, 3, 4, 5]).propose_tokens(9) == [6, 7, 8]


def test_proposer_backs_off_after_rejections():
    misleading = [token for index in range(100) for token in (1, 2, 3, 4, 5, 1000 + index)]
    assert sum(map(bool, collect_drafts([0], misleading))) < 5


def test_proposer_never_drafts_image_tokens():
    assert NgramProposer([1, 2, 3, 4, 5, -9, -8, 1, 2, 3, 4]).propose_tokens(9) == [5]
