"""For each case in `support/architectures/`, llama.cpp runs our converted file, and we run its converter's."""

import os
import subprocess
import sys

import pytest
from support import llama_cpp_converter
from support.architectures import LOGIT_ROWS, TOKENS, get_cases
from support.comparisons import compute_mean_kl
from support.real_models import compute_logits

import ropewalk

pytestmark = pytest.mark.reference

CASES = get_cases().values()


@pytest.mark.parametrize("case", [case for case in CASES if case.runs_in_llama_cpp], ids=lambda case: case.name)
def test_llama_cpp_runs_converted_file(case, tmp_path):
    from llama_cpp import GGML_TYPE_F32, Llama

    directory = case.write_hf_model(tmp_path / "model", **case.llama_cpp_overrides)
    path = ropewalk.convert(directory, tmp_path / "model.gguf")
    expected = compute_logits(path, TOKENS)[LOGIT_ROWS] if case.llama_cpp_overrides else case.load_reference()["logits"]
    cache_types = {"type_k": GGML_TYPE_F32, "type_v": GGML_TYPE_F32}
    model = Llama(str(path), n_ctx=512, logits_all=True, n_threads=1, n_threads_batch=1, **cache_types)
    model.eval(TOKENS)
    assert compute_mean_kl(expected, model.scores[LOGIT_ROWS]) < case.max_llama_cpp_kl


@pytest.mark.skipif("ROPEWALK_TEST_LLAMA_CPP" not in os.environ, reason="needs a checkout of llama.cpp")
@pytest.mark.parametrize(
    ("case", "flags"),
    [pytest.param(case, flags, id=case.name + "".join(flags)) for case in CASES for flags in case.converter_flags],
)
def test_llama_cpp_converter_output_matches_transformers(case, flags, tmp_path):
    path = tmp_path / "model.gguf"
    arguments = [case.write_hf_model(tmp_path / "model"), "--outfile", path, "--outtype", "f32", *flags]
    subprocess.run([sys.executable, llama_cpp_converter.__file__, *arguments], check=True)
    with ropewalk.load(path, exact=True, threads=1) as model:
        assert abs(model.logits(TOKENS)[LOGIT_ROWS] - case.load_reference()["logits"]).max() < case.tolerance
