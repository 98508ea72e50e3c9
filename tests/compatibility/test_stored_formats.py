"""Files written by a release open in every later one.

`0.1.0/` holds files written by that release for the tiny Llama at Q8_0, and the results that it computed from them.
Never regenerate them. Results are compared within rounding, since they were recorded on one instruction set.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import tiny_models

import ropewalk
from ropewalk import nn, optim
from ropewalk import tensor as T

RELEASE_DIRECTORY = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text("utf-8"))


@pytest.fixture
def base_path(tmp_path):
    return tiny_models.write_gguf("llama", tmp_path / "base.gguf", "Q8_0")


def compute_scores(base_path, adapter_path):
    with ropewalk.load(base_path, lora=adapter_path, exact=True) as model:
        return model.score(list(range(10, 30)))


def test_released_adapter_reproduces_scores(base_path, tmp_path):
    adapter_path = shutil.copy(RELEASE_DIRECTORY / "adapter.bin", tmp_path / "adapter.gguf")
    np.testing.assert_allclose(compute_scores(base_path, adapter_path), EXPECTED["scores"], atol=1e-4)
    assert not np.allclose(compute_scores(base_path, None), EXPECTED["scores"], atol=1e-3)


def test_released_training_checkpoint_resumes(base_path, tmp_path):
    shutil.copy(RELEASE_DIRECTORY / "training.checkpoint", tmp_path / "adapter.gguf.checkpoint")
    notes = []
    result = ropewalk.train(
        base_path,
        data=[{"prompt": f"{n} and {n % 7}?", "completion": f"That makes {n + n % 7}."} for n in range(12)],
        out=tmp_path / "adapter.gguf",
        chat_template=EXPECTED["chat_template"],
        steps=6,
        batch_size=4,
        val_split=0.2,
        rank=2,
        targets="q,down",
        exact=True,
        resume=True,
        on_note=notes.append,
    )
    assert "Resuming from step 3 of 6." in notes
    np.testing.assert_allclose(result.losses, EXPECTED["losses"], atol=1e-4)
    np.testing.assert_allclose(compute_scores(base_path, result.out), EXPECTED["scores"], atol=1e-3)


def test_released_optimizer_state_resumes():
    points = np.random.default_rng(1).normal(size=(23, 5))
    model = nn.Sequential(nn.Linear(5, 7), T.tanh, nn.Linear(7, 3))
    trainer = optim.Trainer(model, "cross_entropy", optim.AdamW(lr=0.05)).load(RELEASE_DIRECTORY / "optimizer.state")
    trainer.fit(optim.Dataset(points, points[:, :3].argmax(1)), epochs=3, batch_size=4, val_split=0.25)
    parameters = np.concatenate([parameter.numpy().ravel() for parameter in model.parameters().values()])
    np.testing.assert_allclose(parameters, EXPECTED["parameters"], atol=1e-4)
