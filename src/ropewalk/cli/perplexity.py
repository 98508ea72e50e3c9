"""`ropewalk perplexity`: measure perplexity on a text, and the effect of quantization or an adapter."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

import ropewalk
from ropewalk.cli.options import MODEL_HELP, POSITIVE_INT, LoadOptions, load_options
from ropewalk.cli.shell_completion import FILE_PATH, complete_models
from ropewalk.cli.terminal import print_stderr, read_text_file, write_stdout
from ropewalk.integer_math import ceil_div

if TYPE_CHECKING:
    from ropewalk.tasks.perplexity import Perplexity

_MAX_PROGRESS_LINES = 20  # when stderr is not a terminal


@click.command(short_help="Measure a model's perplexity on a text.", epilog=MODEL_HELP)
@load_options
@click.argument("file", type=FILE_PATH)
@click.option(
    "--against",
    metavar="MODEL",
    shell_complete=complete_models,
    help="Also report the KL divergence from this model, and the top-token agreement.",
)
@click.option("--chunks", type=POSITIVE_INT, metavar="N", help="Score only the first N windows.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def perplexity(load_config: LoadOptions, file: Path, against: str | None, chunks: int | None, as_json: bool) -> None:
    """Measure a model's perplexity on a text file, as llama-perplexity does. Lower is better.

    The text is split into windows of --ctx-size tokens (512), and the second half of each is scored.
    --quant and --lora apply only to the first model.

    \b
    Examples:
      ropewalk perplexity model.gguf wiki.test.raw
      ropewalk perplexity model-Q4_K_M.gguf wiki.test.raw --against model-F16.gguf
    """
    text = read_text_file(file).removesuffix("\n")  # as llama-perplexity reads it
    with ExitStack() as exit_stack:
        model = exit_stack.enter_context(load_config.load_model())
        reference_model = None
        if against is not None:
            reference_config = replace(load_config, model=against, quant=None, lora=None, lora_scale=1.0, mmproj=None)
            reference_model = exit_stack.enter_context(reference_config.load_model())
        result = ropewalk.perplexity(
            model,
            text,
            against=reference_model,
            window=load_config.ctx_size,
            chunks=chunks,
            threads=load_config.threads,
            progress=exit_stack.enter_context(_show_progress()),
        )
    write_stdout(json.dumps(asdict(result), indent=2) + "\n" if as_json else _format_result(result))


@contextmanager
def _show_progress() -> Iterator[Callable[[int, int, float], None]]:
    def log_progress(completed_count: int, window_count: int, value: float) -> None:
        if completed_count % ceil_div(window_count, _MAX_PROGRESS_LINES) == 0:
            print_stderr(f"window {completed_count}/{window_count}: perplexity {value:.4f}")

    if not sys.stderr.isatty():
        yield log_progress
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = "Scoring", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress_bar:
        task_id = progress_bar.add_task("", total=None)
        yield lambda completed_count, window_count, value: progress_bar.update(
            task_id, completed=completed_count, total=window_count, description=f"perplexity {value:.4f}"
        )


def _format_result(result: Perplexity) -> str:
    rows = {"perplexity": f"{result.perplexity:.4f} ± {result.error:.4f}"}
    if reference := result.against:
        rows["against"] = f"{reference.perplexity:.4f}, so {result.perplexity / reference.perplexity - 1:+.2%}"
        tail = f"99th percentile {reference.kl_99th_percentile:.4f}, largest {reference.kl_largest:.4f}"
        rows["KL divergence"] = f"{reference.kl:.6f} ± {reference.kl_error:.6f} ({tail})"
        rows["same top token"] = f"{reference.agreement:.2%}"
    windows = f"{result.windows} window{'s' * (result.windows != 1)} of {result.window}"
    rows["scored"] = f"{result.scored_tokens} of {result.text_tokens} tokens, in {windows}"
    return "".join(f"{name:<16}{value}\n" for name, value in rows.items())
