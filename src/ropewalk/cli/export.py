"""`ropewalk export`: writes a PEFT or transformers directory."""

import click

import ropewalk
from ropewalk.cli.options import MODEL_HELP, model_argument, out_option, overwrite_option
from ropewalk.cli.shell_completion import FILE_NAME
from ropewalk.cli.terminal import print_stderr


@click.command(short_help="Write a PEFT or transformers directory.", epilog=MODEL_HELP)
@model_argument
@click.argument("adapter", required=False, type=FILE_NAME)
@out_option(metavar="DIR", help="A new or empty directory.")
@overwrite_option
def export(model: str, adapter: str | None, out: str, overwrite: bool) -> None:
    """Write ADAPTER as a PEFT directory or, without one, the GGUF file MODEL as a transformers directory.

    \b
    Examples:
      ropewalk export model.gguf adapter.gguf --out peft-adapter
      ropewalk export tuned.gguf --out tuned
    """
    path = ropewalk.export(model, adapter, out=out, overwrite=overwrite)
    print_stderr(f"Wrote {path}.")
