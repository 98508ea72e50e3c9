"""Embedding models: reference outputs, batch invariance, truncation and invalid input."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import tiny_bert, tiny_models
from support.engine_recorder import limit_page_count
from support.tiny_bert import CASES, TEXTS, load_reference, write_gguf, write_hf_model, write_json

import ropewalk
from ropewalk import ContextLengthError, InputError, ModelFileError


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    with ropewalk.load(write_gguf(tmp_path_factory.mktemp("bert") / "bert.gguf")) as model:
        yield model


@pytest.mark.parametrize("case", CASES)
def test_hf_and_converted_embeddings_match_sentence_transformers(case, tmp_path):
    directory = write_hf_model(case, tmp_path / "model")
    for source in (directory, ropewalk.convert(directory, tmp_path / "model.gguf")):
        with ropewalk.load(source, exact=True) as model:
            assert (model.info.embeds, model.info.generates) == (True, False)
            assert model.info.context == tiny_bert.MAX_POSITIONS
            np.testing.assert_allclose(model.embed(TEXTS, truncate=True), load_reference(case), atol=1e-5, strict=True)


def test_llama_cpp_gguf_embeddings_match_references(bert, tmp_path):
    np.testing.assert_allclose(bert.embed(TEXTS), load_reference("bert/mean"), atol=5e-4)
    with ropewalk.load(write_gguf(tmp_path / "nomic.gguf", "nomic-bert")) as nomic:
        np.testing.assert_allclose(nomic.embed(TEXTS[3:]), load_reference("nomic-bert"), atol=1e-3)


@pytest.mark.parametrize("pooling", [None, 1, 3])
def test_embeddings_are_batch_invariant(pooling, bert, load_tiny):
    model = load_tiny("qwen3", metadata={"qwen3.pooling_type": pooling}) if pooling else bert
    rng = np.random.default_rng(0)
    texts = [rng.integers(5, 80, length) for length in (600, 1, 127, 300, 129, 513, *rng.integers(1, 9, 200))]
    texts += [texts[3][:200], texts[3]]  # a prefix may be cached, which must not matter
    expected = np.vstack([model.embed([text]) for text in texts])
    orders = [rng.permutation(len(texts)) for _ in range(4)]
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(model.embed, ([texts[index] for index in order] for order in orders))
        for order, result in zip(orders, results, strict=True):
            np.testing.assert_array_equal(result, expected[order])


def test_bidirectional_request_waits_for_pages_without_splitting(bert, tmp_path):
    texts = [[token] * 299 + [5] for token in range(6, 10)] + [[7] * 100]
    with ropewalk.load(write_gguf(tmp_path / "bert.gguf")) as model:
        limit_page_count(model._engine.core.kv_cache, 4)  # a long text needs 3
        np.testing.assert_array_equal(model.embed(texts), bert.embed(texts))


def test_embed_accepts_strings_token_ids_and_dimensions(bert):
    assert bert.tokenize("The playing") == [2, *map(tiny_bert.TOKENS.index, ("the", "play", "##ing")), 3]
    assert bert.detokenize(bert.tokenize("The playing")) == "the playing"
    full = bert.embed("The playing")
    assert full.shape == (1, bert.info.width) and bert.embed([]).shape == (0, bert.info.width)
    np.testing.assert_array_equal(bert.embed([bert.tokenize("The playing")]), full)
    reduced = full[:, :10] / np.linalg.norm(full[:, :10])
    np.testing.assert_allclose(bert.embed("The playing", dimensions=10), reduced, atol=1e-6)


def test_embed_truncates_on_request_and_keeps_suffix_token(bert):
    with pytest.raises(ContextLengthError, match=r"Text 1 has 702 tokens.* 600"):
        bert.embed(["a", "a " * 700])
    with pytest.raises(ContextLengthError, match=r"Text 0 has too many characters.* 600"):
        bert.embed("a " * 10**7)
    truncated = bert.embed(["a " * 700, bert.tokenize("a " * 700), " " * 10**5 + "a " * 10**7], truncate=True)
    np.testing.assert_array_equal(truncated, bert.embed(["a " * 598] * 3))


def test_context_length_defaults_to_trained_length_and_is_capped(tmp_path):
    directory = write_hf_model("bert/mean", tmp_path / "model", length=20)
    for ctx_size, expected in ((None, 20), (50, 50), (4096, tiny_bert.MAX_POSITIONS)):
        with ropewalk.load(directory, ctx_size=ctx_size) as model:
            assert model.info.context == expected


@pytest.mark.parametrize("texts", [None, b"a", {"a": 1}, [None], [[]], [[999]], [[-1]], [[1.0]], [1, 2], ["\ud800"]])
def test_embed_rejects_invalid_texts(bert, texts):
    with pytest.raises(InputError):
        bert.embed(texts)


@pytest.mark.parametrize("dimensions", [0, 97, 1.5, True])
def test_embed_rejects_invalid_dimensions(bert, dimensions):
    with pytest.raises(InputError, match="dimensions"):
        bert.embed("a", dimensions=dimensions)


def test_model_rejects_calls_of_other_model_type(bert, load_tiny, tmp_path):
    for call in (bert.generate, bert.logits, bert.score, lambda text: bert.chat([{"role": "user", "content": text}])):
        with pytest.raises(InputError, match="is an embedding model"):
            call("a")
    with pytest.raises(InputError, match="is an embedding model"):
        ropewalk.train(
            write_gguf(tmp_path / "bert.gguf"), data=[{"text": "a b c"}], objective="sft", out=tmp_path / "adapter.gguf"
        )
    model = load_tiny("qwen3", metadata={"tokenizer.ggml.add_eos_token": True})
    assert not model.info.embeds and tiny_models.EOS not in model.tokenize("a")
    with pytest.raises(InputError, match="embed needs an embedding model"):
        model.embed("a")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", {}, "not a list"),
        ("modules.json", [{"type": "custom.Transformer"}, {"type": "Pooling"}], "custom.Transformer"),
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling"}, {"type": "Router"}], "Router"),
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": "../other"}], "in a subdirectory"),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "'max'"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, r"cls \+ mean"),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "max_seq_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x", "prompts": {"q": "q: "}}, "default_prompt"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config.json", tiny_bert.CONFIG | {"position_embedding_type": "relative_key"}, "relative_key"),
        ("tokenizer.json", {"model": {"type": "WordLevel"}}, "WordPiece"),
    ],
)
def test_load_rejects_unsupported_embedding_config(file, content, message, tmp_path):
    write_json(write_hf_model("bert/mean", tmp_path / "model") / file, content)
    with pytest.raises(ModelFileError, match=message):
        ropewalk.load(tmp_path / "model")


def test_load_rejects_headless_rerankers_and_bidirectional_decoders(load_tiny, tmp_path):
    with pytest.raises(ModelFileError, match="a reranker has one"):
        ropewalk.load(write_gguf(tmp_path / "reranker.gguf", pooling_type=4))
    with pytest.raises(ModelFileError, match="with bidirectional attention"):
        load_tiny("qwen3", metadata={"qwen3.pooling_type": 1, "qwen3.attention.causal": False})


def test_convert_preserves_cased_vocabulary(tmp_path):
    directory = write_hf_model("bert/mean", tmp_path / "model")
    (directory / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    with ropewalk.load(ropewalk.convert(directory, tmp_path / "cased.gguf")) as model:
        assert [tiny_bert.TOKENS[token] for token in model.tokenize("The é Play")[1:-1]] == ["The", "é", "[UNK]"]
