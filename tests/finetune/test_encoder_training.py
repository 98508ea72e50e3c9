"""Training computes the same embeddings as inference for every encoder, or refuses the model."""

import numpy as np
import pytest
from support.tiny_bert import write_json
from support.tiny_retrieval import write_model

import ropewalk

ANCHORS = ["play 12 " * 12, "a"]
POSITIVES = ["the cat", "a, b9 the. " * 6]
DATA = [{"anchor": anchor, "positive": positive} for anchor, positive in zip(ANCHORS, POSITIVES, strict=True)]


@pytest.mark.parametrize("name", ["roberta", "modernbert", "mpnet"])
def test_first_loss_matches_inference_embeddings(name, tmp_path):
    directory = write_model(name, tmp_path / "model")
    write_json(directory / "config_sentence_transformers.json", {})
    result = ropewalk.train(directory, data=DATA, out=tmp_path / "a.gguf", steps=1, targets="q,down", exact=True)
    with ropewalk.load(directory, exact=True) as model:
        logits = model.embed(ANCHORS) @ model.embed(POSITIVES).T / 0.05
    assert result.losses[0] == pytest.approx(np.mean(np.logaddexp.reduce(logits, axis=1) - logits.diagonal()), abs=1e-3)


@pytest.mark.parametrize(("name", "message"), [("bert-reranker", "is a reranker"), ("embeddinggemma", "Dense")])
def test_model_with_unsupported_head_is_refused(name, message, tmp_path):
    with pytest.raises(ropewalk.InputError, match=message):
        ropewalk.train(write_model(name, tmp_path / "model"), data=DATA, out=tmp_path / "a.gguf")
