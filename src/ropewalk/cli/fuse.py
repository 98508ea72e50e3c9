"""`ropewalk fuse`: merge a LoRA adapter into its base model and write a single GGUF file."""

from typing import Any

import click

import ropewalk
from ropewalk.cli.convert import QUANT_HELP, report_output_files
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
from ropewalk.cli.shell_completion import FILE_NAME
from ropewalk.cli.terminal import print_stderr, write_stdout

_MAX_KL_RATIO = 0.25  # warn if the fused model's KL divergence exceeds this fraction of the base model's
_NEGLIGIBLE_KL = 1e-6


@click.command(
    short_help="Merge a LoRA adapter into a model's weights.",
    epilog=f"{MODEL_HELP} ADAPTER is a GGUF file or a PEFT directory.",
)
@model_argument
@click.argument("adapter", type=FILE_NAME)
@out_option(help="The GGUF file to write.")
@overwrite_option
@mmproj_option(help="The vision projector, if it is not beside the model.")
@quant_option(help=f"{QUANT_HELP} Default: a type that preserves the fine-tune.")
@click.option("--lora-scale", type=float, default=1.0, metavar="N", help="Scale factor for the adapter.")
@threads_option
def fuse(model: str, adapter: str, out: str, **options: Any) -> None:
    """Merge a LoRA adapter into a model's weights, and check that quantization preserved its effect.

    \b
    Example:
      ropewalk fuse model.gguf adapter.gguf --out tuned.gguf
    """
    with show_delayed_progress("Writing") as progress:
        result = ropewalk.fuse(model, adapter, out, **options, progress=progress)
    report_output_files(result.path)
    write_stdout(f"Distance from the base with the adapter, over {result.fused.tokens} tokens:\n")
    write_stdout(f"{'':<14}{'mean KL':>10}{'same top token':>17}\n")
    for label, distance in (("fused model", result.fused), ("base alone", result.base)):
        write_stdout(f"  {label:<12}{distance.kl:>10.3g}{distance.agreement:>17.1%}\n")
    if result.fused.kl > max(_MAX_KL_RATIO * result.base.kl, _NEGLIGIBLE_KL):
        print_stderr(
            "warning: The quantization error is large relative to the fine-tune. "
            "Use a --quant with more bits, or run the base model with --lora."
        )
