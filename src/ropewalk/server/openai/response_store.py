"""Keeps recent responses in memory, for `previous_response_id` and item references."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import TTLCache
from pydantic import BaseModel

from ropewalk.server.errors import APIError
from ropewalk.server.openai.responses_protocol import InputItem
from ropewalk.server.serialization import JsonObject

_MAX_STORE_BYTES = 128 << 20
_RETENTION_SECONDS = 24 * 3600


@dataclass(frozen=True)
class StoredResponse:
    """A response, and its whole conversation, so that evicting an earlier response breaks no chain."""

    response: JsonObject
    items: Sequence[InputItem]
    byte_count: int


class ResponseStore:
    """Evicts the least recently used responses. Ids are random, so only the client that got one can refer to it."""

    def __init__(self) -> None:
        self._responses: TTLCache[str, StoredResponse] = TTLCache(
            _MAX_STORE_BYTES, _RETENTION_SECONDS, getsizeof=lambda stored: stored.byte_count
        )

    def add_response(self, response: JsonObject, input_items: Sequence[InputItem]) -> bool:
        """Store `response`. Return False if its conversation alone exceeds the store's size."""
        items = [*input_items, *map(InputItem.model_validate, response["output"])]
        byte_count = _measure_bytes([response, items])
        if byte_count > self._responses.maxsize:
            return False
        self._responses[response["id"]] = StoredResponse(response, items, byte_count)
        return True

    def get_response(self, response_id: str) -> StoredResponse:
        """Return the response with `response_id`, or raise APIError (404)."""
        if not (stored := self._responses.get(response_id)):
            raise APIError(404, f"The response {response_id!r} is not stored.", "not_found")
        return stored

    def delete_response(self, response_id: str) -> None:
        """Remove the response with `response_id`, or raise APIError (404)."""
        self.get_response(response_id)
        del self._responses[response_id]

    def resolve_items(self, previous_response_id: str | None, items: Sequence[InputItem]) -> list[InputItem]:
        """Return the conversation so far, then `items` with references replaced. Raise APIError for an unknown id."""
        hint = "It may have expired, or had store set to false. Send the complete conversation as input."
        history: Sequence[InputItem] = ()
        if previous_response_id:
            if not (previous := self._responses.get(previous_response_id)):
                message = f"The previous response {previous_response_id!r} was not found. {hint}"
                raise APIError(400, message, "previous_response_not_found", "previous_response_id")
            history = previous.items
        referenced_ids = {item.id for item in items if item.type == "item_reference"}
        referenced_items = {
            item["id"]: InputItem.model_validate(item)
            for stored in (self._responses.values() if referenced_ids else ())
            for item in stored.response["output"]
            if item["id"] in referenced_ids
        }
        if missing_ids := referenced_ids - referenced_items.keys():
            raise APIError(400, f"The item {missing_ids.pop()!r} was not found. {hint}", "item_not_found", "input")
        return [*history, *(referenced_items[item.id] if item.type == "item_reference" else item for item in items)]


def _measure_bytes(value: Any) -> int:
    """Return an upper bound on the memory of `value`: objects that responses share are counted for each."""
    if isinstance(value, BaseModel):
        return sys.getsizeof(value.model_fields_set) + _measure_bytes([vars(value), value.model_extra])
    children = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sys.getsizeof(value) + sum(_measure_bytes(child) for child in children if child)
