"""Options shared by the commands that load a model, and the progress bar for slow loads and writes."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ropewalk
from ropewalk.cli.shell_completion import FILE_NAME, FILE_PATH, complete_models, complete_recipes
from ropewalk.cli.terminal import read_text_file

if TYPE_CHECKING:
    from rich.progress import Progress

type Command = Callable[..., None]

_PROGRESS_DELAY_SECONDS = 1.0
POSITIVE_INT = click.IntRange(min=1)
MODEL_HELP = (
    "MODEL is a GGUF file, a safetensors directory, a hub name (owner/repo or owner/repo:Q4_K_M), "
    "or the name of a model in Ollama's store (gemma3:4b)."
)


def create_option_group(
    keyword: str, factory: Callable[..., Any], **options: Callable[..., Any]
) -> Callable[[Command], Command]:
    """Return a decorator that adds the click `options` to a command and passes it `keyword=factory(**values)`."""

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def invoke_command(*arguments: Any, **values: Any) -> None:
            group = factory(**{name: values.pop(name) for name in options})
            command(*arguments, **values, **{keyword: group})

        decorated: Command = invoke_command
        for option in reversed(options.values()):
            decorated = option(decorated)
        return decorated

    return decorate_command


@dataclass(frozen=True)
class BaseOptions:
    """The options that both inference and training accept."""

    model: str
    quant: str | None
    device: str
    threads: int | None
    exact: bool
    chat_template: Path | None

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords that `ropewalk.load` and `ropewalk.train` share, with the template file's text."""
        path = self.chat_template
        template = read_text_file(path) if path else None
        return {
            "quant": self.quant,
            "device": self.device,
            "threads": self.threads,
            "exact": self.exact,
            "chat_template": template,
        }


@dataclass(frozen=True)
class LoadOptions(BaseOptions):
    """The options for loading a model for inference."""

    ctx_size: int | None
    lora: str | None
    lora_scale: float
    mmproj: str | None
    image_max_tokens: int | None
    cache_size: int | None  # in MiB

    def to_shared_keywords(self) -> dict[str, Any]:
        """Return the keywords for `ropewalk.load`, except those for the adapter."""
        return self.to_keywords() | {
            "ctx_size": self.ctx_size,
            "image_max_tokens": self.image_max_tokens,
            "mmproj": self.mmproj,
            "cache_size": None if self.cache_size is None else self.cache_size << 20,
        }

    def load_model(self) -> ropewalk.Model:
        """Return the loaded model, showing a progress bar if loading is slow."""
        with show_delayed_progress("Loading") as progress:
            return ropewalk.load(
                self.model, **self.to_shared_keywords(), lora=self.lora, lora_scale=self.lora_scale, progress=progress
            )


model_argument = click.argument("model", shell_complete=complete_models)
quant_option = partial(click.option, "--quant", metavar="TYPE", shell_complete=complete_recipes)
mmproj_option = partial(click.option, "--mmproj", type=FILE_NAME, metavar="FILE")
out_option = partial(click.option, "--out", required=True, type=FILE_NAME, metavar="FILE")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace --out even if it is not an earlier output from the same source."
)
threads_option = click.option("--threads", type=POSITIVE_INT, metavar="N", help="Default: the usable physical cores.")

_BASE_OPTIONS = {
    "model": model_argument,
    "quant": quant_option(help="Quantize the weights while loading, for example to Q8_0 or Q4_K_M."),
    "device": click.option(
        "--device", default="auto", metavar="auto|cpu|cuda[:N]", help="auto uses a GPU that can run the model."
    ),
    "threads": threads_option,
    "exact": click.option("--exact", is_flag=True, help="Keep activations and the KV cache in float32. Slower."),
    "chat_template": click.option(
        "--chat-template", type=FILE_PATH, metavar="FILE", help="A Jinja template to use instead of the model's own."
    ),
}
_LOAD_OPTIONS = _BASE_OPTIONS | {
    "ctx_size": click.option(
        "--ctx-size", type=POSITIVE_INT, metavar="N", help="Context length: maximum tokens in a prompt and its reply."
    ),
    "lora": click.option(
        "--lora", type=FILE_NAME, metavar="ADAPTER", help="A LoRA adapter: a GGUF file or a PEFT directory."
    ),
    "lora_scale": click.option("--lora-scale", default=1.0, metavar="N", help="Scale factor for the adapter."),
    "mmproj": mmproj_option(help="A vision model's projector, if it is not beside the model."),
    "image_max_tokens": click.option(
        "--image-max-tokens", type=POSITIVE_INT, metavar="N", help="Maximum tokens per image."
    ),
    "cache_size": click.option(
        "--cache-size", type=click.IntRange(min=0), metavar="MIB", help="Memory for the prefix cache."
    ),
}
base_options = create_option_group("base_config", BaseOptions, **_BASE_OPTIONS)
load_options = create_option_group("load_config", LoadOptions, **_LOAD_OPTIONS)
# For a command that takes several models and adapters, and so declares those two arguments itself.
shared_load_options = create_option_group(
    "load_config",
    partial(LoadOptions, model="", lora=None),
    **{name: option for name, option in _LOAD_OPTIONS.items() if name not in ("model", "lora")},
)


@contextmanager
def show_delayed_progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a `(completed_bytes, total_bytes)` callback that shows a bar once the work has taken a second.

    Yield None if stderr is not a terminal.
    """
    progress_bar = None
    start_time = 0.0

    def update_progress(completed_bytes: int, total_bytes: int) -> None:
        nonlocal progress_bar, start_time
        start_time = start_time or time.monotonic()  # starts at the first tensor, because a download has its own bar
        if time.monotonic() - start_time >= _PROGRESS_DELAY_SECONDS:
            progress_bar = progress_bar or exit_stack.enter_context(_create_progress_bar(label, total_bytes))
            progress_bar.update(progress_bar.task_ids[0], completed=completed_bytes)

    with ExitStack() as exit_stack:
        yield update_progress if sys.stderr.isatty() else None


def _create_progress_bar(label: str, total_bytes: int) -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    progress_bar = Progress(label, BarColumn(), DownloadColumn(), console=Console(stderr=True), transient=True)
    progress_bar.add_task("weights", total=total_bytes)
    return progress_bar
