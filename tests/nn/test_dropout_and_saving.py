"""Dropout's masks, and saving and pickling a module."""

import pickle

import numpy as np
import pytest

from ropewalk import InputError, nn, optim
from ropewalk import tensor as T

POINTS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def make_model(seed):
    nn.seed(seed)
    return nn.Sequential(nn.Linear(3, 16).freeze("bias"), T.relu, nn.Dropout(0.5), nn.Linear(16, 3))


def test_dropout_masks_are_independent_and_scaled():
    apply_dropout = T.compile(lambda seed: T.dropout(T.ones((200, 256)), 0.2, seed))
    first, second, repeated = (apply_dropout(T.array(seed)).numpy() for seed in (0, 1, 0))
    np.testing.assert_array_equal(first, repeated)
    assert np.unique(first).tolist() == [0, 1.25]
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.006)
    for other in (second, *(np.roll(first, shift) for shift in (1, 2, 256)), np.roll(second, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.015


def test_dropout_layer_draws_new_mask_for_each_call():
    layer = nn.Dropout()
    enabled = nn.enable_dropout(layer, 0)
    assert enabled(T.ones(64)).tolist() != enabled(T.ones(64)).tolist()
    assert layer(T.ones(64)).tolist() == [1] * 64


def test_trainer_applies_dropout_only_in_training_and_resumes(tmp_path):
    trainer = optim.Trainer(make_model(0), "mse", optim.SGD(lr=1e-12))
    trainer.save(tmp_path / "state")
    losses = [trainer.train(POINTS, POINTS).loss for _ in range(3)]
    assert len({round(loss, 4) for loss in losses}) == 3
    assert trainer.evaluate(POINTS, POINTS).loss == pytest.approx(
        T.square(make_model(0)(POINTS) - POINTS).mean().item()
    )
    assert trainer.load(tmp_path / "state").train(POINTS, POINTS).loss == losses[0]


def test_saved_and_pickled_modules_give_same_outputs(tmp_path):
    model = make_model(0)
    model.save(tmp_path / "model.npz")
    for restored in (make_model(1).load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert restored(POINTS).tolist() == model(POINTS).tolist()
        assert restored.parameters().keys() == model.parameters().keys()
    with pytest.raises(InputError, match=r"layers.0.weight is float32\[16, 3\] there, and float32\[4, 3\] here"):
        nn.Sequential(nn.Linear(3, 4)).load(tmp_path / "model.npz")
