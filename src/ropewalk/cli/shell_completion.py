"""Shell completion of argument values. click itself completes command and option names."""

import glob
import os
from pathlib import Path
from typing import Any

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class

# These types only enable file completion. The code that opens the file reports any error.
FILE_PATH = click.Path(readable=False, path_type=Path)
FILE_NAME = click.Path(readable=False)


def complete_stored_models(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the names of the stored models that start with `prefix`."""
    from ropewalk.formats.stores.resolver import list_stored_names

    return sorted(name for name in list_stored_names() if name.startswith(prefix))


def complete_models(context: click.Context, parameter: click.Parameter, prefix: str) -> list[CompletionItem]:
    """Return the stored models, GGUF files and directories that start with `prefix`.

    bash cannot combine its own file completion with ours, so files are listed here whenever a stored model matches.
    """
    if not (names := complete_stored_models(context, parameter, prefix)):
        return [CompletionItem(prefix, type="file")]
    paths = [path for pattern in ("*.gguf", f"*{os.sep}") for path in glob.glob(glob.escape(prefix) + pattern)]
    return [CompletionItem(value) for value in (*sorted(paths), *names)]


def complete_recipes(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the names of the quantization recipes that start with `prefix`, ignoring case."""
    from ropewalk.formats.quant_recipes import RECIPES

    return [name for name in RECIPES if name.startswith(prefix.upper())]


@add_completion_class
class _ColonAwareBashComplete(BashComplete):
    """bash splits `gemma3:4b` into three words, and replaces only the text after the colon."""

    def get_completion_args(self) -> tuple[list[str], str]:
        arguments, prefix = super().get_completion_args()
        words: list[str] = []
        for word in (*arguments, prefix):
            if words and (word == ":" or words[-1].endswith(":")):
                words[-1] += word
            else:
                words.append(word)
        self._replacement_offset = words[-1].rfind(":") + 1
        return words[:-1], words[-1]

    def format_completion(self, item: Any) -> str:
        return super().format_completion(CompletionItem(item.value[self._replacement_offset :], item.type))
