"""The page persists conversations, and reports storage failures."""

import json

import pytest
from page_actions import (
    WRITE_VERSION_1,
    attach_image,
    complete_turn,
    download_file,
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
    wait_until_saved,
)

pytestmark = pytest.mark.browser


def open_second_tab(page):
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    expect(other_tab.get_by_label("Model", exact=True)).to_have_value("plain")
    return other_tab


def test_conversations_are_listed_reopened_and_deleted(page, server):
    server.send_delta("Half")
    send_message(page, "First")
    expect(get_responses(page)).to_have_text("Half")
    page.get_by_role("link", name="New chat").click()
    expect(get_responses(page)).to_have_count(0)
    server.finish_response(" and whole")  # while another conversation is open
    get_conversation_links(page).click()
    expect(get_button(page, "Regenerate")).to_be_visible()
    page.get_by_role("link", name="New chat").click()
    expect(get_responses(page)).to_have_count(0)
    complete_turn(page, server, "Second", "Two")

    reload_page(page)
    expect(get_conversation_links(page)).to_have_text(["Second", "First"])
    get_conversation_links(page).last.click()
    expect(get_responses(page)).to_have_text(["Half and whole"])
    page.on("dialog", lambda dialog: dialog.accept())
    get_conversation_links(page).last.hover()
    get_button(page, "Delete “First”").click()
    expect(get_responses(page)).to_have_count(0)
    reload_page(page)
    expect(get_conversation_links(page)).to_have_text(["Second"])


def test_partial_response_survives_tab_close_and_is_marked_incomplete(page, server):
    server.send_delta("Half")
    send_message(page, "Hi")
    other_tab = open_second_tab(page)
    expect(get_responses(other_tab)).to_have_text("Half")
    page.close()
    other_tab.reload()
    expect(other_tab.locator(".assistant")).to_contain_text("HalfThis reply is not complete.")


def test_tabs_synchronize_and_conflict_keeps_both_versions(page, server):
    complete_turn(page, server, "Hi", "One")
    other_tab = open_second_tab(page)
    complete_turn(other_tab, server, "More", "Two")
    expect(get_responses(page)).to_have_text(["One", "Two"])

    page.evaluate("() => { BroadcastChannel.prototype.postMessage = () => {} }")  # as if both tabs wrote at once
    complete_turn(page, server, "Less", "Four")
    wait_until_saved(page)
    complete_turn(other_tab, server, "Yet more", "Three")
    expect(other_tab.get_by_role("alert")).to_contain_text("Both versions are kept")
    expect(get_conversation_links(other_tab)).to_have_count(2)
    for tab, texts in [(page, ["One", "Two", "Four"]), (other_tab, ["One", "Two", "Three"])]:
        wait_until_saved(tab)
        tab.reload()
        expect(get_responses(tab)).to_have_text(texts)


def test_save_failure_is_reported_until_a_save_succeeds(page, server):
    page.evaluate("""() => {
        window.put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = () => { throw new DOMException("No room.", "QuotaExceededError") };
    }""")
    complete_turn(page, server, "Hi", "One")
    expect(page.get_by_role("alert")).to_contain_text("could not save a chat")
    page.evaluate("() => { IDBObjectStore.prototype.put = put }")
    complete_turn(page, server, "More", "Two")
    expect(page.get_by_role("alert")).to_have_count(0)
    reload_page(page)
    expect(get_responses(page)).to_have_text(["One", "Two"])


def test_page_works_and_warns_when_storage_is_blocked(context, server):
    context.add_init_script("""
        const denyAccess = () => { throw new DOMException("Access is denied.", "SecurityError") };
        for (const name of ["localStorage", "sessionStorage"]) Object.defineProperty(window, name, { get: denyAccess });
        IDBFactory.prototype.open = denyAccess;
    """)
    page = context.new_page()
    page.goto(server.url)
    expect(page.locator("#notice-blocked")).to_contain_text("lost with this tab")
    page.get_by_label("Model", exact=True).select_option("multimodal")
    complete_turn(page, server, "Hi", "One")
    expect(get_responses(page)).to_have_text(["One"])


