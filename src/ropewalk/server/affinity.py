"""The key by which a request is routed to a replica."""

import hashlib
import json
import os
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

_RESPONSE_ID_PATTERN = re.compile(r"resp_([0-9a-f]{16})")  # it starts with the affinity key of its first request
_PREFIX_CHARACTERS = 1024  # of a raw prompt
_SALT = os.urandom(16)  # a response id must not reveal its prompt's hash


def compute_affinity_key(path: str, body: bytes) -> str:
    """Return a key that is equal for all turns of a conversation, so that they find their prefix in one cache.

    It covers the messages up to the first user message, not only the system prompt, which all clients may share.
    """
    fields: Any = None
    with suppress(ValueError):
        fields = from_json(body)
    fields = fields if isinstance(fields, dict) else {}
    if response_id := _RESPONSE_ID_PATTERN.search(f"{path} {fields.get('previous_response_id')}"):
        return response_id[1]
    prompt = fields.get("messages") or fields.get("input") or fields.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        prefix = next(
            (item.get("content") for item in prompt if isinstance(item, dict) and item.get("role") == "user"), ""
        )
        if isinstance(prefix, list):  # clients move `cache_control` from part to part
            prefix = [part.get("text") if isinstance(part, dict) else part for part in prefix]
    else:
        prefix = json.dumps(prompt)[:_PREFIX_CHARACTERS]
    return hashlib.sha256(_SALT + json.dumps([fields.get("model"), prefix]).encode()).hexdigest()[:16]
