"""`ropewalk run`: generate one reply, or start an interactive chat."""

import sys

import click

from ropewalk.cli.generation import (
    GenerationOptions,
    StreamPrinter,
    build_user_message,
    generation_options,
    load_image_part,
)
from ropewalk.cli.options import MODEL_HELP, LoadOptions, load_options
from ropewalk.cli.shell_completion import FILE_NAME
from ropewalk.cli.terminal import print_stderr, read_stdin, wait_for_stdin
from ropewalk.errors import InputError

_CHAT_ONLY_OPTIONS = ("think", "reasoning_effort", "reasoning_budget", "chat_template_kwargs")
_STDIN_NOTICE_SECONDS = 1.0


@click.command(epilog=MODEL_HELP)
@load_options
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Complete the prompt without a chat template.")
@click.option("--suffix", metavar="TEXT", help="Fill in the text between the prompt and this. Implies --raw.")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option(
    "--image", "image_paths", type=FILE_NAME, multiple=True, metavar="FILE", help="An input image. Repeatable."
)
@click.option("--stdin/--no-stdin", default=None, help="Read standard input. Default: unless it is a terminal.")
@generation_options
def run(
    load_config: LoadOptions,
    prompt: str | None,
    raw: bool,
    suffix: str | None,
    system: str | None,
    image_paths: tuple[str, ...],
    stdin: bool | None,
    options: GenerationOptions,
) -> None:
    """Reply to a prompt or, without one, chat in the terminal.

    PROMPT is appended to any piped text. Omitted sampling options use the model's defaults.

    \b
    Examples:
      ropewalk run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
      ropewalk run model.gguf --raw --max-tokens 50 "Once upon a time"
      ropewalk run HuggingFaceTB/SmolVLM-256M-Instruct --image photo.jpg "What is this?"
      git diff | ropewalk run model.gguf "Write a commit message for this."
    """
    raw = raw or suffix is not None
    is_piped = not sys.stdin.isatty() if stdin is None else stdin
    is_interactive = prompt is None and not is_piped and sys.stdin.isatty()
    if raw and (system is not None or load_config.chat_template or image_paths):
        raise click.UsageError(
            "--raw uses no chat template, so it cannot be combined with --system, --image or --chat-template."
        )
    if raw and (names := [name for name in _CHAT_ONLY_OPTIONS if name in options.overrides]):
        flag = "--" + names[0].replace("_", "-")
        raise click.UsageError(f"--raw uses no chat template, so it cannot be combined with {flag}.")
    if raw and is_interactive:
        raise click.UsageError("--raw requires a PROMPT or piped text.")

    initial_messages = [] if system is None else [{"role": "system", "content": system}]
    images = [load_image_part(path) for path in image_paths]
    with load_config.load_model() as model:
        if is_interactive:
            from ropewalk.cli.chat import run_chat

            run_chat(model, initial_messages, options, images)
            return
        text = "\n\n".join(filter(None, [_read_piped_text() if is_piped else None, prompt]))
        if not text and not images:
            raise InputError("The prompt is empty. Pass PROMPT, or pipe text to standard input.")
        if raw:
            stream = model.generate(text, stream=True, suffix=suffix, **options.to_keywords())
        else:
            messages = [*initial_messages, build_user_message(text, images)]
            stream = model.chat(messages, stream=True, **options.to_keywords())
        StreamPrinter(model.info.context, options).print_stream(stream)


def _read_piped_text() -> str:
    """Return the text on stdin. A slow producer cannot be told from an unused, inherited pipe, so report the wait."""
    if not wait_for_stdin(_STDIN_NOTICE_SECONDS):
        print_stderr("Waiting for standard input. Pass --no-stdin to use only PROMPT.")
    return read_stdin()
