"""The programs in examples/ do what they say."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from ropewalk import nn

ROOT = Path(__file__).parents[2]


def run_example(name, monkeypatch):
    nn.seed(0)
    monkeypatch.setattr(sys, "argv", [name])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_digits_example_classifies_held_out_data(monkeypatch, capsys):
    run_example("digits.py", monkeypatch)
    assert float(re.search(r"Held out: .*accuracy ([\d.]+)%", capsys.readouterr().out)[1]) > 95


def test_tiny_gemma_example_matches_cli_output(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    example = run_example("tiny_gemma.py", monkeypatch)
    output_text, command = re.search(r"It says: (.*)\nTry: (.*)", capsys.readouterr().out).groups()
    assert output_text == example["TEXT"][: example["CONTEXT"]]
    reply = subprocess.run([sys.executable, "-m", *shlex.split(command)], capture_output=True, text=True, check=True)
    assert (example["PROMPT"] + reply.stdout).startswith(output_text)
