"""Token sampling: penalties, then temperature, top-k, top-p and min-p, in the order that transformers uses.

Tokens are ranked by logit, with ties going to the lowest id. A vocabulary can have 262,144 tokens, so most logits
are read only once.
"""

import hashlib
import math
import os
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, count

import numpy as np
from numpy.typing import NDArray

from ropewalk.engine.outputs import TokenLogprob
from ropewalk.engine.params import SamplingParams
from ropewalk.errors import NonFiniteError

Logits = NDArray[np.float32]

_MIN_TEMPERATURE = 1e-6  # a lower temperature is treated as 0
_BLOCK_SIZE = 256  # logits per block
_BLOCKS_PER_BATCH = 128  # blocks exponentiated at a time, so that the temporaries stay in the CPU cache
_PROPOSAL_COUNT = 2 * _BLOCK_SIZE  # per rejection sampling round; at worst about 1 in _BLOCK_SIZE is accepted


class Sampler:
    """Samples the tokens of one request. A draw depends on the seed and the token's index, not on earlier draws."""

    def __init__(self, params: SamplingParams, prompt_tokens: Sequence[int]) -> None:
        self._params = params
        self._is_greedy = params.temperature < _MIN_TEMPERATURE or params.top_k == 1
        self._seed = int.from_bytes(os.urandom(8)) if params.seed is None else int(params.seed)
        self._token_index = len(prompt_tokens)
        window = 0 if params.repeat_penalty == 1 else int(params.repeat_last_n)
        text_tokens = (token for token in prompt_tokens if token >= 0) if window else ()
        self._recent_tokens = deque(text_tokens, maxlen=None if window < 0 else window)
        logit_bias = params.logit_bias or {}
        self._biased_ids = np.fromiter(logit_bias, np.intp)
        self._biases = np.fromiter(logit_bias.values(), np.float32)
        self._has_positive_bias = bool((self._biases > 0).any())
        self._output_counts: Counter[int] = Counter()  # only with a presence or frequency penalty

    @property
    def candidate_count(self) -> int | None:
        """How many of the largest logits determine the next token (the others may be lowered), or None if all do."""
        params = self._params
        boosts_repeats = params.repeat_penalty < 1 or params.presence_penalty < 0 or params.frequency_penalty < 0
        top_k = 1 if self._is_greedy else int(params.top_k)
        if params.logprobs is not None or boosts_repeats or self._has_positive_bias or not top_k:
            return None
        return top_k + len({*self._recent_tokens, *self._output_counts}) + len(self._biased_ids)

    def sample_token(
        self,
        logits: Logits,
        top_k_ids: NDArray[np.int32] | None = None,
        token_mask: NDArray[np.uint32] | None = None,
        logsumexp: float | None = None,
    ) -> tuple[int, TokenLogprob | None]:
        """Sample the next token. Return it and, if requested, its log-probability.

        logits: float32 [vocab_size], which may be overwritten.
        top_k_ids: the ids of the `candidate_count` largest logits, in rank order and padded with -1, if known.
        token_mask: one bit per token, set if it is allowed. All of `top_k_ids` must be allowed.
        logsumexp: that of `logits`, if known.

        Raises NonFiniteError if the maximum logit is not finite.
        """
        params = self._params
        raw_logits = None if params.logprobs is None else logits.copy()
        self._apply_penalties(logits)
        if top_k_ids is not None and top_k_ids[0] < 0:
            top_k_ids = None
        if token_mask is not None and top_k_ids is None:
            is_disallowed = np.unpackbits(~token_mask.view(np.uint8), count=len(logits), bitorder="little")
            np.putmask(logits, is_disallowed.view(bool), -np.inf)
        token = self._select_token(logits, top_k_ids)
        self._token_index += 1
        self._recent_tokens.append(token)
        if params.presence_penalty or params.frequency_penalty:
            self._output_counts[token] += 1
        if raw_logits is None:
            return token, None
        return token, compute_token_logprob(raw_logits, token, int(params.logprobs or 0), logsumexp)

    def _apply_penalties(self, logits: Logits) -> None:
        params = self._params
        if self._recent_tokens:
            ids = np.fromiter(self._recent_tokens, np.intp)  # a duplicate id is assigned the same value again
            values = logits[ids]
            penalty = float(params.repeat_penalty)
            with np.errstate(over="ignore"):
                logits[ids] = np.where(values > 0, values / penalty, values * penalty)
        if self._output_counts:
            counts = np.fromiter(self._output_counts.values(), np.float32)
            penalties = float(params.presence_penalty) + float(params.frequency_penalty) * counts
            logits[np.fromiter(self._output_counts, np.intp)] -= penalties
        if len(self._biased_ids):
            logits[self._biased_ids] += self._biases

    def _select_token(self, logits: Logits, top_k_ids: NDArray[np.int32] | None) -> int:
        params = self._params
        top_k = 1 if self._is_greedy else int(params.top_k)
        temperature = 1.0 if self._is_greedy else float(params.temperature)
        top_p = float(params.top_p)
        min_p = float(params.min_p)
        key = f"{self._seed} {self._token_index}"
        if not self._is_greedy and not 0 < top_k < len(logits):
            return Distribution(logits, temperature).sample_token(top_p, min_p, key)
        if top_k_ids is None:
            if self._is_greedy:
                return _select_greedy_token(logits)
            ids = Distribution(logits).get_top_k(top_k)[0].tolist()
        else:
            ids = [token for token in top_k_ids.tolist() if token >= 0]
            is_penalized = self._recent_tokens or self._output_counts or len(self._biased_ids)
            if is_penalized and math.isfinite(logits[ids[0]]):  # penalties change the ranking
                ids = [token for _, token in sorted(zip((-logits[ids]).tolist(), ids, strict=True))]
        return ids[_sample_rank(logits[ids[:top_k]].tolist(), temperature, top_p, min_p, key)]


