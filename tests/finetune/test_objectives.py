"""DPO, GRPO, contrastive and full fine-tuning, compared with recorded results and with inference."""

import json
import math
import signal

import numpy as np
import pytest
from support import finetuning, tiny_bert, tiny_models

import ropewalk
from ropewalk.engine.load_config import LoadConfig
from ropewalk.finetune import model as trainable_model
from ropewalk.finetune import step
from ropewalk.finetune.config import TrainingConfig
from ropewalk.finetune.data.dataset import DatasetLoader
from ropewalk.finetune.data.example import Example, RolloutPrompt
from ropewalk.finetune.data.store import SampleView
from ropewalk.finetune.objectives.contrastive import ContrastiveObjective
from ropewalk.finetune.objectives.dpo import PreferenceObjective
from ropewalk.finetune.objectives.grpo import PolicyObjective
from ropewalk.finetune.objectives.sft import SupervisedObjective
from ropewalk.finetune.rewards import resolve_reward
from ropewalk.finetune.rollout import Completion, RolloutEngine
from ropewalk.finetune.train import build_trainable_model


def score_vowels(prompt, completion, record):
    return sum(map(completion.count, "aeiou"))


RUNS = {
    "dpo": {"objective": "dpo", "data": finetuning.PREFERENCES, "batch_size": 2},
    "grpo": {"objective": "grpo", "data": finetuning.CHATS, "reward": score_vowels, "max_tokens": 6, "batch_size": 2},
    "contrastive": {"data": finetuning.TRIPLETS},
    "full": {"method": "full", "data": finetuning.CHATS, "batch_size": 2},
}


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("objectives")
    paths = {name: tiny_models.write_gguf(name, directory / f"{name}.gguf") for name in finetuning.PEFT_MODELS}
    return paths | {"bert": tiny_bert.write_hf_model("bert/mean", directory / "bert")}


@pytest.fixture
def run_training(model_paths, tmp_path):
    def run_named(name, source=None, **options):
        defaults = {"out": tmp_path / "out.gguf", "on_note": lambda _: None, "steps": 1}
        defaults |= {} if name == "contrastive" else {"chat_template": finetuning.TEMPLATE}
        source = source or model_paths["bert" if name == "contrastive" else "llama"]
        return ropewalk.train(source, **defaults | RUNS[name] | options)

    return run_named


class Problem:
    """A model in exact mode, with the options of the recorded references."""

    def __init__(self, path, **options):
        loader = LoadConfig(source=path, exact=True).create_loader()
        self.config = TrainingConfig(rank=finetuning.RANK, alpha=finetuning.ALPHA, **options).resolve_defaults(1, 96)
        self.model = build_trainable_model(loader, self.config)
        self.dataset_loader = DatasetLoader(loader, self.config.objective, chat_template=finetuning.TEMPLATE)

    def load_samples(self, data):
        return list(SampleView(self.dataset_loader.load_samples(data, lambda _: None)))

    def assert_matches_reference(self, prefix, parameters, batch):
        results, gradient = zip(*(self.model.compute_gradient(parameters, task) for task in batch.tasks), strict=True)
        gradient = sum(gradient) / batch.normalizer
        if self.config.method == "full":
            actual = self.model.get_weights(gradient)
        else:
            pairs = self.model.get_pairs(gradient).items()
            actual = {f"{name}/{key}": values for name, pair in pairs for key, values in zip("ab", pair, strict=True)}
        actual["loss"] = batch.collect_metrics(results)["loss"]
        with np.load(finetuning.OBJECTIVE_REFERENCE_PATH) as reference:
            names = [key.removeprefix(prefix) for key in reference if key.startswith(prefix)]
            assert len(names) > 2
            for name in names:
                expected = reference[prefix + name]
                difference = finetuning.sample_gradient(actual[name]) - expected
                assert np.linalg.norm(difference) <= 3e-4 * np.linalg.norm(expected), name


