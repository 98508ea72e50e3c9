"""all-MiniLM-L6-v2 against sentence-transformers, and its GGUF conversion in llama.cpp."""

from pathlib import Path

import numpy as np
import pytest
from support.tokenizer_texts import EDGE_CASE_TEXTS, generate_test_texts

import ropewalk
from ropewalk.models import open_checkpoint
from ropewalk.text import load_tokenizer

pytestmark = pytest.mark.reference

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
PROSE = (Path(__file__).parents[2] / "benchmarks" / "texts" / "prose.txt").read_text("utf-8")
TEXTS = [*EDGE_CASE_TEXTS, *PROSE.splitlines(), PROSE]


@pytest.fixture(scope="module")
def reference_model():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL_NAME, device="cpu")


@pytest.mark.parametrize(("options", "tolerance"), [({"exact": True}, 2e-6), ({}, 3e-4), ({"quant": "Q8_0"}, 2e-2)])
def test_embeddings_match_sentence_transformers(reference_model, options, tolerance):
    with ropewalk.load(MODEL_NAME, **options) as model:
        np.testing.assert_allclose(model.embed(TEXTS, truncate=True), reference_model.encode(TEXTS), atol=tolerance)


def test_converted_gguf_tokenizes_identically_and_runs_in_llama_cpp(reference_model, tmp_path):
    from llama_cpp import Llama

    file = ropewalk.convert(MODEL_NAME, tmp_path / "minilm.gguf", quant="F16")
    for source in (MODEL_NAME, file):
        with ropewalk.load(source) as model:
            for text in generate_test_texts(load_tokenizer(open_checkpoint(source))):
                assert model.tokenize(text) == reference_model.tokenizer.encode(text), repr(text)
    lines = PROSE.splitlines()[:4]
    llama_cpp_embeddings = Llama(str(file), embedding=True, verbose=False).embed(lines, normalize=True)
    np.testing.assert_allclose(llama_cpp_embeddings, reference_model.encode(lines), atol=2e-3)
