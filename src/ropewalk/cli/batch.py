"""`ropewalk batch`: one output for each row of a data set."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ropewalk
from ropewalk.cli.cluster_options import cluster_options
from ropewalk.cli.data_options import prompt_options
from ropewalk.cli.generation import GenerationOptions, generation_options
from ropewalk.cli.options import MODEL_HELP, POSITIVE_INT, LoadOptions, load_options, out_option
from ropewalk.cli.row_progress import show_row_progress
from ropewalk.cli.shell_completion import FILE_NAME
from ropewalk.cli.terminal import print_stderr

if TYPE_CHECKING:
    from ropewalk.jobs.batch import BatchResult

_FAILED_ROWS_STATUS = 3


@click.command(short_help="Generate a reply or an embedding for each row of a file.", epilog=MODEL_HELP)
@load_options
@click.argument("data", nargs=-1, required=True, type=FILE_NAME, metavar="INPUT...")
@out_option(help="The .jsonl, .csv or .parquet file to write.")
@prompt_options
@click.option("--system", metavar="TEXT", help="The system message of rows that have none.")
@click.option("--raw", is_flag=True, help="Continue each prompt without a chat template.")
@generation_options
@click.option("--truncate", is_flag=True, default=None, help="Truncate a text that is too long to embed.")
@click.option("--dimensions", type=POSITIVE_INT, metavar="N", help="Keep this many dimensions of each embedding.")
@click.option("--resume", is_flag=True, help="Continue from the checkpoint beside --out.")
@click.option("--overwrite", is_flag=True, help="Replace --out if it exists.")
@cluster_options
def batch(
    load_config: LoadOptions,
    options: GenerationOptions,
    data_keywords: dict[str, Any],
    cluster_keywords: dict[str, Any],
    **keywords: Any,
) -> None:
    """Generate a reply, or an embedding, for each row of INPUT, which is anything that `train` reads.

    \b
    Examples:
      ropewalk batch model.gguf prompts.jsonl --out replies.jsonl
      ropewalk batch model.gguf reviews.csv --prompt-template "Summarize: {review}" --out summaries.csv
    """
    keywords |= load_config.to_shared_keywords() | {"lora": load_config.lora, "lora_scale": load_config.lora_scale}
    keywords |= options.to_changed_keywords() | data_keywords | cluster_keywords
    try:
        with show_row_progress() as report_rows:

            def report_progress(result: BatchResult) -> None:
                status = f"{result.tokens_per_second:,.0f} tokens/s" if result.tokens_per_second else ""
                report_rows(result.completed_row_count, result.row_count, status)

            result = ropewalk.batch(load_config.model, **keywords, on_note=print_stderr, on_progress=report_progress)
    except KeyboardInterrupt:
        if Path(f"{keywords['out']}.checkpoint").expanduser().exists():
            print_stderr("The finished rows are saved. Repeat the command with --resume to continue.")
        raise
    print_stderr(f"Wrote {result.row_count:,} rows to {result.out}.")
    if result.error_count:
        print_stderr(f"{result.error_count:,} of them failed, and have an error. The first is {result.first_error}")
        raise click.exceptions.Exit(_FAILED_ROWS_STATUS)
