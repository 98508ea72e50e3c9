"""Images on the command line: `run`, `train` and `fuse`."""

import json
import shlex

import pytest
from support import tiny_vision
from support.cli import CTRL_D, Terminal, assert_fails, build_command, run_cli

import ropewalk

GREEDY = ["--temperature", 0, "--max-tokens", 4]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A model, two images, and a projector whose file name prevents automatic discovery."""
    directory = tmp_path_factory.mktemp("images")
    tiny_vision.write_gguf("qwen2.5-vl", directory / "model.gguf")
    tiny_vision.write_mmproj("qwen2.5-vl", directory / "encoder.gguf")
    for name, image in zip(("a.png", "b c.png"), tiny_vision.IMAGES, strict=True):
        image.save(directory / name)
    return directory


def test_train_run_and_fuse_accept_explicit_mmproj(directory, tmp_path):
    model = directory / "model.gguf"
    mmproj_arguments = ["--mmproj", directory / "encoder.gguf"]
    adapter = tmp_path / "adapter.gguf"
    (directory / "data.jsonl").write_text(json.dumps({"image": "a.png", "prompt": "What?", "completion": "xyz"}))
    options = ["--data", directory / "data.jsonl", "--out", adapter, "--steps", 15, "--learning-rate", 0.01]
    assert_fails(run_cli("train", model, *options), 1, "line 1", "--mmproj")
    trained = run_cli(
        "train", model, *mmproj_arguments, *options, "--targets", "text,projector,tower", "--image-max-tokens", 6
    )
    question = ["--image", directory / "a.png", "What?", *GREEDY]
    assert run_cli(*shlex.split(trained.stdout)[1:], *question).stdout == "xyz\n", trained.stderr

    fused = run_cli("fuse", model, adapter, *mmproj_arguments, "--out", tmp_path / "fused.gguf")
    assert fused.returncode == 0, fused.stderr
    parts = [{"type": "image", "image": directory / "a.png"}, {"type": "text", "text": "What?"}]
    with ropewalk.load(tmp_path / "fused.gguf", image_max_tokens=6) as tuned:
        assert tuned.chat([{"role": "user", "content": parts}], temperature=0, max_tokens=4).text == "xyz"


def test_run_rejects_invalid_image_and_missing_projector(directory):
    assert_fails(
        run_cli("run", directory / "model.gguf", "--image", directory / "encoder.gguf", "?"),
        1,
        "encoder.gguf is not a JPEG",
    )
    assert_fails(run_cli("run", directory / "model.gguf", "--image", directory / "a.png", "?"), 1, "no vision weights")


def test_chat_attaches_images_and_recovers_from_invalid_image(directory):
    options = ["--mmproj", directory / "encoder.gguf", "--image", directory / "a.png", "--ctx-size", 50]
    with Terminal(*build_command("run", directory / "model.gguf", *options)) as terminal:
        terminal.send_keys(f"/image {directory / 'absent.png'}\r")
        terminal.expect_exact("cannot be read")
        terminal.send_keys(f"/image '{directory / 'b c.png'}'\r")
        terminal.send_keys("What?\r")
        terminal.expect_exact("45 of them for images")  # 35 + 10 tokens
        terminal.send_keys(CTRL_D)
        assert terminal.wait_for_exit() == 0
