"""Tokenizes the inputs of an embedding request, and counts what truncation drops."""

from collections.abc import Sequence
from dataclasses import replace

from ropewalk.engine.model import Model
from ropewalk.engine.outputs import Usage
from ropewalk.engine.retrieval import EncodedInput
from ropewalk.errors import InputError


def encode_embedding_inputs(
    model: Model, texts: Sequence[str | list[int]], first_index: int, truncate: bool, prompt_name: str | None
) -> list[EncodedInput]:
    """Return the token ids to embed for each of `texts`.

    Raise InputError for an invalid input, or ContextLengthError for a long one unless `truncate` is set. The messages
    number the inputs from `first_index`.
    """
    names = [f"input[{index}]" for index in range(first_index, first_index + len(texts))]
    for text, name in zip(texts, names, strict=True):
        if model.info.embeds and not isinstance(text, str):
            _validate_own_token_ids(model, text, name)
    return model.encode_texts(texts, truncate, prompt_name, names)


def add_input_usage(usage: Usage, inputs: Sequence[EncodedInput]) -> Usage:
    """Return `usage` with the token counts of `inputs` added."""
    return replace(
        usage,
        prompt_tokens=usage.prompt_tokens + sum(len(item.token_ids) for item in inputs),
        dropped_tokens=usage.dropped_tokens + sum(item.dropped_token_count for item in inputs),
    )


def _validate_own_token_ids(model: Model, token_ids: list[int], name: str) -> None:
    """Accept ids only within the special tokens that this model's tokenizer adds to every text.

    Clients of OpenAI's API send ids of OpenAI's vocabulary, which are in range here but would embed another text.
    """
    special_ids = model.tokenize("")
    suffix_count = int(model.tokenizer.suffix_id is not None)
    prefix_count = len(special_ids) - suffix_count
    if not special_ids or token_ids[:prefix_count] + token_ids[len(token_ids) - suffix_count :] != special_ids:
        raise InputError(
            f"{name} has token ids that cannot be verified as this model's. Send text instead: in LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False."
        )
