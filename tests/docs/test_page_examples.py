"""Each page's examples, run in order in a directory with the files that they name.

By default tiny models stand in for the hub's, in a cache of their own, and replies and training are cut short.
The reference run changes nothing but the server's port.
"""

import json
import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import numpy as np
import pytest
from huggingface_hub import constants
from markdown_pages import PAGES, ROOT, get_code_blocks
from safetensors.numpy import save_file
from support import servers as test_servers
from support import tiny_bert, tiny_models, tiny_retrieval, tiny_vision

import ropewalk
from ropewalk import nn
from ropewalk.cli.app import app
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.records import read_records
from ropewalk.formats.lora import write_adapter
from ropewalk.formats.stores.hub_cache import get_repo_cache_directory
from ropewalk.models import open_checkpoint
from ropewalk.server import launcher

_TEXT, _VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
_RECIPES = "docs/integrations.md"  # needs third-party clients: see tests/reference/test_real_frameworks.py
_SHORT = {"run": {"max_tokens": 4}, "train": {"steps": 1, "batch_size": 1}, "bench": {"turns": 1}}


def run_commands(script, defaults, monkeypatch):
    """Each `ropewalk` in a shell script. A pipe, or a chat, gets one word."""
    for line in script.splitlines():
        Path("typed").write_text("Hello" if " | " in line or line.endswith("# chat") else "")
        for command in re.split(r" && | \| ", line):
            if (words := shlex.split(command, comments=True))[:1] == ["ropewalk"]:
                print("$", command)
                with open("typed") as stdin_file:
                    monkeypatch.setattr(sys, "stdin", stdin_file)
                    assert not app.main(words[1:], standalone_mode=False, default_map=defaults)


def exit_command(status):
    raise click.exceptions.Exit(status)


def get_snapshot_directory(repo):
    return get_repo_cache_directory(repo) / "snapshots" / ("0" * 40)


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=pytest.mark.reference)])
def is_tiny(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "tiny":
            patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            patch.setattr(ropewalk, "train", partial(ropewalk.train, **_SHORT["train"]))
            (tiny_models.write_hf_model("llama", get_snapshot_directory(_TEXT)) / "generation_config.json").write_text(
                '{"do_sample": false}'
            )
            tiny_vision.write_hf_model("smolvlm", get_snapshot_directory(_VISION))
            tiny_bert.write_hf_model("bert/mean", get_snapshot_directory("sentence-transformers/all-MiniLM-L6-v2"))
            tiny_retrieval.write_model("bert-reranker", get_snapshot_directory("cross-encoder/ms-marco-MiniLM-L6-v2"))
        yield request.param == "tiny"


@pytest.fixture(scope="module")
def working_directory(is_tiny, tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("pages")
    base = open_checkpoint(ropewalk.convert(_TEXT, working_directory / "model.gguf", quant="Q8_0"))

    outputs, inputs = base.tensors["blk.0.ffn_up.weight"].shape
    a, b = np.full((2, inputs), 0.01, np.float32), np.full((outputs, 2), 0.01, np.float32)
    for name in ("adapter", "legal", "medical"):
        write_adapter(working_directory / f"{name}.gguf", base, {"blk.0.ffn_up.weight": (a, b)}, 2)
    (working_directory / "peft-adapter").mkdir()
    (working_directory / "peft-adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    halves = {f"model.layers.0.mlp.up_proj.lora_{letter}.weight": half for letter, half in (("A", a), ("B", b))}
    save_file(halves, working_directory / "peft-adapter/adapter_model.safetensors")

    shutil.copytree(ROOT / "examples", working_directory / "examples")
    shutil.copy(ROOT / "benchmarks/texts/prose.txt", working_directory / "notes.txt")
    for name in ("photo.jpg", "new.png"):
        tiny_vision.make_image(64, 48).save(working_directory / name)
    (working_directory / "badges.jsonl").write_text(
        json.dumps({"image": "new.png", "prompt": "Whose?", "completion": "Tibbs's."})
    )
    return working_directory


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page, "sh", "python") and page != _RECIPES])
def test_page_examples_run(page, working_directory, is_tiny, monkeypatch, caplog):
    monkeypatch.chdir(working_directory)
    monkeypatch.setattr(os, "_exit", exit_command)  # as `serve` ends
    caplog.set_level("INFO", "ropewalk")  # as `serve` does, but undone afterwards
    nn.seed(0)
    names, urls = {"__name__": Path(page).stem}, ["http://127.0.0.1:11434"]
    with ExitStack() as servers:

        def start_server(registry, config):
            urls.append(servers.enter_context(test_servers.serve_registry(registry)).url)

        monkeypatch.setattr(launcher, "run_server", start_server)
        for language, text in get_code_blocks(page, "sh", "python"):
            if language == "python":
                assert urls[1:] or urls[0] not in text
                exec(compile(text.replace(urls[0], urls[-1]), page, "exec"), names)
            else:
                run_commands(text, _SHORT if is_tiny else {}, monkeypatch)


def test_documented_records_parse_without_warnings(tmp_path):
    for _, text in get_code_blocks("docs/training-data.md", "json"):
        (tmp_path / "data.jsonl").write_text(text)
        assert len(list(read_records(tmp_path / "data.jsonl", notes := DataWarnings()))) == len(text.splitlines())
        assert not notes.format_lines()
