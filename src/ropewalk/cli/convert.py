"""`ropewalk convert`: write a model as a single GGUF file."""

from pathlib import Path
from typing import Any

import click

import ropewalk
from ropewalk.cli.options import (
    MODEL_HELP,
    mmproj_option,
    model_argument,
    out_option,
    overwrite_option,
    quant_option,
    show_delayed_progress,
    threads_option,
)
from ropewalk.cli.terminal import print_stderr

QUANT_HELP = "Write the weights as F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q4_K_M or Q4_0."


@click.command(epilog=MODEL_HELP)
@model_argument
@out_option(help="The GGUF file to write.")
@overwrite_option
@mmproj_option(help="The model's vision projector. Default: the one that comes with it.")
@quant_option(help=f"{QUANT_HELP} Default: as stored.")
@threads_option
def convert(model: str, out: str, **options: Any) -> None:
    """Write a model as one GGUF file, which llama.cpp also loads. A vision encoder is written beside it as mmproj-FILE.

    \b
    Example:
      ropewalk convert HuggingFaceTB/SmolLM2-135M-Instruct --out smollm2.gguf --quant Q8_0
    """
    with show_delayed_progress("Writing") as progress:
        path = ropewalk.convert(model, out, **options, progress=progress)
    report_output_files(path)


def report_output_files(path: Path) -> None:
    """Print the path and size of the model at `path`, and of its projector if it has one, to stderr."""
    from ropewalk.tasks.convert import get_projector_path

    print_stderr(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB).")
    if (projector := get_projector_path(path)).is_file():
        print_stderr(f"Its vision projector is {projector} ({projector.stat().st_size / 1e6:,.1f} MB).")