@pytest.mark.parametrize("shares_prompts", [True, False])
def test_dpo_loss_and_gradient_match_trl(shares_prompts, model_paths):
    problem = Problem(model_paths["llama"], objective="dpo")
    problem.model.can_share_prefixes = shares_prompts
    parameters = finetuning.make_initial_parameters("llama")
    samples = problem.load_samples(finetuning.PREFERENCES)
    batch = PreferenceObjective(problem.model, problem.config).prepare_batch(parameters, samples, 1)
    problem.assert_matches_reference("dpo/", parameters, batch)


def test_grpo_loss_and_gradient_match_trl(model_paths):
    problem = Problem(model_paths["llama"], objective="grpo", beta=finetuning.KL_WEIGHT)
    tokenizer = problem.dataset_loader.tokenizer
    objective = PolicyObjective(problem.model, problem.config, resolve_reward("exact"), tokenizer, 64)
    prompts = [Example(np.int32(tokenizer.encode(text)), None) for text in finetuning.ROLLOUTS]
    groups = [
        [Completion(ids, [0] * len(ids), 0) for ids in map(tokenizer.encode, group)]
        for group in finetuning.ROLLOUTS.values()
    ]
    rewards = np.array([list(group.values()) for group in finetuning.ROLLOUTS.values()])
    batch = objective.build_batch(prompts, groups, rewards)
    objective.close()
    problem.assert_matches_reference("grpo/", finetuning.make_initial_parameters("llama"), batch)


@pytest.mark.parametrize("name", finetuning.PEFT_MODELS)
def test_full_loss_and_gradient_match_pytorch(name, model_paths, monkeypatch):
    monkeypatch.setattr("ropewalk.finetune.output_head._LOGIT_CHUNK_ROWS", 48)
    problem = Problem(model_paths[name], method="full")
    parameters = problem.model.initialize_parameters(0)
    samples = problem.load_samples(finetuning.CHATS)
    batch = SupervisedObjective(problem.model, problem.config).prepare_batch(parameters, samples, 1)
    problem.assert_matches_reference(f"full/{name}/", parameters, batch)


def test_contrastive_loss_and_gradient_match_sentence_transformers(model_paths, monkeypatch):
    monkeypatch.setattr("ropewalk.finetune.data.packing.MAX_PACK_TOKENS", 30)
    problem = Problem(model_paths["bert"], objective="contrastive", method="full")
    parameters = problem.model.initialize_parameters(0)
    samples = problem.load_samples(finetuning.TRIPLETS)
    batch = ContrastiveObjective(problem.model, problem.config).prepare_batch(parameters, samples, 1)
    assert len(batch.tasks) > 1
    problem.assert_matches_reference("contrastive/", parameters, batch)


def test_preference_layouts_give_same_tokens(model_paths):
    problem = Problem(model_paths["llama"], objective="dpo")
    (conversational,) = finetuning.PREFERENCES[:1]
    texts = {key: messages[0]["content"] for key, messages in conversational.items()}
    implicit = {key: conversational["prompt"] + conversational[key] for key in ("chosen", "rejected")}
    sharegpt = {"conversations": [{"from": "human", "value": texts["prompt"]}]}
    sharegpt |= {key: {"from": "gpt", "value": texts[key]} for key in implicit}
    raw_text = {"chosen": "Q: XZ", "rejected": "Q: Y"}
    *samples, raw = problem.load_samples(
        [conversational, texts, implicit, implicit | {"prompt": "?"}, sharegpt, raw_text]
    )
    assert len({tuple(np.concatenate(example[:2]).tobytes() for example in sample) for sample in samples}) == 1
    targets = [problem.dataset_loader.tokenizer.decode(side.token_ids[side.loss_mask].tolist()) for side in raw]
    assert [text.strip() for text in targets] == ["XZ", "Y"]


