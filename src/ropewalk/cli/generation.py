"""Generation options, user messages and streamed output for `ropewalk run`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from ropewalk.cli.options import create_option_group
from ropewalk.cli.shell_completion import FILE_NAME
from ropewalk.cli.terminal import print_stderr, read_text_file, write_dim_stderr, write_stdout
from ropewalk.errors import InputError

if TYPE_CHECKING:
    from ropewalk import Reply
    from ropewalk.engine.model import ReplyStream

type ContentPart = dict[str, Any]


@dataclass(frozen=True)
class GenerationOptions:
    """Keyword arguments for `Model.generate` and `Model.chat`. None selects the model's default."""

    max_tokens: int | None
    stop: tuple[str, ...]
    context_shift: bool
    speculate: bool
    overrides: dict[str, Any]  # the remaining options, without those that are None

    def to_keywords(self) -> dict[str, Any]:
        """Return all options as one dict of keyword arguments."""
        return {name: value for name, value in vars(self).items() if name != "overrides"} | self.overrides

    def to_changed_keywords(self) -> dict[str, Any]:
        """Return the options that the user gave, since an embedding model accepts none of them."""
        defaults = {"stop": (), "context_shift": False, "speculate": True, "json_mode": False, "ignore_eos": False}
        return {name: value for name, value in self.to_keywords().items() if value != defaults.get(name)}


def _validate_options(
    max_tokens: int | None, stop: tuple[str, ...], context_shift: bool, speculate: bool, **values: Any
) -> GenerationOptions:
    """Reject an out-of-range value or an invalid schema before the model is downloaded."""
    from ropewalk.engine.params import SamplingParams
    from ropewalk.text.structured.params import StructuredOutputParams
    from ropewalk.text.structured.schema import normalize_json

    overrides = {name: value for name, value in values.items() if value is not None}
    try:
        SamplingParams(**{name: value for name, value in overrides.items() if name in _NUMERIC_OPTIONS})
    except InputError as error:
        raise click.BadParameter(str(error)) from error
    for name, marker in (("json_schema", "{"), ("grammar", ":")):
        if name in overrides:
            overrides[name] = _read_file_or_inline_text(overrides[name], marker)
    if "chat_template_kwargs" in overrides:
        overrides["chat_template_kwargs"] = normalize_json(overrides["chat_template_kwargs"], "--chat-template-kwargs")
    StructuredOutputParams(overrides)
    return GenerationOptions(
        max_tokens=max_tokens, stop=stop, context_shift=context_shift, speculate=speculate, overrides=overrides
    )


def _read_file_or_inline_text(value: str, marker: str) -> str:
    """Inline text always contains `marker`, so a mistyped path is reported as a missing file."""
    return value if marker in value and not os.path.exists(value) else read_text_file(value)


_NUMERIC_OPTIONS = {
    "max_tokens": (click.IntRange(min=0), "End the reply after this many tokens."),
    "temperature": (float, "Sampling temperature. 0 is greedy decoding."),
    "top_k": (int, "Sample from the N most probable tokens. 0 disables it."),
    "top_p": (float, "Sample from the most probable tokens up to this cumulative probability."),
    "min_p": (float, "Skip tokens below this fraction of the highest probability."),
    "repeat_penalty": (float, "Values above 1 make recent tokens less probable."),
    "repeat_last_n": (int, "The number of recent tokens that --repeat-penalty covers. -1 is all."),
    "presence_penalty": (float, "Subtracted from the logit of each token that occurs in the reply."),
    "frequency_penalty": (float, "Subtracted from a token's logit for each occurrence in the reply."),
    "seed": (int, "Makes sampling reproducible."),
}
_OPTIONS = dict(
    stop=click.option("--stop", multiple=True, metavar="TEXT", help="End the reply before this text. Repeatable."),
    json_schema=click.option(
        "--json-schema", type=FILE_NAME, metavar="FILE|JSON", help="Constrain the reply to this JSON schema."
    ),
    json_mode=click.option("--json", "json_mode", is_flag=True, help="Constrain the reply to a JSON object."),
    regex=click.option("--regex", metavar="PATTERN", help="Constrain the reply to this regular expression."),
    grammar=click.option(
        "--grammar", type=FILE_NAME, metavar="FILE|TEXT", help="Constrain the reply to this GBNF or Lark grammar."
    ),
    think=click.option("--think/--no-think", default=None, help="Enable reasoning, which is printed to stderr."),
    reasoning_effort=click.option(
        "--reasoning-effort", metavar="LEVEL", help="none, minimal, low, medium, high, xhigh or max."
    ),
    reasoning_budget=click.option(
        "--reasoning-budget", type=click.IntRange(min=0), metavar="N", help="End reasoning after this many tokens."
    ),
    chat_template_kwargs=click.option(
        "--chat-template-kwargs", metavar="JSON", help="An object with more variables for the chat template."
    ),
    ignore_eos=click.option("--ignore-eos", is_flag=True, help="Continue past end-of-sequence tokens."),
    context_shift=click.option("--context-shift", is_flag=True, help="When the context is full, drop its middle."),
    speculate=click.option(
        "--speculate/--no-speculate", default=True, help="N-gram speculative decoding. It never changes the reply."
    ),
    **{
        name: click.option("--" + name.replace("_", "-"), type=value_type, metavar="N", help=help_text)
        for name, (value_type, help_text) in _NUMERIC_OPTIONS.items()
    },
)
generation_options = create_option_group("options", _validate_options, **_OPTIONS)
# For a command whose own --json selects its output format.
sampling_options = create_option_group(
    "options", _validate_options, **{name: option for name, option in _OPTIONS.items() if name != "json_mode"}
)


