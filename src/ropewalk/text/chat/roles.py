"""Rewrites a conversation for chat templates that reject any order of roles but strict alternation."""

from collections.abc import Callable, Iterator

from ropewalk.errors import Error
from ropewalk.text.chat.messages import REASONING_KEYS, Message


def generate_role_variants(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield `messages`, then distinct rewrites that stricter templates accept. All keep every text, in order."""
    yield messages
    alternating = _alternate_roles(messages)
    answered = _separate_results_from_users(alternating)
    without_system = _alternate_roles([_convert_role(message, "system", "user") for message in answered])
    empty_reasoning = dict.fromkeys(REASONING_KEYS, "")
    with_reasoning = [
        empty_reasoning | message if message["role"] == "assistant" else message for message in alternating
    ]
    previous = messages
    for variant in (alternating, answered, without_system, with_reasoning):
        if variant != previous:
            yield variant
        previous = variant


def merge_skipped_system_messages(messages: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """Prepend each system message that `render` would skip to the next user message, or make it a user message."""
    probes = {index: f"probe{index}forsystem" for index, message in enumerate(messages) if message["role"] == "system"}
    if not probes:
        return messages
    probe_messages = [
        message | {"content": probes.get(index, message["content"])} for index, message in enumerate(messages)
    ]
    try:
        probe_text = render(probe_messages)
    except Error:  # any error must come from the real messages, not from the probes
        return messages
    merged_messages: list[Message] = []
    skipped_contents: list[str] = []
    for index, message in enumerate(messages):
        if index in probes and probes[index] not in probe_text:
            if message["content"]:
                skipped_contents.append(message["content"])
        elif message["role"] == "user":
            merged_messages.append(message | {"content": "\n\n".join([*skipped_contents, message["content"]])})
            skipped_contents = []
        else:
            if skipped_contents and message["role"] == "assistant":
                merged_messages.append({"role": "user", "content": "\n\n".join(skipped_contents)})
                skipped_contents = []
            merged_messages.append(message)
    return merged_messages + [{"role": "user", "content": "\n\n".join(skipped_contents)}] * bool(skipped_contents)


def _alternate_roles(messages: list[Message]) -> list[Message]:
    """Leave at most one system message, then a user turn, and no two adjacent turns of a user or of the assistant."""
    turns: list[Message] = []
    for message in messages:
        previous = turns[-1] if turns else {"role": "system"}
        if previous["role"] != "system":
            message = _convert_role(message, "system", "user")
        if previous["role"] != "tool" and "tool_calls" not in previous:  # a result without a call
            message = _convert_role(message, "tool", "user")
        if turns and message["role"] == previous["role"] != "tool" and "tool_calls" not in previous:
            message = _merge_messages(turns.pop(), message)
        elif message["role"] == "assistant" and previous["role"] == "system":  # a greeting
            turns.append({"role": "user", "content": ""})
        turns.append(message)
    return turns if turns[-1]["role"] != "system" else [_convert_role(turns[0], "system", "user")]


def _separate_results_from_users(messages: list[Message]) -> list[Message]:
    """Insert a blank answer where a user turn follows a call or its result. Mistral's templates require one."""
    turns: list[Message] = []
    for message in messages:
        if turns and message["role"] == "user" and (turns[-1]["role"] == "tool" or "tool_calls" in turns[-1]):
            turns.append({"role": "assistant", "content": " "})
        turns.append(message)
    return turns


def _convert_role(message: Message, old_role: str, new_role: str) -> Message:
    return {"role": new_role, "content": message["content"]} if message["role"] == old_role else message


def _merge_messages(first: Message, second: Message) -> Message:
    text_keys = [key for key in ("content", *REASONING_KEYS) if key in first and key in second]
    return first | second | {key: "\n\n".join(filter(None, (first[key], second[key]))) for key in text_keys}
