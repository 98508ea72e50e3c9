import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.vocabularies import (
    SPM_NORMAL,
    SPM_TOKEN_TYPES,
    SPM_TOKENS,
    get_token_texts,
    make_bpe_tokenizer,
    make_sentencepiece_tokenizer,
)

from ropewalk.errors import InputError, ModelFileError

deterministic = settings(derandomize=True, deadline=None, database=None)
letter_texts = st.lists(st.sampled_from([*"aaabbcé ▁x\0😀", "aaaa"]), min_size=1).map("".join)
fragments = st.sampled_from([*"abc \n'1", "</s>", "<think>", "  "]) | st.characters(
    codec="utf-8", exclude_characters="▁"
)
texts = st.lists(fragments).map("".join)


def merge_by_score(text):
    pieces = list(text.replace(" ", "▁"))
    while pairs := [
        (SPM_NORMAL.index(merged), index)
        for index in range(len(pieces) - 1)
        if (merged := "".join(pieces[index : index + 2])) in SPM_NORMAL
    ]:
        index = min(pairs)[1]
        pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
    return [
        token
        for piece in pieces
        for token in ([piece] if piece in SPM_NORMAL else map("<0x{:02X}>".format, piece.encode()))
    ]


@deterministic
@given(letter_texts.filter(lambda text: "  " not in text))
def test_sentencepiece_merges_highest_scoring_pair_first(text):
    tokenizer = make_sentencepiece_tokenizer()
    for _ in ("from the tokens in the first prompt", "from the full vocabulary"):
        assert get_token_texts(tokenizer, tokenizer.encode(text)) == ["<s>", *merge_by_score(" " + text)]


@pytest.mark.parametrize(
    "make_tokenizer",
    [
        make_sentencepiece_tokenizer,
        lambda: make_sentencepiece_tokenizer(add_space_prefix=False),
        make_bpe_tokenizer,
        lambda: make_bpe_tokenizer(pre="llama-bpe"),
    ],
)
@deterministic
@given(text=texts)
def test_encode_round_trips_with_partial_and_full_index(make_tokenizer, text):
    tokenizer = make_tokenizer()
    first_ids = tokenizer.encode(text)
    assert tokenizer.decode(first_ids) == text
    assert tokenizer.encode(text) == first_ids


def test_special_tokens_match_longest_first_and_restart_space_prefix():
    tokenizer = make_sentencepiece_tokenizer()
    ids = tokenizer.encode("a\n\n\nb<end_of_turn>")
    assert get_token_texts(tokenizer, ids) == ["<s>", "▁a", "\n\n", "\n", "▁", "b", "<end_of_turn>"]
    assert tokenizer.decode(ids) == "a\n\n\nb"


def test_encode_adds_exactly_one_bos_if_configured():
    assert (
        make_sentencepiece_tokenizer().encode("")
        == make_sentencepiece_tokenizer().encode("<s>")
        == make_sentencepiece_tokenizer().encode("<s><s>")
        == [1]
    )
    assert make_sentencepiece_tokenizer(add_bos_token=False).encode("") == make_bpe_tokenizer().encode("") == []
    assert make_bpe_tokenizer().encode("<|begin|>") == make_bpe_tokenizer(pre="llama-bpe").encode("") == [0]


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("gpt-2", "1234", "1234"),
        ("smollm", "1234", "1 2 3 4"),
        ("qwen2", "1234", "1 2 3 4"),
        ("qwen35", "12 a", "1 2 Ġa"),
        ("llama-bpe", "1234", "123 4"),
        ("llama-bpe", "cab", "cab"),
        ("qwen2", "cab", "c ab"),
        ("qwen2", "b's   a", "b 's ĠĠ Ġa"),
        ("qwen2", "aB", "aB"),
        ("gpt-4o", "aB,b's", "a B , b's"),
        ("tekken", "aB,b's12", "a B , b 's 1 2"),
        ("pixtral", "aB12", "a B 1 2"),
        ("dbrx", "cab1234", "c ab 123 4"),
    ],
)
def test_pre_tokenizer_splits_words(pre, text, expected):
    tokenizer = make_bpe_tokenizer(pre=pre, add_bos_token=False)
    assert get_token_texts(tokenizer, tokenizer.encode(text)) == expected.split()


def test_early_llama3_pre_tokenizer_is_inferred():
    tokenizer = make_bpe_tokenizer(["<|begin_of_text|>", "<|start_header_id|>"], pre=None)
    assert get_token_texts(tokenizer, tokenizer.encode("1234")) == ["<|begin_of_text|>", "123", "4"]


def test_end_ids_include_known_tokens_but_not_html_tag():
    tokenizer = make_sentencepiece_tokenizer(eot_token_id=3, eos_token_ids=np.array([0]))
    assert set(get_token_texts(tokenizer, tokenizer.end_ids)) == {"<eos>", "<end_of_turn>", "<start_of_turn>", "<unk>"}
    assert make_bpe_tokenizer(["<|start|>", "<|end|>", "<|call|>", "<|return|>"]).end_ids == {2, 3}


