import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.vocabularies import SPM_TOKENS, make_sentencepiece_tokenizer

from ropewalk.errors import InputError
from ropewalk.text import IncrementalDetokenizer

TOKENIZER = make_sentencepiece_tokenizer()
TOKEN_TEXTS = ["a", "b", "ab", "abc", "▁a", "é", "<eos>", "<0xC3>", "<0xA9>", "<0xFF>"]


def stream_tokens(token_texts, stop):
    detokenizer = IncrementalDetokenizer(TOKENIZER, stop)
    chunks = []
    for token_text in token_texts:
        detokenizer.push_token(SPM_TOKENS.index(token_text))
        chunks.append(detokenizer.take_delta().text)
    return [*chunks, detokenizer.take_delta(final=True).text], detokenizer.stopped


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(TOKEN_TEXTS)), st.lists(st.text("abcé \ufffd", min_size=1, max_size=4), max_size=3))
def test_deltas_concatenate_to_text_before_first_stop_string(token_texts, stop):
    text = b"".join(TOKENIZER.get_token_bytes(SPM_TOKENS.index(token_text)) for token_text in token_texts).decode(
        errors="replace"
    )
    longest_first = sorted(stop, key=len, reverse=True)
    truncated_texts = [
        text[: end - len(stop_string)]
        for end in range(len(text) + 1)
        for stop_string in longest_first
        if text[:end].endswith(stop_string)
    ]
    chunks, stopped = stream_tokens(token_texts, stop)
    assert ("".join(chunks), stopped) == ((truncated_texts[0], True) if truncated_texts else (text, False))


def test_detokenizer_buffers_only_ambiguous_text():
    chunks, _ = stream_tokens(["▁a", "b", "b", "<0xC3>", "<0xA9>", "ab"], "abc")
    assert chunks == [" ", "", "abb", "", "é", "", "ab"]


@pytest.mark.parametrize("stop", [[""], [1], 1, ["\ud800"], ["x"] * 1001])
def test_invalid_stop_strings_raise_input_error(stop):
    with pytest.raises(InputError, match="stop"):
        IncrementalDetokenizer(TOKENIZER, stop)
