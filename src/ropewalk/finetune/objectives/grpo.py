"""Group relative policy optimization (Shao et al., 2024), on-policy, with the loss averaged over a batch's tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from ropewalk import tensor as T
from ropewalk.engine.kv_cache.page_pool import count_pages
from ropewalk.finetune.config import TrainingConfig
from ropewalk.finetune.data.example import Example, Sample
from ropewalk.finetune.data.packing import MAX_PACK_TOKENS, pack_samples
from ropewalk.finetune.losses import LossTask, TargetOutputs
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.objectives.interface import Batch, Metrics, Objective
from ropewalk.finetune.parameters import FloatArray
from ropewalk.finetune.rewards import Reward
from ropewalk.finetune.rollout import Completion, RolloutEngine
from ropewalk.text import Tokenizer

_MAX_SEQUENCES_PER_PACK = 32
_ADVANTAGE_EPSILON = 1e-4


@dataclass(frozen=True)
class PolicyLoss:
    """The inputs are each target's advantage, its log-probability in the sampler and, with `beta`, in the reference."""

    beta: float

    @property
    def metric_names(self) -> tuple[str, ...]:
        return ("loss", "max_logprob_difference", *(["kl"] if self.beta else []))

    def __call__(self, outputs: TargetOutputs, inputs: Sequence[T.Array]) -> list[T.Array]:
        advantages, sampled_logprobs, *reference_logprobs = inputs
        # There is one update per sample, so the importance ratio is 1 and needs no clipping.
        ratios = T.exp(outputs.values - T.stop_gradient(outputs.values))
        loss = -(ratios * advantages).sum()
        max_difference = abs(outputs.values - sampled_logprobs).max()
        if not self.beta:
            return [loss, max_difference]
        log_ratios = reference_logprobs[0] - outputs.values
        divergence = (ratios * (T.exp(log_ratios) - log_ratios - 1)).sum()
        return [loss + self.beta * divergence, max_difference, divergence]


class PolicyObjective(Objective):
    """The validation loss is the negated mean reward of greedy completions."""

    def __init__(
        self, model: TrainableModel, config: TrainingConfig, reward: Reward, tokenizer: Tokenizer, max_length: int
    ) -> None:
        super().__init__(model, config)
        assert config.beta is not None and config.max_tokens
        self._loss = PolicyLoss(config.beta)
        self._reward = reward
        self._tokenizer = tokenizer
        self._reference_parameters = model.initialize_parameters(config.seed)
        self._engine = RolloutEngine(model, tokenizer.end_ids, config.max_tokens, max_length)
        model.use_paged_attention(1 + _MAX_SEQUENCES_PER_PACK * count_pages(max_length))

    def prepare_batch(self, parameters: FloatArray, samples: Sequence[Sample], step: int) -> Batch:
        assert self.config.group_size
        prompts = [example for (example,) in samples]
        seeds = np.random.default_rng([self.config.seed, 0, step]).integers(
            2**63, size=(len(prompts), self.config.group_size)
        )
        groups = self._engine.sample_groups(
            parameters, [prompt.token_ids.tolist() for prompt in prompts], seeds.tolist()
        )
        rewards = np.array(
            [
                [self._score_completion(prompt, completion) for completion in group]
                for prompt, group in zip(prompts, groups, strict=True)
            ]
        )
        return self.build_batch(prompts, groups, rewards)

    def build_batch(
        self, prompts: Sequence[Example], groups: Sequence[Sequence[Completion]], rewards: np.ndarray
    ) -> Batch:
        """Return the tasks for each prompt's group of completions, whose `rewards` are [prompt_count, group_size]."""
        deviations = rewards.std(axis=1, ddof=1, keepdims=True)
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (deviations + _ADVANTAGE_EPSILON)
        is_uniform = (rewards == rewards[:, :1]).all(axis=1)
        samples: list[Sample] = []
        target_inputs: list[tuple[float, float]] = []
        for index, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
            if self._loss.beta or not is_uniform[index]:  # otherwise the group has no gradient
                samples += _split_group(prompt, group)
                for advantage, completion in zip(advantages[index], group, strict=True):
                    target_inputs += ((advantage, logprob) for logprob in completion.logprobs)

        tasks = []
        remaining_inputs = np.array(target_inputs, np.float32).reshape(-1, 2)
        packs = pack_samples(samples, _MAX_SEQUENCES_PER_PACK, self.model.can_share_prefixes, with_key_layout=True)
        for pack in packs:
            pack_inputs, remaining_inputs = np.split(remaining_inputs, [np.count_nonzero(pack.sequence_indices >= 0)])
            inputs = [np.pad(column, (0, len(pack.labels) - len(column))) for column in pack_inputs.T]
            if self._loss.beta:
                inputs.append(self.model.compute_outputs(self._reference_parameters, pack))
            tasks.append(LossTask(pack, self._loss, tuple(inputs)))

        completions = [completion for group in groups for completion in group]
        target_count = sum(len(completion.token_ids) for completion in completions)
        metrics = {
            "reward": float(rewards.mean()),
            "uniform_group_fraction": float(is_uniform.mean()),
            **self._describe_completions(completions),
        }
        metrics = metrics if tasks else dict.fromkeys(self._loss.metric_names, 0.0) | metrics
        return Batch(tasks=tasks, normalizer=target_count, token_count=target_count, metrics=metrics)

    def compute_validation_metrics(self, parameters: FloatArray, samples: Iterable[Sample]) -> Metrics:
        prompts = [example for (example,) in samples]
        completions = self._engine.decode_greedily(parameters, (prompt.token_ids.tolist() for prompt in prompts))
        reward = fmean(map(self._score_completion, prompts, completions))
        return {"loss": 0.0 - reward, "reward": reward, **self._describe_completions(completions)}

    def close(self) -> None:
        self._engine.close()

    def _score_completion(self, prompt: Example, completion: Completion) -> float:
        assert prompt.rollout_prompt
        token_ids = (token_id for token_id in completion.token_ids if token_id not in self._tokenizer.end_ids)
        text = b"".join(map(self._tokenizer.get_output_bytes, token_ids)).decode(errors="replace")
        return self._reward.score(
            prompt.rollout_prompt, text.removeprefix(" " * self._tokenizer.vocabulary.space_prefix)
        )

    def _describe_completions(self, completions: Sequence[Completion]) -> Metrics:
        end_ids = self._tokenizer.end_ids
        return {
            "completion_length": fmean(len(completion.token_ids) for completion in completions),
            "truncated_fraction": fmean(completion.token_ids[-1] not in end_ids for completion in completions),
        }


def _split_group(prompt: Example, group: Sequence[Completion]) -> list[Sample]:
    """Return the group as samples that each share one copy of the prompt, and whose completions fit in a pack."""
    prompt_length = len(prompt.token_ids)
    samples: list[Sample] = []
    token_budget = 0
    for completion in group:
        token_ids = np.concatenate([prompt.token_ids, completion.token_ids], dtype=np.int32)
        if len(completion.token_ids) > token_budget or len(samples[-1]) == _MAX_SEQUENCES_PER_PACK:
            samples.append(())
            token_budget = max(MAX_PACK_TOKENS - prompt_length, prompt_length)
        samples[-1] += (Example(token_ids, np.arange(len(token_ids)) >= prompt_length),)
        token_budget -= len(completion.token_ids)
    return samples
