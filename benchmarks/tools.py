"""Reports how many tool schemas are enforced in full, and how long 100 tools delay a request before its prefill.

python benchmarks/tools.py MODEL TOOLS.json... [--chat-template FILE]

Each file holds the result of an MCP server's `tools/list`: {"tools": [{"name", "description", "inputSchema"}]}.
"""

import argparse
import json
import logging
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from tables import print_header, print_row

import ropewalk
from ropewalk.text.chat.tools import validate_tools
from ropewalk.text.structured.schema_grammar import prepare_tool_schema

_TOOL_COUNT = 100
_MESSAGES = [{"role": "system", "content": "You are an agent."}, {"role": "user", "content": "List the open issues."}]


def _read_tools(path: Path) -> list[dict[str, Any]]:
    return [
        {
            "name": f"{path.stem}_{tool['name']}",
            "description": tool.get("description"),
            "parameters": tool["inputSchema"],
        }
        for tool in json.loads(path.read_text("utf-8"))["tools"]
    ]


def _measure_setup_seconds(model: ropewalk.Model, tools: list[dict[str, Any]]) -> float:
    """A stream renders the prompt, tokenizes it and builds its grammar at once, and starts prefill when it is read."""
    start_time = time.perf_counter()
    model.chat(_MESSAGES, tools=tools, stream=True).close()
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--chat-template", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    tools_by_path = {path: _read_tools(path) for path in arguments.paths}
    all_tools = [tool for tools in tools_by_path.values() for tool in tools]
    sample = [all_tools[index * len(all_tools) // _TOOL_COUNT] for index in range(_TOOL_COUNT)]
    template = arguments.chat_template and arguments.chat_template.read_text("utf-8")
    with ropewalk.load(arguments.model, chat_template=template, ctx_size=65536) as model:
        warmup_seconds = _measure_setup_seconds(model, [{"name": "warmup"}])
        first_seconds = _measure_setup_seconds(model, sample)
        cached_seconds = median(_measure_setup_seconds(model, sample) for _ in range(9))
        token_count = len(model.tokenize_chat(_MESSAGES, tools=sample))
        for tools in tools_by_path.values():
            _measure_setup_seconds(model, tools)  # raises if a tool is refused
    print(f"Vocabulary index, once for each model: {warmup_seconds * 1000:.0f} ms")
    print(f"{_TOOL_COUNT} tools, {token_count} tokens: {first_seconds:.3f} s, then {cached_seconds:.3f} s")
    print_header(["File", "Relaxed keywords"], ["Tools", "Enforced in full"])
    for path, tools in tools_by_path.items():
        schemas = [prepare_tool_schema(tool.name, json.dumps(tool.schema), False) for tool in validate_tools(tools)]
        keywords = Counter(pointer.rpartition("/")[2] for schema in schemas for pointer in schema.relaxed_keywords)
        enforced_count = sum(not schema.relaxed_keywords for schema in schemas)
        print_row(
            path.stem, ", ".join(f"{name} ({n})" for name, n in keywords.items()), str(len(tools)), str(enforced_count)
        )


if __name__ == "__main__":
    main()
