"""The requests that the scheduler runs: for generated tokens, for logits, or for the prompt's log-probabilities."""

import queue
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ropewalk.engine.kv_cache.manager import KVAllocation
from ropewalk.engine.logprobs import validate_finite
from ropewalk.engine.model_runner import Runner, StepOutput
from ropewalk.engine.multimodal import ImageInput, Prompt
from ropewalk.engine.outputs import END_OF_STREAM, FinishReason, Reply, TokenLogprob, Usage
from ropewalk.engine.params import SamplingParams
from ropewalk.engine.proposers import MAX_DRAFT_TOKENS, NgramProposer
from ropewalk.engine.sampler import Sampler, compute_token_logprob
from ropewalk.text.detokenizer import IncrementalDetokenizer


class Request:
    """A sequence to evaluate. `process_output` receives its output rows, and may append tokens or send outputs."""

    needs_all_rows = False  # whether it needs the output row of every token, or only of the last
    max_queued_outputs = 256  # with this many unread outputs, the request is paused
    allows_context_shift = False
    token_mask: NDArray[np.uint32] | None = None  # one bit per token that may come next
    cache_salt: bytes | None = b""  # only requests with equal salts share pages; None disables prefix caching
    isolates_prompt = False  # see `Model.isolate_prompts`

    runner: Runner  # set while the engine core has the request

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.tokens = list(prompt.tokens)
        self.computed_token_count = 0  # reset by preemption
        self.processed_token_count = 0  # tokens whose output rows were processed or skipped; survives preemption
        self.cached_token_count = 0  # prompt tokens found in the prefix cache
        self.estimated_cache_hit: int | None = None  # prompt tokens that were in the prefix cache on arrival
        self.dropped_token_count = 0  # how far context shifts have moved its token indices
        self.position_shift = 0  # how far they have moved its rotary positions
        self.allocation = KVAllocation(page_hasher=None, prompt_page_count=0)
        self.last_scheduled_step = 0
        self.is_finished = False
        self.output_queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.on_output: Callable[[], None] = lambda: None

    @property
    def remaining_token_count(self) -> int:
        return len(self.tokens) - self.computed_token_count

    @property
    def kv_length(self) -> int:
        """The number of tokens that its KV allocation covers."""
        return self.computed_token_count - self.dropped_token_count

    @property
    def next_output_index(self) -> int:
        """The index of the next token whose output row is needed."""
        return max(self.processed_token_count, 0 if self.needs_all_rows else len(self.tokens) - 1)

    @property
    def is_paused(self) -> bool:
        return self.output_queue.qsize() >= self.max_queued_outputs

    def propose_draft_tokens(self, max_count: int) -> list[int]:
        """Return up to `max_count` draft tokens for speculative decoding."""
        return []

    def get_candidate_counts(self, row_count: int) -> list[int]:
        """Return, for each of the next `row_count` rows, how many of its largest logits are needed, or 0 for all."""
        return [0] * row_count

    def process_output(self, output: StepOutput) -> None:
        """Consume the rows that end at `computed_token_count`. The request finishes if no token then remains."""
        raise NotImplementedError

    def send_output(self, output: Any) -> None:
        """Queue `output` for the caller."""
        self.output_queue.put(output)
        self.on_output()

    def finish(self, error: BaseException | None = None) -> None:
        """End the output stream, raising `error` in the caller if it is given."""
        self.is_finished = True
        self.send_output(error or END_OF_STREAM)

    def find_unencoded_image(self) -> ImageInput | None:
        """Return the image that the next token belongs to, if it has no embeddings yet."""
        placeholders = self.prompt.find_placeholders(self.computed_token_count, self.computed_token_count + 1)
        return next((placeholder.image for placeholder in placeholders if placeholder.image.embeddings is None), None)


class Constraint(Protocol):
    """A grammar that restricts the next token, for structured output."""

    @property
    def finished(self) -> bool: ...

    def compute_token_mask(self) -> NDArray[np.uint32] | None: ...

    def accept_token(self, token_id: int) -> None: ...

    def get_forced_tokens(self) -> list[int]: ...


