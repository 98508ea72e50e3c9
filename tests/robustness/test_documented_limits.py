"""The numbers in docs/limits.md match the constants in the source."""

import re
from importlib import import_module
from pathlib import Path

import pytest

LIMITS_PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
# First cell of a table row -> comma-separated "module CONSTANT ..." groups whose values the row must state.
CONSTANTS_BY_ROW = {
    "A header, or a config, tokenizer or template file": "formats.file_reader MAX_HEADER_BYTES MAX_VALUE_COUNT",
    "Tensors or keys in a file": "formats.file_reader MAX_ENTRY_COUNT MAX_NAME_LENGTH",
    "Layers": "models.config MAX_LAYERS",
    "Head size": "formats.checkpoint MAX_HEAD_SIZE",
    "Token ids in a directory": "text.tokenizer.hf _MAX_VOCAB_SIZE",
    "A directory's normalizer and pre-tokenizer": "text.tokenizer.hf _MAX_EXPANSION_FACTOR",
    "A vision encoder's sizes": (
        "models.vision.encoder _MAX_PATCH_SIZE MAX_IMAGE_SIZE, models.vision.smolvlm _MAX_TILES_PER_SIDE"
    ),
    "A manifest or text layer in Ollama's store": "formats.stores.ollama _MAX_TEXT_BYTES",
    "A template's source": "text.chat.sandbox _MAX_SOURCE_LENGTH _MAX_LEXER_TOKENS",
    "Time for a rendering": "text.chat.budget TIMEOUT_SECONDS",
    "One value in it": "text.chat.budget BASE_MAX_VALUE_SIZE INPUT_SIZE_FACTOR",
    "All its values": "text.chat.budget MAX_TOTAL_SIZE",
    "An integer": "text.chat.budget MAX_INTEGER_BITS",
    "A prompt's characters": "engine.input_validation _MIN_CHARACTER_LIMIT _MAX_CHARACTERS_PER_TOKEN",
    "Nesting in a message": "text.chat.escaping _MAX_NESTING_DEPTH",
    "Stop strings": "text.detokenizer _MAX_STOP_STRINGS",
    "Requests decoded in one step": "engine.model_runner MAX_LOGIT_ROWS",
    "Memory": "engine.loader _MIN_WORKING_BYTES",
    "A text for `perplexity`": "cli.terminal _MAX_TEXT_BYTES",
    "An error's message": "errors MAX_MESSAGE_LENGTH",
    "`threads`": "backends.cpu.thread_pool MAX_THREADS",
    "`rank`": "finetune.config _MAX_RANK",
    "An image": "formats.images MAX_PIXELS",
    "The images of one prompt": "engine.multimodal MAX_PROMPT_PIXELS",
    "An image's tokens, in Gemma 3": "engine.model_runner MAX_BATCHED_TOKENS",
    "A schema, or all tools together": "text.structured.schema MAX_JSON_LENGTH MAX_SUBSCHEMAS",
    "Within a schema": (
        "text.structured.schema _MAX_DEPTH _MAX_REFERENCE_DEPTH, text.structured.keywords _MAX_PROPERTIES"
    ),
    "A pattern": "text.structured.keywords MAX_PATTERN_LENGTH",
    "A grammar": "text.structured.grammar _MAX_GRAMMAR_LENGTH _MAX_RULES",
    "Tools": "text.chat.tools _MAX_TOOLS",
    "Calls in a reply": "text.structured.grammar _MAX_TOOL_CALLS",
    "A token in a constrained reply": "text.structured.matcher _MAX_TOKEN_BYTES",
    "A body": "server.config MAX_BODY_BYTES, server.protocol _MAX_JSON_CONTAINERS",
    "The bodies of all open requests": "server.middleware _MAX_TOTAL_BODY_BYTES",
    "A body that stops, or a client that reads nothing": "server.middleware _CLIENT_TIMEOUT_SECONDS",
    "Choices": "server.service MAX_CHOICES",
    "Downloads at once": "server.service _MAX_CONCURRENT_DOWNLOADS",
    "An idle connection": "server.launcher _CONNECTION_KEEP_ALIVE_SECONDS",
    "Replies in progress when the server is told to stop": "server.launcher SHUTDOWN_GRACE_SECONDS",
    "Waiting for the hub to answer": "formats.stores.hub _MODEL_INFO_TIMEOUT_SECONDS",
}


@pytest.mark.parametrize("row_title", CONSTANTS_BY_ROW)
def test_documented_limit_matches_source_constant(row_title):
    rows = dict(re.findall(r"^\| (.+?) \| (.+)", LIMITS_PAGE.read_text("utf-8"), re.MULTILINE))
    numbers = re.findall(r"([0-9][0-9,]*)( MiB)?", rows[row_title])
    documented_values = {int(digits.replace(",", "")) << (20 if unit else 0) for digits, unit in numbers}
    for module_name, *constant_names in map(str.split, CONSTANTS_BY_ROW[row_title].split(",")):
        module = import_module(f"ropewalk.{module_name}")
        for name in constant_names:
            assert getattr(module, name) in documented_values, f"{module_name}.{name}"
