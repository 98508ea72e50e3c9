"""The sampler against a reference implementation that sorts all logits."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ropewalk.engine.params import SamplingParams
from ropewalk.engine.sampler import Distribution, Sampler
from ropewalk.errors import InputError, ModelFileError, NonFiniteError
from ropewalk.formats.checkpoint import Checkpoint

UNFILTERED = SamplingParams(temperature=1, top_k=0, top_p=1, seed=0)


def make_logits(shape, size=1500, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal(size, np.float32)
    if shape == "peaked":
        logits[rng.integers(size, size=12)] = np.linspace(7, 10, 12)
    elif shape == "tied":
        logits = logits.round()
    elif shape == "equal":
        logits[:] = 3
    elif shape == "masked":
        logits[rng.permutation(size)[9:]] = -np.inf
    return logits


SHAPES = ["flat", "peaked", "tied", "equal", "masked"]


def compute_reference_distribution(logits, params):
    """Return the token ids in rank order, and their probabilities."""
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order].astype(float) - logits.max()) / params.temperature)
    weights[params.top_k or len(logits) :] = 0
    outranking = (weights.cumsum() - weights) / weights.sum()
    weights[(outranking >= params.top_p) & (outranking > 0) | (weights < params.min_p)] = 0
    return order, weights / weights.sum()


def sample_tokens(params, logits, sample_count, prompt=()):
    sampler = Sampler(params, prompt)
    return [sampler.sample_token(logits.copy())[0] for _ in range(sample_count)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "overrides",
    [
        {"temperature": 1.5},
        {"temperature": 0.7, "top_p": 0.6003},
        {"min_p": 0.2, "top_p": 0.9003},
        {"top_k": 5},
        {"top_k": 300, "top_p": 0.801, "min_p": 0.05, "temperature": 0.6},
    ],
    ids=str,
)
def test_samples_follow_reference_distribution(shape, overrides):
    logits = make_logits(shape)
    params = replace(UNFILTERED, **overrides)
    sample_count = 1000
    order, expected = compute_reference_distribution(logits, params)
    frequencies = np.bincount(sample_tokens(params, logits, sample_count), minlength=len(logits))[order] / sample_count
    assert not frequencies[expected == 0].any()
    assert (
        np.abs((frequencies - expected).cumsum()).max() < 2 / sample_count**0.5
    )  # Kolmogorov-Smirnov, at about p = 0.001


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("top_p", [0, 0.30001, 0.90001])
def test_nucleus_boundary_matches_reference(shape, top_p):
    logits = make_logits(shape, size=40_001)
    order, expected = compute_reference_distribution(logits, replace(UNFILTERED, top_p=top_p))
    last = np.count_nonzero(expected) - 1
    assert [Distribution(logits)._is_in_nucleus(int(token), top_p) for token in order[last : last + 2]] == [True, False]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [20, 256, 20_001])
@pytest.mark.parametrize("k", [1, 7, 40, 500])
def test_top_k_matches_stable_sort(shape, size, k):
    logits = make_logits(shape, size)
    expected = np.argsort(-logits, kind="stable")[:k]
    assert Distribution(logits).get_top_k(k)[0].tolist() == expected[logits[expected] > -np.inf].tolist()


@pytest.mark.parametrize("overrides", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"top_k": 9, "top_p": 0}])
def test_ties_select_lowest_id(overrides):
    logits = np.zeros(3000, np.float32)
    logits[700:] = 1
    assert sample_tokens(replace(UNFILTERED, **overrides), logits, 5) == [700] * 5


@pytest.mark.parametrize("top_k", [0, 40])
def test_sample_depends_only_on_seed_and_index(top_k):
    logits = make_logits("flat")
    params = replace(UNFILTERED, top_k=top_k)
    tokens = sample_tokens(params, logits, 20)
    assert sample_tokens(params, logits, 10, prompt=[0] * 10) == tokens[10:]
    assert sample_tokens(replace(params, seed=1), logits, 20) != tokens
    unseeded = replace(params, seed=None)
    assert sample_tokens(unseeded, logits, 20) != sample_tokens(unseeded, logits, 20)


@pytest.mark.parametrize("last_n", [0, 3, -1])
def test_penalties_match_their_definitions(last_n):
    params = SamplingParams(0, repeat_penalty=1.4, repeat_last_n=last_n, presence_penalty=0.3, frequency_penalty=0.1)
    prompt = [0, 1, 1, 2, 3]
    tokens = []
    sampler = Sampler(params, prompt)
    for step in range(100):
        logits = make_logits("flat", 12, seed=step)
        expected = logits.copy()
        for token in set({0: [], 3: (prompt + tokens)[-3:], -1: prompt + tokens}[last_n]):
            expected[token] *= 1 / 1.4 if expected[token] > 0 else 1.4
        for token in set(tokens):
            expected[token] -= 0.3 + 0.1 * tokens.count(token)
        tokens.append(sampler.sample_token(logits)[0])
        assert tokens[-1] == expected.argmax()


@pytest.mark.parametrize("shape", ["flat", "tied"])
@pytest.mark.parametrize("overrides", [{"temperature": 0}, {"top_k": 3}, {"top_k": 20, "top_p": 0.9, "min_p": 0.1}])
def test_only_candidates_affect_sample(shape, overrides):
    params = replace(UNFILTERED, repeat_penalty=2, repeat_last_n=5, frequency_penalty=0.5, **overrides)
    logits = make_logits(shape, 9000)
    order = np.argsort(-logits, kind="stable")
    full_sampler, top_k_sampler = Sampler(params, order[:4].tolist()), Sampler(params, order[:4].tolist())
    for _ in range(40):
        lowered = logits.copy()
        lowered[order[top_k_sampler.candidate_count :]] = -50
        assert top_k_sampler.sample_token(lowered) == full_sampler.sample_token(logits.copy())


@pytest.mark.parametrize(
    "overrides", [{"top_k": 0}, {"logprobs": 0}, {"repeat_penalty": 0.9}, {"presence_penalty": -1}]
)
def test_candidate_count_is_none_when_all_logits_matter(overrides):
    assert Sampler(SamplingParams(), [1]).candidate_count == 40
    assert Sampler(SamplingParams(**overrides), [1]).candidate_count is None


@pytest.mark.parametrize("alternatives", [0, 3])
def test_logprobs_precede_temperature_and_penalties(alternatives):
    logits = make_logits("peaked", 40_001)
    expected = logits - np.log(np.exp(logits.astype(float)).sum())
    params = SamplingParams(temperature=0.5, repeat_penalty=1.1, repeat_last_n=-1, logprobs=alternatives, seed=0)
    token, logprob = Sampler(params, range(len(logits))).sample_token(logits.copy())
    assert (logprob.token, logprob.logprob) == (token, pytest.approx(expected[token], abs=1e-5))
    best = np.argsort(-logits)[:alternatives]
    assert logprob.top == tuple((token_id, pytest.approx(expected[token_id], abs=1e-5)) for token_id in best)


@pytest.mark.parametrize("params", [SamplingParams(temperature=0), SamplingParams(), UNFILTERED])
@pytest.mark.parametrize(("index", "value"), [(3, np.nan), (-1, np.nan), (700, np.inf), (slice(None), -np.inf)])
def test_non_finite_logits_raise_error(params, index, value):
    logits = make_logits("flat")
    logits[index] = value
    with pytest.raises(NonFiniteError, match="no token can be sampled"):
        sample_tokens(params, logits, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, np.nan, np.inf, "1", None)],
        *[("top_k", value) for value in (-1, 1.5, True)],
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("repeat_penalty", 0),
        ("repeat_last_n", -2),
        ("presence_penalty", 3),
        ("frequency_penalty", np.nan),
        ("seed", 0.5),
        ("logprobs", -1),
    ],
)
def test_invalid_sampling_param_error_names_it(name, value):
    with pytest.raises(InputError, match=name):
        SamplingParams(**{name: value})


def test_sampling_defaults_come_from_checkpoint():
    def load_defaults(**values):
        metadata = {f"general.sampling.{key}": value for key, value in values.items()}
        return SamplingParams.from_checkpoint(Checkpoint("tiny", Path(), metadata, {}))

    assert load_defaults() == SamplingParams(temperature=0.8, top_k=40, top_p=0.95, min_p=0, repeat_penalty=1)
    assert load_defaults(temp=0.5, top_k=-1, penalty_repeat=1.1) == SamplingParams(0.5, top_k=0, repeat_penalty=1.1)
    with pytest.raises(ModelFileError, match="top_p"):
        load_defaults(top_p=7.0)
