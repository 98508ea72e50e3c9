"""The examples of each training objective improve a real model on held-out data."""

import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.reference


@pytest.mark.parametrize(("name", "min_gain"), [("dpo", 30), ("grpo", 0.3), ("contrastive", 20)])
def test_example_improves_held_out_metric(name, min_gain, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    before, after = re.search(r"([\d.]+)%? before, ([\d.]+)%? after", capsys.readouterr().out).groups()
    assert float(after) - float(before) >= min_gain