def load_image_part(path: str) -> ContentPart:
    """Return a message part for the image at `path`. Raise InputError if it cannot be decoded.

    Reading it now rejects an invalid file before the model is loaded, and lets every chat turn reuse a piped image.
    """
    from ropewalk.formats.images import read_frame

    return {"type": "image", "image": read_frame(path, path)}


def build_user_message(text: str, images: Sequence[ContentPart]) -> dict[str, Any]:
    """Return a user message that consists of `images` followed by `text`."""
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


class StreamPrinter:
    """Prints one reply to stdout, and its reasoning and statistics to stderr. `text` is the reply printed so far."""

    def __init__(self, context_length: int, options: GenerationOptions) -> None:
        self._context_length = context_length
        self._max_tokens = options.max_tokens
        self._is_structured = any(map(options.overrides.get, ("json_schema", "json_mode", "regex", "grammar")))
        self.text = ""

    def print_stream(self, stream: ReplyStream) -> None:
        """Print each chunk of `stream` as it arrives, then close it and print the statistics."""
        timestamps = [time.perf_counter()]  # of the start, then of each chunk
        is_reasoning = False
        with closing(stream):
            try:
                for chunk in stream:
                    timestamps.append(time.perf_counter())
                    if chunk.reasoning:
                        is_reasoning = True
                        write_dim_stderr(chunk.reasoning)
                    if is_reasoning and (chunk.text or chunk.finish_reason):
                        is_reasoning = False
                        print_stderr("\n")
                    self.text += chunk.text
                    write_stdout(chunk.text)
            except BaseException:
                if sys.stdout.isatty():
                    write_stdout("\n")
                raise
        write_stdout("" if self.text.endswith("\n") else "\n")
        self._print_notices(chunk)
        _print_statistics(chunk, timestamps)

    def _print_notices(self, last_chunk: Reply) -> None:
        completion_tokens = last_chunk.usage.completion_tokens
        if last_chunk.finish_reason == "length":
            if completion_tokens != self._max_tokens:
                print_stderr(f"The reply was truncated: the context of {self._context_length} tokens is full.")
            elif self._is_structured or (completion_tokens and not self.text):
                print_stderr("The reply was truncated by --max-tokens before it was complete.")
        if dropped_tokens := last_chunk.usage.dropped_tokens:
            print_stderr(f"The context was full, so {dropped_tokens} tokens were dropped from its middle.")
        if last_chunk.image_sizes:
            sizes = ", ".join(f"{width}x{height}" for width, height in last_chunk.image_sizes)
            print_stderr(f"images: resized to {sizes}")


def _print_statistics(last_chunk: Reply, timestamps: list[float]) -> None:
    usage = last_chunk.usage
    cached = f" ({usage.cached_tokens} cached)" if usage.cached_tokens else ""
    prefill_tokens = usage.prompt_tokens - usage.cached_tokens if usage.completion_tokens else 0
    prefill_rate = _format_rate(prefill_tokens, timestamps[1] - timestamps[0])
    decode_rate = _format_rate(len(timestamps) - 2, timestamps[-1] - timestamps[1])  # prefill yields the first token
    print_stderr(
        f"prompt: {usage.prompt_tokens} tokens{cached}{prefill_rate}; "
        f"reply: {usage.completion_tokens} tokens{decode_rate}"
    )


def _format_rate(token_count: int, seconds: float) -> str:
    return f", {token_count / seconds:.1f}/s" if token_count and seconds else ""
