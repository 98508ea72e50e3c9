"""Multilingual encoders and a reranker on their real weights, against sentence-transformers."""

from pathlib import Path

import numpy as np
import pytest
from support.tokenizer_texts import EDGE_CASE_TEXTS

import ropewalk

pytestmark = pytest.mark.reference

TEXTS_DIRECTORY = Path(__file__).parents[2] / "benchmarks" / "texts"
PROSE = (TEXTS_DIRECTORY / "prose.txt").read_text("utf-8")
UNUSUAL_TEXTS = [
    "ｆｕｌｌ ｗｉｄｔｈ ﬁ ① ㍿ ½ x² ℌ",
    "e\u0301 a\u0308\u0323 \u1112\u1161\u11ab ｶﾞ",
    "zero\u200bwidth\u200d \u00a0no-break\u3000wide\u2028line \ufeff \u202emirrored",
    "👩🏽‍🚀 🇨🇭 𐍈 \U000f0000 \x00\x07",
    "  leading and trailing\t\n ",
]
LANGUAGES = (TEXTS_DIRECTORY / "languages.txt").read_text("utf-8").splitlines()
TEXTS = [text for text in (*EDGE_CASE_TEXTS, *UNUSUAL_TEXTS, *(line[:120] for line in LANGUAGES), PROSE) if text]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
    ],
)
def test_embeddings_match_sentence_transformers(name, tmp_path):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(name, device="cpu")
    expected = reference.encode(TEXTS, batch_size=1, normalize_embeddings=True)
    del reference
    for source in (name, ropewalk.convert(name, tmp_path / "model.gguf", quant="F16")):
        with ropewalk.load(source) as model:
            cosines = (model.embed(TEXTS, truncate=True) * expected).sum(axis=1)
        assert not [text for text, cosine in zip(TEXTS, cosines, strict=True) if cosine < 0.9995]
    (tmp_path / "model.gguf").unlink()


def test_reranker_scores_match_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    reference = CrossEncoder(name, device="cpu")
    cases = {"How is rope made?": [*TEXTS, ""], PROSE: ["Rope.", PROSE[:1500], PROSE + " More."]}
    for source in (name, ropewalk.convert(name, tmp_path / "model.gguf", quant="F16")):
        with ropewalk.load(source) as model:
            for query, texts in cases.items():
                expected = reference.predict([(query, text) for text in texts])
                scores = model.rerank(query, texts, truncate=True)
                np.testing.assert_allclose(scores, expected, atol=0.03)
