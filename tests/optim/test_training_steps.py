"""Single batches: optimizer arithmetic, gradient accumulation, and model changes between steps."""

import numpy as np
import pytest
from classification_problem import flatten_parameters, get_parameter_bytes, make_classifier, make_points, make_trainer
from pytest import approx

from ropewalk import nn, optim
from ropewalk import tensor as T
from ropewalk.backends.cpu.backend import CpuBackend

X, Y = make_points()


def compute_gradient(model, x=X, y=Y):
    by_name = T.grad(lambda model: T.cross_entropy(model(T.array(x)), y).mean())(model)
    return np.concatenate([gradient.numpy().ravel() for gradient in by_name.values()])


def test_adamw_matches_formula_with_scheduled_hyperparameters(static):
    def get_hyperparameters(t):
        return {"lr": 0.1 / t, "weight_decay": 0.1 * t, "beta1": 0.5 + t / 20, "beta2": 0.9 - t / 20, "eps": 0.01 * t}

    schedules = {name: lambda step, _, name=name: get_hyperparameters(step)[name] for name in get_hyperparameters(1)}
    trainer = make_trainer(static, optim.AdamW(**schedules), make_classifier(dtype=np.float64))
    m = v = 0
    for t in range(1, 5):
        lr, decay, beta1, beta2, eps = get_hyperparameters(t).values()
        w = flatten_parameters(trainer.model)
        g = compute_gradient(trainer.model)
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        trainer.train(X, Y)
        expected = w * (1 - lr * decay) - lr * m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps)
        assert flatten_parameters(trainer.model) == approx(expected, abs=1e-12)


@pytest.mark.parametrize("clip_norm", [0.01, 100])
def test_sgd_clips_accumulated_gradient_by_global_norm(static, clip_norm):
    model = make_classifier(dtype=np.float64)
    trainer = make_trainer(static, optim.SGD(lr=0.5, weight_decay=0.2, clip_norm=clip_norm), model, accumulate=2)
    w = flatten_parameters(model)
    g = compute_gradient(model)
    trainer.train(X[:16], Y[:16])
    assert trainer.train(X[16:], Y[16:]).gradient_norm == approx(np.linalg.norm(g))
    assert flatten_parameters(model) == approx(0.9 * w - 0.5 * g * min(1, clip_norm / np.linalg.norm(g)), abs=1e-12)


@pytest.mark.parametrize("loss", ["cross_entropy", "sum", "mean"])
def test_accumulated_batches_match_one_large_batch(static, loss):
    small_batch_model = make_classifier(dtype=np.float64)
    large_batch_model = make_classifier(dtype=np.float64)
    options = {"loss": loss, "optimizer": optim.SGD(lr=0.01), "static": static, "epochs": 3}
    small_batch_history = optim.fit(
        small_batch_model, optim.Dataset(X, Y), batch_size=5, accumulate=3, **options
    )  # 5 + 5 + 5, then 5 + 3
    large_batch_history = optim.fit(large_batch_model, optim.Dataset(X, Y), batch_size=15, **options)
    assert flatten_parameters(small_batch_model) == approx(flatten_parameters(large_batch_model), abs=1e-12)
    assert small_batch_history.losses == approx(large_batch_history.losses)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_evaluate_does_not_affect_training(static, accumulate):
    reference = make_trainer(static, accumulate=accumulate)
    evaluated = make_trainer(static, accumulate=accumulate)
    for _ in range(4):
        assert evaluated.evaluate(X, Y).loss == approx(reference.train(X, Y).loss)
        evaluated.train(X, Y)
    assert (get_parameter_bytes(evaluated.model), evaluated.steps) == (
        get_parameter_bytes(reference.model),
        4 // accumulate,
    )


