"""Checks that apply to the arguments of every command."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import click


class CheckedGroup(click.Group):
    """A command group that validates a command's arguments together before it runs."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            context = click.Context(command, parent=ctx, info_name=name)
            values, _, occurrences = command.make_parser(context).parse_args(list(arguments))
            _reject_repeated_options(context, occurrences)
            _reject_input_as_output(command, values)
        return name, command, arguments


def _reject_repeated_options(context: click.Context, occurrences: list[click.Parameter]) -> None:
    """click would keep the last value, and drop the others silently."""
    for option, count in Counter(occurrences).items():
        if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            raise click.UsageError(f"{option.opts[0]} takes one value, but was passed {count} times.", context)


def _reject_input_as_output(command: click.Command, values: Mapping[str, Any]) -> None:
    """Some files, such as that of `--chat-template`, reach the Python API as text, so it cannot protect them."""
    if not isinstance(out := values.get("out"), str):
        return
    from ropewalk.formats.output_file import check_not_input

    for parameter in command.params:
        if parameter.name and parameter.name != "out" and isinstance(parameter.type, click.Path):
            value = values.get(parameter.name)
            paths = value if isinstance(value, list | tuple) else [value]
            check_not_input(out, *(path for path in paths if isinstance(path, str)))
