"""`ropewalk train`: LoRA fine-tuning, with progress output and an ASCII loss curve."""

from __future__ import annotations

import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import TYPE_CHECKING, Any

import click

import ropewalk
from ropewalk.cli.cluster_options import cluster_options
from ropewalk.cli.data_options import data_options
from ropewalk.cli.options import (
    MODEL_HELP,
    POSITIVE_INT,
    BaseOptions,
    base_options,
    mmproj_option,
    out_option,
    overwrite_option,
)
from ropewalk.cli.shell_completion import FILE_NAME
from ropewalk.cli.terminal import print_stderr, write_stdout

if TYPE_CHECKING:
    from ropewalk.finetune.trainer import TrainingResult

_LOSS_WINDOW_STEPS = 10  # the displayed loss is the mean over this many steps
_LOG_INTERVAL_SECONDS = 10.0  # when stderr is not a terminal
_MAX_CURVE_COLUMNS = 60
_CURVE_ROWS = 10


@click.command(short_help="Fine-tune a model.", epilog=MODEL_HELP)
@base_options
@click.option(
    "--data",
    required=True,
    multiple=True,
    type=FILE_NAME,
    metavar="PATH",
    help="A file (JSONL, JSON, CSV, TSV, Parquet, Arrow, xlsx or text), a directory or a hub dataset. Repeatable.",
)
@click.option("--val-data", multiple=True, type=FILE_NAME, metavar="PATH", help="Validation data. Repeatable.")
@data_options
@out_option(help="The adapter, or with --method full the model, to write as GGUF.")
@overwrite_option
@click.option(
    "--objective",
    type=click.Choice(["sft", "dpo", "grpo", "contrastive"]),
    help="Default: sft, or contrastive for an embedding model.",
)
@click.option("--beta", type=float, metavar="N", help="Weight of the KL penalty. Default: 0.1 for dpo, 0 for grpo.")
@click.option(
    "--reward", metavar="REWARD", help="For grpo: exact, regex:PATTERN, json-schema:FILE or FILE.py:FUNCTION."
)
@click.option("--group-size", type=POSITIVE_INT, metavar="N", help="For grpo: completions per prompt. Default: 8.")
@click.option("--max-tokens", type=POSITIVE_INT, metavar="N", help="For grpo: tokens per completion. Default: 256.")
@click.option("--temperature", type=float, metavar="N", help="For contrastive: divides similarities. Default: 0.05.")
@click.option("--method", type=click.Choice(["lora", "full"]), help="Default: lora. full trains all weights.")
@click.option("--lora", type=FILE_NAME, metavar="ADAPTER", help="An adapter to start from.")
@click.option("--rank", type=POSITIVE_INT, metavar="N", help="LoRA rank. Default: 8.")
@click.option(
    "--alpha", type=float, metavar="N", help="The adapter is scaled by alpha / rank. Default: twice the rank."
)
@click.option(
    "--targets",
    metavar="LIST",
    help="Modules to adapt. Default: text or all-linear, which is q,k,v,o,gate,up,down. "
    "Also embed_tokens, lm_head, experts, projector and tower.",
)
@click.option(
    "--epochs", type=POSITIVE_INT, metavar="N", help="Default: from 2 for a large dataset to 20 for a small one."
)
@click.option("--steps", type=POSITIVE_INT, metavar="N", help="Stop after this many optimizer steps.")
@click.option(
    "--batch-size", type=POSITIVE_INT, metavar="N", help="Examples per step. Default: 8; grpo 4; contrastive 32."
)
@click.option(
    "--learning-rate",
    type=float,
    metavar="N",
    help="Peak learning rate. Default: by objective and hidden size, at most 0.001.",
)
@click.option(
    "--max-length",
    "--ctx-size",
    "max_length",
    type=POSITIVE_INT,
    metavar="N",
    help="Maximum tokens per example. Default: 2048.",
)
@click.option(
    "--val-split", type=float, metavar="FRACTION", help="Validation fraction. Default: 0.05, or 0 under 200 examples."
)
@click.option("--val-every", type=POSITIVE_INT, metavar="N", help="Steps between validations. Default: 5 per run.")
@click.option("--early-stopping", type=POSITIVE_INT, metavar="N", help="Stop after N validations without improvement.")
@click.option(
    "--keep-best/--keep-last",
    default=None,
    help="Write the step with the lowest validation loss. Default: with --val-data or --early-stopping.",
)
@click.option("--log-dir", type=FILE_NAME, metavar="DIR", help="Write JSONL metrics, TensorBoard events and a plot.")
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Seed for initialization and shuffling.")
@click.option(
    "--save-every", type=POSITIVE_INT, metavar="N", help="Steps between checkpoints. Default: every two minutes."
)
@mmproj_option(help="A vision model's projector, for chats with images.")
@click.option("--image-max-tokens", type=POSITIVE_INT, metavar="N", help="Maximum tokens per image.")
@click.option("--resume", is_flag=True, help="Resume from the checkpoint beside --out.")
@cluster_options
def train(
    base_config: BaseOptions, data_keywords: dict[str, Any], cluster_keywords: dict[str, Any], **options: Any
) -> None:
    """Fine-tune a model: supervised, on preferences, with a reward, or for embeddings.

    \b
    Examples:
      ropewalk train model.gguf --data chats.jsonl --out adapter.gguf
      ropewalk run model.gguf --lora adapter.gguf
    """
    options |= data_keywords | cluster_keywords | {"val_data": options["val_data"] or None}
    with _show_progress_bar() if sys.stderr.isatty() else _log_progress() as on_step:
        result = ropewalk.train(
            base_config.model, **base_config.to_keywords(), **options, on_note=print_stderr, on_step=on_step
        )
    metric = _get_displayed_metric(result)
    validation = {step: row[metric] for step, row in result.validation_metrics.items()}
    print_stderr(format_loss_curve([row[metric] for row in result.metrics], validation, metric))
    if metric == "reward":
        difference = max(row["max_logprob_difference"] for row in result.metrics)
        print_stderr(f"The sampler's and the trainer's log-probabilities differed by at most {difference:.2g}.")
    run_command = ["ropewalk", "run", base_config.model, "--lora", str(result.out)]
    if options["method"] == "full":
        run_command[2:4] = []
    run_options = {
        "--quant": base_config.quant,
        "--mmproj": options["method"] != "full" and options["mmproj"],
        "--image-max-tokens": options["image_max_tokens"],
    }
    for flag, value in run_options.items():
        if value:
            run_command += [flag, str(value)]
    if eval_arguments := _build_eval_arguments(result, options):
        eval_command = ["ropewalk", "eval", *run_command[2:], *eval_arguments, *["--exact"] * base_config.exact]
        print_stderr(f"To evaluate it on the held-out data:\n{shlex.join(eval_command)}")
    if result.objective == "contrastive":
        run_command[1] = "serve"
    print_stderr(f"Wrote {result.out} after {len(result.losses)} steps: {_format_status(result)}. Try it:")
    write_stdout(shlex.join(run_command) + "\n")


