"""The rerank route, and prompts in the embeddings route."""

import numpy as np
import pytest
from support.servers import serve_in_thread
from support.tiny_retrieval import QUERY, TEXTS, load_references, write_model


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retrieval")
    models = {"ranker": "bert-reranker", "embedder": "chat-template"}
    with serve_in_thread(*(f"{name}={write_model(case, directory / name)}" for name, case in models.items())) as server:

        def post_json(path, **body):
            response = server.http.post(path, json=body)
            return (
                response.json() if response.is_success else {"status": response.status_code} | response.json()["error"]
            )

        yield post_json


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_results_are_sorted_probabilities(post, path):
    response = post(path, query=QUERY, documents=[TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], top_n=2)
    expected = 1 / (1 + np.exp(-load_references()["bert-reranker"][:3]))
    order = np.argsort(-expected)[:2].tolist()
    assert response["results"] == [
        {"index": i, "relevance_score": pytest.approx(expected[i], abs=1e-3), "document": {"text": TEXTS[i]}}
        for i in order
    ]


def test_long_pair_is_refused_or_truncated_and_counted(post):
    body = {"model": "ranker", "query": "a", "documents": ["b", "b " * 400], "return_documents": False}
    error = post("/v1/rerank", **body)
    assert error["status"] == 400 and "documents[1] has 404 tokens" in error["message"]
    for options, kept_count in (({"truncation": "auto"}, 298), ({"max_tokens_per_doc": 10}, 10)):
        response = post("/v1/rerank", **body, **options)
        usage = response["usage"]
        assert (usage["total_tokens"], usage["dropped_tokens"]) == (5 + 4 + kept_count, 400 - kept_count)
        assert usage["truncated_documents"] == 1 and "document" not in response["results"][0]


@pytest.mark.parametrize(
    "fields", [{"model": "embedder"}, {"documents": [[1]]}, {"documents": [{"title": "a"}]}, {"rank_fields": ["title"]}]
)
def test_invalid_rerank_request_is_rejected(post, fields):
    assert post("/v1/rerank", **{"query": "a", "documents": ["b"]} | fields)["status"] == 400


def test_input_type_selects_prompt(post):
    response = post("/v1/embeddings", model="embedder", input=TEXTS[1], input_type="query")
    np.testing.assert_allclose(response["data"][0]["embedding"], load_references()["chat-template/query"][0], atol=1e-3)
    assert post("/v1/embeddings", model="embedder", input="a", input_type="other")["status"] == 400
