"""User actions on the chat page. Playwright is imported lazily, since the default tests run without it."""

import io

from PIL import Image
from support.polling import wait_until

# The records of release 0.1.0, in its schema.
WRITE_VERSION_1 = """(imageBytes) => new Promise((resolve) => {
    const request = indexedDB.open("ropewalk", 1);
    request.onupgradeneeded = () => {
        const summary = { id: "old", revision: 4, title: "What is this?", updated: Date.UTC(2026, 5, 15, 12) };
        request.result.createObjectStore("summaries").put(summary, "old");
        request.result.createObjectStore("messages").put([
            { role: "user", content: "What is this?",
              pictures: [new Blob([new Uint8Array(imageBytes)], { type: "image/png" })] },
            { role: "assistant", content: "Red.", reasoning: "It looks red.", model: "multimodal", ending: "stop",
              usage: { prompt_tokens: 3, completion_tokens: 2 }, tokensPerSecond: 50 },
            { role: "user", content: "Sure?", pictures: [] },
            { role: "user", content: "Really?", pictures: [] },
            { role: "assistant", content: "Ye", reasoning: "", model: "multimodal", ending: "stopped" },
            { role: "user", content: "Refused", pictures: [] },
        ], "old");
    };
    request.onsuccess = () => resolve(request.result.close());
})"""


def expect(subject):
    from playwright.sync_api import expect

    return expect(subject)


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send_message(page, text):
    get_text_box(page).fill(text)
    get_button(page, "Send").click()


def get_responses(page):
    return page.locator(".assistant > .markdown")


def complete_turn(page, server, user_text, response_text, **finish_options):
    server.finish_response(response_text, **finish_options)
    with page.expect_response("**/chat/completions"):
        send_message(page, user_text)
    wait_until_idle(page)


def wait_until_idle(page):
    expect(get_button(page, "Send")).to_be_visible()


def wait_until_saved(page):
    """The page cancels `beforeunload` for as long as it has unsaved changes."""
    wait_until(lambda: page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))"))


def reload_page(page):
    wait_until_saved(page)
    page.reload()


def get_text_box(page):
    return page.get_by_role("textbox", name="Message")


def get_messages(page):
    return page.locator(".bubble, .assistant > .markdown")


def get_conversation_links(page):
    return page.locator("#conversations a")


def open_new_chat(page):
    page.get_by_role("link", name="New chat").click()
    expect(get_messages(page)).to_have_count(0)


def make_png(color):
    Image.new("RGBA", (9, 7), color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def attach_image(page, image):
    page.get_by_label("Model", exact=True).select_option("multimodal")
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": image})
    expect(page.locator("#attachments img")).to_have_count(1)


def download_file(page, button_name):
    with page.expect_download() as download:
        page.get_by_role("button", name=button_name).click()
    return download.value.path()


def get_role_content_pairs(request):
    return [(message["role"], message["content"]) for message in request["messages"]]
