"""Loads a tokenizer from GGUF metadata."""

from itertools import compress, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import ModelFileError
from ropewalk.formats.checkpoint import CHAT_TEMPLATE_KEY, Checkpoint
from ropewalk.text.tokenizer.bpe import GEMMA4_PIPELINE, LLAMA3_PRE_TOKENIZER, PRE_TOKENIZERS, BPEEncoder, PreTokenizer
from ropewalk.text.tokenizer.encoder import Encoder
from ropewalk.text.tokenizer.sentencepiece import SentencePieceEncoder
from ropewalk.text.tokenizer.tokenizer import END_TOKEN_TEXTS, Tokenizer, TokenType, Vocabulary
from ropewalk.text.tokenizer.unigram import UnigramEncoder
from ropewalk.text.tokenizer.wordpiece import WordPieceEncoder

KEY_PREFIX = "tokenizer.ggml."
PREFIX_FIRST_SEGMENT_KEY = "ropewalk.prefix_first_segment"  # overrides add_space_prefix, which cannot express it
TOOL_TEMPLATE_KEY = CHAT_TEMPLATE_KEY + ".tool_use"
# Some converters mark these as normal tokens. `</s>` is omitted because it is ordinary text in Qwen's vocabulary.
_CONTROL_TOKEN_TEXTS = frozenset(END_TOKEN_TEXTS) - {"</s>"} | {
    *("<start_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>", "<|turn>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|think|>"),
    *("<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<end_of_utterance>"),
}
_EXTRA_END_TOKEN_NAMES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INFILL_TOKEN_NAMES = (("fim_pre", "prefix"), ("fim_suf", "suffix"), ("fim_mid", "middle"))  # current, former


def read_end_ids(checkpoint: Checkpoint) -> list[int]:
    """Return the metadata's `eos_token_ids`, or an empty list if the key is absent."""
    if KEY_PREFIX + "eos_token_ids" not in checkpoint.metadata:
        return []
    return _read_numbers(checkpoint, "eos_token_ids", "iu").tolist()


def load_gguf_tokenizer(checkpoint: Checkpoint, end_ids: list[int]) -> Tokenizer:
    """Build a tokenizer from the `tokenizer.*` keys, adding `end_ids` to its end tokens.

    Raises ModelFileError if a key is missing or invalid.
    """
    model = checkpoint.require_metadata(KEY_PREFIX + "model", str)
    if checkpoint.get_metadata(KEY_PREFIX + "pre", str) == "gemma4":  # Ollama's files say "llama"
        model = "gemma4"
    if model not in ("llama", "gpt2", "gemma4", "t5", "bert"):
        raise ModelFileError(
            f"{checkpoint.name}: its tokenizer is of type {model!r}, not llama, gpt2, gemma4, t5 or bert."
        )
    tokens = _read_strings(checkpoint, "tokens")
    token_types = _read_numbers(checkpoint, "token_type", "iu", len(tokens)).copy()
    if not tokens or token_types.min() < 0 or token_types.max() > max(TokenType):
        raise checkpoint.build_error("the token list is empty or has tokens of an unknown type")

    def read_token_id(name: str) -> int | None:
        key = f"{KEY_PREFIX}{name}_token_id"
        token_id = checkpoint.get_metadata(key, int)
        if token_id is not None and not 0 <= token_id < len(tokens):
            raise checkpoint.build_error(f"metadata key {key} is {token_id}, but there are {len(tokens)} tokens")
        return token_id

    def require_token_id(token_text: str, *names: str) -> int:
        """Return the id in the first of the keys `names` that is present, or else the id of `token_text`."""
        token_ids = [token_id for token_id in map(read_token_id, names) if token_id is not None]
        if not token_ids and token_text not in tokens:
            raise checkpoint.build_error(f"its vocabulary has no {token_text}")
        return token_ids[0] if token_ids else tokens.index(token_text)

    bos_id = read_token_id("bos")
    eos_id = read_token_id("eos")
    if model == "bert":
        bos_id = require_token_id("[CLS]", "bos", "cls")
        eos_id = require_token_id("[SEP]", "seperator")  # GGUF misspells this key
    # Some converters mark BOS and EOS as normal tokens.
    token_types[[token_id for token_id in (bos_id, eos_id) if token_id is not None]] = TokenType.CONTROL
    for token_id in compress(count(), map(_CONTROL_TOKEN_TEXTS.__contains__, tokens)):
        if token_types[token_id] == TokenType.NORMAL:
            token_types[token_id] = TokenType.CONTROL

    prefix_first_segment = bool(checkpoint.get_metadata(PREFIX_FIRST_SEGMENT_KEY, bool))
    encoder: Encoder
    if model == "llama":
        space_prefix = _read_flag(checkpoint, "add_space_prefix", default=checkpoint.spec.add_space_prefix)
        vocabulary = Vocabulary(
            tokens, token_types, byte_level=False, space_prefix=space_prefix and not prefix_first_segment
        )
        encoder = SentencePieceEncoder(vocabulary, _read_numbers(checkpoint, "scores", "iuf", len(tokens)))
        default_add_bos = True
    elif model == "t5":
        space_prefix = _read_flag(checkpoint, "add_space_prefix", default=True)
        vocabulary = Vocabulary(tokens, token_types, byte_level=False, space_prefix=space_prefix)
        charsmap = checkpoint.get_metadata(KEY_PREFIX + "precompiled_charsmap", np.ndarray)
        scores = _read_numbers(checkpoint, "scores", "f", len(tokens))
        unknown_id = require_token_id("<unk>", "unknown")
        encoder = UnigramEncoder(vocabulary, scores, unknown_id, b"" if charsmap is None else charsmap.tobytes())
        default_add_bos = True
    elif model == "bert":
        vocabulary = Vocabulary(tokens, token_types, byte_level=False, space_prefix=True)
        lowercase = _read_flag(checkpoint, "normalizer.lowercase", default=True)
        strip_accents = _read_flag(checkpoint, "normalizer.strip_accents", default=lowercase)
        encoder = WordPieceEncoder(vocabulary, require_token_id("[UNK]", "unknown"), lowercase, strip_accents)
        default_add_bos = True
    else:
        vocabulary = Vocabulary(tokens, token_types, byte_level=model == "gpt2")
        pre_tokenizer = _select_pre_tokenizer(checkpoint, vocabulary) if model == "gpt2" else None
        pipeline = pre_tokenizer.build_pipeline() if pre_tokenizer else GEMMA4_PIPELINE
        if pre_tokenizer and _read_flag(checkpoint, "normalizer.nfc", default=False):
            pipeline = {**pipeline, "normalizer": {"type": "NFC"}}
        try:
            encoder = BPEEncoder(vocabulary, _read_strings(checkpoint, "merges"), pipeline)
        except ValueError as error:
            raise checkpoint.build_error(str(error)) from error
        default_add_bos = bool(pre_tokenizer and pre_tokenizer.add_bos)

    return Tokenizer(
        vocabulary,
        encoder,
        bos_id=bos_id,
        eos_id=eos_id,
        add_bos=model in ("bert", "gemma4") or _read_flag(checkpoint, "add_bos_token", default=default_add_bos),
        end_ids=[*end_ids, *map(read_token_id, _EXTRA_END_TOKEN_NAMES)],
        chat_template=checkpoint.get_metadata(CHAT_TEMPLATE_KEY, str) or None,
        suffix_id=eos_id if model == "bert" or _read_flag(checkpoint, "add_eos_token", default=model == "t5") else None,
        prefix_first_segment=prefix_first_segment,
        tool_chat_template=checkpoint.get_metadata(TOOL_TEMPLATE_KEY, str) or None,
        infill_ids=[
            read_token_id(name if f"{KEY_PREFIX}{name}_token_id" in checkpoint.metadata else former_name)
            for name, former_name in _INFILL_TOKEN_NAMES
        ],
    )