def test_chat_deleted_in_another_tab_during_stream_stays_deleted(page, server):
    server.send_delta("Half")
    send_message(page, "Hi")
    other_tab = open_second_tab(page)
    other_tab.on("dialog", lambda dialog: dialog.accept())
    get_conversation_links(other_tab).hover()
    get_button(other_tab, "Delete “Hi”").click()
    expect(page.get_by_role("alert")).to_contain_text("deleted in another tab")
    assert server.client_disconnected.wait(10)
    reload_page(page)
    complete_turn(page, server, "Next", "Done")
    expect(get_conversation_links(page)).to_have_text(["Next"])


def test_drafts_and_edits_belong_to_their_chat_and_survive_reload(page, server):
    complete_turn(page, server, "First", "One")
    get_text_box(page).fill("a draft")
    get_button(page, "Edit").click()
    get_text_box(page).fill("First, edited")
    open_new_chat(page)
    expect(get_text_box(page)).to_have_value("")
    attach_image(page, make_png("red"))
    get_text_box(page).fill("another draft")
    reload_page(page)
    expect(get_text_box(page)).to_have_value("another draft")
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 9)
    get_conversation_links(page).click()
    expect(get_text_box(page)).to_have_value("First, edited")
    complete_turn(page, server, "First, edited", "Two")
    expect(get_messages(page)).to_have_text(["First, edited", "Two"])
    expect(get_text_box(page)).to_have_value("a draft")


def test_version_1_store_is_migrated_whole(context, server):
    page = context.new_page()
    page.goto(f"{server.url}assets/icon.svg")
    page.evaluate(WRITE_VERSION_1, list(make_png("red")))
    page.goto(f"{server.url}#old")
    expect(get_messages(page)).to_have_text(["What is this?", "Red.", "Sure?", "Really?", "Ye", "Refused"])
    expect(page.get_by_alt_text("Image 1")).to_have_js_property("naturalWidth", 9)
    expect(page.locator(".assistant").first).to_contain_text("It looks red.")
    expect(page.locator(".statistics").first).to_have_text("multimodal · 2 tokens · 50.0 tokens/s")
    expect(page.locator(".date")).to_have_text("Jun 15, 2026")
    expect(page.get_by_label("Model", exact=True)).to_have_value("multimodal")
    complete_turn(page, server, "Go on", "Yes.")
    contents = [content for _, content in get_role_content_pairs(server.requests[0])]
    assert contents[1:] == ["Red.", "Sure?\n\nReally?", "Ye", "Go on"]


def test_chats_are_renamed_and_searched(page, server):
    complete_turn(page, server, "First", "A café")
    open_new_chat(page)
    complete_turn(page, server, "Second", "Two")
    page.on("dialog", lambda dialog: dialog.accept("Breakfast"))
    get_conversation_links(page).last.hover()
    get_button(page, "Rename “First”").click()
    expect(get_conversation_links(page)).to_have_text(["Second", "Breakfast"])
    reload_page(page)
    for query, titles in [("CAFE", ["Breakfast"]), ("break", ["Breakfast"]), ("two", ["Second"]), ("none", [])]:
        page.get_by_label("Search chats").fill(query)
        expect(get_conversation_links(page)).to_have_text(titles)


def test_exported_chats_import_with_versions_and_images(page, server, browser):
    attach_image(page, make_png("red"))
    complete_turn(page, server, "Hi", "One")
    get_button(page, "Edit").click()
    complete_turn(page, server, "Hello", "Two")
    wait_until_saved(page)
    get_button(page, "Export and import").click()
    path = download_file(page, "Export chats")
    cyclic_archive = json.loads(path.read_text())
    first, second = cyclic_archive["conversations"][0]["messages"][:2]
    first["parentId"] = second["id"]

    with browser.new_context() as profile:
        page = profile.new_page()
        page.goto(server.url)
        get_button(page, "Export and import").click()
        for content, result in [
            (json.dumps(cyclic_archive).encode(), "Nothing was imported"),
            (b"\xef\xbb\xbf" + path.read_bytes(), "Imported 1 of 1"),
            (path.read_bytes(), "Imported 0 of 1"),
        ]:
            page.locator("#chat-file").set_input_files({"name": "a.json", "mimeType": "text/plain", "buffer": content})
            expect(page.locator("#data-result")).to_contain_text(result)
        get_button(page, "Close").click()
        get_conversation_links(page).click()
        expect(get_messages(page)).to_have_text(["Hello", "Two"])
        get_button(page, "Previous version").click()
        expect(get_messages(page)).to_have_text(["Hi", "One"])
        expect(page.get_by_alt_text("Image 1")).to_have_js_property("naturalWidth", 9)
