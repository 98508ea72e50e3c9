"""The chat page's files are all served, and refer to nothing else."""

import re
import urllib.error
import urllib.request
from importlib.resources import files
from urllib.parse import urljoin

import pytest

REFERENCE_PATTERN = re.compile(r"""(?:\b(?:src|href)="|\bfrom "|\bimport\(?\s*"|\burl\(["']?)([^"')#]+)""")


def test_page_references_every_asset_and_nothing_external(server):
    visited_urls = set()
    pending_urls = [server.url]
    while pending_urls:
        url = pending_urls.pop()
        assert url.startswith(server.url)
        with urllib.request.urlopen(url) as response:
            text = response.read().decode().replace('xmlns="http://www.w3.org/2000/svg"', "")
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
        assert (response.headers.get_content_type() == "text/javascript") == url.endswith(".js")
        visited_urls.add(url)
        if "/vendor/" in url:  # bundles without imports, which have URLs in their messages
            continue
        assert "://" not in text
        pending_urls += {urljoin(url, target) for target in REFERENCE_PATTERN.findall(text)} - visited_urls
    packaged_names = {path.name for path in (files("ropewalk.server") / "assets").rglob("*.*")} - {"LICENSES.txt"}
    assert {url.rpartition("/")[2] or "index.html" for url in visited_urls} == packaged_names


@pytest.mark.parametrize("name", ["missing.js", "..%2Fchat_page.py", "main.js%00"])
def test_unknown_asset_names_return_404(server, name):
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(f"{server.url}assets/{name}")
