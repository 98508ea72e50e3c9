"""Encoders, sentence-transformers' modules and prompts, and reranking, against recorded references."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.tiny_retrieval import EMBEDDERS, MAX_LENGTH, PROMPTS, QUERY, RERANKERS, TEXTS, load_references, write_model

import ropewalk
from ropewalk import ContextLengthError, InputError, ModelFileError
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.gguf_writer import OutputTensor, write_gguf
from ropewalk.formats.stores.hub_files import select_model_files


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with ropewalk.load(write_model("bert-reranker", tmp_path_factory.mktemp("reranker")), exact=True) as model:
        yield model


def rewrite_gguf(path, transform):
    file = transform(open_gguf(path))
    tensors = {name: OutputTensor(tensor.type, tensor.shape, [tensor.read()]) for name, tensor in file.tensors.items()}
    write_gguf(path, file.metadata, tensors)
    return path


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_match_sentence_transformers(name, tmp_path):
    directory = write_model(name, tmp_path / "model")
    expected = load_references()[name]
    for source in (directory, ropewalk.convert(directory, tmp_path / "model.gguf")):
        with ropewalk.load(source, exact=True, ctx_size=MAX_LENGTH) as model:
            embeddings = model.embed(TEXTS, truncate=True)
            assert model.info.width == expected.shape[1]
            np.testing.assert_allclose(embeddings, expected, atol=2e-5)
            queries = model.embed(TEXTS[1::2], truncate=True, prompt_name="query")
            np.testing.assert_allclose(queries, load_references()[f"{name}/query"], atol=2e-5)
            np.testing.assert_array_equal(model.embed(TEXTS[1]), embeddings[1:2])


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_match_sentence_transformers(name, tmp_path):
    directory = write_model(name, tmp_path / "model")
    for source in (directory, ropewalk.convert(directory, tmp_path / "model.gguf")):
        with ropewalk.load(source, exact=True, ctx_size=MAX_LENGTH) as model:
            assert (model.info.reranks, model.info.embeds, model.info.generates) == (True, False, False)
            scores = model.rerank(QUERY, TEXTS, truncate=True)
            np.testing.assert_allclose(scores, load_references()[name], atol=1e-4, strict=True)
            np.testing.assert_array_equal(model.rerank(QUERY, TEXTS[1]), scores[1:2])


def test_llama_cpp_rerank_template_is_written_and_read(tmp_path):
    path = ropewalk.convert(write_model("qwen3-reranker", tmp_path / "model"), tmp_path / "model.gguf")

    def remove_own_keys(file):
        return replace(file, metadata={key: value for key, value in file.metadata.items() if "_template_" not in key})

    with ropewalk.load(rewrite_gguf(path, remove_own_keys), exact=True) as model:
        np.testing.assert_allclose(model.rerank(QUERY, TEXTS[0]), load_references()["qwen3-reranker"][:1], atol=1e-4)
        (pair,) = model.encode_pairs("{document}", "<|endoftext|>")
        assert "query\n{document}document\n<|endoftext|>" in model.detokenize(pair.token_ids)


def test_ollama_embedding_gemma_is_recognized(tmp_path):
    path = ropewalk.convert(write_model("embeddinggemma", tmp_path / "model"), tmp_path / "model.gguf")
    names = {
        "dense_2.weight": "dense.0.weight",
        "dense_3.weight": "dense.1.weight",
        "output_norm.weight": "norm.weight",
    }

    def use_ollama_names(file):
        metadata = {key.replace("gemma-embedding", "gemma3"): value for key, value in file.metadata.items()}
        del metadata["gemma3.attention.causal"], metadata["gemma3.dense_activations"]
        tensors = {names.get(name, name): tensor for name, tensor in file.tensors.items()}
        return replace(file, metadata=metadata | {"general.architecture": "gemma3"}, tensors=tensors)

    with ropewalk.load(rewrite_gguf(path, use_ollama_names), exact=True) as model:
        np.testing.assert_allclose(model.embed(TEXTS[:2]), load_references()["embeddinggemma"][:2], atol=2e-5)


def test_prompt_names_and_synonyms(tmp_path):
    with ropewalk.load(write_model("embeddinggemma", tmp_path), exact=True) as model:
        for prompt_name, stored_name in {"document": "passage", "search_query": "query", "cluster": "cluster"}.items():
            expected = model.embed(PROMPTS[stored_name] + "a")
            np.testing.assert_array_equal(model.embed("a", prompt_name=prompt_name), expected)
        with pytest.raises(InputError, match="query, document, passage, cluster"):
            model.embed("a", prompt_name="other")
        with pytest.raises(InputError, match="is token ids"):
            model.embed([model.tokenize("a")], prompt_name="query")


def test_long_pair_is_refused_or_truncated_and_counted(reranker, caplog):
    with pytest.raises(ContextLengthError, match="Text 1 has 404 tokens with the query"):
        reranker.rerank("a", ["b", "b " * 400])
    scores = reranker.rerank("a", ["b", "b " * 400, "b " * 10**6], truncate=True)
    assert "2 of 3 pairs were truncated" in caplog.text
    assert scores[1] == scores[2] == reranker.rerank("a", "b " * (reranker.info.context - 4))[0]


def test_separator_in_a_pair_stays_text(reranker):
    (pair,) = reranker.encode_pairs("a [SEP] b", "[SEP]")
    assert pair.token_ids.tolist().count(reranker.tokenizer.suffix_id) == 2


def test_invalid_reranker_calls_are_rejected(reranker):
    assert reranker.rerank("a", []).shape == (0,)
    for query, texts in ((None, ["a"]), ("a", None), ("a", [[5]]), ("\ud800", ["a"])):
        with pytest.raises(InputError):
            reranker.rerank(query, texts)
    for call in (reranker.embed, reranker.generate):
        with pytest.raises(InputError, match="is a reranker"):
            call("a")


def test_classifier_with_several_labels_is_rejected(tmp_path):
    shapes = json.loads(load_references()["bert-reranker/shapes"].item())
    write_model("bert-reranker", tmp_path, shapes | {"classifier.weight": [3, 96], "classifier.bias": [3]})
    with pytest.raises(ModelFileError, match="3 outputs"):
        ropewalk.load(tmp_path)


def test_hub_download_includes_module_files():
    files = ["config.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "model.safetensors"]
    assert select_model_files("owner/repo", None, [*files, "2_Dense/pytorch_model.bin", "onnx/config.json"]) == files


def test_modern_bert_gguf_normalizes_to_nfc(tmp_path):
    with ropewalk.load(
        ropewalk.convert(write_model("modernbert", tmp_path / "model"), tmp_path / "model.gguf")
    ) as model:
        assert model.tokenize("e\u0301") == model.tokenize("é")
