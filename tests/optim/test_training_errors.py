"""Invalid options and data raise clear errors and leave the parameters unchanged."""

import math

import pytest
from classification_problem import get_parameter_bytes, make_classifier, make_points, make_trainer

from ropewalk import InputError, NonFiniteError, nn, optim
from ropewalk import tensor as T

X, Y = make_points()
DATA = optim.Dataset(X, Y)


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", value) for value in (0, -1, math.nan, math.inf, "1e-3", None, True, lambda *_: -1)]
    + [("beta1", 1), ("beta2", -0.1), ("eps", -1), ("weight_decay", 1.5), ("clip_norm", 0)],
)
def test_optimizer_error_names_invalid_hyperparameter(name, value):
    with pytest.raises(InputError, match=f"^{name} "):
        optim.AdamW(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("epochs", -1), ("epochs", 1.5), ("batch_size", 0), ("accumulate", 0), ("seed", -1)],
        *[("val_split", 1), ("val_split", -0.1), ("val_split", 0.99), ("loss", "hinge"), ("optimizer", "adam")],
    ],
)
def test_fit_error_names_invalid_option(name, value):
    with pytest.raises(InputError, match=name):
        optim.fit(make_classifier(), DATA, **{"loss": "cross_entropy", name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.Dataset(X, Y[1:]), "23 points, but 22 labels"),
        (lambda: optim.Dataset(X, shard_size=2), "multiple of shard_size=2"),
        (lambda: optim.Dataset(X[:6], shard_size=2).shuffled(0, 3), "multiple of shard_size=2"),
        (lambda: optim.Dataset(["a"]), "must be numbers"),
        (lambda: optim.Dataset([[1], [1, 2]]), "cannot be converted to an array"),
        (lambda: optim.cosine(1, 0), "length"),
        (lambda: optim.exponential(1, 2), "factor"),
        (lambda: optim.linear(1, 5, per="batch"), "per must be 'step'"),
        (lambda: optim.fit(T.tanh, DATA), "nn.Module"),
        (lambda: optim.fit(make_classifier().freeze(), DATA), "no parameters"),
        (lambda: optim.fit(make_classifier(), X), "optim.Dataset"),
        (lambda: optim.fit(make_classifier(), optim.Dataset(X[:0])), "none to train on"),
        (lambda: optim.fit(make_classifier(), optim.Dataset(X)), "needs labels"),
        (lambda: optim.fit(make_classifier(), DATA, "mse"), "do not match labels"),
        (lambda: optim.fit(make_classifier(), DATA, lambda outputs, _: outputs), "float scalar"),
        (lambda: make_trainer().epoch(DATA, split=24), "split"),
        (lambda: make_trainer().train(X, Y[1:]), "as many labels"),
        (lambda: make_trainer().train(X[:0], Y[:0]), "needs points"),
        (lambda: make_trainer().train(X[:, :4], Y), "linear needs"),
        (lambda: make_trainer(model=nn.Embedding(2, 3)).train(Y, Y), "Index 2 is out of range"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("accumulate", [1, 2, 3])
@pytest.mark.parametrize(("x", "y", "error"), [(X * math.nan, Y, NonFiniteError), (X, Y + 1, InputError)])
def test_failed_batch_leaves_state_unchanged(static, accumulate, x, y, error):
    reference = make_trainer(static, accumulate=accumulate)
    trainer = make_trainer(static, accumulate=accumulate)
    for _ in range(3):
        with pytest.raises(error):
            trainer.train(x, y)
        reference.train(X, Y)
        trainer.train(X, Y)
    assert get_parameter_bytes(trainer.model) == get_parameter_bytes(reference.model)


def test_non_finite_loss_stops_fit_before_update(static):
    trainer = make_trainer(static)
    reference = make_trainer(static)
    x = X.copy()
    x[12] = math.nan
    with pytest.raises(NonFiniteError, match="Step 3 has a loss of nan"):
        trainer.fit(optim.Dataset(x, Y), batch_size=5, shuffle=False)
    reference.epoch(optim.Dataset(x[:10], Y[:10]), 5)
    assert get_parameter_bytes(trainer.model) == get_parameter_bytes(reference.model)
    with pytest.raises(NonFiniteError, match="Validation"):
        reference.epoch(optim.Dataset(x, Y), split=10)


def test_non_finite_gradient_with_finite_loss_raises_error(static):
    model = make_classifier()
    with pytest.raises(NonFiniteError, match="loss of 0 and a gradient norm of nan"):
        optim.fit(model, DATA, lambda outputs, _: T.sqrt(outputs * 0).sum(), static=static)
    assert get_parameter_bytes(model) == get_parameter_bytes(make_classifier())


def test_out_of_range_schedule_stops_fit_before_update():
    trainer = make_trainer(optimizer=optim.SGD(lr=lambda step, _: 2.5 - step))
    with pytest.raises(InputError, match="lr at step 3"):
        trainer.fit(DATA, epochs=5)
    assert trainer.steps == 2