def test_get_token_bytes_handles_each_token_type():
    tokenizer = make_sentencepiece_tokenizer()
    expected = {"▁ab": b" ab", "<0xC3>": b"\xc3", "<eos>": b"", "</s>": b"</s>"}
    assert {token_text: tokenizer.get_token_bytes(SPM_TOKENS.index(token_text)) for token_text in expected} == expected
    assert tokenizer.get_token_bytes(len(tokenizer)) == b""


def test_sentencepiece_skips_pieces_rejected_by_library():
    tokenizer = make_sentencepiece_tokenizer(
        tokens=[{"ba": "ab", "bc": "", "éé": "\0"}.get(token, token) for token in SPM_TOKENS]
    )
    for _ in range(2):
        assert get_token_texts(tokenizer, tokenizer.encode("cab\0")) == ["<s>", "▁", "c", "ab", "<0x00>"]


def test_missing_byte_tokens_fall_back_to_unknown_token():
    token_types = np.where(np.array(SPM_TOKEN_TYPES) == 6, 5, SPM_TOKEN_TYPES)
    assert make_sentencepiece_tokenizer(token_type=token_types, add_space_prefix=False).encode("x") == [1, 0]
    with pytest.raises(InputError, match="no token"):
        make_sentencepiece_tokenizer(token_type=np.where(token_types == 2, 5, token_types)).encode("x")


def test_sentencepiece_encodes_long_repeated_character():
    assert (
        make_sentencepiece_tokenizer(add_space_prefix=False).encode("a" * 80_000)
        == [1] + [SPM_TOKENS.index("aaaaaaaa")] * 10_000
    )


@pytest.mark.parametrize("text", ["a\ud800", b"a", None])
def test_encode_rejects_invalid_text(text):
    with pytest.raises(InputError, match=r"^text "):
        make_sentencepiece_tokenizer().encode(text)


@pytest.mark.parametrize("token_id", [-1, len(SPM_TOKENS), 1.0, "1", True])
def test_decode_rejects_invalid_ids(token_id):
    with pytest.raises(InputError, match="out of range"):
        make_sentencepiece_tokenizer().decode([token_id])


@pytest.mark.parametrize(
    ("make_tokenizer", "overrides", "expected_message"),
    [
        (make_sentencepiece_tokenizer, {"model": None}, "model is missing"),
        (make_sentencepiece_tokenizer, {"model": "rwkv"}, "rwkv"),
        (make_sentencepiece_tokenizer, {"model": "bert"}, r"no \[SEP\]"),
        (make_sentencepiece_tokenizer, {"tokens": np.arange(3)}, "tokens"),
        (make_sentencepiece_tokenizer, {"scores": np.zeros(3)}, "scores has 3 entries"),
        (make_sentencepiece_tokenizer, {"scores": np.full(len(SPM_TOKENS), np.nan)}, "scores"),
        (make_sentencepiece_tokenizer, {"token_type": np.full(len(SPM_TOKENS), 9)}, "unknown type"),
        (make_sentencepiece_tokenizer, {"bos_token_id": 9999}, "bos_token_id is 9999"),
        (make_sentencepiece_tokenizer, {"add_bos_token": "yes"}, "add_bos_token"),
        (make_bpe_tokenizer, {"pre": "novel"}, "novel"),
        (make_bpe_tokenizer, {"pre": None}, "ggml.pre"),
        (make_bpe_tokenizer, {"merges": None}, "merges"),
        (make_bpe_tokenizer, {"merges": ["ab"]}, "merge 'ab'"),
    ],
)
def test_malformed_metadata_error_names_key(make_tokenizer, overrides, expected_message):
    with pytest.raises(ModelFileError, match=expected_message):
        make_tokenizer(**overrides)


def test_sentencepiece_encode_imports_neither_jinja_nor_tokenizers():
    script = """if True:
        import sys
        from support import vocabularies
        sys.modules["tokenizers"] = None  # only the import above may use it
        vocabularies.make_sentencepiece_tokenizer().encode("abc")
        assert "jinja2" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
    script = "import sys, ropewalk.text; assert not {'tokenizers', 'sentencepiece'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_gemma_space_prefix_defaults_to_false():
    assert (
        make_sentencepiece_tokenizer("gemma3").encode("ab")
        == make_sentencepiece_tokenizer(add_space_prefix=False).encode("ab")
        != make_sentencepiece_tokenizer().encode("ab")
    )
    assert make_sentencepiece_tokenizer("gemma3", add_space_prefix=True).encode(
        "ab"
    ) == make_sentencepiece_tokenizer().encode("ab")


def test_cached_long_segment_has_the_same_ids():
    tokenizer = make_bpe_tokenizer()
    text = "abc 123\n" * 1000
    for ending in ("a", "b", "a"):
        assert tokenizer.encode(text + ending) == tokenizer.encode("abc 123\n") * 1000 + tokenizer.encode(ending)
