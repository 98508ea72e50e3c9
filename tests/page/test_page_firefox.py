"""The page's main flow in a stock Firefox, which Playwright cannot drive, through Mozilla's Marionette client."""

import shutil
import socket

import pytest
from page_actions import WRITE_VERSION_1, get_role_content_pairs, make_png
from support.polling import wait_until

pytestmark = pytest.mark.browser


@pytest.fixture
def firefox(tmp_path):
    from marionette_driver.marionette import Marionette

    executable_path = shutil.which("firefox") or shutil.which("firefox-esr")
    assert executable_path, "This test needs firefox on PATH."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    prefs = {"intl.accept_languages": "de-DE", "services.settings.server": "data:,#remote-settings-dummy/v1"}
    driver = Marionette(
        app="fxdesktop", bin=executable_path, port=port, headless=True, prefs=prefs, gecko_log=str(tmp_path / "log")
    )
    driver.start_session()
    driver.timeout.implicit = 20
    yield driver
    driver.cleanup()


def test_firefox_migrates_chats_and_keeps_drafts(firefox, server):
    def find_element(selector):
        return firefox.find_element("css selector", selector)

    def run_script(source, *arguments):
        return firefox.execute_script(source, arguments, sandbox=None)

    firefox.navigate(f"{server.url}assets/icon.svg")
    run_script(f"return ({WRITE_VERSION_1})(arguments[0])", list(make_png("red")))
    firefox.navigate(f"{server.url}#old")
    wait_until(lambda: find_element("#model").get_property("value") == "multimodal")
    find_element("#open-settings").click()
    find_element("[name=temperature]").send_keys("0,2")
    find_element("#settings .primary").click()

    server.send_delta("Let me see.", "reasoning")
    server.finish_response("It is $x^2$:\n\n```python\nif a: pass\n```")
    find_element("#text").send_keys("Go on")
    find_element("#send").click()
    assert find_element(".assistant math msup")
    assert find_element(".assistant .hljs-keyword").text == "if"
    assert server.requests[0]["temperature"] == 0.2
    assert get_role_content_pairs(server.requests[0])[1] == ("assistant", "Red.")

    find_element("#text").send_keys("a draft")
    wait_until(lambda: run_script("return dispatchEvent(new Event('beforeunload', { cancelable: true }))"))
    firefox.refresh()
    wait_until(lambda: find_element("#text").get_property("value") == "a draft")
    assert len(firefox.find_elements("css selector", "article.assistant")) == 3
    wait_until(lambda: find_element(".images img").get_property("naturalWidth") == 9)
