"""`ropewalk eval`: metrics of a model on a data set, with and without an adapter."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

import ropewalk
from ropewalk.cli.cluster_options import cluster_options
from ropewalk.cli.data_options import pair_options
from ropewalk.cli.generation import GenerationOptions, sampling_options
from ropewalk.cli.options import MODEL_HELP, LoadOptions, load_options
from ropewalk.cli.row_progress import show_row_progress
from ropewalk.cli.shell_completion import FILE_NAME
from ropewalk.cli.terminal import print_stderr, read_text_file, write_stdout

if TYPE_CHECKING:
    from ropewalk.jobs.evaluation import Evaluation
    from ropewalk.jobs.metrics import Estimate

_MAX_SHOWN_ROWS = 10
_MAX_MATRIX_CLASSES = 12
_MAX_PREVIEW_LENGTH = 100


@click.command("eval", short_help="Measure a model, and an adapter, on a data set.", epilog=MODEL_HELP)
@load_options
@click.argument("data", nargs=-1, required=True, type=FILE_NAME, metavar="INPUT...")
@pair_options
@click.option("--held-out", is_flag=True, help="Use only the rows that training held out for --lora.")
@click.option("--system", metavar="TEXT", help="The system message of rows that have none.")
@click.option("--check-schema", type=FILE_NAME, metavar="FILE", help="Measure how many replies obey this JSON schema.")
@sampling_options
@click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON object.")
@click.option("--out", type=FILE_NAME, metavar="FILE", help="Write each row's outputs, as .jsonl, .csv or .parquet.")
@click.option("--overwrite", is_flag=True, help="Replace --out if it exists.")
@cluster_options
def evaluate(
    load_config: LoadOptions,
    options: GenerationOptions,
    data_keywords: dict[str, Any],
    cluster_keywords: dict[str, Any],
    check_schema: str | None,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Measure loss and accuracy on INPUT, which is anything that `train` reads. With --lora, compare base and adapter.

    \b
    Examples:
      ropewalk eval model.gguf test.jsonl --lora adapter.gguf
      ropewalk eval model.gguf test.csv --prompt-template "{text}" --completion-template "{label}"
    """
    keywords |= load_config.to_shared_keywords() | {"lora": load_config.lora, "lora_scale": load_config.lora_scale}
    keywords |= options.to_changed_keywords() | data_keywords | cluster_keywords
    with show_row_progress() as report_rows:
        evaluation = ropewalk.evaluate(
            load_config.model,
            **keywords,
            check_schema=check_schema and read_text_file(check_schema),
            on_note=print_stderr,
            on_progress=lambda completed, total: report_rows(completed, total, ""),
        )
    write_stdout((json.dumps(asdict(evaluation), indent=2) if as_json else format_evaluation(evaluation)) + "\n")
    if scores := next((s for s in (evaluation.base, evaluation.adapter) if s and s.error_count), None):
        print_stderr(f"{scores.error_count:,} rows failed, and are left out. The first is {scores.first_error}")
        raise click.exceptions.Exit(3)


def _format_estimate(estimate: Estimate | None, style: str = ".1%") -> str:
    if estimate is None:
        return "-"
    interval = "" if estimate.low is None else f" ({estimate.low:{style}} to {estimate.high:{style}})"
    return f"{estimate.value:{style}}{interval}"


def _format_table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def format_evaluation(evaluation: Evaluation) -> str:
    """Return the metrics as text tables, with a column for the base and one for the adapter."""
    runs = {"base": evaluation.base} | ({"adapter": evaluation.adapter} if evaluation.adapter else {})
    rows = [[f"{evaluation.row_count:,} rows (95% intervals)", *runs]]
    for name in ("loss", "exact_match", "choice_accuracy", "schema_validity"):
        if any(estimates := [getattr(scores, name) for scores in runs.values()]):
            style = ".3f" if name == "loss" else ".1%"
            rows.append([name.replace("_", " "), *(_format_estimate(estimate, style) for estimate in estimates)])
    sections = [_format_table(rows)]
    for run_name, scores in runs.items():
        if not scores.classes:
            continue
        shows_matrix = len(scores.classes) <= _MAX_MATRIX_CLASSES
        predicted_names = list(next(iter(scores.confusion.values()))) if shows_matrix else []
        rows = [[f"{run_name}: class", "precision", "recall", *(f"as {name}" for name in predicted_names)]]
        for name, metrics in scores.classes.items():
            counts = [str(scores.confusion[name][predicted]) for predicted in predicted_names]
            rows.append([name, _format_estimate(metrics.precision), _format_estimate(metrics.recall), *counts])
        sections.append(_format_table(rows) + ("" if shows_matrix else "\n--json has the confusion matrix."))
    if evaluation.adapter:
        sections.append(_format_changes(evaluation))
    return "\n\n".join(sections)


def _format_preview(text: str) -> str:
    """Not `textwrap.shorten`, which drops all of a long text without spaces, such as Chinese."""
    line = " ".join(text.split())
    return line if len(line) <= _MAX_PREVIEW_LENGTH else f"{line[: _MAX_PREVIEW_LENGTH - 1]}…"


def _format_changes(evaluation: Evaluation) -> str:
    rows = evaluation.changed_rows
    fixed_count = sum(row.adapter == row.expected for row in rows)
    broken_count = sum(row.base == row.expected for row in rows)
    lines = [f"The adapter changed {len(rows):,} replies: {fixed_count:,} became right, and {broken_count:,} wrong."]
    if evaluation.accuracy_change:
        lines.append(f"Change in accuracy: {_format_estimate(evaluation.accuracy_change, '+.1%')}")
    for row in sorted(rows, key=lambda row: row.base != row.expected)[:_MAX_SHOWN_ROWS]:  # regressions first
        lines += ["", row.location]
        for name in ("expected", "base", "adapter"):
            lines.append(f"  {name:<9}{_format_preview(getattr(row, name) or '')}")
    if len(rows) > _MAX_SHOWN_ROWS:
        lines += ["", "--out and --json have the other rows."]
    return "\n".join(lines)
