"""Matches generated tokens against a grammar, and computes the bitmask of allowed next tokens."""

import json
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, reduce
from typing import Any

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ropewalk import concurrency
from ropewalk.errors import Error, InputError
from ropewalk.integer_math import ceil_div
from ropewalk.text.parsers.output_parser import OutputParser
from ropewalk.text.tokenizer.tokenizer import CONTROL_TYPES, MARKER_PATTERN, SpecialTokenMatcher, Tokenizer, TokenType

type Grammar = dict[str, Any]  # in llguidance's format: {"lark_grammar": text} or {"json_schema": schema}

# An object with 1,000 optional keys, or 512 tools, exceeds the default of 2,000 Earley items in a row.
_PARSER_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=10_000, precompute_large_lexemes=False)
_MAX_LIMIT_SCALE = 16

_SPECIAL_TOKEN_PREFIX = b"\xff"  # marks a token that llguidance never matches as text
# Token sets that llguidance allows in one step inside a JSON string. Building each costs a pass over the vocabulary.
_TOKEN_SLICES = [r'[^"\\\x00-\x1F\x7F]' + quantifier for quantifier in ("{1,10}", "{1,30}", "+")]
_MAX_TOKEN_BYTES = 1000  # llguidance panics on slightly longer tokens
_SENTINEL = "\x02"  # prepended to a text so that the encoder's space prefix does not merge with it
_MAX_CACHED_MATCHERS = 16