class Distribution:
    """softmax(logits / temperature), stored as blocks of consecutive tokens with the maximum of each block."""

    def __init__(self, logits: Logits, temperature: float = 1.0) -> None:
        if padding := -len(logits) % _BLOCK_SIZE:
            logits = np.concatenate([logits, np.full(padding, -np.inf, np.float32)])
        self._blocks = logits.reshape(-1, _BLOCK_SIZE)
        self._block_starts = np.arange(0, len(logits), _BLOCK_SIZE)
        self._block_maxima = logits[self._block_starts + self._blocks.argmax(axis=1)]  # 3x faster than max(axis=1)
        self._max_logit = float(self._block_maxima.max())
        self._temperature = temperature
        _validate_max_logit(self._max_logit)

    def compute_weights(self, logits: Logits) -> Logits:
        """Return the probabilities of `logits`, divided by that of the most probable token."""
        with np.errstate(over="ignore", under="ignore"):
            scaled = logits - self._max_logit
            scaled *= 1 / self._temperature
            return np.exp(scaled, out=scaled)

    @cached_property
    def total_weight(self) -> float:
        starts = range(0, len(self._blocks), _BLOCKS_PER_BATCH)
        batches = (self._blocks[start : start + _BLOCKS_PER_BATCH] for start in starts)
        return sum(float(self.compute_weights(batch).sum()) for batch in batches)

    def compute_logprob(self, logit: float) -> float:
        """Return the log-probability of a token that has this logit."""
        return (float(logit) - self._max_logit) / self._temperature - math.log(self.total_weight)

    def get_top_k(self, k: int) -> tuple[NDArray[np.intp], Logits]:
        """Return the ids and logits of the first `k` tokens by rank, excluding those whose logit is -inf."""
        # The k best blocks contain k tokens that reach `threshold`, so no other block has a top-k token.
        threshold = np.partition(self._block_maxima, -k)[-k] if k <= len(self._block_maxima) else -np.inf
        blocks = np.sort(_find_indices_above(self._block_maxima, k, threshold))
        values = self._blocks[blocks].ravel()
        indices = _find_indices_above(values, k, threshold)
        if len(indices) > 2 * k:
            indices = indices[_find_indices_above(values[indices], k, np.partition(values[indices], -k)[-k])]
        indices = indices[np.argsort(-values[indices], kind="stable")[:k]]
        indices = indices[values[indices] > -np.inf]
        return blocks[indices // _BLOCK_SIZE] * _BLOCK_SIZE + indices % _BLOCK_SIZE, values[indices]

    def sample_token(self, top_p: float, min_p: float, key: str) -> int:
        """Sample exactly, by rejection: a token outside the nucleus excludes all lower ranks from the next draw."""
        keys = (f"{key} {attempt}" for attempt in count())
        threshold = self._max_logit + self._temperature * math.log(min_p) if min_p else -np.inf
        token = self._sample_above(threshold, self._blocks.size, keys)
        while top_p < 1 and not self._is_in_nucleus(token, top_p):
            token = self._sample_above(self._blocks.item(token), token, keys)
        return token

    def _sample_above(self, threshold: float, threshold_id: int, keys: Iterator[str]) -> int:
        """Sample from the tokens that outrank a token with the logit `threshold` and the id `threshold_id`."""

        def is_eligible(logits: Logits, ids: NDArray[np.intp]) -> NDArray[np.bool_]:
            return (logits > threshold) | ((logits == threshold) & (ids < threshold_id))

        # Propose a token as if it had its block's maximum weight; accept it with probability weight / maximum.
        bounds = self.compute_weights(self._block_maxima) * is_eligible(self._block_maxima, self._block_starts)
        cumulative = bounds.cumsum(dtype=np.float64)
        while True:
            block_draws, lane_draws = _generate_uniforms(next(keys), 2 * _PROPOSAL_COUNT).reshape(2, -1)
            blocks = cumulative.searchsorted(block_draws * cumulative[-1], "right")
            acceptance_draws, lanes = np.modf(lane_draws * _BLOCK_SIZE)
            ids = blocks * _BLOCK_SIZE + lanes.astype(np.intp)
            logits = self._blocks.take(ids)
            accepted = (acceptance_draws * bounds[blocks] < self.compute_weights(logits)) & is_eligible(logits, ids)
            if accepted.any():
                return int(ids[accepted.argmax()])

    def _is_in_nucleus(self, token: int, top_p: float) -> bool:
        """Return whether the tokens that outrank `token` have a total probability below `top_p`, or there are none."""
        logit = self._blocks.item(token)
        is_high_block = self._block_maxima >= logit  # only these blocks can contain tokens of higher rank
        high_blocks = is_high_block.nonzero()[0]
        token_offset = int(high_blocks.searchsorted(token // _BLOCK_SIZE)) * _BLOCK_SIZE + token % _BLOCK_SIZE
        outranking_weight = high_weight = 0.0
        for start in range(0, len(high_blocks), _BLOCKS_PER_BATCH):
            logits = self._blocks[high_blocks[start : start + _BLOCKS_PER_BATCH]].ravel()
            outranks = logits > logit
            lower_ids = slice(max(token_offset - start * _BLOCK_SIZE, 0))
            outranks[lower_ids] = logits[lower_ids] >= logit
            weights = self.compute_weights(logits)
            high_weight += float(weights.sum())
            outranking_weight += float(np.multiply(weights, outranks, out=weights).sum())
        # Any other block weighs from 1 to _BLOCK_SIZE times its maximum. These bounds almost always decide the result.
        min_low_weight = float(self.compute_weights(self._block_maxima[~is_high_block]).sum())
        if outranking_weight == 0 or outranking_weight < top_p * (high_weight + min_low_weight):
            return True
        max_total_weight = high_weight + _BLOCK_SIZE * min_low_weight
        return outranking_weight < top_p * max_total_weight and outranking_weight < top_p * self.total_weight


def _select_greedy_token(logits: Logits) -> int:
    token = int(logits.argmax())  # argmax treats NaN as the maximum
    _validate_max_logit(logits[token])
    return token


def _sample_rank(logits: list[float], temperature: float, top_p: float, min_p: float, key: str) -> int:
    """Sample an index into a few descending `logits`. NumPy is slower here, since a step leaves the CPU caches cold."""
    max_logit = logits[0]
    _validate_max_logit(max_logit)
    weights = [math.exp((logit - max_logit) / temperature) for logit in logits]
    cumulative = list(accumulate(weights))
    top_p_count = bisect_left(cumulative, top_p * cumulative[-1]) + 1
    retained_count = min(top_p_count, sum(weight >= min_p for weight in weights))
    uniform = (int.from_bytes(_generate_random_words(key, 1), "little") >> 11) * 2.0**-53
    return bisect_right(cumulative, uniform * cumulative[retained_count - 1], hi=retained_count - 1)


def compute_token_logprob(logits: Logits, token: int, top_count: int, logsumexp: float | None) -> TokenLogprob:
    """Return the log-probability of `token`, with the `top_count` most probable tokens."""
    distribution = Distribution(logits)
    logsumexp = -distribution.compute_logprob(0) if logsumexp is None else logsumexp
    ranked = zip(*distribution.get_top_k(min(top_count, len(logits))), strict=True) if top_count else ()
    top = tuple((int(token_id), float(logit) - logsumexp) for token_id, logit in ranked)
    return TokenLogprob(token=token, logprob=float(logits[token]) - logsumexp, top=top)


def _generate_uniforms(key: str, size: int) -> NDArray[np.float64]:
    """Return `size` numbers in [0, 1) that depend only on `key`."""
    return (np.frombuffer(_generate_random_words(key, size), "<u8") >> 11) * 2.0**-53


def _generate_random_words(key: str, word_count: int) -> bytes:
    return hashlib.shake_128(key.encode()).digest(8 * word_count)


def _validate_max_logit(max_logit: float) -> None:
    if not math.isfinite(max_logit):
        raise NonFiniteError(
            f"The model's maximum logit is {max_logit}, so no token can be sampled. Its weights may be damaged."
        )


def _find_indices_above(values: Logits, min_count: int, threshold: float) -> NDArray[np.intp]:
    """Return the indices of all `values` above `threshold`, then of those equal to it, up to `min_count` in all."""
    above = (values > threshold).nonzero()[0]
    if len(above) >= min_count:
        return above
    return np.concatenate([above, (values == threshold).nonzero()[0][: min_count - len(above)]])
