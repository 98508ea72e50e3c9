"""Saved state resumes bit for bit, and loading an incompatible file changes nothing."""

import errno
import json
import os

import numpy as np
import pytest
from classification_problem import get_parameter_bytes, make_classifier, make_points, make_trainer

from ropewalk import InputError, nn, optim

DATA = optim.Dataset(*make_points())
FIT_OPTIONS = {"epochs": 3, "batch_size": 4, "val_split": 0.25}  # five training batches and two for validation
OPTIMIZER = optim.AdamW(lr=optim.warmup(2, optim.exponential(0.1, 0.5, per="epoch")), weight_decay=0.1, clip_norm=0.5)


def serialize_history(history):
    return [
        [(*score[:-1], score.predictions.tolist()) for score in result.scores] for epoch in history for result in epoch
    ]


@pytest.fixture
def state_path(tmp_path):
    trainer = make_trainer()
    trainer.fit(DATA, on_batch=lambda _: trainer.stop(), **FIT_OPTIONS)
    trainer.save(tmp_path / "state")
    return tmp_path / "state"


def test_fit_resumes_exactly_after_any_batch(static, tmp_path):
    uninterrupted = make_trainer(static, OPTIMIZER, accumulate=2, seed=11)
    paths = []

    def save_state(_):
        paths.append(tmp_path / str(len(paths)))
        uninterrupted.save(paths[-1])

    save_state(None)
    history = uninterrupted.fit(DATA, on_batch=save_state, on_epoch=save_state, **FIT_OPTIONS)
    assert len(paths) == 25
    resumed = make_trainer(static, OPTIMIZER, make_classifier(seed=9), accumulate=2)
    for path in paths:
        assert serialize_history(resumed.load(path).fit(DATA, **FIT_OPTIONS)) == serialize_history(history)
        assert get_parameter_bytes(resumed.model) == get_parameter_bytes(uninterrupted.model)


def test_fit_resume_option_loads_state_file(state_path):
    uninterrupted = make_trainer()
    model = make_classifier(seed=9)
    uninterrupted.fit(DATA, **FIT_OPTIONS)
    optim.fit(model, DATA, "cross_entropy", uninterrupted.optimizer, resume=state_path, **FIT_OPTIONS)
    assert get_parameter_bytes(model) == get_parameter_bytes(uninterrupted.model)


@pytest.mark.parametrize("overrides", [{"val_split": 0.5}, {"shuffle": False}])
def test_unfinished_epoch_requires_same_order(state_path, overrides):
    trainer = make_trainer().load(state_path)
    with pytest.raises(InputError, match="unfinished"):
        trainer.fit(DATA, **FIT_OPTIONS | overrides)
    trainer.reset()
    assert len(trainer.fit(DATA, **FIT_OPTIONS | overrides)) == 3


def test_failed_save_preserves_existing_file(state_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left")

    before = state_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        make_trainer().save(state_path)
    assert (state_path.read_bytes(), list(state_path.parent.iterdir())) == (before, [state_path])


def replace_arrays(path, **arrays):
    with np.load(path) as archive:
        arrays = dict(archive) | arrays
    with path.open("wb") as file:
        np.savez(file, **arrays)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"<f4", b"<i4")), "damaged"),
        (lambda path: replace_arrays(path, header=json.dumps({"version": 2})), "format version 2"),
        (lambda path: replace_arrays(path, scores=np.array([{}])), "allow_pickle"),
        (lambda path: make_trainer(optimizer=optim.SGD()).save(path), "SGD"),
        (lambda path: make_trainer(model=nn.Linear(5, 3)).save(path), "another model"),
        (lambda path: make_trainer(model=make_classifier(dtype=np.float64)).save(path), "float64"),
    ],
)
def test_load_rejects_corrupt_or_incompatible_file(state_path, corrupt_file, message):
    corrupt_file(state_path)
    trainer = make_trainer()
    with pytest.raises(InputError, match=message):
        trainer.load(state_path)
    assert (get_parameter_bytes(trainer.model), trainer.steps) == (get_parameter_bytes(make_classifier()), 0)
