"""Shell integration: help text, completion and signal handling."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from support import tiny_models
from support.cli import TIMEOUT_SECONDS, build_command, build_environment, run_cli
from support.mock_hub import MockHubHandler
from support.mock_hub import hub as hub
from support.ollama_store import add_model

from ropewalk.cli.app import app
from ropewalk.tasks.stores import pull_model


@pytest.mark.parametrize("name", app.commands)
def test_help_examples_parse_for_every_command(name):
    lines = app.commands[name].help.partition("Example")[2].splitlines()
    examples = [shlex.split(line.partition("ropewalk ")[2]) for line in lines if "ropewalk " in line]
    assert name in [words[0] for words in examples]
    for words in examples:
        app.commands[words[0]].make_context(words[0], words[1:])


@pytest.fixture
def get_completions(model_path, tmp_path, monkeypatch, capsys):
    for name in ("gemma3/1b", "gemma3/4b", "qwen3/latest"):
        add_model(tmp_path / "store", name, model=model_path)
    (tmp_path / "gem.gguf").touch()
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)

    def complete_line(shell, line):
        monkeypatch.setenv("_ROPEWALK_COMPLETE", f"{shell}_complete")
        monkeypatch.setenv("COMP_WORDS", f"ropewalk {line}")
        monkeypatch.setenv("COMP_CWORD", line.split()[-1] if shell == "fish" else str(len(line.split())))
        with pytest.raises(SystemExit):
            app.main([], prog_name="ropewalk")
        return capsys.readouterr().out.split()

    return complete_line


@pytest.mark.parametrize(
    ("shell", "line", "expected"),
    [
        ("bash", "tr", "plain,train"),
        ("bash", "run gem", "plain,gem.gguf plain,gemma3:1b plain,gemma3:4b"),
        ("bash", "run gemma3 :", "plain,1b plain,4b"),
        ("bash", "show gemma3 : 4", "plain,4b"),
        ("bash", "run gemma3 : 4b --quant q4", "plain,Q4_K_M plain,Q4_0"),
        ("bash", "run ./mod", "file,./mod"),
        ("bash", "train m --data ch", "file,ch"),
        ("zsh", "serve gemma3:4", "plain gemma3:4b _"),
        ("fish", "convert qwe", "plain,qwen3:latest"),
    ],
)
def test_completion_lists_commands_models_recipes_and_files(shell, line, expected, get_completions):
    assert get_completions(shell, line) == expected.split()


def run_cli_with_setup(setup, *arguments):
    script = f"import os, signal, sys\n{setup}\nfrom ropewalk.cli import main; main()"
    arguments = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(arguments, env=build_environment(), capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows terminates processes without a signal")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signal_during_write_leaves_only_old_file(name, model_path, tmp_path):
    out = shutil.copy(__file__, tmp_path / "out.gguf")
    result = run_cli_with_setup(
        f"os.fsync = lambda _: signal.raise_signal(signal.{name})", "convert", model_path, "--out", out, "--overwrite"
    )
    assert (result.returncode, result.stderr.strip()) == (128 + getattr(signal, name), "")
    assert list(tmp_path.iterdir()) == [out] and not out.read_bytes().startswith(b"GGUF")


SWALLOWED_INTERRUPTS = {
    "in a finalizer": "type('Finalized', (), {'__del__': lambda _: signal.raise_signal(2)})(); time.sleep(600)",
    "as an ImportError": "try: signal.raise_signal(2)\n    except KeyboardInterrupt: raise ImportError from None",
}


@pytest.mark.parametrize("scenario", SWALLOWED_INTERRUPTS)
def test_swallowed_keyboard_interrupt_still_exits(scenario):
    function = f"def run_scenario():\n    {SWALLOWED_INTERRUPTS[scenario]}"
    result = run_cli_with_setup(
        f"import time, ropewalk.cli.app as app\n{function}\napp.dispatch_command = run_scenario"
    )
    assert (result.returncode, result.stderr) == (130, "")


def test_sigint_aborts_stalled_download_and_retry_completes(hub, tmp_path, monkeypatch):
    tiny_models.write_gguf("qwen3", hub.repo / "tiny-F32.gguf")
    send_reply = MockHubHandler.send_reply
    stalled = threading.Event()
    released = threading.Event()

    def send_reply_or_stall(handler, status, body=b"", error=""):
        if handler.command == "GET" and body.startswith(b"GGUF") and not stalled.is_set():
            stalled.set()
            released.wait(TIMEOUT_SECONDS)
        else:
            send_reply(handler, status, body, error)

    monkeypatch.setattr(MockHubHandler, "send_reply", send_reply_or_stall)
    env = build_environment(
        HF_HUB_OFFLINE="0", HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=str(tmp_path)
    )
    env["HF_HUB_CACHE"] = str(tmp_path / "cache")
    with subprocess.Popen(build_command("pull", "owner/repo"), env=env, stderr=subprocess.PIPE, text=True) as process:
        assert stalled.wait(TIMEOUT_SECONDS)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    released.set()
    assert process.returncode == 130 and "Traceback" not in stderr
    assert not list(tmp_path.glob("cache/*/blobs/*"))

    (stale_download := next(tmp_path.glob("cache/*/blobs")) / "abc.12345678.incomplete").touch()
    os.utime(stale_download, (0, 0))
    assert pull_model("owner/repo").path.read_bytes() == (hub.repo / "tiny-F32.gguf").read_bytes()
    assert not stale_download.exists()


def test_pull_accepts_huge_timeouts_from_environment(hub, tmp_path):
    tiny_models.write_gguf("qwen3", hub.repo / "tiny-F32.gguf")
    env = {
        "HF_HUB_OFFLINE": "0",
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000",
    }
    result = run_cli("pull", "owner/repo", env=env)
    assert (result.returncode, hub.downloads) == (0, ["tiny-F32.gguf"]), result.stderr
