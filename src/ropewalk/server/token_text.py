"""The text of token ids as clients expect it: unlike in generated text, control tokens are spelled out."""

from itertools import groupby

from ropewalk.engine.input_validation import validate_token_ids
from ropewalk.engine.model import Model
from ropewalk.text.tokenizer.tokenizer import CONTROL_TYPES


def get_token_text(model: Model, token_id: int) -> str:
    """Return the text of one token, with a replacement character for incomplete UTF-8."""
    if _is_control_token(model, token_id):
        return model.tokenizer.vocabulary.tokens[token_id]
    return model.tokenizer.get_token_bytes(token_id).decode(errors="replace") if token_id >= 0 else ""


def decode_tokens(model: Model, token_ids: list[int]) -> str:
    """Return the text of `token_ids`. Raise InputError if one is not in the vocabulary."""
    validate_token_ids(token_ids, max(model.info.vocabulary, len(model.tokenizer)))
    return "".join(
        "".join(get_token_text(model, token_id) for token_id in run) if is_control else model.detokenize(run)
        for is_control, run in groupby(token_ids, lambda token_id: _is_control_token(model, token_id))
    )


def _is_control_token(model: Model, token_id: int) -> bool:
    return 0 <= token_id < len(model.tokenizer) and model.tokenizer.vocabulary.token_types[token_id] in CONTROL_TYPES
