"""Makes a tiny random model write chosen replies. The template, the grammar, the KV cache and the parsers still run."""

import json
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from ropewalk.engine.model import Model
from ropewalk.engine.sampler import Sampler
from support import tiny_models


def format_tool_call(name, **arguments):
    """Return a call as a model without its own tool format writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _replace_sampler(request, token_ids, end_id):
    pending_ids = deque(token_ids)

    def sample_token(logits, top_k_ids=None, token_mask=None, *_):
        token_id = pending_ids.popleft() if pending_ids else end_id
        is_allowed = token_mask is None or token_mask[token_id // 32] >> (token_id % 32) & 1
        assert is_allowed, f"The grammar rejects the script with {len(pending_ids)} tokens left."
        return token_id, None

    assert isinstance(request._sampler, Sampler)
    request._sampler.sample_token = sample_token


@contextmanager
def script_replies(write_reply):
    """Within the block, streamed chats and completions in this process write `write_reply(prompt, options)`.

    Yield a list that gains, for each, its `prompt` (messages or text), `options`, rendered `text` and engine `request`.
    """
    calls = []

    def wrap_method(method):
        def start_stream(model, prompt, **options):
            stream = method(model, prompt, **options | {"speculate": False})
            tokenizer = model.tokenizer
            parts = tokenizer.special_tokens.split_text(write_reply(prompt, options))
            _replace_sampler(stream._request, tokenizer.encode_parts(parts, add_bos=False), tokenizer.eos_id)
            text = model.detokenize(token_id for token_id in stream._request.prompt.tokens if token_id >= 0)
            calls.append(SimpleNamespace(prompt=prompt, options=options, text=text, request=stream._request))
            return stream

        return start_stream

    with mock.patch.multiple(Model, chat=wrap_method(Model.chat), generate=wrap_method(Model.generate)):
        yield calls


def script_sequence(*replies):
    """Return `script_replies` for `replies`, one for each request in turn."""
    pending_replies = deque(replies)
    return script_replies(lambda *_: pending_replies.popleft())


def write_long_context_model(path, context_length):
    """Write a model whose layers nearly all have sliding windows, so that a long prompt is quick."""
    return tiny_models.write_gguf("gemma3", path, metadata={"gemma3.context_length": context_length})
