"""Converts a Hugging Face tokenizer to GGUF metadata.

GGUF stores the name of a known pre-tokenizer, not a pipeline. The name is found by running each known one on a probe
text, and the result is verified by comparing token ids.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import ModelFileError
from ropewalk.formats.checkpoint import CHAT_TEMPLATE_KEY, Checkpoint
from ropewalk.text.tokenizer.bpe import PRE_TOKENIZERS, BPEEncoder
from ropewalk.text.tokenizer.gguf import KEY_PREFIX, PREFIX_FIRST_SEGMENT_KEY, TOOL_TEMPLATE_KEY
from ropewalk.text.tokenizer.loader import load_tokenizer
from ropewalk.text.tokenizer.sentencepiece import SentencePieceEncoder
from ropewalk.text.tokenizer.tokenizer import END_TOKEN_TEXTS, SPACE_SYMBOL, Tokenizer, TokenType, Vocabulary
from ropewalk.text.tokenizer.unigram import UnigramEncoder
from ropewalk.text.tokenizer.wordpiece import WordPieceEncoder

_SAMPLE_TOKEN_COUNT = 4096
# Every known pre-tokenizer splits this text differently, and every normalizer except NFC changes it. GGUF cannot
# express NFC, which Qwen specifies, but input text is almost always in that form already.
_PROBE_TEXT = (
    "I'LL say it's camelCase, HTTPServer's 1234567 and 3.14 (a/b)...\n/x  two   spaces\t\ttabs \r\n\n\n"
    "naïve ﬁ ① नमस्ते 日本語のテキスト مرحبا 🦙 snake_case $9x"
)


def export_gguf_tokenizer(checkpoint: Checkpoint, vocab_size: int) -> dict[str, Any]:
    """Return the `tokenizer.*` metadata for a Hugging Face checkpoint whose embedding has `vocab_size` rows.

    Raises ModelFileError if GGUF cannot represent the tokenizer.
    """
    tokenizer = load_tokenizer(checkpoint)
    tokens, token_types = _resize_vocabulary(tokenizer.vocabulary, vocab_size)
    if len(set(tokens)) < vocab_size:
        raise _build_export_error(checkpoint, f"two tokens have the text {Counter(tokens).most_common(1)[0][0]!r}")
    entries = {
        **_build_encoder_entries(checkpoint, tokenizer, tokens),
        "tokens": tokens,
        "token_type": token_types,
        "add_bos_token": bool(tokenizer.encode("")),
        **_build_special_id_entries(tokenizer),
    }
    if tokenizer.suffix_id is not None and f"{checkpoint.architecture}.pooling_type" in checkpoint.metadata:
        entries |= {"eos_token_id": tokenizer.suffix_id, "add_eos_token": True}
    if token_types_table := checkpoint.tensors.get("token_types.weight"):
        entries["token_type_count"] = token_types_table.shape[0]
    if tokenizer.suffix_id is not None and "cls.output.weight" in checkpoint.tensors:  # for llama.cpp's pairs
        entries["seperator_token_id"] = tokenizer.suffix_id
        entries["add_sep_token"] = tokens[tokenizer.suffix_id] == "</s>"
    metadata = {KEY_PREFIX + name: value for name, value in entries.items()}
    if tokenizer.prefix_first_segment:  # llama.cpp can only prefix all segments, or none: that is right for chats
        metadata |= {PREFIX_FIRST_SEGMENT_KEY: True, KEY_PREFIX + "add_space_prefix": not tokenizer.chat_template}
    if tokenizer.chat_template:
        metadata[CHAT_TEMPLATE_KEY] = tokenizer.chat_template
    if tokenizer.tool_chat_template:
        metadata |= {TOOL_TEMPLATE_KEY: tokenizer.tool_chat_template, "tokenizer.chat_templates": ["tool_use"]}

    exported = load_tokenizer(replace(checkpoint, path=Path(checkpoint.path, "converted.gguf"), metadata=metadata))
    text = build_verification_text(tokenizer.vocabulary)
    if exported.encode(text) != tokenizer.encode(text):
        raise _build_export_error(checkpoint, "the closest GGUF tokenizer produces different token ids")
    return metadata


def _resize_vocabulary(vocabulary: Vocabulary, vocab_size: int) -> tuple[list[str], NDArray[np.int32]]:
    """Return one token text and type per embedding row, as llama.cpp requires.

    Embeddings are often padded, and the id of Gemma's image token exceeds its embedding's row count.
    """
    token_types = _pad_or_truncate(vocabulary.token_types.astype(np.int32), vocab_size, TokenType.UNUSED)
    tokens = [*vocabulary.tokens[:vocab_size], *[""] * (vocab_size - len(vocabulary.tokens))]
    if not vocabulary.byte_level:
        # User-defined tokens are matched before normalization, so they must contain literal spaces.
        for token_id in np.flatnonzero(token_types == TokenType.USER_DEFINED):
            tokens[token_id] = tokens[token_id].replace(SPACE_SYMBOL, " ")
    return [token or f"[PAD{token_id}]" for token_id, token in enumerate(tokens)], token_types


def _build_encoder_entries(checkpoint: Checkpoint, tokenizer: Tokenizer, tokens: list[str]) -> dict[str, Any]:
    vocabulary = tokenizer.vocabulary
    encoder = tokenizer.encoder
    if isinstance(encoder, WordPieceEncoder):
        normalizer = {"normalizer.lowercase": encoder.lowercase, "normalizer.strip_accents": encoder.strip_accents}
        special_ids = {"unknown_token_id": encoder.unknown_id, "seperator_token_id": tokenizer.suffix_id}
        return {"model": "bert", "pre": "default", **normalizer, **special_ids}
    if isinstance(encoder, UnigramEncoder):
        entries = {
            "model": "t5",
            "pre": "default",
            "scores": _pad_or_truncate(encoder.scores.astype(np.float32), len(tokens), 0),
            "add_space_prefix": vocabulary.space_prefix,
            "remove_extra_whitespaces": True,
        }
        return entries | (
            {"precompiled_charsmap": np.frombuffer(encoder.charsmap, np.uint8)} if encoder.charsmap else {}
        )
    if isinstance(encoder, BPEEncoder) and vocabulary.byte_level:
        expected_words = encoder.split_words(_PROBE_TEXT)
        empty_vocabulary = Vocabulary([], np.zeros(0, np.uint8), byte_level=True)
        # The probe text does not reveal `ignore_merges`, so candidates that agree on it come first.
        candidates = sorted(PRE_TOKENIZERS.items(), key=lambda item: item[1].ignore_merges != encoder.ignores_merges)
        for name, candidate in candidates:
            if BPEEncoder(empty_vocabulary, [], candidate.build_pipeline()).split_words(_PROBE_TEXT) == expected_words:
                return {"model": "gpt2", "pre": name, "merges": list(encoder.merges)}
        raise _build_export_error(checkpoint, "no known pre-tokenizer splits and normalizes text the same way")

    if vocabulary.get_mask(TokenType.BYTE).sum() < 256:
        raise _build_export_error(checkpoint, "it has fewer than 256 byte tokens")
    assert isinstance(encoder, BPEEncoder | SentencePieceEncoder)
    if isinstance(encoder, BPEEncoder) and "<|turn>" in tokenizer.special_tokens.ids:
        return {"model": "gemma4", "merges": list(encoder.merges), "add_space_prefix": False}
    scores = _convert_merges_to_scores(encoder, tokens) if isinstance(encoder, BPEEncoder) else encoder.scores
    scores = _pad_or_truncate(scores.astype(np.float32), len(tokens), 0)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": vocabulary.space_prefix}


def _convert_merges_to_scores(encoder: BPEEncoder, tokens: list[str]) -> NDArray[np.floating]:
    """Score each token by the first merge that produces it: SentencePiece merges the pair with the best result."""
    ranks: dict[str, int] = {}
    for merge in encoder.merges:
        ranks.setdefault(merge.replace(" ", "", 1), len(ranks))
    return -np.array([ranks.get(token, len(ranks)) for token in tokens], np.float32)


def _build_special_id_entries(tokenizer: Tokenizer) -> dict[str, int]:
    """llama.cpp recognizes most end tokens by their text, and has the keys `eot` and `eom` for up to two others."""
    vocabulary = tokenizer.vocabulary
    end_ids = sorted(token_id for token_id in tokenizer.end_ids if token_id < len(tokenizer))
    eos_id = next(iter(end_ids), None) if tokenizer.eos_id is None else tokenizer.eos_id
    unrecognized_end_ids = [
        token_id for token_id in end_ids if token_id != eos_id and vocabulary.tokens[token_id] not in END_TOKEN_TEXTS
    ]
    unknown_id = next(iter(vocabulary.get_ids_by_text(TokenType.UNKNOWN).values()), None)
    special_ids = {"bos": tokenizer.bos_id, "eos": eos_id, "unknown": unknown_id}
    special_ids.update(zip(("eot", "eom"), unrecognized_end_ids, strict=False))
    return {f"{name}_token_id": token_id for name, token_id in special_ids.items() if token_id is not None}


def build_verification_text(vocabulary: Vocabulary) -> str:
    """Return a text on which two tokenizers for `vocabulary` are unlikely to agree unless they are equivalent."""
    normal_ids = np.flatnonzero(vocabulary.get_mask(TokenType.NORMAL))
    sample_ids = normal_ids[:: len(normal_ids) // _SAMPLE_TOKEN_COUNT + 1].tolist()
    sample_texts = (vocabulary.get_token_bytes(token_id).decode(errors="ignore") for token_id in sample_ids)
    return ".".join([_PROBE_TEXT, *sample_texts])


def _pad_or_truncate(values: NDArray[Any], length: int, fill_value: int) -> NDArray[Any]:
    return np.pad(values[:length], (0, max(0, length - len(values))), constant_values=fill_value)


def _build_export_error(checkpoint: Checkpoint, reason: str) -> ModelFileError:
    return ModelFileError(
        f"{checkpoint.name}: GGUF cannot hold its tokenizer: {reason}. Load the directory without converting it."
    )