def _select_pre_tokenizer(checkpoint: Checkpoint, vocabulary: Vocabulary) -> PreTokenizer:
    name = checkpoint.get_metadata(KEY_PREFIX + "pre", str) or "default"
    if "<|return|>" in vocabulary.get_ids_by_text(TokenType.CONTROL):  # Ollama's gpt-oss files have the wrong name
        name = "gpt-4o"
    if name in PRE_TOKENIZERS:
        return PRE_TOKENIZERS[name]
    if name != "default":
        supported = ", ".join(sorted(PRE_TOKENIZERS))
        raise ModelFileError(f"{checkpoint.name}: its pre-tokenizer {name!r} is not supported. Supported: {supported}.")
    if checkpoint.get_metadata("general.architecture", str) in (
        "qwen2vl",
        "qwen25vl",
    ):  # Ollama's files may omit the key
        return PRE_TOKENIZERS["qwen2"]
    if "<|start_header_id|>" in vocabulary.get_ids_by_text(TokenType.CONTROL):  # early Llama 3 files predate the key
        return LLAMA3_PRE_TOKENIZER
    raise checkpoint.build_error(f"metadata key {KEY_PREFIX}pre does not name a pre-tokenizer")


def _read_flag(checkpoint: Checkpoint, name: str, *, default: bool) -> bool:
    value = checkpoint.get_metadata(KEY_PREFIX + name, bool)
    return default if value is None else value


def _read_strings(checkpoint: Checkpoint, name: str) -> list[str]:
    values = checkpoint.require_metadata(KEY_PREFIX + name, list)
    if values and not isinstance(values[0], str):  # a GGUF array has one element type
        raise checkpoint.build_error(
            f"metadata key {KEY_PREFIX}{name} must contain strings, not {type(values[0]).__name__}"
        )
    return values


def _read_numbers(checkpoint: Checkpoint, name: str, dtype_kinds: str, token_count: int | None = None) -> NDArray[Any]:
    """Return a 1-D array whose `dtype.kind` is in `dtype_kinds` and whose length is `token_count`, if given."""
    key = KEY_PREFIX + name
    values = checkpoint.require_metadata(key, np.ndarray)
    if values.ndim != 1 or values.dtype.kind not in dtype_kinds or np.isnan(values).any():
        raise checkpoint.build_error(f"metadata key {key} contains NaN or values of the wrong type")
    if token_count is not None and len(values) != token_count:
        raise checkpoint.build_error(
            f"metadata key {key} has {len(values)} entries, but there are {token_count} tokens"
        )
    return values
