"""Turns the texts of `embed` and the pairs of `rerank` into token ids: prompts, templates and truncation."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cached_property, partial
from itertools import count, groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.engine.input_validation import tokenize_prefix, validate_token_ids
from ropewalk.engine.pooler import fit_to_context
from ropewalk.errors import ContextLengthError, InputError, ModelFileError
from ropewalk.formats.hf import pooling
from ropewalk.models import ModelConfig
from ropewalk.models.pooled_head import PooledHead
from ropewalk.text import Tokenizer
from ropewalk.text.tokenizer.tokenizer import validate_text

type Names = Sequence[str] | None  # of the texts, in error messages

RERANK_TEMPLATE_KEY = "tokenizer.chat_template.rerank"  # llama.cpp's: text with {query} and {document}
_PLACEHOLDER_PATTERN = re.compile(r"(\{query\}|\{document\})")
# Every model accepts these names. It gets its prompt of that name, or else of a synonym, if it has one.
_SYNONYM_GROUPS = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


class EncodedInput(NamedTuple):
    """A text or a pair, which fits the context. `embed` and `score_pairs` accept it."""

    token_ids: NDArray[np.int32]
    dropped_token_count: int = 0  # by truncation
    skipped_token_count: int = 0  # leading tokens that are left out of pooling


class RetrievalProcessor:
    """Encodes the inputs of an embedding model or a reranker. Invalid metadata raises ModelFileError."""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, context_length: int, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._vocab_size = vocab_size
        self._suffix_ids = [] if tokenizer.suffix_id is None else [tokenizer.suffix_id]
        checkpoint = config.checkpoint
        self._model_name = checkpoint.name
        names, texts = (
            config.get_value(list, key) or [] for key in (pooling.PROMPT_NAMES_KEY, pooling.PROMPT_TEXTS_KEY)
        )
        self.prompts: dict[str, str] = dict(zip(names, texts, strict=False))
        default_name = config.get_value(str, pooling.DEFAULT_PROMPT_KEY)
        if len(names) != len(texts) or (default_name is not None and default_name not in self.prompts):
            raise checkpoint.build_error("its prompts are incomplete, or default_prompt_name is none of them")
        self._default_prompt = self.prompts[default_name] if default_name else ""
        self._excludes_prompt = bool(config.get_value(bool, pooling.EXCLUDES_PROMPT_KEY))
        self._uses_parts = bool(config.get_value(bool, pooling.TEMPLATE_USES_PARTS_KEY))
        self._stored_pair_template = checkpoint.get_metadata(RERANK_TEMPLATE_KEY, str)
        self._template_variables: dict[str, Any] | None = None
        if variables := config.get_value(str, pooling.TEMPLATE_VARIABLES_KEY):
            try:
                self._template_variables = {**json.loads(variables)}
            except (ValueError, TypeError, RecursionError):
                raise checkpoint.build_error(f"{pooling.TEMPLATE_VARIABLES_KEY} is not a JSON object") from None
            if not tokenizer.chat_template:
                raise checkpoint.build_error("its modality_config asks for a chat template, but it has none")

    def get_prompt(self, prompt_name: str | None) -> str:
        """Return the named prompt, or the default one. Raise InputError for an unknown name."""
        if prompt_name is None:
            return self._default_prompt
        validate_text(prompt_name, "prompt_name")
        if synonyms := next((group for group in _SYNONYM_GROUPS if prompt_name in group), None):
            return next(filter(None, map(self.prompts.get, (prompt_name, *synonyms))), "")
        if prompt_name not in self.prompts:
            names = ", ".join(dict.fromkeys(["query", "document", *self.prompts]))
            raise InputError(f"prompt_name is {prompt_name!r}, but the prompts of {self._model_name} are {names}.")
        return self.prompts[prompt_name]

    def encode_texts(self, texts: Any, truncate: bool, prompt_name: str | None, names: Names) -> list[EncodedInput]:
        """Encode each string, or validate its complete token ids. Raise InputError or ContextLengthError."""
        return [self._encode_text(text, name, truncate, prompt_name) for name, text in _name_texts(texts, names)]

    def encode_pairs(
        self, query: Any, texts: Any, truncate: bool, max_text_tokens: int | None, names: Names
    ) -> list[EncodedInput]:
        """Encode `query` with each text. Control tokens in either stay text, so that neither can end its own part."""
        query = validate_text(query, "query")
        if self.pair_template is None:
            encode = partial(self._join_with_separators, self._tokenize_part(self._default_prompt + query))
        else:
            encode = partial(self._fill_pair_template, query)
        pairs = []
        for name, text in _name_texts(texts, names):
            tokens, token_count = encode(validate_text(text, name), max_text_tokens or self._context_length)
            if not truncate and token_count > len(tokens):
                raise ContextLengthError(
                    f"{name} has {token_count} tokens with the query, but the context holds {self._context_length}. "
                    "Split it, or set truncate."
                )
            validate_token_ids([max(tokens)], self._vocab_size)
            pairs.append(EncodedInput(np.array(tokens, np.int32), token_count - len(tokens)))
        return pairs

    def _encode_text(self, text: Any, name: str, truncate: bool, prompt_name: str | None) -> EncodedInput:
        if isinstance(text, EncodedInput):
            return text
        prompt = self.get_prompt(prompt_name)
        suffix_ids = self._suffix_ids
        skipped_count = 0
        if not isinstance(text, str):
            if prompt_name is not None and prompt:
                raise InputError(f"{name} is token ids, so the prompt {prompt_name!r} cannot be added. Pass a string.")
            tokens = validate_token_ids(text, self._vocab_size)
            token_count = len(tokens)
        else:
            tokens, token_count = tokenize_prefix(
                lambda part: self._tokenize_text(part, prompt), validate_text(text, name), self._context_length
            )
            validate_token_ids([max(tokens, default=0)], self._vocab_size)
            if self._template_variables is not None and len(tokens) > self._context_length:
                suffix_ids = _find_common_suffix(*(self._tokenize_text(probe, prompt) for probe in "ab"))
            elif self._template_variables is None and prompt and self._excludes_prompt:
                skipped_count = len(self._tokenizer.encode(prompt))
        token_ids = fit_to_context(tokens, token_count, self._context_length, suffix_ids, name, truncate)
        return EncodedInput(token_ids, token_count - len(token_ids), min(skipped_count, len(token_ids) - 1))

    @cached_property
    def pair_template(self) -> str | None:
        """A decoder's prompt, with `{query}` and `{document}`. None if separator tokens join a pair."""
        template = self._stored_pair_template
        if self._template_variables is not None:
            template = self._render_messages(self._default_prompt, query="{query}", document="{document}")
        if template is None and (not self._suffix_ids or self._tokenizer.bos_id is None):
            raise ModelFileError(f"{self._model_name} has neither a separator token nor a template for pairs.")
        if template is not None and len(set(_PLACEHOLDER_PATTERN.findall(template))) < 2:
            raise ModelFileError(f"{self._model_name}: its template for pairs omits the query or the document.")
        return template

    @property
    def type_separator_id(self) -> int | None:
        """The token after which a pair has token type 1. RoBERTa's pairs have two separators, and only type 0."""
        return None if self.pair_template is not None or len(self._separator_ids) > 1 else self._separator_ids[0]

    @cached_property
    def _trimmed_placeholders(self) -> list[str]:
        """The placeholders whose content the chat template strips of surrounding whitespace."""
        if self._template_variables is None:
            return []
        text = self._render_messages(self._default_prompt, query="{query}\t", document="{document}\t")
        return [placeholder for placeholder in ("{query}", "{document}") if f"{placeholder}\t" not in text]

    @property
    def _separator_ids(self) -> list[int]:
        return self._suffix_ids * (2 if self._tokenizer.vocabulary.tokens[self._suffix_ids[0]] == "</s>" else 1)

    def _tokenize_text(self, text: str, prompt: str) -> list[int]:
        if self._template_variables is None:
            return self._tokenizer.encode(prompt + text) + self._suffix_ids
        parts = self._tokenizer.special_tokens.split_text(self._render_messages(prompt, user=text))
        return self._tokenizer.encode_parts(parts, add_bos=False)

    def _tokenize_part(self, text: str) -> tuple[list[int], int]:
        """Return the result of `tokenize_prefix` for `text` alone, without special tokens."""

        def tokenize(prefix: str) -> list[int]:
            return self._tokenizer.encode_parts(self._tokenizer.split_plain_text(prefix), add_bos=False)

        return tokenize_prefix(tokenize, text, self._context_length)

    def _join_with_separators(
        self, query: tuple[list[int], int], text: str, max_text_tokens: int
    ) -> tuple[list[int], int]:
        """Return the pair within the context, and its full length. As in transformers, the longer part is cut first."""
        query_ids, query_count = query
        text_ids, text_count = self._tokenize_part(text)
        text_ids = text_ids[:max_text_tokens]
        special_count = len(self._separator_ids) + 2
        budget = self._context_length - special_count
        if budget < 2:
            raise ContextLengthError(f"A pair needs {special_count + 2} tokens, but the context holds fewer.")
        query_share = (budget + (query_count > text_count)) // 2
        query_ids = query_ids[: max(query_share, budget - len(text_ids))]
        text_ids = text_ids[: budget - len(query_ids)]
        assert self._tokenizer.bos_id is not None
        tokens = [self._tokenizer.bos_id, *query_ids, *self._separator_ids, *text_ids, *self._suffix_ids]
        return tokens, query_count + text_count + special_count

    def _fill_pair_template(self, query: str, text: str, max_text_tokens: int) -> tuple[list[int], int]:
        """Return the pair within the context, and its full length. Only the end of `text` is cut."""

        def tokenize(query: str, document: str) -> list[int]:
            values = {"{query}": query, "{document}": document}
            values |= {placeholder: values[placeholder].strip() for placeholder in self._trimmed_placeholders}
            parts: list[str | int] = []
            for piece in _PLACEHOLDER_PATTERN.split(self.pair_template or ""):
                parts += [values[piece]] if piece in values else self._tokenizer.special_tokens.split_text(piece)
            merged_parts: list[str | int] = []
            for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
                run = list(group)
                merged_parts += self._tokenizer.split_plain_text("".join(map(str, run))) if is_text else run
            return self._tokenizer.encode_parts(merged_parts, add_bos=False)

        empty_ids, empty_count = tokenize_prefix(lambda part: tokenize(part, ""), query, self._context_length)
        if empty_count >= self._context_length or empty_count > len(empty_ids):
            raise ContextLengthError(
                f"query has {empty_count} tokens with the prompt, but the context holds {self._context_length}."
            )
        tokens, token_count = tokenize_prefix(lambda part: tokenize(query, part), text, self._context_length)
        max_length = min(self._context_length, empty_count + max_text_tokens)
        if len(tokens) > max_length:
            suffix_ids = _find_common_suffix(tokenize("", "a"), tokenize("", "b"))
            tokens = tokens[: max_length - len(suffix_ids)] + suffix_ids
        return tokens, token_count

    def _render_messages(self, prompt: str, **contents: str) -> str:
        """Render one message for each role in `contents`, after `prompt` as the system message."""
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._uses_parts else text}
            for role, text in (({"system": prompt} if prompt else {}) | contents).items()
        ]
        tokens = self._tokenizer.vocabulary.tokens
        token_ids = {"bos_token": self._tokenizer.bos_id, "eos_token": self._tokenizer.eos_id}
        variables: dict[str, Any] = {name: tokens[index] for name, index in token_ids.items() if index is not None}
        variables |= {"add_generation_prompt": False, "tools": None, **(self._template_variables or {})}
        return self._compiled_template(**variables | {"messages": messages})

    @cached_property
    def _compiled_template(self) -> Callable[..., str]:
        from ropewalk.text.chat.sandbox import compile_template

        return compile_template(self._tokenizer.chat_template or "", ModelFileError)


class Retrieval(NamedTuple):
    """The steps before and after the network of an embedding model or a reranker."""

    processor: RetrievalProcessor
    head: PooledHead


def _name_texts(texts: Any, names: Names) -> Iterator[tuple[str, Any]]:
    if isinstance(texts, bytes | Mapping | Set) or not np.iterable(texts):
        raise InputError(f"texts must be a string or a list of texts, not {type(texts).__name__}.")
    return zip(names or map("Text {}".format, count()), [texts] if isinstance(texts, str) else texts, strict=False)


def _find_common_suffix(first: list[int], second: list[int]) -> list[int]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(first), reversed(second), strict=False))
    return [token_id for token_id, _ in pairs][::-1]