class TokenTrie:
    """llguidance's index of a model's `vocab_size` tokens. It is slow to build, so all requests share one.

    Raises InputError if the model has no end token.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.mask_word_count = ceil_div(vocab_size, 32)
        self.markers = SpecialTokenMatcher(
            {text: token_id for text, token_id in tokenizer.output_markers.items() if token_id < vocab_size}
        )
        end_ids = sorted(token_id for token_id in tokenizer.end_ids if token_id < vocab_size)
        if not end_ids:
            raise InputError("This model has no end token, so its output cannot be constrained.")
        adapter = _TokenizerAdapter(self, vocab_size, end_ids[0])
        self.ll_tokenizer = LLTokenizer(adapter, eos_token=end_ids, slices=_TOKEN_SLICES)  # type: ignore[arg-type]
        del adapter.tokens  # llguidance has its own copy
        self._matchers: LRUCache[str, LLMatcher] = LRUCache(_MAX_CACHED_MATCHERS)
        self._lock = concurrency.create_fork_safe_lock()

    def create_matcher(self, grammars: list[Grammar]) -> LLMatcher:
        """Return a new matcher for `grammars`. Agents repeat their tools on every turn, so recent ones are cached."""
        text = json.dumps({"grammars": grammars})
        with self._lock:
            matcher = self._matchers.get(text)
        if matcher is None:
            matcher = LLMatcher(self.ll_tokenizer, text, log_level=0, limits=_scale_limits(len(grammars)))
        with self._lock:
            self._matchers[text] = matcher
            return matcher.deep_copy()

    def encode_output(self, text: str) -> list[int]:
        """Return token ids that decode to the generated `text`, with each marker as its own token."""
        return [
            token_id
            for part in self.markers.split_text(text)
            for token_id in (self.ll_tokenizer.greedy_tokenize(part) if isinstance(part, str) else [part])
        ]


class _TokenizerAdapter:
    """Presents a Tokenizer through the interface that `LLTokenizer` expects."""

    is_tokenizer_wrapper = True
    bos_token_id = None
    special_token_ids = ()

    def __init__(self, token_trie: TokenTrie, vocab_size: int, eos_token_id: int) -> None:
        tokenizer = token_trie.tokenizer
        vocabulary = tokenizer.vocabulary
        self.eos_token_id = eos_token_id
        self._token_trie = weakref.proxy(token_trie)  # a reference cycle through native code would never be collected
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

        user_defined_ids = vocabulary.get_ids_by_text(TokenType.USER_DEFINED)
        special_ids = {
            *vocabulary.get_ids_by_text(*CONTROL_TYPES).values(),
            *tokenizer.end_ids,
            *tokenizer.output_markers.values(),
            *(token_id for text, token_id in user_defined_ids.items() if MARKER_PATTERN.fullmatch(text)),
        }
        self._added_text_tokens = SpecialTokenMatcher(
            {text: token_id for text, token_id in user_defined_ids.items() if token_id not in special_ids}
        )
        # Valid UTF-8 never contains the special-token prefix, so a token that starts with that byte can be dropped.
        tokens = [
            b"" if token >= _SPECIAL_TOKEN_PREFIX or len(token) > _MAX_TOKEN_BYTES else token
            for token in vocabulary.get_all_token_bytes()
        ]
        for token_id in special_ids:
            if token_id < len(tokens):
                tokens[token_id] = _SPECIAL_TOKEN_PREFIX + vocabulary.tokens[token_id].encode()[: _MAX_TOKEN_BYTES - 1]
        self.tokens = tokens[:vocab_size] + [b""] * (vocab_size - len(tokens))

    def __call__(self, text: str) -> list[int]:
        """Tokenize grammar-forced `text` canonically. llguidance assumes that the ids decode to exactly `text`."""
        with suppress(Error):
            token_ids = []
            for part in self._added_text_tokens.split_text(text):
                token_ids += self._encode_segment(part) if isinstance(part, str) else [part]
            decoded = b"".join(map(self._tokenizer.get_token_bytes, token_ids))
            if decoded == text.encode() and max(token_ids, default=0) < self._vocab_size:
                return token_ids
        # The encoder normalized the text, or has no token for one of its characters.
        return self._token_trie.ll_tokenizer.greedy_tokenize(text)

    def _encode_segment(self, segment: str) -> list[int]:
        """Encode `segment` without BOS and without a space prefix."""
        if not self._tokenizer.vocabulary.space_prefix:
            return self._tokenizer.encode_parts([segment], add_bos=False)
        token_ids = self._tokenizer.encode_parts([_SENTINEL + segment], add_bos=False)
        for index, token_id in enumerate(token_ids):
            if self._tokenizer.get_token_bytes(token_id) == _SENTINEL.encode():
                return token_ids[index + 1 :]
        return token_ids


class GrammarConstraint:
    """Restricts the output to any one of `alternatives`: lists of grammars whose first references the rest by name.

    With `trigger_parser`, the output is unconstrained until that parser detects a tool call, and the grammar applies
    from the start of that call. Error messages refer to the constraint as `name`.
    """

    def __init__(
        self,
        token_trie: TokenTrie,
        alternatives: Sequence[list[Grammar]],
        name: str,
        trigger_parser: OutputParser | None = None,
    ) -> None:
        self._token_trie = token_trie
        self._name = name
        self._trigger_parser = trigger_parser
        self._matchers = list(map(token_trie.create_matcher, alternatives))
        self._compute_grammar_mask()  # rejects a grammar that allows no first token, before generation starts

    @property
    def finished(self) -> bool:
        """Whether only an end token can follow."""
        return not self._trigger_parser and all(matcher.is_stopped() for matcher in self._matchers)

    def compute_token_mask(self) -> NDArray[np.uint32] | None:
        """Return a bitmask with bit `id % 32` of word `id // 32` set for each allowed token, or None to allow all."""
        return None if self._trigger_parser else self._compute_grammar_mask()

    def accept_token(self, token_id: int) -> None:
        """Advance the grammar by `token_id`. Raises InputError if the grammar rejects it or exceeds a limit."""
        tokenizer = self._token_trie.tokenizer
        if token_id in tokenizer.end_ids:
            return
        token_ids = [token_id]
        if self._trigger_parser:
            self._trigger_parser.parse_chunk(tokenizer.get_output_bytes(token_id).decode(errors="replace"))
            if not self._trigger_parser.triggered_text:
                return
            token_ids = self._token_trie.encode_output(self._trigger_parser.triggered_text)
            self._trigger_parser = None
        self._consume_tokens(token_ids, "the output no longer matches it")

    def accept_prefill(self, text: str) -> None:
        """Advance the grammar by `text`, which the output continues. Raises InputError if the grammar rejects it."""
        self._consume_tokens(self._token_trie.encode_output(text), "the final assistant message does not match it")

    def _consume_tokens(self, token_ids: list[int], mismatch_reason: str) -> None:
        survivors = [matcher for matcher in self._matchers if matcher.try_consume_tokens(token_ids) == len(token_ids)]
        self._check_matcher_errors()
        if not survivors:
            raise InputError(f"{self._name} cannot be enforced: {mismatch_reason}.")
        self._matchers = survivors

    def get_forced_tokens(self) -> list[int]:
        """Return the next token ids if the grammar determines them, or else an empty list."""
        return [] if self._trigger_parser or len(self._matchers) > 1 else self._matchers[0].compute_ff_tokens()

    def _compute_grammar_mask(self) -> NDArray[np.uint32]:
        word_count = self._token_trie.mask_word_count
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint32, word_count) for matcher in self._matchers]
        self._check_matcher_errors()
        return reduce(np.bitwise_or, masks)

    def _check_matcher_errors(self) -> None:
        if errors := [matcher.get_error() for matcher in self._matchers if matcher.is_error()]:
            raise InputError(f"{self._name} cannot be enforced: {summarize_error(errors[0])}.")


def _scale_limits(grammar_count: int) -> LLParserLimits:
    """Each grammar was validated within the default limits, so their total may be proportionally larger."""
    scale = min(grammar_count, _MAX_LIMIT_SCALE)
    return LLParserLimits(
        verbose_errors=False,
        initial_lexer_fuel=scale * _PARSER_LIMITS.initial_lexer_fuel,
        max_items_in_row=_PARSER_LIMITS.max_items_in_row,
    )


@cache
def _get_byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def get_compile_error(grammar: Grammar) -> str:
    """Return llguidance's error for `grammar`, which must not refer to token ids, or "" if it compiles."""
    return LLMatcher.validate_grammar(json.dumps({"grammars": [grammar]}), _get_byte_tokenizer(), limits=_PARSER_LIMITS)


def get_start_error(lark_grammar: str) -> str:
    """Return llguidance's error if `lark_grammar` does not compile or allows no first byte, or else ""."""
    matcher = LLMatcher(_get_byte_tokenizer(), lark_grammar, log_level=0, limits=_PARSER_LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error()


def matches_text(lark_grammar: str, texts: Sequence[str]) -> list[bool]:
    """Return whether each of `texts` is a sentence of `lark_grammar`."""
    matcher = LLMatcher(_get_byte_tokenizer(), lark_grammar, log_level=0, limits=_PARSER_LIMITS)
    results = []
    for text in texts:
        copy = matcher.deep_copy()
        results.append(copy.try_consume_tokens(list(text.encode())) == len(text.encode()) and copy.is_accepting())
    return results


def summarize_error(error: str) -> str:
    """Return llguidance's `error` on one line, without the source excerpt or the advice to enable lenient mode."""
    lines = [line.strip() for line in error.splitlines() if line and not line.startswith((" ", "<"))]
    text = " ".join(lines).partition(". Enable '")[0].replace("error: error:", "error:")
    text = text.replace("oneOf constraints are not supported", "a value might match more than one branch")
    text = text.replace("NoExtensionBias", "no text can match it")
    return text if len(text) < 300 else f"{text[:150]}...{text[-150:]}"
