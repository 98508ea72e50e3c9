"""The chat page against a real `ropewalk serve` process."""

import re
import subprocess
import sys

import pytest
from page_actions import expect, get_button, send_message
from support import adapters, tiny_models

import ropewalk

pytestmark = pytest.mark.browser


@pytest.fixture
def real_server(tmp_path):
    model = tiny_models.write_gguf("qwen3", tmp_path / "tiny.gguf")
    adapter = adapters.write_peft(tmp_path / "tuned", adapters.make_random_lora_pairs("qwen3"))
    command = [sys.executable, "-m", "ropewalk", "serve", model, "--lora", adapter, "--port", "0", "--api-key", "k"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(url for line in process.stderr for url in re.findall(r"http://127[\d.:]+", line)), model, adapter
        finally:
            process.terminate()


def test_page_output_matches_python_api(context, real_server):
    url, model, adapter = real_server
    with ropewalk.load(model, lora=adapter) as loaded_model:
        expected = loaded_model.chat([{"role": "user", "content": "Hi"}], max_tokens=12, temperature=1, seed=5)
    page = context.new_page()
    page.goto(url)
    page.get_by_label("API key").fill("k")
    page.keyboard.press("Enter")
    page.get_by_label("Adapter").select_option("tuned")
    get_button(page, "Settings").click()
    for label, value in {"Max tokens": "12", "Temperature": "1", "Seed": "5"}.items():
        page.get_by_label(label).fill(value)
    get_button(page, "Done").click()
    send_message(page, "Hi")
    get_button(page, "Copy").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == expected.text
    expect(page.locator(".statistics")).to_contain_text("tuned · 12 tokens")

    send_message(page, "word " * 1000)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("1,?024.*Shorten or delete"))
