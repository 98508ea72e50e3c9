"""The Markdown pages, parsed."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [path.relative_to(ROOT).as_posix() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def get_inline_tokens(page, token_type):
    return [child for token in parse_page(page) for child in token.children or () if child.type == token_type]


def get_code_blocks(page, *languages):
    return [
        (token.info, token.content) for token in parse_page(page) if token.type == "fence" and token.info in languages
    ]
