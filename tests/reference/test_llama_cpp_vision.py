"""For each case in `support/multimodal_cases.py`, llama.cpp runs our mmproj file, and we run its converter's."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
from support import llama_cpp_converter, tiny_vision
from support.multimodal_cases import CASES
from support.vision_runner import VisionRunner, compute_relative_error

import ropewalk

pytestmark = [pytest.mark.reference, pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))]


def encode_image(runner, max_tokens=None):
    """Return an image that needs no resizing, and its embeddings."""
    image = tiny_vision.make_image(*runner.process_image(tiny_vision.make_image(100, 70), max_tokens).size)
    processed = runner.process_image(image, max_tokens)
    assert processed.size == image.size
    return image, runner.encode_image(processed)


def encode_with_llama_cpp(model_path, mmproj_path, image, shape):
    from llama_cpp import Llama
    from llama_cpp import mtmd_cpp as mtmd

    model = Llama(str(model_path), n_threads=1)
    params = mtmd.mtmd_context_params_default()
    params.image_min_tokens = params.image_max_tokens = shape[0]
    params.n_threads = 1
    params.warmup = False
    context = mtmd.mtmd_init_from_file(os.fsencode(mmproj_path), model.model, params)
    assert context
    pixels = (ctypes.c_uint8 * (3 * image.width * image.height)).from_buffer_copy(image.tobytes())
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(*image.size, pixels))
    marker = mtmd.mtmd_default_marker()
    text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
    chunks = mtmd.mtmd_input_chunks_init()
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1) == 0
    chunk = mtmd.mtmd_input_chunks_get(chunks, 1)  # the first is the start marker
    assert mtmd.mtmd_input_chunk_get_n_tokens(chunk) == shape[0]
    assert mtmd.mtmd_encode_chunk(context, chunk) == 0
    return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy()


def test_llama_cpp_runs_converted_mmproj(case, tmp_path):
    directory = case.write_hf_model(tmp_path / "model")
    image, expected = encode_image(VisionRunner(directory))
    path = ropewalk.convert(directory, tmp_path / "model.gguf")
    actual = encode_with_llama_cpp(path, tmp_path / "mmproj-model.gguf", image, expected.shape)
    assert compute_relative_error(actual, expected) < 0.01


@pytest.mark.skipif("ROPEWALK_TEST_LLAMA_CPP" not in os.environ, reason="needs a checkout of llama.cpp")
def test_llama_cpp_converter_mmproj_matches_its_source(case, tmp_path):
    options = {}
    if case.config["model_type"] == "gemma4_unified":  # the converter requires this model's audio settings
        options["audio_config"] = {"audio_embed_dim": 8}
    directory = case.write_hf_model(tmp_path / "model", **options)
    path = tmp_path / "mmproj.gguf"
    arguments = [directory, "--mmproj", "--outfile", path, "--outtype", "f32"]
    subprocess.run([sys.executable, llama_cpp_converter.__file__, *arguments], check=True)
    runner = VisionRunner(directory)
    processed = runner.process_image(tiny_vision.IMAGES[0], max_tokens=30)
    actual = VisionRunner(directory, path).encode_image(processed)
    np.testing.assert_allclose(actual, runner.encode_image(processed), atol=1e-4)  # it takes the text model's epsilon
