"""The options for reading data, and the templates that map a row's columns to a prompt and a completion."""

import io
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ropewalk.errors import InputError
from ropewalk.finetune.data.record_formats import is_known_layout, is_missing, normalize_key
from ropewalk.text.tokenizer.tokenizer import validate_text

# `{{name}}`, which is the text `{name}`, or a column. Braces around a quote are JSON, and stay text.
_PLACEHOLDER = re.compile(r'\{(\{[^{}"]+\})\}|\{([^{}"\n]+)\}')


class ColumnTemplate:
    """Text in which `{name}` stands for a row's column. `option_name` is used in error messages."""

    def __init__(self, source: str, option_name: str) -> None:
        self._source = validate_text(source, option_name)
        self._option_name = option_name
        self.columns = [normalize_key(name) for _, name in _PLACEHOLDER.findall(source) if name]

    def render_row(self, row: Mapping[str, Any]) -> str:
        """Return the text for `row`. A missing value is empty, and any other that is not a string is JSON.

        Raises `InputError` if `row` lacks a column.
        """
        values = {normalize_key(key): value for key, value in row.items()}
        if absent := [name for name in self.columns if name not in values]:
            raise InputError(f"{self._option_name} names the column {absent[0]!r}, but this record has {list(row)}.")
        return _PLACEHOLDER.sub(lambda match: match[1] or _format_value(values[normalize_key(match[2])]), self._source)


def _format_value(value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, Mapping | list | tuple | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How files are decoded, and which columns are used. An invalid value raises `InputError`."""

    encoding: str | None = None  # of text files that have no byte order mark; the default is UTF-8
    text_column: str | None = None
    prompt_template: str | None = None
    completion_template: str | None = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), validate_text(self.encoding, "encoding"))
            except (LookupError, ValueError):
                raise InputError(f"encoding must be a name such as cp1252 or utf-16, not {self.encoding!r}.") from None
        if self.text_column is not None and (self.prompt_template, self.completion_template) != (None, None):
            raise InputError("text_column selects documents, so it excludes prompt_template and completion_template.")
        if "prompt" in self.templates and not self.templates["prompt"].columns:
            raise InputError(f"prompt_template must name a column, as in '{{text}}', not {self.prompt_template!r}.")

    @cached_property
    def templates(self) -> dict[str, ColumnTemplate]:
        """The templates that were given, by the key that each produces: prompt, completion or text."""
        text_template = None if self.text_column is None else f"{{{validate_text(self.text_column, 'text_column')}}}"
        sources = {
            "prompt": (self.prompt_template, "prompt_template (--prompt-template)"),
            "completion": (self.completion_template, "completion_template (--completion-template)"),
            "text": (text_template, "text_column (--text-column)"),
        }
        return {key: ColumnTemplate(source, name) for key, (source, name) in sources.items() if source is not None}

    @cached_property
    def template_columns(self) -> frozenset[str]:
        """The columns that the templates use, in lowercase."""
        return frozenset(name for template in self.templates.values() for name in template.columns)

    def is_header(self, names: Collection[str]) -> bool:
        """Return whether `names` are the columns of a record, which distinguishes a header from a title."""
        keys = {normalize_key(name) for name in names}
        return self.template_columns <= keys if self.template_columns else is_known_layout(keys)
