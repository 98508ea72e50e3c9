"""The key that routes a request to a replica."""

import json

import pytest

from ropewalk.server.affinity import compute_affinity_key


def compute_chat_key(*contents):
    messages = [
        {"role": role, "content": content} for role, content in zip(["user", "assistant"] * 2, contents, strict=False)
    ]
    return compute_affinity_key("/v1/chat/completions", json.dumps({"messages": messages}).encode())


def test_turns_of_one_conversation_share_key():
    assert compute_chat_key("A") == compute_chat_key("A", "B", "C") != compute_chat_key("D")


@pytest.mark.parametrize("body", [b'{"prompt": []}', b'{"messages": [{}]}', b"[]", b"{", b""])
def test_invalid_body_has_key(body):
    """The replica, not the router, reports what is wrong with it."""
    assert len(compute_affinity_key("/v1/completions", body)) == 16
