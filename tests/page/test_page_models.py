"""Choosing, downloading and comparing models, and the training data that a comparison yields."""

import json
import math

import pytest
from page_actions import (
    complete_turn,
    download_file,
    expect,
    get_button,
    get_messages,
    get_responses,
    get_role_content_pairs,
    reload_page,
    send_message,
)
from support import finetuning, tiny_models

import ropewalk

pytestmark = pytest.mark.browser


def test_waiting_message_is_sent_after_download(context, server):
    server.models = {}
    page = context.new_page()
    page.goto(server.url)
    send_message(page, "Hi")
    expect(page.get_by_text("will be sent when")).to_be_visible()
    page.get_by_role("button", name="Download").first.click()
    server.send_event({"digest": "a", "completed": 10, "total": 10})
    server.send_event({"digest": "b", "completed": 15, "total": 90})
    expect(page.get_by_role("progressbar")).to_have_js_property("position", 0.25)
    server.send_event({"status": "success"})
    server.close_stream()
    server.finish_response("Hello")
    expect(get_messages(page)).to_have_text(["Hi", "Hello"])
    assert [request["model"] for request in server.requests] == list(server.models)


def test_picker_shows_capabilities_and_distinctive_name_ends(page, server):
    prefix = "some-owner/Very-Long-Model-Name-7B-Instruct-GGUF:"
    server.models = {prefix + "Q4_K_M": ("", ["completion", "tools"]), prefix + "Q8_0": ("", ["completion", "vision"])}
    page.reload()
    picker = page.get_by_label("Model", exact=True)
    expect(picker.locator("[label='Text, tools'] option")).to_have_text("Very-Long-…truct-GGUF:Q4_K_M")
    expect(picker.locator("[label='Text, images'] option")).to_have_text("Very-Long-…nstruct-GGUF:Q8_0")


def test_comparison_and_correction_export_training_data(page, server, tmp_path):
    get_button(page, "Compare").click()
    expect(page.get_by_label("Compare with")).to_have_value("pirate")
    server.finish_response("Hello", model="plain")
    complete_turn(page, server, "Greet me", "Ahoy", model="pirate")
    expect(page.locator(".comparison .assistant > .markdown")).to_have_text(["Hello", "Ahoy"])
    get_button(page, "Prefer this reply").last.click()
    get_button(page, "Compare").click()
    complete_turn(page, server, "2+2?", "5", model="plain")
    history = [("user", "Greet me"), ("assistant", "Ahoy"), ("user", "2+2?")]
    assert get_role_content_pairs(server.requests[-1]) == history
    for correction in ("44", "4"):  # the rejected reply remains the model's, not the first correction
        get_button(page, "Correct").last.click()
        send_message(page, correction)
        expect(get_responses(page).last).to_have_text(correction)
    reload_page(page)
    expect(get_responses(page)).to_have_text(["Hello", "Ahoy", "4"])

    get_button(page, "Export and import").click()
    paths = {name: tmp_path / f"{name}.jsonl" for name in ("supervised", "preference")}
    for name, path in paths.items():
        path.write_bytes(download_file(page, f"Export {name} data (2)").read_bytes())
    supervised, preference = ([*map(json.loads, path.read_text().splitlines())] for path in paths.values())
    assert [get_role_content_pairs(record) for record in supervised] == [history[:2], [*history, ("assistant", "4")]]
    assert supervised[1]["messages"][1]["weight"] == 0
    pairs = [
        (len(record["prompt"]), record["chosen"][0]["content"], record["rejected"][0]["content"])
        for record in preference
    ]
    assert pairs == [(1, "Ahoy", "Hello"), (3, "4", "5")]

    model_path = tiny_models.write_gguf("llama", tmp_path / "tiny.gguf")
    for name, options in [("supervised", {}), ("preference", {"objective": "dpo"})]:
        result = ropewalk.train(
            model_path,
            data=paths[name],
            out=tmp_path / f"{name}.gguf",
            steps=1,
            chat_template=finetuning.TEMPLATE,
            **options,
        )
        assert len(result.losses) == 1
    assert result.losses[0] == pytest.approx(math.log(2), abs=0.02)  # DPO starts with the policy equal to the reference
