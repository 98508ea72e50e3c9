"""BPE with a ranked merge list, through the `tokenizers` library, and the pre-tokenizers that GGUF can name."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ropewalk.errors import ModelFileError
from ropewalk.text.tokenizer.encoder import EncodeFunction, Encoder
from ropewalk.text.tokenizer.tokenizer import SPACE_SYMBOL, TokenType, Vocabulary

_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"  # one space or symbol may precede a word
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"  # the last space of a run becomes the prefix of the next word
_UPPERCASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWERCASE = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2_PATTERN = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _build_word_pattern(max_digits: int, letters: str = r"\p{L}") -> str:
    words = f"(?i:{_CONTRACTION})|{_WORD_PREFIX}[{letters}]+"
    return rf"{words}|\p{{N}}{{1,{max_digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _build_case_split_pattern(max_digits: int, suffix: str = "") -> str:
    """Return a pattern that also splits words where their case changes."""
    words = f"{_WORD_PREFIX}{_UPPERCASE}*{_LOWERCASE}+{suffix}|{_WORD_PREFIX}{_UPPERCASE}+{_LOWERCASE}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{max_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"


@dataclass(frozen=True)
class PreTokenizer:
    """How one value of `tokenizer.ggml.pre` splits text into words. Merges never cross a word boundary."""

    patterns: tuple[str, ...]  # each pattern splits the output of the previous one
    ignore_merges: bool = False  # a word that is in the vocabulary becomes one token, regardless of the merges
    add_bos: bool = False  # the default for files without `add_bos_token`

    def build_pipeline(self) -> dict[str, Any]:
        """Return the equivalent `pre_tokenizer` and `model` entries of a tokenizer.json."""
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "model": {"ignore_merges": self.ignore_merges},
        }


# Gemma 4 merges characters, not bytes, and does not split words. Spaces become SentencePiece's symbol.
GEMMA4_PIPELINE = {
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_SYMBOL},
    "model": {"byte_fallback": True},
}
_QWEN35_PATTERN = _build_word_pattern(max_digits=1, letters=r"\p{L}\p{M}")
LLAMA3_PRE_TOKENIZER = PreTokenizer((_build_word_pattern(max_digits=3),), ignore_merges=True, add_bos=True)
_GPT4O_PRE_TOKENIZER = PreTokenizer((_build_case_split_pattern(max_digits=3, suffix=f"(?i:{_CONTRACTION})?"),))
_TEKKEN_PRE_TOKENIZER = PreTokenizer((_build_case_split_pattern(max_digits=1),), ignore_merges=True, add_bos=True)
PRE_TOKENIZERS = {
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"], LLAMA3_PRE_TOKENIZER),
    **dict.fromkeys(["dbrx", "smaug-bpe"], PreTokenizer(LLAMA3_PRE_TOKENIZER.patterns)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], PreTokenizer((_build_word_pattern(max_digits=1),))),
    "qwen35": PreTokenizer((_QWEN35_PATTERN,)),
    "qwen4": PreTokenizer((_QWEN35_PATTERN,), ignore_merges=True),
    **dict.fromkeys(["glm4", "glm5"], PreTokenizer(LLAMA3_PRE_TOKENIZER.patterns, ignore_merges=True)),
    **dict.fromkeys(
        ["gpt-2", "phi-2", "mpt", "olmo", "modern-bert", "roberta-bpe", "granite-docling"],
        PreTokenizer((_GPT2_PATTERN,)),
    ),
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r"], PreTokenizer((r"\p{N}", _GPT2_PATTERN))),
    **dict.fromkeys(["gpt-4o", "llama4", "inkling2"], _GPT4O_PRE_TOKENIZER),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN_PRE_TOKENIZER),
}


@contextmanager
def translate_library_errors() -> Iterator[None]:
    """A model file's patterns can make `tokenizers` panic, which raises a BaseException of an unexported class."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        raise ModelFileError(f"The model's tokenizer fails on this text ({error}). Its files may be corrupt.") from None


class BPEEncoder(Encoder):
    """`pipeline` holds a tokenizer.json's normalizer, pre-tokenizer and model options. Each merge is "left right".

    Raises ValueError if `pipeline` or `merges` is malformed.
    """

    def __init__(self, vocabulary: Vocabulary, merges: Sequence[str], pipeline: Mapping[str, Any]) -> None:
        super().__init__(vocabulary.tokens, vocabulary.get_mask(TokenType.NORMAL, TokenType.USER_DEFINED))
        if malformed := [merge for merge in merges if " " not in merge]:
            raise ValueError(f"the merge {malformed[0]!r} is not two tokens separated by a space")
        self.merges = merges
        self.ignores_merges = bool(pipeline["model"].get("ignore_merges"))
        self.pipeline = pipeline
        self._fallback_ids = vocabulary.get_ids_by_text(TokenType.BYTE, TokenType.UNKNOWN)
        self._splitter = self._build_library_tokenizer({}, [])

    def split_words(self, segment: str) -> list[str]:
        """Normalize and pre-tokenize `segment`. Return its words in the notation of the vocabulary."""
        with translate_library_errors():
            if normalizer := self._splitter.normalizer:
                segment = normalizer.normalize_str(segment)
            if pre_tokenizer := self._splitter.pre_tokenizer:
                return [word for word, _ in pre_tokenizer.pre_tokenize_str(segment)]
            return [segment]

    def _normalize_segment(self, segment: str) -> str:
        return "".join(self.split_words(segment))

    def _build_encode_function(self, token_ids: list[int]) -> EncodeFunction:
        ids_by_text = {self._tokens[token_id]: token_id for token_id in token_ids} | self._fallback_ids
        pairs = (merge.split(" ", 1) for merge in self.merges if merge.replace(" ", "", 1) in ids_by_text)
        merges = [(left, right) for left, right in pairs if left in ids_by_text and right in ids_by_text]
        tokenizer = self._build_library_tokenizer(ids_by_text, merges)

        @translate_library_errors()
        def encode_segment(segment: str) -> list[int]:
            return tokenizer.encode(segment, add_special_tokens=False).ids

        return encode_segment

    def _build_library_tokenizer(self, ids_by_text: dict[str, int], merges: list[tuple[str, str]]) -> Any:
        from tokenizers import Tokenizer

        model = {**self.pipeline["model"], "type": "BPE", "vocab": ids_by_text, "merges": merges}
        try:
            return Tokenizer.from_str(json.dumps({**self.pipeline, "model": model}))
        except Exception as error:  # the library raises no narrower type
            raise ValueError(error) from error
