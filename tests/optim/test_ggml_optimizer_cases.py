"""The cases of ggml's optimizer tests, which have closed-form results."""

import math

import numpy as np
import pytest
from pytest import approx

from ropewalk import nn, optim
from ropewalk import tensor as T

X = np.arange(6.0)
DATA = optim.Dataset(X)
UNIT_STEP_OPTIMIZER = optim.AdamW(lr=1, beta1=0, beta2=0, eps=0)


class OffsetModel(nn.Module):
    def __init__(self):
        self.w = T.array(3.0)

    def __call__(self, x):
        return x + self.w


class LinearModel(nn.Module):
    def __init__(self):
        self.slope = T.array(1.0)
        self.offset = T.array(3.0)

    def __call__(self, x):
        return self.slope * x + self.offset


def make_offset_trainer(static, loss="sum", **options):
    return optim.Trainer(OffsetModel(), loss, UNIT_STEP_OPTIMIZER, static=static, **options)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("shard_size", "batch_size"), [(s, b) for s in (1, 2, 3, 6) for b in range(s, 7, s)])
def test_batches_keep_labels_paired_and_shards_contiguous(shard_size, batch_size, shuffle):
    dataset = optim.Dataset(16 * X[:, None] + [0, 1], 256 * X, shard_size)
    dataset = dataset.shuffled(3) if shuffle else dataset
    data, labels = map(
        np.concatenate,
        zip(*[dataset.batch(start, start + batch_size) for start in range(0, 6, batch_size)], strict=True),
    )
    order = labels / 256
    assert (data == 16 * order[:, None] + [0, 1]).all()
    assert sorted(order.reshape(-1, shard_size).tolist()) == X.reshape(-1, shard_size).tolist()
    assert (order == X).all() == (not shuffle or shard_size == 6)


def test_gradients_accumulate_until_step(static):
    trainer = make_offset_trainer(static, accumulate=10**6)
    for count, x in enumerate(X, 1):
        trainer.train([x])
        assert trainer.gradients["w"].item() == count
    assert (trainer.model.w.item(), trainer.steps) == (3, 0)


def test_empty_result_has_nan_statistics():
    result = optim.Result()
    assert (result.points, result.loss, len(result.predictions)) == (0, 0, 0)
    assert np.isnan([result.loss_uncertainty, result.accuracy, result.accuracy_uncertainty]).all()


def test_validation_epoch_keeps_parameters(static):
    trainer = make_offset_trainer(static)
    result = trainer.epoch(DATA, 1, split=0).validation
    assert (trainer.model.w.item(), result.points, result.loss) == (3, 6, 33)
    assert result.loss_uncertainty == approx(math.sqrt(3.5))
    assert np.isnan([result.accuracy, result.accuracy_uncertainty]).all()


@pytest.mark.parametrize("manual_loop", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_training_epoch_gives_expected_loss(static, shuffle, manual_loop):
    trainer = make_offset_trainer(static)
    dataset = DATA.shuffled(3) if shuffle else DATA
    if manual_loop:
        result = optim.Result(
            mean=False, scores=[trainer.train(*dataset.batch(start, start + 1)) for start in range(6)]
        )
    else:
        result = trainer.epoch(dataset, 1).training
    assert (trainer.model.w.item(), result.loss) == (-3, 18)
    assert (result.loss_uncertainty == 0) == (not shuffle)


def test_fit_equals_shuffle_then_epoch(static):
    dataset = optim.Dataset(X, X * X)
    trainer = optim.Trainer(OffsetModel(), static=static)
    fitted_model = OffsetModel()
    trainer.epoch(dataset.shuffled(7), 1)
    optim.fit(fitted_model, dataset, static=static, seed=7, batch_size=1)
    assert trainer.model.w.item() == fitted_model.w.item() != 3


def test_epoch_split_separates_training_and_validation(static):
    trainer = make_offset_trainer(static)
    for epoch in range(1, 5):
        training, validation = trainer.epoch(DATA, 1, split=4)
        assert trainer.model.w.item() == 3 - 4 * epoch
        assert (training.points, training.loss, training.loss_uncertainty) == (4, 28 - 16 * epoch, 0)
        assert (validation.points, validation.loss) == (2, 15 - 8 * epoch)
        assert validation.loss_uncertainty == approx(math.sqrt(0.5))


@pytest.mark.parametrize(("loss", "scale"), [("sum", 1), ("mean", 1 / 6)])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_accumulation_gives_expected_gradients_and_updates(static, batch_size, loss, scale):
    trainer = make_offset_trainer(static, loss, accumulate=6 // batch_size)

    def assert_pending_gradient(report):
        pending = {name: gradient.item() for name, gradient in trainer.gradients.items()}
        assert pending == ({"w": approx(report.done * scale)} if report.done < 6 else {})

    for epoch in range(1, 5):
        assert trainer.epoch(DATA, batch_size, on_batch=assert_pending_gradient).training.loss == approx(
            (39 - 6 * epoch) * scale
        )
        assert trainer.model.w.item() == approx(3 - epoch, abs=1e-6)


def fit_regression(static, optimizer, epochs):
    model = LinearModel()
    x = np.linspace(-100, 100, 201)
    y = 1.2 * x + 3.4 + np.random.default_rng(0).normal(0, 0.1, 201)
    optim.fit(model, optim.Dataset(x, y), "mse", optimizer, static=static, epochs=epochs, batch_size=201)
    return model.slope.item(), model.offset.item()


def test_adamw_solves_linear_regression(static):
    assert fit_regression(static, optim.AdamW(lr=0.1), 100) == approx((1.2, 3.4), abs=0.01)


def test_sgd_regression_matches_closed_form(static):
    def compute_learning_rate(_, epoch):
        return 1e-4 * 0.99 ** (1000 * epoch / 900)

    slope, offset = fit_regression(static, optim.SGD(lr=compute_learning_rate), 900)
    assert slope == approx(1.2, abs=0.001)
    # A step removes only 2 * lr of the offset's error, and the learning rates sum to 0.009, so it cannot converge.
    assert offset == approx(3.4 - 0.4 * np.prod(1 - 2 * compute_learning_rate(0, np.arange(1, 901))), abs=2e-4)
