"""Full training of transformers matches PyTorch's recorded results; see scripts/record_training.py."""

import json

import numpy as np
import pytest
from support import tiny_models

from ropewalk import models, optim

REFERENCE_RUNS = json.loads(tiny_models.REFERENCES.with_name("training.json").read_text())


@pytest.mark.parametrize("name", REFERENCE_RUNS)
def test_adamw_losses_and_gradient_norms_match_pytorch(name, static):
    reference = REFERENCE_RUNS[name]
    model = models.LanguageModel(
        tiny_models.build_gguf_metadata(name), tiny_models.VOCAB_SIZE, tiny_models.build_gguf_tensors(name)
    )
    trainer = optim.Trainer(model, "cross_entropy", optim.AdamW(**reference["optimizer"]), static=static)
    tokens = np.reshape(tiny_models.REFERENCE_TOKENS, (reference["sequences"], -1))
    scores = [trainer.train(tokens[:, :-1], tokens[:, 1:]) for _ in range(10)]
    assert [score.loss for score in scores] == pytest.approx(reference["losses"], rel=1e-4)
    assert [score.gradient_norm for score in scores] == pytest.approx(reference["gradient_norms"], rel=1e-3)