def test_reset_clears_gradients_and_optionally_moments(static):
    reset_trainer = make_trainer(static, accumulate=2)
    reference = make_trainer(static, accumulate=2)
    for trainer in reset_trainer, reset_trainer, reset_trainer, reference, reference:
        trainer.train(X, Y)
    reset_trainer.reset()
    for trainer in reset_trainer, reference:
        trainer.train(X[:5], Y[:5], flush=True)
    assert get_parameter_bytes(reset_trainer.model) == get_parameter_bytes(reference.model)

    reset_trainer.reset(optimizer=True)
    fresh_trainer = make_trainer(static, model=make_classifier().update(reset_trainer.model.parameters()))
    for trainer in reset_trainer, fresh_trainer:
        trainer.train(X, Y, flush=True)
    assert (get_parameter_bytes(reset_trainer.model), reset_trainer.steps) == (
        get_parameter_bytes(fresh_trainer.model),
        1,
    )


def test_schedule_causes_no_recompilation(static, monkeypatch):
    calls = []
    model = make_classifier()
    model.layers.append(lambda x: calls.append(x) or x)
    trainer = make_trainer(static, optim.AdamW(lr=optim.cosine(0.1, 5), clip_norm=optim.linear(1, 5, 0.1)), model)
    trainer.train(X, Y)
    monkeypatch.delattr(CpuBackend, "compile_graph")
    for _ in range(4):
        trainer.train(X, Y)
    assert len(calls) == (1 if static else 5)


@pytest.mark.parametrize(
    "modify_model",
    [
        lambda model: model.update(make_classifier(seed=5).parameters()),
        lambda model: setattr(model.layers[0], "weight", model.layers[0].weight * 2),
        lambda model: model.layers.__setitem__(1, T.relu),
        lambda model: model.layers.append(T.tanh),
        lambda model: model.layers.__setitem__(2, nn.Linear(7, 4)),
        lambda model: model.layers[0].freeze("bias"),
    ],
)
def test_trainer_detects_model_changes(static, modify_model):
    existing_trainer = make_trainer(static, optim.SGD(lr=0.1))
    existing_trainer.train(X, Y)
    modify_model(existing_trainer.model)
    fresh_trainer = make_trainer(static, optim.SGD(lr=0.1), existing_trainer.model.with_parameters({}))
    assert existing_trainer.train(X, Y).loss == fresh_trainer.train(X, Y).loss
    assert get_parameter_bytes(existing_trainer.model) == get_parameter_bytes(fresh_trainer.model)


def test_unfrozen_parameter_starts_with_fresh_moments(static):
    trainer = make_trainer(static, optim.AdamW(lr=0.05, eps=0))
    first_layer = trainer.model.layers[0].freeze()
    before = first_layer.weight.numpy()
    for _ in range(3):
        trainer.train(X, Y)
    first_layer.unfreeze()
    trainer.train(X, Y)
    assert abs(first_layer.weight.numpy() - before) == approx(0.05, rel=1e-4)


def test_trainer_accepts_optimizer_replacement(static):
    trainer = make_trainer(static, optim.SGD())
    trainer.train(X, Y)
    before = flatten_parameters(trainer.model)
    trainer.optimizer = optim.AdamW(lr=0.05, eps=0)
    trainer.train(X, Y)
    assert abs(flatten_parameters(trainer.model) - before) == approx(0.05, rel=1e-4)


def test_trainer_updates_tuple_parameters_of_mixed_dtypes(static):
    class MixedDtypeModel(nn.Module):
        def __init__(self):
            self.pair = (T.array(1.0), T.array(2.0, np.float64))
            self.unused = T.array(5.0)

        def __call__(self, x):
            return x * self.pair[0].astype(np.float64) - self.pair[1]

    trainer = optim.Trainer(MixedDtypeModel(), "sum", optim.AdamW(lr=0.25, eps=0), static=static)
    for _ in range(2):
        trainer.train(np.ones(3))
    assert flatten_parameters(trainer.model) == approx([0.5, 2.5, 5])


def test_trainer_updates_parameters_in_shared_list(static):
    class SharedListModel(nn.Module):
        def __init__(self):
            self.first = self.second = [T.array(1.0)]

        def __call__(self, x):
            return x * (self.first[0] - self.second[0])

    trainer = optim.Trainer(SharedListModel(), "sum", optim.SGD(lr=0.25), static=static)
    trainer.train(np.ones(1))
    assert flatten_parameters(trainer.model) == approx([0.75, 1.25])
