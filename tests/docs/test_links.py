"""Links and their anchors."""

import re
from itertools import pairwise

import pytest
from markdown_pages import PAGES, ROOT, get_inline_tokens, parse_page


def get_anchors(page):
    titles = (title.content for opening, title in pairwise(parse_page(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    links = [token.attrs["href"] for token in get_inline_tokens(page, "link_open")]
    for link in [*links, *(token.attrs["src"] for token in get_inline_tokens(page, "image"))]:
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
            assert target.exists() and (not anchor or anchor in get_anchors(target)), link


def test_readme_links_every_page():
    assert {token.attrs["href"] for token in get_inline_tokens("README.md", "link_open")} >= {*PAGES} - {"README.md"}
