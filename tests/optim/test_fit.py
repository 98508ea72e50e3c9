"""`fit`: data types, metrics, shuffling, callbacks, schedules and the progress bar."""

import io
import sys

import numpy as np
import pytest
from classification_problem import flatten_parameters, get_parameter_bytes, make_classifier, make_points, make_trainer
from pytest import approx

from ropewalk import nn, optim
from ropewalk import tensor as T

X, Y = make_points()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, np.uint8])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_fit_accepts_any_numeric_dtype(dtype, shape):
    x = np.random.default_rng(0).integers(0, 4, (100, 4))
    model = nn.Linear(4, 1)
    dataset = optim.Dataset(x.astype(dtype), (x @ [1, 2, 0, 3]).astype(dtype).reshape(shape))
    history = optim.fit(model, dataset, loss="mse", optimizer=optim.SGD(lr=0.05), epochs=150, val_split=0.07)
    assert model.weight.numpy()[0] == approx([1, 2, 0, 3], abs=0.01)
    assert [result.points for result in history[-1]] == [93, 7]
    assert len(history.losses) == len(history.val_losses) == 150


def test_integer_inputs_reach_embedding_as_ids():
    model = nn.Embedding(5, 5)
    ids = np.arange(20).reshape(10, 2) % 5
    history = optim.fit(model, optim.Dataset(ids, (ids + 1) % 5), "cross_entropy", optim.AdamW(lr=0.3), epochs=10)
    assert history[-1].training.accuracy == 1
    assert model.weight.numpy().argmax(1).tolist() == [1, 2, 3, 4, 0]


@pytest.mark.parametrize("labels", [Y, np.eye(3, dtype=int)[Y], np.eye(3)[Y] * 0.7 + 0.1])
def test_metrics_weight_batches_by_point_count(static, labels):
    trainer = make_trainer(static)
    logits = trainer.model(T.array(X, np.float32)).numpy()
    targets = np.eye(3)[labels] if labels.ndim == 1 else labels
    losses = np.log(np.exp(logits).sum(1)) - (targets * logits).sum(1)
    accuracy = np.mean(logits.argmax(1) == Y)
    batch_losses = np.concatenate([np.full(len(batch), batch.mean()) for batch in np.split(losses, [10, 20])])

    result = trainer.epoch(optim.Dataset(X, labels), 10, split=0).validation
    assert (result.predictions == logits.argmax(1)).all()
    assert (result.loss, result.loss_uncertainty) == approx((losses.mean(), batch_losses.std() / 2**0.5), rel=1e-4)
    assert (result.accuracy, result.accuracy_uncertainty) == approx((accuracy, (accuracy * (1 - accuracy) / 22) ** 0.5))


def test_custom_loss_function_matches_builtin_loss():
    builtin_model = make_classifier()
    custom_model = make_classifier()
    dataset = optim.Dataset(X, X[:, :3])
    optim.fit(builtin_model, dataset, "mse", batch_size=10, accumulate=2)
    optim.fit(
        custom_model, dataset, lambda outputs, labels: ((outputs - labels) ** 2).mean(), batch_size=10, accumulate=2
    )
    assert flatten_parameters(custom_model) == approx(flatten_parameters(builtin_model))


def test_partial_shuffle_preserves_remaining_order_and_data():
    dataset = optim.Dataset(X[:20], shard_size=2)
    shuffled = dataset.shuffled(0, 12)
    assert shuffled.order[:12].tolist() != sorted(shuffled.order[:12]) == list(range(12))
    assert shuffled.order[12:].tolist() == list(range(12, 20))
    assert dataset.order.tolist() == list(range(20))
    assert np.shares_memory(shuffled.data, X)


def test_epochs_reshuffle_training_set_and_keep_validation_set():
    dataset = optim.Dataset(np.zeros((20, 5)), np.arange(20))
    label_sum_loss = optim.Loss(lambda outputs, labels: outputs.sum() * 0 + labels.sum().astype(np.float32), mean=False)
    history = optim.fit(make_classifier(), dataset, label_sum_loss, epochs=3, batch_size=1, val_split=0.25)
    training_orders, validation_orders = (
        [tuple(score.loss for score in result.scores) for result in part] for part in zip(*history, strict=True)
    )
    assert (len(set(training_orders)), len(set(validation_orders))) == (3, 1)
    assert all(sorted(order + validation_orders[0]) == list(range(20)) for order in training_orders)
    assert sorted(validation_orders[0]) != list(range(15, 20))


def test_callbacks_receive_every_batch_and_current_parameters():
    trainer = make_trainer()
    calls = []
    weights = set()
    epoch_end_steps = []

    def record_batch(report):
        calls.append((report.epoch, report.training, report.done, report.result.points))
        weights.add(get_parameter_bytes(trainer.model))

    options = {"epochs": 2, "batch_size": 10, "val_split": 0.2, "on_batch": record_batch}
    trainer.fit(
        optim.Dataset(X, Y), on_epoch=lambda current_trainer: epoch_end_steps.append(current_trainer.steps), **options
    )
    assert calls == [(epoch, *rest) for epoch in (1, 2) for rest in [(True, 10, 10), (True, 18, 18), (False, 23, 5)]]
    assert (len(weights), epoch_end_steps) == (4, [2, 4])


def test_stop_ends_fit_early():
    assert (
        len(
            make_trainer().fit(
                optim.Dataset(X, Y),
                epochs=9,
                on_epoch=lambda current_trainer: current_trainer.steps == 3 and current_trainer.stop(),
            )
        )
        == 3
    )


def test_schedule_receives_step_and_epoch():
    calls = []
    optimizer = optim.SGD(lr=lambda *args: calls.append(args) or 0.1)
    calls.clear()
    make_trainer(optimizer=optimizer, accumulate=2).fit(optim.Dataset(X, Y), epochs=2, batch_size=8)
    assert calls == [(1, 1), (2, 1), (3, 2), (4, 2)]


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (optim.linear(4, 3, 1), [4, 3, 2, 1, 1]),
        (optim.cosine(4, 3), [4, 3, 1, 0, 0]),
        (optim.exponential(8, 0.5), [8, 4, 2, 1, 0.5]),
        (optim.exponential(8, 0.5, per="epoch"), [8, 8, 4, 4, 2]),
        (optim.warmup(4, 8), [2, 4, 6, 8, 8]),
        (optim.warmup(2, optim.linear(4, 2)), [2, 4, 4, 2, 0]),
    ],
)
def test_schedules_return_expected_values(schedule, values):
    assert [schedule(step, (step + 1) // 2) for step in range(1, 6)] == approx(values)


@pytest.mark.parametrize(("is_terminal", "enabled"), [(True, True), (True, False), (False, True)])
def test_progress_bar_writes_only_to_terminal_stderr(is_terminal, enabled, monkeypatch, capsys):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("COLUMNS", "120")
    history = make_trainer().fit(
        optim.Dataset(X, Y), epochs=2, progress=enabled, on_epoch=lambda _: print("user output")
    )
    assert capsys.readouterr().out == "user output\n" * 2
    if is_terminal and enabled:
        assert "Epoch 2/2" in stderr.getvalue()
        assert f"accuracy {history[-1].training.accuracy:.1%}" in stderr.getvalue()
    else:
        assert not stderr.getvalue()