class GenerationRequest(Request):
    """Samples up to `max_tokens` tokens. Sends one Reply, or one per token if `stream` is set.

    `prompt_logprobs` is the number of alternatives to report with each prompt token's log-probability.
    """

    def __init__(
        self,
        prompt: Prompt,
        *,
        params: SamplingParams,
        detokenizer: IncrementalDetokenizer,
        max_tokens: int,
        end_ids: Collection[int],
        stream: bool,
        constraint: Constraint | None = None,
        speculate: bool = True,
        context_shift: bool = False,
        stop_token_ids: Collection[int] = (),
        prompt_logprobs: int | None = None,
    ) -> None:
        super().__init__(prompt)
        self.token_mask = constraint.compute_token_mask() if constraint else None
        self.allows_context_shift = context_shift
        self._params = params
        self._sampler = Sampler(params, prompt.tokens)
        self._detokenizer = detokenizer
        self._max_tokens = max_tokens
        self._end_ids = end_ids
        self._stop_token_ids = stop_token_ids
        self.needs_all_rows = prompt_logprobs is not None
        self._prompt_top_count = prompt_logprobs or 0
        self._prompt_logprobs: list[TokenLogprob | None] | None = [None] if self.needs_all_rows else None  # until sent
        self._is_streaming = stream
        self._constraint = constraint
        self._proposer = NgramProposer(self.tokens) if speculate else None
        self._output_tokens: list[int] = []
        self._sent_token_count = 0
        self._logprobs: list[TokenLogprob] = []

    def propose_draft_tokens(self, max_count: int) -> list[int]:
        max_count = min(max_count, MAX_DRAFT_TOKENS, self._max_tokens - len(self._output_tokens) - 1)
        if not self._proposer or max_count < 1:
            return []
        forced_tokens = self._constraint.get_forced_tokens()[:max_count] if self._constraint else []
        return forced_tokens or self._proposer.propose_tokens(max_count)

    def get_candidate_counts(self, row_count: int) -> list[int]:
        if self.needs_all_rows and not self._output_tokens:
            return [0] * row_count
        # Each later row may have one more penalized token, and its grammar mask is not known yet.
        first_count = min(self._sampler.candidate_count or 0, 2**30)
        return [first_count + row if first_count and not (row and self._constraint) else 0 for row in range(row_count)]

    def process_output(self, output: StepOutput) -> None:
        if self._prompt_logprobs is not None:
            self._prompt_logprobs += self._score_prompt_rows(output.rows)
            if self.computed_token_count < len(self.prompt.tokens):
                return
            if not self._max_tokens:
                self.send_delta("length")
                return
            output = output.slice_rows(len(output.rows) - 1, len(output.rows))
        assert output.top_k_ids is not None
        logsumexp = None if self._params.logprobs is None else self.runner.logsumexp(output.rows[:1]).item()
        token, logprob = self._sampler.sample_token(output.rows[0], output.top_k_ids[0], self.token_mask, logsumexp)
        if token in self._end_ids or token in self._stop_token_ids:
            self.send_delta("stop", stop_token=token if token in self._stop_token_ids else None)
            return
        self._output_tokens.append(token)
        self._detokenizer.push_token(token)
        if logprob:
            self._logprobs.append(logprob)
        if self._constraint:
            self._constraint.accept_token(token)
        is_grammar_complete = self._constraint and self._constraint.finished
        if is_grammar_complete or self._detokenizer.stopped or len(self._output_tokens) == self._max_tokens:
            self.send_delta("stop" if is_grammar_complete else "length")
            return
        self.token_mask = self._constraint.compute_token_mask() if self._constraint else None
        self.tokens.append(token)
        if self._is_streaming:
            self.send_delta(None)

    def _score_prompt_rows(self, logits: NDArray[np.float32]) -> list[TokenLogprob | None]:
        """Return the log-probability of the prompt token that follows each row of `logits`, if there is one."""
        target_ids = self.prompt.tokens[self.computed_token_count - len(logits) + 1 : self.computed_token_count + 1]
        logsumexps = self.runner.logsumexp(logits)[0].tolist() if target_ids else []
        return [
            compute_token_logprob(row, token, self._prompt_top_count, logsumexp) if token >= 0 else None
            for row, token, logsumexp in zip(logits, target_ids, logsumexps, strict=False)
        ]

    def send_delta(self, finish_reason: FinishReason | None, stop_token: int | None = None) -> None:
        """Send everything generated since the previous call, as one Reply."""
        text, reasoning, tool_calls = self._detokenizer.take_delta(final=finish_reason is not None)
        if self._detokenizer.stopped or finish_reason == "stop":
            finish_reason = "tool_calls" if self._detokenizer.tool_call_count else "stop"
        usage = Usage(
            prompt_tokens=len(self.prompt.tokens) + self.prompt.dropped_token_count,
            completion_tokens=len(self._output_tokens),
            cached_tokens=self.cached_token_count,
            dropped_tokens=self.prompt.dropped_token_count + self.dropped_token_count,
            reasoning_tokens=self._detokenizer.reasoning_token_count,
        )
        delta = Reply(
            text=text,
            tokens=self._output_tokens[self._sent_token_count :],
            logprobs=None if self._params.logprobs is None else self._logprobs[self._sent_token_count :],
            finish_reason=finish_reason,
            usage=usage,
            image_sizes=self.prompt.image_sizes,
            reasoning=reasoning,
            tool_calls=tool_calls,
            stop_reason=self._detokenizer.matched_stop or stop_token,
        )
        if self._prompt_logprobs is not None:
            prompt_tokens = [max(-1, token) for token in self.prompt.tokens]
            delta = replace(delta, prompt_tokens=prompt_tokens, prompt_logprobs=self._prompt_logprobs)
            self._prompt_logprobs = None
        self._sent_token_count = len(self._output_tokens)
        self.send_output(delta)


class LogitsRequest(Request):
    """Computes the logits of the tokens from index `start` on.

    With `out` [token_count, vocab_size], it writes them there. Otherwise it sends a copy of each step's rows, and
    pauses until that is read.
    """

    needs_all_rows = True
    max_queued_outputs = 1

    def __init__(self, prompt: Prompt, start: int = 0, out: NDArray[np.float32] | None = None) -> None:
        super().__init__(prompt)
        self.processed_token_count = start
        self._out = out

    def process_output(self, output: StepOutput) -> None:
        logits = validate_finite(output.rows)
        if self._out is None:
            self.send_output(logits.copy())
        else:
            self._out[self.computed_token_count - len(logits) : self.computed_token_count] = logits


class ScoringRequest(Request):
    """Fills `scores` with the log-probability of each token from index `start` on. An image token's stays 0."""

    needs_all_rows = True

    def __init__(self, prompt: Prompt, start: int) -> None:
        super().__init__(replace(prompt, tokens=prompt.tokens[:-1]))
        self.processed_token_count = start - 1
        self._target_ids = np.array(prompt.tokens[1:])
        self.scores = np.zeros(len(self._target_ids), np.float32)

    def process_output(self, output: StepOutput) -> None:
        logits = output.rows
        span = slice(self.computed_token_count - len(logits), self.computed_token_count)
        target_ids = self._target_ids[span]
        logprobs = logits[np.arange(len(logits)), target_ids.clip(0)] - self.runner.logsumexp(logits)[0]
        self.scores[span] = validate_finite(np.where(target_ids < 0, 0, logprobs))
