"""The options that say how a data file is decoded, and which of its columns are used."""

from collections.abc import Callable

import click

from ropewalk.cli.options import Command, create_option_group


def _expand_line_feeds(_context: click.Context, _parameter: click.Parameter, template: str | None) -> str | None:
    """A shell passes a backslash and an n as two characters."""
    return template and template.replace(r"\n", "\n")


_OPTIONS = {
    "encoding": click.option(
        "--encoding", metavar="NAME", help="Of text files with no byte order mark. Default: UTF-8."
    ),
    "text_column": click.option("--text-column", metavar="NAME", help="Use this column as a document."),
    "prompt_template": click.option(
        "--prompt-template",
        metavar="TEXT",
        callback=_expand_line_feeds,
        help="Builds the prompt from columns, as in 'Classify: {sentence}'.",
    ),
    "completion_template": click.option(
        "--completion-template",
        metavar="TEXT",
        callback=_expand_line_feeds,
        help="Builds the reply from columns, as in '{label}'.",
    ),
}


def _select_options(*names: str) -> Callable[[Command], Command]:
    return create_option_group("data_keywords", dict, **{name: _OPTIONS[name] for name in names})


data_options = _select_options(*_OPTIONS)
prompt_options = _select_options("encoding", "prompt_template")
pair_options = _select_options("encoding", "prompt_template", "completion_template")
