"""A browser, a mock server, and the chat page opened in a new profile."""

import shutil

import pytest
from mock_chat_server import MockChatServer
from page_actions import expect


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "The browser tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def server():
    server = MockChatServer()
    yield server
    server.close()


@pytest.fixture
def locale():
    return "en-US"


@pytest.fixture
def context(browser, locale):
    """A browser profile. An uncaught exception in it, or a Content Security Policy violation, fails the test."""
    errors = []
    with browser.new_context(locale=locale, permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(10_000)
        context.on("weberror", lambda failure: errors.append(failure.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield context
    assert errors == []


@pytest.fixture
def page(context, server):
    page = context.new_page()
    page.goto(server.url)
    expect(page.get_by_label("Model", exact=True).locator("option")).to_have_text(["plain", "multimodal"])
    return page
