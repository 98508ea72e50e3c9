"""Real vocabularies compared with llama.cpp and transformers. ROPEWALK_TEST_GEMMA names a Gemma 3 GGUF file."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support.tokenizer_texts import generate_test_texts

from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.models import open_checkpoint
from ropewalk.text import ChatTemplate, load_tokenizer

pytestmark = pytest.mark.reference


def assert_same_ids(checkpoint, reference):
    tokenizer = load_tokenizer(checkpoint)
    cases = generate_test_texts(tokenizer)
    for text in cases:
        assert tokenizer.encode(text) == reference(text), repr(text)
    for start in range(0, 200, 20):  # the first prompt is encoded with a partial index
        text = "".join(cases[start : start + 20])
        assert load_tokenizer(checkpoint).encode(text) == reference(text), repr(text)


@pytest.fixture(scope="module")
def gemma():
    if "ROPEWALK_TEST_GEMMA" not in os.environ:
        pytest.skip("ROPEWALK_TEST_GEMMA is not set")
    from llama_cpp import Llama

    path = os.environ["ROPEWALK_TEST_GEMMA"]
    return open_checkpoint(path), Llama(path, vocab_only=True, verbose=False)


@pytest.fixture(scope="module")
def smollm():
    from huggingface_hub import hf_hub_download
    from transformers import PreTrainedTokenizerFast  # AutoTokenizer drops this model's digit rule

    for name in ("tokenizer.json", "tokenizer_config.json"):
        directory = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent
    return Checkpoint("SmolLM2", directory, {}, {}), PreTrainedTokenizerFast.from_pretrained(directory)


def test_gemma_ids_match_llama_cpp(gemma):
    checkpoint, llama = gemma
    assert_same_ids(checkpoint, lambda text: llama.tokenize(text.encode(), special=True))


def test_gemma_token_bytes_match_llama_cpp(gemma):
    checkpoint, llama = gemma
    tokenizer = load_tokenizer(checkpoint)
    assert tokenizer.end_ids == {1, 106}
    for token_id in [*range(600), *range(600, len(tokenizer), 97)]:
        if (
            len(token_bytes := tokenizer.get_token_bytes(token_id)) <= 32 and token_bytes != b"</s>"
        ):  # llama.cpp omits that HTML tag
            assert token_bytes == llama.detokenize([token_id])


def test_smollm_ids_match_transformers(smollm):
    checkpoint, reference = smollm
    assert_same_ids(checkpoint, reference.encode)


def test_smollm_gguf_metadata_ids_match_transformers(smollm):
    checkpoint, reference = smollm
    vocabulary = load_tokenizer(checkpoint).vocabulary
    merges = json.loads((checkpoint.path / "tokenizer.json").read_bytes())["model"]["merges"]
    values = {"model": "gpt2", "pre": "smollm", "merges": merges}
    values |= {"tokens": list(vocabulary.tokens), "token_type": np.array(vocabulary.token_types)}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    assert_same_ids(Checkpoint("SmolLM2", Path("smollm.gguf"), metadata, {}), reference.encode)


@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant", "user"]])
def test_smollm_chat_prompt_matches_transformers(smollm, roles):
    checkpoint, reference = smollm
    messages = [{"role": role, "content": f"\n The {role} says 123 "} for role in roles]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ChatTemplate(load_tokenizer(checkpoint), "llama").encode_messages(messages) == expected
