"""axe-core's rules, and the size of touch targets."""

import pytest
from page_actions import attach_image, complete_turn, expect, get_button, make_png, send_message

pytestmark = pytest.mark.browser

RICH_TEXT = "Run `f`:\n\n```python\ndef f(x):  # one\n    return 'a' * 1\n```\n\n$$x^2$$\n\n| a | b |\n|-|-|\n| 1 | 2 |"
FIND_SMALL_TARGETS = """() => [...document.querySelectorAll("button, input, select, summary, nav a")]
    .filter((target) => target.checkVisibility() && Math.min(target.offsetWidth, target.offsetHeight) < 44)
    .map((target) => target.ariaLabel ?? target.textContent)"""


def fill_conversation(page, server):
    attach_image(page, make_png("red"))
    server.send_delta("Let me see.", "reasoning")
    complete_turn(page, server, "Hi", RICH_TEXT)
    server.next_error = {"message": "Refused."}
    send_message(page, "More")
    expect(page.get_by_role("alert")).to_contain_text("Refused.")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_page_has_no_axe_violations(page, server, theme):
    from axe_playwright_python.sync_playwright import Axe

    def list_violations():
        violations = Axe().run(page).response["violations"]
        return [(violation["id"], [node["html"] for node in violation["nodes"]]) for violation in violations]

    page.emulate_media(color_scheme=theme)
    assert list_violations() == []
    fill_conversation(page, server)
    assert list_violations() == []
    for dialog_name in ["Settings", "Export and import"]:
        get_button(page, dialog_name).click()
        assert list_violations() == []
        page.keyboard.press("Escape")


def test_touch_targets_are_at_least_44_pixels(browser, server):
    with browser.new_context(has_touch=True, is_mobile=True, viewport={"width": 390, "height": 800}) as context:
        page = context.new_page()
        page.goto(server.url)
        fill_conversation(page, server)
        get_button(page, "Conversations").click()
        expect(page.locator("#conversations a")).to_be_visible()
        assert page.evaluate(FIND_SMALL_TARGETS) == []
