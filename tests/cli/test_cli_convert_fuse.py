import os
import re

import pytest
from support.adapters import make_random_lora_pairs, write_peft
from support.cli import assert_fails, run_cli

from ropewalk.models import open_checkpoint


def test_convert_writes_requested_type(model_path, tmp_path):
    result = run_cli("convert", model_path, "--out", tmp_path / "out.gguf", "--quant", "F16")
    assert (result.returncode, result.stdout) == (0, "") and "out.gguf" in result.stderr
    assert open_checkpoint(tmp_path / "out.gguf").tensors["blk.0.ffn_up.weight"].type.name == "F16"


@pytest.mark.parametrize(("options", "expects_warning"), [([], False), (["--quant", "Q4_0"], True)])
def test_fuse_warns_when_quantization_erases_adapter(model_path, tmp_path, options, expects_warning):
    adapter = write_peft(tmp_path / "peft", make_random_lora_pairs("qwen3"))
    result = run_cli("fuse", model_path, adapter, "--out", tmp_path / "out.gguf", "--lora-scale", 0.05, *options)
    assert result.returncode == 0, result.stderr
    fused_kl, base_kl = (float(re.search(rf"{row} +(\S+)", result.stdout)[1]) for row in ("fused model", "base alone"))
    assert (fused_kl > base_kl) == ("warning" in result.stderr) == expects_warning


def test_convert_and_fuse_reject_invalid_arguments_before_writing(model_path, tmp_path):
    adapter = write_peft(tmp_path / "peft", make_random_lora_pairs("qwen3"))
    out = ["--out", tmp_path / "out.gguf"]
    assert_fails(run_cli("convert", model_path), 2, "--out")
    assert_fails(run_cli("convert", model_path, "--out", model_path), 1, "overwrite")
    assert_fails(run_cli("convert", model_path, *out, "--quant", "Q3_K_M"), 1, "Q3_K_M", "Q8_0")
    assert_fails(run_cli("fuse", model_path, adapter, *out, "--threads", 2000), 1, "threads")
    assert_fails(run_cli("fuse", adapter, model_path, *out), 1, "adapter, not a model")
    assert_fails(run_cli("fuse", model_path, adapter, *out, "--lora-scale", "nan"), 1, "lora_scale", "not nan")
    assert_fails(run_cli("fuse", model_path, adapter, "--out", adapter / "adapter_model.safetensors"), 1, "overwrite")
    assert os.listdir(tmp_path) == ["peft"]