def test_dpo_validation_margin_matches_inference(run_training, model_paths):
    result = run_training("dpo", val_data=finetuning.PREFERENCES[:1], steps=4, exact=True, learning_rate=3e-3)
    assert result.validation_metrics[0] == pytest.approx({"loss": math.log(2), "accuracy": 0.5, "margin": 0})

    def compute_margin(lora):
        record = finetuning.PREFERENCES[0]
        pairs = (
            {"prompt": record["prompt"][0]["content"], "completion": record[key][0]["content"]}
            for key in ("chosen", "rejected")
        )
        with ropewalk.load(model_paths["llama"], lora=lora, exact=True) as model:
            chosen, rejected = (model.score("".join(finetuning.render_record(pair))).sum() for pair in pairs)
        return 0.1 * (chosen - rejected)

    expected = compute_margin(result.out) - compute_margin(None)
    assert result.validation_metrics[result.best_step]["margin"] == pytest.approx(expected, abs=1e-3)
    assert expected > 0.5


@pytest.mark.parametrize(("name", "checkpoints_gradients"), [("llama", False), ("gemma3", True)])
def test_grpo_raises_reward_with_sampler_logprobs(name, checkpoints_gradients, run_training, tmp_path, monkeypatch):
    if checkpoints_gradients:
        monkeypatch.setattr(trainable_model.TrainableModel, "_count_recomputed_layers", lambda *_: 2)
    path = tiny_models.write_gguf(name, tmp_path / "quantized.gguf", "Q8_0")
    result = run_training("grpo", path, steps=14, learning_rate=0.01, data=finetuning.CHATS[:1] * 2)
    rewards = [metrics["reward"] for metrics in result.metrics]
    assert np.mean(rewards[-3:]) > 2 * rewards[0]
    assert 0 < max(metrics["max_logprob_difference"] for metrics in result.metrics) < 1e-5


def test_rollouts_share_prompt_only_within_one_step(model_paths):
    model = Problem(model_paths["llama"], objective="grpo").model
    engine = RolloutEngine(model, end_ids=(), max_tokens=3, max_length=32)
    prompt = list(range(10, 30))
    for parameters in (model.initialize_parameters(0), finetuning.make_initial_parameters("llama")):
        (greedy,) = engine.decode_greedily(parameters, [prompt])
        (group,) = engine.sample_groups(parameters, [prompt], [[1, 2, 1]])
        assert [completion.cached_token_count for completion in (greedy, *group)] == [0, 19, 19, 19]
        assert group[0] == group[2] != group[1]
    engine.close()


def test_builtin_and_file_rewards_score_completions(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"type": "object", "required": ["a"]}))
    (tmp_path / "reward.py").write_text(
        "def score(prompt, completion, record): return completion == prompt + record['x']"
    )
    prompt = RolloutPrompt(text="Q", reference="42", record={"x": "!"})
    cases = {
        "exact": (["42", "<think>41</think> 42\n"], ["421", ""]),
        r"regex:\d+:\d+": (["1:2 "], ["1:2x"]),
        f"json-schema:{tmp_path}/schema.json": (['{"a": 1}'], ["{}", '{"a": NaN}', '{"a"']),
        f"{tmp_path}/reward.py:score": (["Q!"], ["Q"]),
    }
    for name, (correct, wrong) in cases.items():
        scores = [resolve_reward(name).score(prompt, text) for text in correct + wrong]
        assert scores == [1] * len(correct) + [0] * len(wrong), name


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        ("grpo", {"reward": None}, "needs reward"),
        ("grpo", {"reward": "regex:("}, "invalid regular expression"),
        ("grpo", {"reward": "missing.py:score"}, "cannot be loaded"),
        ("grpo", {"reward": "exact", "data": [{"prompt": "Q"}]}, "needs an answer"),
        ("grpo", {"reward": lambda *_: math.nan}, "must return a finite number"),
        ("grpo", {"reward": lambda *_: 1 / 0}, "raised ZeroDivisionError"),
        ("grpo", {"group_size": 1}, "group_size"),
        ("grpo", {"method": "full"}, "needs method lora"),
        ("dpo", {"data": finetuning.CHATS}, "needs chosen and rejected"),
        ("dpo", {"reward": "exact"}, "option of objective grpo"),
        ("dpo", {"objective": "contrastive"}, "a generative model"),
        ("contrastive", {"objective": "sft"}, "an embedding model"),
        ("contrastive", {"data": [{"sentence1": "a", "sentence2": "b", "score": 0.1}]}, "every pair as a match"),
        ("full", {"quant": "Q8_0"}, "quant is an option of method lora"),
        ("full", {"rank": 4}, "rank is an option of method lora"),
    ],
)
def test_objective_rejects_unsuitable_options(name, options, pattern, run_training):
    with pytest.raises(ropewalk.InputError, match=pattern):
        run_training(name, **options)


