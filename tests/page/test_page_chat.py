"""Chatting on the page, in a browser."""

import base64
import re

import pytest
from page_actions import (
    complete_turn,
    expect,
    get_button,
    get_responses,
    get_role_content_pairs,
    make_png,
    reload_page,
    send_message,
)

pytestmark = pytest.mark.browser

DISPATCH_FILE_EVENT = """([type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "dropped.png", { type: "image/png" }));
    const EventType = type === "paste" ? ClipboardEvent : DragEvent;
    const event = new EventType(type, { clipboardData: data, dataTransfer: data, bubbles: true });
    document.activeElement.dispatchEvent(event);
}"""


def select_multimodal_model(page):
    page.get_by_label("Model", exact=True).select_option("multimodal")
    expect(get_button(page, "Attach images")).to_be_visible()


def test_response_streams_with_collapsed_reasoning(page, server):
    send_message(page, "Why?")
    server.send_delta("Let me see.", "reasoning")
    expect(page.get_by_text("Thinking…")).to_be_visible()
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Thinking…").click()
    server.send_delta("Be")
    expect(get_responses(page)).to_have_text("Be")
    server.finish_response("cause.", token_count=12)
    expect(page.locator(".statistics")).to_have_text(re.compile(r"plain · 12\stokens · [\d.]+\stokens/s"))
    expect(page.get_by_text("Let me see.")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("Because.")
    complete_turn(page, server, "Really?", "Yes.")
    assert get_role_content_pairs(server.requests[1]) == [
        ("user", "Why?"),
        ("assistant", "Because."),
        ("user", "Really?"),
    ]


def test_last_turn_can_be_stopped_regenerated_and_edited(page, server):
    server.send_delta("Once upon")
    send_message(page, "A story")
    expect(get_responses(page)).to_have_text("Once upon")
    page.keyboard.press("Escape")
    expect(page.get_by_text("Stopped.")).to_be_visible()
    assert server.client_disconnected.wait(10)

    server.finish_response("Long ago")
    get_button(page, "Regenerate").click()
    expect(get_responses(page)).to_have_text(["Long ago"])

    text_box = page.get_by_role("textbox", name="Message")
    text_box.fill("a draft")
    get_button(page, "Edit").click()
    expect(text_box).to_have_value("A story")
    complete_turn(page, server, "A poem", "Roses")
    expect(page.locator(".bubble, .assistant > .markdown")).to_have_text(["A poem", "Roses"])
    expect(text_box).to_have_value("a draft")
    assert [get_role_content_pairs(request) for request in server.requests] == [[("user", "A story")]] * 2 + [
        [("user", "A poem")]
    ]


def test_settings_and_adapter_are_sent_and_persisted(page, server):
    select_multimodal_model(page)
    get_button(page, "Settings").click()
    values = {"System prompt": "Be brief.", "Temperature": "0", "Top-p": "0.5", "Max tokens": "7", "Seed": "3"}
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Thinking").select_option("Off")
    page.get_by_label("Theme").select_option("Dark")
    get_button(page, "Done").click()
    complete_turn(page, server, "Hi", "Hello", finish_reason="length", token_count=7)
    expect(page.get_by_text("Cut off at the “Max tokens” setting.")).to_be_visible()

    page.get_by_label("Model", exact=True).select_option("plain")
    page.get_by_label("Adapter").select_option("pirate")
    page.goto(server.url)
    expect(page.get_by_label("Adapter")).to_have_value("pirate")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    complete_turn(page, server, "Hi", "Arr", finish_reason="length", token_count=5)
    expect(page.get_by_text("context is full")).to_be_visible()

    for request in server.requests:
        assert get_role_content_pairs(request) == [("system", "Be brief."), ("user", "Hi")]
        assert [request[name] for name in ("temperature", "top_p", "max_completion_tokens", "seed")] == [0, 0.5, 7, 3]
    choices = [(request["model"], request.get("reasoning_effort")) for request in server.requests]
    assert choices == [("multimodal", "none"), ("pirate", None)]


def test_images_from_button_paste_and_drop_are_sent_and_persisted(page, server):
    images = [make_png(color) for color in ("red", "green", "blue")]
    page.evaluate(DISPATCH_FILE_EVENT, ["paste", list(images[0])])
    expect(page.get_by_role("alert")).to_contain_text("does not accept images")
    select_multimodal_model(page)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.evaluate(DISPATCH_FILE_EVENT, ["drop", list(b"not an image")])
    expect(page.get_by_role("alert")).to_contain_text("dropped.png cannot be read")

    with page.expect_file_chooser() as chooser:
        get_button(page, "Attach images").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": images[0]})
    for count, (event_type, image) in enumerate(
        [("paste", make_png("black")), ("paste", images[1]), ("drop", images[2])], 1
    ):
        expect(page.locator("#attachments img")).to_have_count(count)
        page.evaluate(DISPATCH_FILE_EVENT, [event_type, list(image)])
    expect(page.locator("#attachments img")).to_have_count(4)
    get_button(page, "Remove image 2").click()
    complete_turn(page, server, "Colours?", "Three.")

    reload_page(page)
    expect(page.get_by_alt_text("Image 3")).to_have_js_property("naturalWidth", 9)
    expect(page.get_by_label("Model", exact=True)).to_have_value("multimodal")
    complete_turn(page, server, "Sure?", "Yes.")
    urls = [f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images]
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "Colours?"}]
    assert [get_role_content_pairs(request)[0] for request in server.requests] == [("user", parts)] * 2


def test_api_key_prompt_repeats_until_key_is_valid(context, server):
    server.api_key = "sesame"
    page = context.new_page()
    page.goto(server.url)
    for key, hint in [("wrong", "--api-key"), ("sesame", "refused that key")]:
        expect(page.get_by_role("dialog").get_by_text(hint)).to_be_visible()
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.get_by_label("Model", exact=True)).to_have_value("plain")
    complete_turn(page, server, "Hi", "Hello")
    assert server.requests[0]["authorization"] == "Bearer sesame"


def test_narrow_viewport_has_no_horizontal_overflow(page, server):
    page.set_viewport_size({"width": 320, "height": 600})
    complete_turn(page, server, "x" * 200, f"{'y' * 200}\n```\n{'z ' * 200}\n```\n{'|wide' * 30}\n{'|-' * 30}")
    assert page.evaluate("[document.documentElement, scroller].map((box) => box.scrollWidth)") == [320, 320]
    get_button(page, "Conversations").click()
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_role("navigation")).to_be_hidden()
    expect(get_responses(page)).to_have_count(0)


def test_thread_auto_scrolls_until_user_scrolls_up(page, server):
    server.send_delta("line\n\n" * 100 + "middle")
    send_message(page, "Go")
    expect(page.get_by_text("middle")).to_be_in_viewport()
    page.set_viewport_size({"width": 1280, "height": 400})
    expect(page.get_by_text("middle")).to_be_in_viewport()
    page.locator(".bubble").hover()
    server.finish_response("\n\nend")
    expect(get_button(page, "Regenerate")).to_be_visible()
    expect(page.locator(".bubble")).to_be_in_viewport()
