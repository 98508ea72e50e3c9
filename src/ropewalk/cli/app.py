"""The root command group."""

import click

from ropewalk.cli.argument_checks import CheckedGroup
from ropewalk.cli.batch import batch
from ropewalk.cli.bench import bench
from ropewalk.cli.convert import convert
from ropewalk.cli.evaluate import evaluate
from ropewalk.cli.export import export
from ropewalk.cli.fuse import fuse
from ropewalk.cli.launch import launch
from ropewalk.cli.perplexity import perplexity
from ropewalk.cli.run import run
from ropewalk.cli.serve import serve
from ropewalk.cli.stores import list_models, pull, rm, show
from ropewalk.cli.terminal import print_stderr, write_stdout
from ropewalk.cli.train import train


@click.group(
    cls=CheckedGroup,
    commands=[
        run,
        serve,
        launch,
        pull,
        list_models,
        show,
        rm,
        train,
        batch,
        evaluate,
        fuse,
        convert,
        export,
        perplexity,
        bench,
    ],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="ropewalk", message="%(prog)s %(version)s")
@click.pass_context
def app(context: click.Context) -> None:
    """Run GGUF language models on your own CPU.

    \b
    Examples:
      ropewalk run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
      ropewalk bench model.gguf
    """
    if context.invoked_subcommand is None:
        write_stdout(f"{context.get_help()}\n")


def dispatch_command() -> int:
    """Run the command in `sys.argv` and return its exit status. Raise KeyboardInterrupt if it is aborted."""
    try:
        return app.main(prog_name="ropewalk", standalone_mode=False) or 0
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "ropewalk"
        print_stderr(f"error: {error.format_message()}\nTry '{command_path} --help'.")
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
