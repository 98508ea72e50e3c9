"""Samples completions from the parameters in training, through the serving engine and on the same weights."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from ropewalk import tensor as T
from ropewalk.engine.core import EngineCore
from ropewalk.engine.kv_cache.context_shift import ContextShifter
from ropewalk.engine.kv_cache.factory import create_kv_cache
from ropewalk.engine.model_runner import (
    InputValues,
    LogitsHead,
    ModelRunner,
    PagedForwardBatch,
    ScheduledChunk,
    StepOutput,
)
from ropewalk.engine.multimodal import Prompt
from ropewalk.engine.outputs import OutputStream
from ropewalk.engine.params import SamplingParams
from ropewalk.engine.pooler import collect_outputs
from ropewalk.engine.request import Request
from ropewalk.engine.sampler import Sampler
from ropewalk.engine.scheduler import Scheduler
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.parameters import FloatArray
from ropewalk.models import Network

_GREEDY_PARAMS = SamplingParams(temperature=0)


class Completion(NamedTuple):
    token_ids: list[int]  # including the end token, unless it was truncated
    logprobs: list[float]  # of each token, unless decoding was greedy
    cached_token_count: int  # prompt tokens found in the prefix cache


class _PolicyHead(LogitsHead):
    """Makes the parameters an input of the program, so that a new step compiles nothing."""

    parameters: FloatArray

    def __init__(self, model: TrainableModel, vocab_size: int) -> None:
        super().__init__(vocab_size)
        self._model = model

    def trace_outputs(self, network: Network, batch: PagedForwardBatch) -> list[T.Array]:
        layout = self._model.text_layout
        parameters = batch.add_input("parameters", (layout.size,), np.dtype(np.float32))
        return super().trace_outputs(self._model.build_network(layout.split_matrices(parameters)), batch)

    def prepare_inputs(self, chunks: Sequence[ScheduledChunk]) -> InputValues:
        return super().prepare_inputs(chunks) | {"parameters": self.parameters}


class _RolloutRequest(Request):
    """Sends one `Completion`. Unlike a `Reply`, it has the end token, whose probability is trained too."""

    def __init__(self, prompt_ids: list[int], seed: int | None, max_tokens: int, end_ids: Collection[int]) -> None:
        super().__init__(Prompt(prompt_ids))
        self._is_greedy = seed is None
        params = _GREEDY_PARAMS if seed is None else SamplingParams(temperature=1, top_k=0, top_p=1, seed=seed)
        self._sampler = Sampler(params, prompt_ids)
        self._max_tokens = max_tokens
        self._end_ids = end_ids
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []

    def get_candidate_counts(self, row_count: int) -> list[int]:
        return [self._sampler.candidate_count or 0] * row_count

    def process_output(self, output: StepOutput) -> None:
        assert output.top_k_ids is not None
        token_id, _ = self._sampler.sample_token(output.rows[0], output.top_k_ids[0])
        self._token_ids.append(token_id)
        if not self._is_greedy:
            self._logprobs.append(output.rows.item(0, token_id) - self.runner.logsumexp(output.rows[:1]).item())
        if token_id in self._end_ids or len(self._token_ids) == self._max_tokens:
            self.send_output(Completion(self._token_ids, self._logprobs, self.cached_token_count))
        else:
            self.tokens.append(token_id)


class RolloutEngine:
    """Generates up to `max_tokens` tokens after each prompt, and `max_length` in all."""

    def __init__(self, model: TrainableModel, end_ids: Collection[int], max_tokens: int, max_length: int) -> None:
        network = model.loader.load_decoder()
        backend = model.loader.backend
        kv_cache = create_kv_cache(backend, network, max_length, model.loader.available_bytes, cache_size=None)
        context_shifter = ContextShifter(backend, network.attention_layers, kv_cache)
        self._core = EngineCore(Scheduler(kv_cache, context_shifter, max_length, end_ids))
        self._head = _PolicyHead(model, network.vocab_size)
        self._runner = ModelRunner(backend, network, self._head, kv_cache, max_length)
        self._end_ids = end_ids
        self._max_tokens = max_tokens
        self._max_length = max_length

    def sample_groups(
        self, parameters: FloatArray, prompts: Sequence[list[int]], seeds: Sequence[Sequence[int]]
    ) -> list[list[Completion]]:
        """Return a completion for each seed of each prompt, sampled from the model's unmodified distribution."""
        self._set_parameters(parameters)
        # Requests that start together would each compute their prompt, so it is put in the prefix cache first.
        self._run_requests(_RolloutRequest(prompt, None, 1, ()) for prompt in prompts)
        pairs = ((prompt, seed) for prompt, group in zip(prompts, seeds, strict=True) for seed in group)
        completions = iter(self._run_requests(self._create_request(*pair) for pair in pairs))
        return [[next(completions) for _ in group] for group in seeds]

    def decode_greedily(self, parameters: FloatArray, prompts: Iterable[list[int]]) -> list[Completion]:
        """Return the most probable token at each step, for each prompt."""
        self._set_parameters(parameters)
        return self._run_requests(self._create_request(prompt, None) for prompt in prompts)

    def close(self) -> None:
        self._core.stop_thread()

    def _set_parameters(self, parameters: FloatArray) -> None:
        self._head.parameters = parameters
        self._runner.cache_salt = os.urandom(16)  # the cached keys belong to the previous parameters

    def _create_request(self, prompt: list[int], seed: int | None) -> _RolloutRequest:
        return _RolloutRequest(prompt, seed, min(self._max_tokens, self._max_length - len(prompt)), self._end_ids)

    def _run_requests(self, requests: Iterable[Request]) -> list[Completion]:
        submit = partial(self._core.submit_request, runner=self._runner)
        streams = (OutputStream[Completion](request, submit, self._core.wake_thread) for request in requests)
        with closing(collect_outputs(streams)) as completions:
            return list(completions)
