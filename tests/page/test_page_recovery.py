"""Failures and slips on the page lose no text, and never break a chat."""

import pytest
from page_actions import (
    attach_image,
    complete_turn,
    expect,
    get_button,
    get_conversation_links,
    get_messages,
    get_responses,
    get_role_content_pairs,
    get_text_box,
    make_png,
    open_new_chat,
    reload_page,
    send_message,
    wait_until_idle,
)

pytestmark = pytest.mark.browser


def test_failed_regeneration_and_edit_keep_earlier_versions(page, server):
    complete_turn(page, server, "Hi", "Good")
    server.send_delta("Half")
    server.close_stream()
    get_button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("connection to the server broke")
    get_button(page, "Previous version").click()
    expect(get_responses(page)).to_have_text(["Good"])
    expect(get_button(page, "Previous version")).to_be_focused()

    page.route("**/chat/completions", lambda route: route.abort())
    get_button(page, "Try again").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(get_responses(page)).to_have_text(["Good"])
    get_button(page, "Edit").click()
    send_message(page, "Hello")
    expect(get_messages(page)).to_have_text(["Hello"])
    wait_until_idle(page)
    reload_page(page)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(get_button(page, "Try again")).to_be_visible()
    get_button(page, "Previous version").click()
    expect(get_messages(page)).to_have_text(["Hi", "Good"])


def test_refused_message_is_not_resent_and_stays_editable(page, server):
    long_text = "word " * 1000 + "end"
    server.next_error = {"message": "It has 9000 tokens. Send truncation.", "code": "context_length_exceeded"}
    send_message(page, long_text)
    expect(page.get_by_role("alert")).to_contain_text("It has 9000 tokens. Shorten or delete")
    expect(page.locator(".bubble")).not_to_contain_text("end")
    get_button(page, "Show all").click()
    expect(page.locator(".bubble")).to_contain_text("end")
    complete_turn(page, server, "Short", "Fine")
    assert get_role_content_pairs(server.requests[1]) == [("user", "Short")]
    expect(page.get_by_text("left out of later requests").first).to_be_visible()
    get_button(page, "Edit").first.click()
    expect(get_text_box(page)).to_have_value(long_text)


def test_deleting_a_message_keeps_later_turns(page, server):
    for question, reply in [("A", "1"), ("B", "2"), ("C", "3")]:
        complete_turn(page, server, question, reply)
    page.on("dialog", lambda dialog: dialog.accept())
    get_button(page, "Delete message").nth(2).click()
    expect(get_messages(page)).to_have_text(["A", "1", "C", "3"])
    get_button(page, "Delete message").nth(1).click()
    expect(get_messages(page)).to_have_text(["A", "C", "3"])
    complete_turn(page, server, "D", "4")
    assert [content for _, content in get_role_content_pairs(server.requests[-1])] == ["C", "3", "D"]


def test_text_model_omits_earlier_images_only_on_request(page, server):
    attach_image(page, make_png("red"))
    complete_turn(page, server, "Colour?", "Red.")
    page.get_by_label("Model", exact=True).select_option("plain")
    reload_page(page)
    expect(page.get_by_label("Model", exact=True)).to_have_value("plain")
    send_message(page, "Why?")
    expect(page.get_by_role("alert")).to_contain_text("Choose a model that accepts images")
    server.finish_response("Because.")
    get_button(page, "Send without images").click()
    expect(page.locator(".statistics").last).to_contain_text("without images")
    wait_until_idle(page)
    complete_turn(page, server, "Sure?", "Yes.")
    assert [get_role_content_pairs(request)[0] for request in server.requests[1:]] == [("user", "Colour?")] * 2


def test_escape_during_composition_keeps_edit(page, server):
    complete_turn(page, server, "Hi", "Hello")
    get_button(page, "Edit").click()
    get_text_box(page).fill("你好")
    get_text_box(page).dispatch_event("keydown", {"key": "Escape", "isComposing": True})
    expect(get_text_box(page)).to_have_value("你好")
    page.keyboard.press("Escape")
    expect(get_text_box(page)).to_have_value("")


def test_double_click_on_send_does_not_stop(page, server):
    get_text_box(page).fill("Hi")
    get_button(page, "Send").dblclick(delay=60)
    server.finish_response("Whole")
    wait_until_idle(page)
    expect(page.locator(".assistant .ending")).to_have_text("")
    expect(get_responses(page)).to_have_text(["Whole"])


def test_double_click_on_correction_keeps_suspended_draft(page, server):
    complete_turn(page, server, "Hi", "Hello")
    get_text_box(page).fill("Unfinished")
    get_button(page, "Correct").click()
    get_text_box(page).fill("Ahoy")
    get_button(page, "Send").dblclick(delay=60)
    expect(get_messages(page)).to_have_text(["Hi", "Ahoy"])
    expect(get_text_box(page)).to_have_value("Unfinished")


def test_question_stopped_before_first_token_is_not_joined(page, server):
    with page.expect_response("**/chat/completions"):
        send_message(page, "Never mind")
    get_button(page, "Stop").click()
    expect(page.get_by_role("alert")).to_have_text("This message has no reply.")
    assert server.client_disconnected.wait(10)
    complete_turn(page, server, "Hi", "Hello")
    assert get_role_content_pairs(server.requests[1]) == [("user", "Hi")]


def test_background_failure_is_reported(page, server):
    send_message(page, "Hi")
    expect(page.get_by_role("img", name="Generating")).to_be_visible()
    open_new_chat(page)
    server.close_stream()
    expect(page.get_by_role("alert")).to_contain_text("A reply in “Hi” failed")
    expect(page.get_by_role("img", name="Failed")).to_be_visible()
    get_button(page, "Dismiss").click()
    expect(get_text_box(page)).to_be_focused()
    get_conversation_links(page).click()
    expect(page.get_by_role("alert")).to_contain_text("connection to the server broke")


@pytest.mark.parametrize("locale", ["en-US", "de-DE"])
def test_settings_are_validated_and_saved_only_on_done(page, server):
    get_button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").press_sequentially("0,2")
    page.get_by_label("Max tokens").press_sequentially("1.000")
    get_button(page, "Done").click()

    get_button(page, "Settings").click()
    page.get_by_label("Temperature").clear()
    page.get_by_label("Temperature").press_sequentially("25")
    get_button(page, "Done").click()
    expect(page.get_by_label("Temperature")).to_have_js_property(
        "validationMessage", "Enter a number from 0 to 2, or leave this empty."
    )
    get_button(page, "Reset").click()
    expect(page.get_by_label("System prompt")).to_have_value("")
    get_button(page, "Cancel").click()
    complete_turn(page, server, "Hi", "Hello")
    request = server.requests[0]
    assert (request["temperature"], request["max_completion_tokens"]) == (0.2, 1000)
    assert get_role_content_pairs(request)[0] == ("system", "Be brief.")
