"""`ropewalk run` on a pseudo-terminal."""

import sys
from contextlib import ExitStack

import pytest
from support.cli import (
    ALT_ENTER,
    CTRL_C,
    CTRL_D,
    ECHO_TEMPLATE,
    LEFT,
    UP,
    Terminal,
    build_command,
    run_cli,
)


@pytest.fixture
def spawn_terminal():
    with ExitStack() as exit_stack:
        yield lambda arguments: exit_stack.enter_context(Terminal(*arguments))


@pytest.fixture
def start_chat(spawn_terminal, write_constant_model, tmp_path):
    template = tmp_path / "template.jinja"
    # The engine first probes the template with a placeholder system message, which must not raise.
    template.write_text(
        "{% set is_probe = messages[0].role == 'system' and messages[0].content != 'Rules' %}"
        "{% if messages[-1].content.endswith('?') and not is_probe %}" + ECHO_TEMPLATE + "{% endif %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    return lambda *options: spawn_terminal(
        build_command("run", write_constant_model("abc"), "--chat-template", template, *options)
    )


def test_chat_clear_removes_history_but_keeps_system_message(start_chat):
    terminal = start_chat("--system", "Rules", "--max-tokens", 2)
    terminal.send_keys("one\r")
    assert terminal.echo_conversation() == ["Rules", "one", "abcabc", "?"]
    terminal.send_keys("/clear\r")
    assert terminal.echo_conversation() == ["Rules", "?"]
    terminal.send_keys(CTRL_D)
    assert terminal.wait_for_exit() == 0


def test_chat_supports_line_editing_history_and_paste(start_chat):
    terminal = start_chat()
    terminal.send_keys("dropped" + CTRL_C)
    assert terminal.echo_conversation(f"ac?{LEFT}{LEFT}b") == ["abc?"]
    terminal.send_keys("")
    terminal.expect_exact(">>>")  # the history is loaded before the prompt is drawn
    terminal.send(UP + "\r")
    terminal.expect_exact('["abc?"]')
    assert terminal.echo_conversation("\x1b[200~one\r\ntwo\rthree\x1b[201~?") == ["one\ntwo\nthree?"]
    assert terminal.echo_conversation(f"one{ALT_ENTER}two?") == ["one\ntwo?"]
    terminal.send_keys("/exit\r")
    assert terminal.wait_for_exit() == 0


def test_ctrl_c_stops_generation_and_keeps_partial_reply(start_chat):
    terminal = start_chat("--ctx-size", 100_000)
    terminal.send_keys("go\r")
    terminal.expect_exact("abcabc")
    terminal.send(CTRL_C)
    terminal.expect_exact("Stopped.")
    terminal.send_keys("?\r")
    terminal.expect_exact('["go", "abcabc')


def test_chat_rejects_and_discards_message_exceeding_context(start_chat):
    terminal = start_chat("--ctx-size", 16)
    terminal.send_keys("!" * 17 + "\r")
    terminal.expect("17 tokens.* holds 16")
    assert terminal.echo_conversation() == ["?"]


def test_raw_flag_rejects_interactive_mode(spawn_terminal, model_path):
    terminal = spawn_terminal(build_command("run", model_path, "--raw"))
    assert terminal.wait_for_exit() == 2
    assert "PROMPT" in terminal.before


def test_control_characters_are_escaped_for_terminal_but_not_pipe(spawn_terminal, write_constant_model):
    arguments = ["run", write_constant_model("ě[2JÂĽč!"), "Hi", "--max-tokens", 1]  # ESC, the C1 form of CSI, and CR
    terminal = spawn_terminal(build_command(*arguments))
    assert terminal.wait_for_exit() == 0
    assert r"\x1b[2J\x9b!" in terminal.before
    assert run_cli(*arguments).stdout == "\x1b[2J\x9b\r!\n"


def test_slow_load_shows_progress_bar_only_on_terminal(spawn_terminal, model_path, monkeypatch):
    script = "from ropewalk.cli import options, main; options._PROGRESS_DELAY_SECONDS = 0; main()"
    monkeypatch.setattr("support.cli.ROPEWALK_COMMAND", [sys.executable, "-c", script])
    arguments = ["run", model_path, "Hi", "--max-tokens", 1]
    terminal = spawn_terminal(build_command(*arguments))
    assert terminal.wait_for_exit() == 0
    assert "Loading" in terminal.before
    assert "Loading" not in run_cli(*arguments).stderr
