"""Checks that apply to every command: repeated options, inputs named as the output, and input sizes."""

import subprocess
import sys

import click
import pytest
from support import tiny_models
from support.cli import TIMEOUT_SECONDS, assert_fails, build_environment, run_cli
from support.finetuning import TEMPLATE

from ropewalk.cli.app import app

SINGLE_VALUE_OPTIONS = [
    (name, option.opts[0])
    for name, command in app.commands.items()
    for option in command.params
    if isinstance(option, click.Option) and not option.is_flag and not option.multiple
]


def test_every_repeated_single_value_option_is_rejected():
    assert ("run", "--lora") in SINGLE_VALUE_OPTIONS
    for name, flag in SINGLE_VALUE_OPTIONS:
        with pytest.raises(click.UsageError, match=f"{flag} takes one value"):
            app.main([name, flag, "1", flag, "2"], standalone_mode=False)


def test_output_cannot_be_chat_template(model_path, tmp_path):
    (path := tmp_path / "template").write_text(TEMPLATE)
    result = run_cli("train", model_path, "--data", "any.jsonl", "--chat-template", path, "--out", path, "--overwrite")
    assert_fails(result, 1, "overwrite the input")


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/zero")
@pytest.mark.parametrize("flag", [None, "--chat-template", "--json-schema", "--grammar"])
def test_endless_input_is_refused(model_path, flag):
    with open("/dev/zero", "rb") as zeros:
        result = run_cli("run", model_path, "Hi", *([flag, "/dev/zero"] if flag else []), stdin=zeros)
    assert_fails(result, 1, "/dev/zero" if flag else "Standard input", "larger than 16 MiB")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_training_and_generation_fit_under_address_space_limit(tmp_path):
    path = tiny_models.write_gguf("gemma3", tmp_path / "model.gguf")  # it has two KV pools
    program = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import ropewalk
data = [{"text": "the rope walks"}]
adapter = ropewalk.train(sys.argv[1], data=data, out=sys.argv[1] + "-lora", steps=1, targets="q", threads=2).out
with ropewalk.load(sys.argv[1], lora=adapter, ctx_size=1 << 20, cache_size=1 << 40, threads=2) as model:
    print(len(model.generate("a", max_tokens=2, ignore_eos=True).tokens))
"""
    environment = build_environment(OPENBLAS_NUM_THREADS="1", MALLOC_ARENA_MAX="2")
    result = subprocess.run(
        [sys.executable, "-c", program, path], env=environment, capture_output=True, timeout=3 * TIMEOUT_SECONDS
    )
    assert result.stdout.strip() == b"2", result.stderr.decode()
