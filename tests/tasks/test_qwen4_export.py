"""A Qwen4 setting that llama.cpp has no key for."""

from support.architectures import get_cases

import ropewalk
from ropewalk.formats.gguf_reader import open_gguf


def test_silu_output_gate_is_converted_with_warning(tmp_path, caplog):
    source = get_cases()["qwen4_dense"].write_hf_model(tmp_path / "hf", output_gate_type="silu")
    converted = open_gguf(ropewalk.convert(source, tmp_path / "model.gguf"))
    assert converted.metadata["qwen4exp.ssm.silu_output_gate"] is True
    assert "llama.cpp assumes sigmoid" in caplog.text
