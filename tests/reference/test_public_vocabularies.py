"""Compares every pre-tokenizer with llama.cpp, and public vocabularies with their original tokenizers.

ROPEWALK_TEST_VOCABULARIES names the `models` directory of llama.cpp's source, which llama-cpp-python's sdist also has.
"""

import base64
import json
import os
from functools import cache
from importlib.metadata import distribution
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from support import tiny_models
from support.tokenizer_texts import generate_test_texts

from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.models import open_checkpoint
from ropewalk.text import load_tokenizer
from ropewalk.text.tokenizer.bpe import PRE_TOKENIZERS

pytestmark = pytest.mark.reference

RECORDED_VOCABULARIES = "bert-bge command-r gpt-2 llama-bpe llama-spm gemma-4 mpt phi-3 qwen2 qwen35 refact starcoder"
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_ALPHABET = {byte: chr(byte) for byte in _PRINTABLE_BYTES}
BYTE_ALPHABET |= {byte: chr(0x100 + rank) for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))}


def encode_byte_level(data):
    return "".join(map(BYTE_ALPHABET.get, data))


@pytest.mark.parametrize("name", RECORDED_VOCABULARIES.split())
def test_ids_match_recorded_original_tokenizer_ids(name):
    if "ROPEWALK_TEST_VOCABULARIES" not in os.environ:
        pytest.skip("ROPEWALK_TEST_VOCABULARIES is not set")
    path = Path(os.environ["ROPEWALK_TEST_VOCABULARIES"], f"ggml-vocab-{name}.gguf")
    tokenizer = load_tokenizer(open_checkpoint(path))
    separator = "\n__ggml_vocab_test__\n"
    cases = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, ids in zip(cases, Path(f"{path}.out").read_text().splitlines(), strict=True):
        parts = tokenizer.special_tokens.split_text(text)
        assert tokenizer.encode_parts(parts, add_bos=False) == list(map(int, ids.split())), text


@cache
def load_published_vocabulary(name):
    """Return a vocabulary's tokens in rank order and its split pattern, from its publisher's package."""
    if name == "tekken":
        document = json.loads(
            distribution("mistral-common").locate_file("mistral_common/data/tekken_240911.json").read_text()
        )
        tokens = [base64.b64decode(entry["token_bytes"]) for entry in document["vocab"][:130072]]
        return tokens, document["config"]["pattern"]
    directory = Path(distribution("llama-models").locate_file(f"llama_models/{name}"))
    tokens = [base64.b64decode(line.split()[0]) for line in (directory / "tokenizer.model").read_text().splitlines()]
    line = next(line for line in (directory / "tokenizer.py").read_text().splitlines() if r"\p{N}{1,3}" in line)
    return tokens, line.partition('r"')[2].rpartition('"')[0].strip('"')


@pytest.mark.parametrize(("pre", "name"), [("llama-bpe", "llama3"), ("llama4", "llama4"), ("tekken", "tekken")])
def test_ids_match_tiktoken(pre, name):
    import tiktoken

    tokens, pattern = load_published_vocabulary(name)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    splits = ((token[:offset], token[offset:]) for token in tokens for offset in range(1, len(token)))
    pairs = [(left, right) for left, right in splits if left in ranks and right in ranks]
    pairs.sort(key=lambda pair: (ranks[b"".join(pair)], *map(ranks.get, pair)))
    values = {
        "model": "gpt2",
        "pre": pre,
        "tokens": list(map(encode_byte_level, tokens)),
        "token_type": np.ones(len(tokens), int),
    }
    values["merges"] = [f"{encode_byte_level(left)} {encode_byte_level(right)}" for left, right in pairs]
    tokenizer = load_tokenizer(
        Checkpoint(name, Path("v.gguf"), {f"tokenizer.ggml.{key}": value for key, value in values.items()}, {})
    )
    reference = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    for text in generate_test_texts(tokenizer):
        assert tokenizer.encode(text) == reference.encode_ordinary(text), repr(text)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_pre_tokenizer_matches_llama_cpp(pre, tmp_path):
    """Every byte pair merges, so a different word boundary changes the ids. No merge produces "abs"."""
    from llama_cpp import Llama

    fragments = [*"abAB12 \n\r\t/.,'$", "'s", "'LL", "abs", "  ", "1234567", "日", "é", "e\u0301", "न्", "🦙"]
    rng = np.random.default_rng(0)
    data = sorted({*"".join(fragments).encode()})
    merges = [(BYTE_ALPHABET[left], BYTE_ALPHABET[right]) for left, right in rng.permutation([*product(data, data)])]
    tokens = [*tiny_models.CONTROL_TOKENS, *BYTE_ALPHABET.values(), *map("".join, merges), "abs"]
    token_types = [3 if token in tiny_models.CONTROL_TOKENS else 1 for token in tokens]
    values = {
        "pre": pre,
        "tokens": tokens,
        "token_type": token_types,
        "merges": [*map(" ".join, merges)],
        "add_bos_token": None,
    }
    path = tiny_models.write_gguf(
        "llama", tmp_path / "v.gguf", metadata={f"tokenizer.ggml.{key}": value for key, value in values.items()}
    )
    tokenizer = load_tokenizer(open_checkpoint(path))
    llama = Llama(str(path), vocab_only=True, verbose=False)
    for _ in range(1000):
        text = "".join(rng.choice(fragments, rng.integers(1, 12)))
        assert tokenizer.encode(text) == llama.tokenize(text.encode()), repr(text)
