"""Flattens the tools of a Responses request into the one list that a chat template takes."""

from collections.abc import Iterable
from typing import Any

from ropewalk.errors import InputError
from ropewalk.server.serialization import JsonObject

_CLIENT_TOOL_TYPES = ("function", "custom")
_DEFINITION_KEYS = ("type", "name", "description", "parameters", "strict", "format")


def qualify_name(namespace: object, name: object) -> Any:
    """Return the name under which the model sees the tool `name` of `namespace`, which may be None."""
    return f"{namespace}.{name}" if namespace and isinstance(name, str) else name


class ToolSet:
    """`definitions` has the function and custom tools of `tools`, including those within namespaces.

    Other types are hosted by OpenAI, or need a model that was trained on them. `omitted_types` lists those.
    """

    def __init__(self, tools: Iterable[JsonObject]) -> None:
        self.definitions: list[JsonObject] = []
        self.omitted_types: list[object] = []
        self._namespaced_names: dict[str, JsonObject] = {}  # the `name` and `namespace` of each qualified name
        for tool in tools:
            if tool.get("type") == "namespace":
                self._add_namespace(tool)
            elif tool.get("type", "function") not in _CLIENT_TOOL_TYPES:
                self.omitted_types.append(tool["type"])
            else:
                self.definitions.append(_select_definition(tool))

    def split_name(self, qualified_name: str) -> JsonObject:
        """Return the fields that identify a called tool in an output item."""
        return self._namespaced_names.get(qualified_name, {"name": qualified_name})

    def convert_choice(self, tool_choice: Any) -> Any:
        """Return `tool_choice` with qualified names, and without the omitted types among its allowed tools."""
        if not isinstance(tool_choice, dict):
            return tool_choice
        if tool_choice.get("type") != "allowed_tools" or not isinstance(tool_choice.get("tools"), list):
            return _qualify_reference(tool_choice)
        references = []
        for reference in tool_choice["tools"]:
            if not isinstance(reference, dict):
                raise InputError("tool_choice.tools must contain objects with a type and a name.")
            if reference.get("type") == "namespace":
                references += [
                    {"type": tool.get("type", "function"), "name": tool["name"]}
                    for tool in self.definitions
                    if self.split_name(str(tool.get("name"))).get("namespace", "") == reference.get("name")
                ]
            elif reference.get("type", "function") in _CLIENT_TOOL_TYPES:
                references.append(_qualify_reference(reference))
        return tool_choice | {"tools": references} if references or tool_choice.get("mode") == "required" else "none"

    def _add_namespace(self, namespace: JsonObject) -> None:
        members = namespace.get("tools")
        is_valid = isinstance(members, list) and all(
            isinstance(tool, dict) and isinstance(tool.get("name"), str) for tool in (namespace, *members)
        )
        if not is_valid or not members:
            raise InputError("A tool of type namespace needs a name, and a non-empty list of tools that have names.")
        for index, tool in enumerate(members):
            definition = _select_definition(tool) | {"name": qualify_name(namespace["name"], tool["name"])}
            if index == 0 and namespace.get("description"):  # once, since it can be long
                definition["description"] = f"{namespace['description']}\n\n{tool.get('description') or ''}".strip()
            self._namespaced_names[definition["name"]] = {"name": tool["name"], "namespace": namespace["name"]}
            self.definitions.append(definition)


def _select_definition(tool: JsonObject) -> JsonObject:
    """Drop hints such as `defer_loading`, which would appear in the prompt. A nested definition is passed as it is."""
    return {key: tool[key] for key in _DEFINITION_KEYS if key in tool} if "name" in tool else tool


def _qualify_reference(reference: JsonObject) -> JsonObject:
    if not reference.get("namespace"):
        return reference
    return {"type": reference.get("type"), "name": qualify_name(reference["namespace"], reference.get("name"))}