def _build_eval_arguments(result: TrainingResult, options: Mapping[str, Any]) -> list[str]:
    """Return the data arguments of `ropewalk eval`, or none if it cannot evaluate this run's validation data."""
    is_recorded = options["val_data"] or options["method"] != "full"  # only an adapter stores its held-out rows
    if not result.validation or not is_recorded or result.objective == "contrastive" or options["text_column"]:
        return []
    arguments = [*options["val_data"]] if options["val_data"] else [*options["data"], "--held-out"]
    for name in ("encoding", "prompt_template", "completion_template"):
        if options[name] is not None:
            arguments += ["--" + name.replace("_", "-"), options[name].replace("\n", r"\n")]
    return arguments


def format_loss_curve(losses: Sequence[float], validation_losses: Mapping[int, float], metric: str = "loss") -> str:
    """Return an ASCII plot of the per-step `losses`, in which each column is the mean of its steps.

    `validation_losses` is keyed by the number of completed steps.
    """
    step_count = len(losses)
    column_count = min(step_count, _MAX_CURVE_COLUMNS)
    points = [
        (column, fmean(losses[column * step_count // column_count : (column + 1) * step_count // column_count]), "*")
        for column in range(column_count)
    ]
    points += [(max(step - 1, 0) * column_count // step_count, loss, "o") for step, loss in validation_losses.items()]
    min_loss = min(loss for _, loss, _ in points)
    max_loss = max(loss for _, loss, _ in points)
    grid = [[" "] * column_count for _ in range(_CURVE_ROWS)]
    for column, loss, marker in points:
        grid[round((max_loss - loss) / ((max_loss - min_loss) or 1) * (_CURVE_ROWS - 1))][column] = marker
    labels = {0: f"{max_loss:.3f}", _CURVE_ROWS - 1: f"{min_loss:.3f}"}
    lines = [f"{labels.get(row, ''):>8} |{''.join(markers)}".rstrip() for row, markers in enumerate(grid)]
    legend = f"steps 1 to {step_count}: * training {metric}" + (f", o validation {metric}" if validation_losses else "")
    return "\n".join([*lines, f"{'':>8} +{'-' * column_count}", f"{'':>10}{legend}"])


def _get_displayed_metric(result: TrainingResult) -> str:
    """GRPO's loss is near 0 however well it does."""
    return "reward" if result.objective == "grpo" else "loss"


def _format_status(result: TrainingResult) -> str:
    metric = _get_displayed_metric(result)
    recent_rows = result.metrics[-_LOSS_WINDOW_STEPS:]
    fields = [f"{metric} {fmean(row[metric] for row in recent_rows):.3f}"] if recent_rows else []
    if result.validation_metrics:
        validation = result.validation_metrics[max(result.validation_metrics)]
        fields.append(f"validation {validation[metric]:.3f}")
        fields += [f"validation accuracy {validation['accuracy']:.1%}"] if "accuracy" in validation else []
    fields += [f"{result.tokens_per_second:.0f} tokens/s"] if result.tokens_per_second else []
    return ", ".join(fields)


@contextmanager
def _show_progress_bar() -> Iterator[Callable[[TrainingResult], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
    from rich.table import Column

    bar_column = BarColumn(None, table_column=Column(ratio=1))  # fills the remaining width, so no number is truncated
    columns = "Step", MofNCompleteColumn(), bar_column, "{task.description}", TimeRemainingColumn(), "left"
    progress_bar = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        expand=True,
        refresh_per_second=2,
        speed_estimate_period=600,
    )

    def update_progress(result: TrainingResult) -> None:
        if not progress_bar.tasks:  # started lazily, because a download has its own bar
            exit_stack.enter_context(progress_bar).add_task("", total=result.steps, completed=len(result.losses))
        progress_bar.update(progress_bar.task_ids[0], completed=len(result.losses), description=_format_status(result))

    with ExitStack() as exit_stack:
        yield update_progress


@contextmanager
def _log_progress() -> Iterator[Callable[[TrainingResult], None]]:
    next_log_time = 0.0

    def log_step(result: TrainingResult) -> None:
        nonlocal next_log_time
        if time.monotonic() >= next_log_time and (status := _format_status(result)):
            next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            print_stderr(f"Step {len(result.losses)} of {result.steps}: {status}")

    yield log_step
