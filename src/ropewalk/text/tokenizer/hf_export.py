"""Converts a tokenizer to the tokenizer.json and tokenizer_config.json of transformers."""

from typing import Any

import numpy as np

from ropewalk.errors import InputError
from ropewalk.text.tokenizer.bpe import BPEEncoder
from ropewalk.text.tokenizer.sentencepiece import SentencePieceEncoder
from ropewalk.text.tokenizer.tokenizer import CONTROL_TYPES, SPACE_SYMBOL, Tokenizer, TokenType


def export_hf_tokenizer(tokenizer: Tokenizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the contents of both files. Raises InputError unless the tokenizer is BPE or SentencePiece."""
    vocabulary = tokenizer.vocabulary
    tokens = vocabulary.tokens
    encoder = tokenizer.encoder
    if isinstance(encoder, BPEEncoder):
        pipeline = dict(encoder.pipeline)
        merges = [merge.split(" ", 1) for merge in encoder.merges]
    elif isinstance(encoder, SentencePieceEncoder):
        pipeline = _build_sentencepiece_pipeline(vocabulary.space_prefix)
        merges = _derive_merges(tokenizer, encoder)
    else:
        raise InputError("Only BPE and SentencePiece tokenizers can be exported.")
    is_control = vocabulary.get_mask(*CONTROL_TYPES)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added_tokens = [
        {"id": token_id, "content": text, "special": bool(is_control[token_id]), **flags}
        for text, token_id in tokenizer.special_tokens.ids.items()
    ]
    vocab = {text: token_id for token_id, text in enumerate(tokens)}
    tokenizer_json = pipeline | {
        "version": "1.0",
        "added_tokens": added_tokens,
        "post_processor": _build_post_processor(tokenizer),
        "decoder": _build_decoder(vocabulary.byte_level, vocabulary.space_prefix),
        "model": {**pipeline["model"], "type": "BPE", "vocab": vocab, "merges": merges},
    }
    special_ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    config = {name: tokens[token_id] for name, token_id in special_ids.items() if token_id is not None}
    config |= {"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    return tokenizer_json, {"tokenizer_class": "PreTrainedTokenizerFast", **config}


def _build_sentencepiece_pipeline(space_prefix: bool) -> dict[str, Any]:
    normalizers = [{"type": "Prepend", "prepend": SPACE_SYMBOL}] * space_prefix
    replacement = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_SYMBOL}
    normalizer = {"type": "Sequence", "normalizers": [*normalizers, replacement]} if space_prefix else replacement
    return {"normalizer": normalizer, "pre_tokenizer": None, "model": {"byte_fallback": True}}


def _derive_merges(tokenizer: Tokenizer, encoder: SentencePieceEncoder) -> list[list[str]]:
    """SentencePiece merges the pair whose result has the best score, so every split of a token ranks by that score."""
    ids = tokenizer.vocabulary.get_ids_by_text(TokenType.NORMAL)
    tokens = tokenizer.vocabulary.tokens
    ranked_tokens = (tokens[token_id] for token_id in np.argsort(-encoder.scores, kind="stable").tolist())
    pairs = ([text[:offset], text[offset:]] for text in ranked_tokens if text in ids for offset in range(1, len(text)))
    return [pair for pair in pairs if pair[0] in ids and pair[1] in ids]


def _build_post_processor(tokenizer: Tokenizer) -> dict[str, Any] | None:
    if not (bos_ids := tokenizer.encode("")):
        return None
    bos = tokenizer.vocabulary.tokens[bos_ids[0]]
    first, second = (
        [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": name, "type_id": 0}}] for name in "AB"
    )
    special_tokens = {bos: {"id": bos, "ids": bos_ids, "tokens": [bos]}}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special_tokens}


def _build_decoder(byte_level: bool, space_prefix: bool) -> dict[str, Any]:
    if byte_level:
        return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    replacement = {"type": "Replace", "pattern": {"String": SPACE_SYMBOL}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * space_prefix
    return {"type": "Sequence", "decoders": [replacement, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]}
