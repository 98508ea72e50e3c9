"""The docs name only flags, files and functions that exist, and the reference pages are complete."""

import inspect
import re
import shlex

import click
import pytest
from markdown_pages import PAGES, ROOT, get_code_blocks, get_inline_tokens

import ropewalk
from ropewalk import tensor as T
from ropewalk.cli.app import app
from ropewalk.engine.params import ChatOptions
from ropewalk.formats.quant_recipes import RECIPES
from ropewalk.formats.quant_types import TYPES
from ropewalk.models.registry import ARCHITECTURES
from ropewalk.text.tokenizer.bpe import PRE_TOKENIZERS

_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
_HF_MODEL_TYPES = [name for spec in ARCHITECTURES.values() for name in spec.hf_model_types]
_OPTIONS = [
    option for command in app.commands.values() for option in command.params if isinstance(option, click.Option)
]


def get_code_spans(page):
    return [token.content for token in get_inline_tokens(page, "code_inline")]


@pytest.mark.parametrize("page", PAGES)
def test_documented_source_files_exist(page):
    files = [f"/{path.relative_to(ROOT).as_posix()}" for path in ROOT.glob("[a-z]*/**/*.py")]
    for name in re.findall(
        r"[\w/]+\.py\b", " ".join([*get_code_spans(page), *(text for _, text in get_code_blocks(page, "sh"))])
    ):
        assert any(file.endswith(f"/{name.lstrip('/')}") for file in files), name


def test_documented_flags_match_commands():
    documented_flags = {
        flag for page in PAGES for text in get_code_spans(page) if text.startswith("--") for flag in _FLAG.findall(text)
    }
    scripts = " ".join(path.read_text("utf-8") for path in [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py")])
    actual_flags = {flag for option in _OPTIONS for flag in option.opts + option.secondary_opts}
    assert not documented_flags - actual_flags - {"--help", "--version", *_FLAG.findall(scripts)}
    assert not [option.name for option in _OPTIONS if documented_flags.isdisjoint(option.opts + option.secondary_opts)]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("models.md", [*TYPES, *RECIPES, *ARCHITECTURES, *_HF_MODEL_TYPES, *PRE_TOKENIZERS]),
        ("cli.md", [*app.commands, *RECIPES]),
        ("python.md", [*ropewalk.__all__, *inspect.signature(ropewalk.load).parameters, *ChatOptions.__annotations__]),
    ],
)
def test_reference_page_is_complete(page, names):
    assert not {*names} - {*re.findall(r"[\w-]+", " ".join(get_code_spans(f"docs/{page}")))}


def test_documented_tensor_functions_exist():
    names = [name for text in get_code_spans("docs/tensor.md") for name in re.findall(r"\bT\.(\w+)", text)]
    assert "compile" in names
    assert not [name for name in names if not hasattr(T, name)]


def test_help_examples_parse():
    helps = "\n".join(command.help for command in (app, *app.commands.values()))
    examples = re.findall(r"^ +(?:.* \| )?ropewalk (\w+)(.*)", helps, re.MULTILINE)
    assert examples
    for name, arguments in examples:
        app.commands[name].make_context(name, shlex.split(arguments, comments=True))
