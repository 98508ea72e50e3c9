"""`ropewalk train`, and its loss curve."""

import json
import shlex

import pexpect
import pytest
from support import finetuning
from support.cli import Terminal, assert_fails, build_command, run_cli

from ropewalk.cli.train import format_loss_curve


@pytest.fixture
def arguments(model_path, tmp_path):
    data = tmp_path / "chats.jsonl"
    template = tmp_path / "template.jinja"
    data.write_text("\n".join(map(json.dumps, [{"prompt": "Who?", "completion": "Anna"}] * 4)))
    template.write_text(finetuning.TEMPLATE)
    out = tmp_path / "it's tuned.gguf"
    return ["train", model_path, "--data", data, "--out", out, "--chat-template", template, "--val-split", 0.25]


def test_train_prints_loss_curve_and_working_run_command(arguments):
    result = run_cli(*arguments, "--steps", 40, "--learning-rate", 0.01)
    assert result.returncode == 0, result.stderr
    assert "steps 1 to 40: * training loss, o validation loss" in result.stderr
    assert "\x1b" not in result.stderr
    program, *printed_arguments = shlex.split(result.stdout)
    assert program == "ropewalk"
    assert run_cli(*printed_arguments, "Who?", "--temperature", 0, "--max-tokens", 9).stdout == "Anna\n"


def test_train_shows_progress_bar_and_resumes_after_ctrl_c(arguments):
    def run_until_interrupted(*extra_arguments):
        with Terminal(*build_command(*arguments, "--steps", 99999, *extra_arguments)) as terminal:
            terminal.expect(r"Step [^\r]*/99999[^\r]*loss \d[^\r]*validation \d[^\r]*tokens/s[^\r]*\d:\d\d[^\r]*left")
            initial_output = terminal.before
            terminal.sendintr()
            terminal.expect(r"Stopped after step (\d+)")
            step = terminal.match[1]
            terminal.expect(pexpect.EOF)
        assert terminal.exitstatus == 130
        return initial_output, step

    _, step = run_until_interrupted()
    assert f"Resuming from step {step} of 99999." in run_until_interrupted("--resume")[0]


def test_train_reports_invalid_arguments_concisely(arguments, tmp_path):
    assert_fails(run_cli(*arguments, "--rank", 0), 2, "--rank")
    assert_fails(run_cli(*arguments[:4], "--out", f"{tmp_path}/new/"), 1, "directory")
    (tmp_path / "chats.jsonl").write_text(json.dumps(finetuning.CHATS[0]) + "\n{broken\n")
    assert_fails(run_cli(*arguments), 1, "line 2")


def test_loss_curve_plots_losses_at_expected_coordinates():
    rows = format_loss_curve([9, 6, 3, 0], {0: 8, 4: 1}).splitlines()[:10]
    markers = {
        (row, *marker) for row, line in enumerate(rows) for marker in enumerate(line.split("|")[1]) if marker[1] != " "
    }
    assert markers == {(0, 0, "*"), (3, 1, "*"), (6, 2, "*"), (9, 3, "*"), (1, 0, "o"), (8, 3, "o")}
    assert (rows[0].split()[0], rows[-1].split()[0]) == ("9.000", "0.000")


@pytest.mark.parametrize("step_count", [1, 61, 5000])
def test_constant_loss_curve_fits_80_columns(step_count):
    lines = format_loss_curve([2.0] * step_count, {}).splitlines()
    assert lines[0].count("*") == min(step_count, 60)
    assert max(map(len, lines)) <= 80