def test_grpo_step_without_reward_differences_has_no_gradient(run_training):
    (metrics,) = run_training("grpo", reward=lambda *_: 0.1).metrics
    assert (metrics["uniform_group_fraction"], metrics["gradient_norm"], metrics["loss"]) == (1, 0, 0)


def test_contrastive_validation_loss_matches_embeddings(run_training, model_paths):
    records = [{"query": record["anchor"], "document": record["positive"]} for record in finetuning.TRIPLETS]
    result = run_training("contrastive", val_data=records + records[:1], steps=3, exact=True, learning_rate=1e-3)
    with ropewalk.load(model_paths["bert"], lora=result.out, exact=True) as model:
        queries, documents = (model.embed([record[key] for record in records]) for key in records[0])
    weights = np.exp(queries @ documents.T / 0.05)[[0, 1, 2, 0]]
    counts = np.array([[1, 1, 1], [2, 1, 1], [2, 1, 1], [1, 1, 1]])  # a repeated positive is not its own negative
    expected = -np.log(weights[range(4), [0, 1, 2, 0]] / (weights * counts).sum(1)).mean()
    assert result.validation[result.best_step] == pytest.approx(expected, rel=1e-3)
    assert expected < result.validation[0]


def test_full_training_writes_model_with_its_validation_loss(run_training, tmp_path, monkeypatch):
    source = tiny_models.write_hf_model("llama", tmp_path / "hf")
    result = run_training("full", source, val_data=finetuning.CHATS[:1], steps=3, learning_rate=1e-3, exact=True)
    prompt, completion = finetuning.render_record(finetuning.CHATS[0])
    with ropewalk.load(result.out, exact=True) as model:
        assert model.tokenizer.chat_template == finetuning.TEMPLATE
        loss = -model.score(prompt + completion, len(model.tokenize(prompt))).mean()
    assert loss == pytest.approx(result.validation[result.best_step], rel=1e-3)
    assert loss < 0.8 * result.validation[0]

    expected = result.out.read_bytes()
    monkeypatch.setattr(step, "_MAX_COPIED_PARAMETER_COUNT", 0)
    monkeypatch.setattr(step, "_CHUNK_SIZE", 50_000)
    result = run_training("full", source, val_data=finetuning.CHATS[:1], steps=3, learning_rate=1e-3, exact=True)
    assert result.out.read_bytes() == expected


def test_full_training_rejects_quantized_model(run_training, tmp_path):
    with pytest.raises(ropewalk.InputError, match="has Q8_0"):
        run_training("full", tiny_models.write_gguf("llama", tmp_path / "quantized.gguf", "Q8_0"))


@pytest.mark.parametrize("name", RUNS)
def test_objective_resumes_to_same_bytes(name, run_training, tmp_path):
    def interrupt_run(result):
        if len(result.losses) == 2:
            signal.raise_signal(signal.SIGINT)

    expected = run_training(name, steps=4, out=tmp_path / "expected.gguf")
    with pytest.raises(KeyboardInterrupt):
        run_training(name, steps=4, on_step=interrupt_run)
    result = run_training(name, steps=4, resume=True, threads=1)
    assert result.metrics == expected.metrics
    assert result.out.read_bytes() == expected.out.read_bytes()
