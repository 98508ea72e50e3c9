"""Decodes llama.cpp's quantized blocks, and compares the two quantizers. Run with -s to see the figures."""

import os
from ctypes import c_int64
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.comparisons import compute_mean_kl
from support.real_models import SMOLLM, compute_llama_cpp_logits, compute_logits, load_llama_cpp
from support.stored_matrices import RARE_SCALE_OFFSETS

import ropewalk
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.formats import StoredTensor
from ropewalk.formats.quant_recipes import RECIPES
from ropewalk.formats.quant_types import TYPES
from ropewalk.models import open_checkpoint

pytestmark = pytest.mark.reference

PASSAGES = [path.read_text("utf-8") for path in sorted(Path(__file__).parents[2].glob("benchmarks/texts/*.txt"))]


@pytest.fixture(scope="module")
def f16_path(tmp_path_factory):
    return ropewalk.convert(SMOLLM, tmp_path_factory.mktemp("smollm") / "F16.gguf", quant="F16")


@pytest.fixture(scope="module")
def weights(f16_path):
    return open_checkpoint(f16_path).tensors["blk.3.ffn_down.weight"].decode()[:130]


@pytest.fixture(scope="module")
def reference_logits(f16_path):
    with ropewalk.load(f16_path, exact=True) as model:
        passages = [model.tokenize(text)[:400] for text in PASSAGES]
        return [(tokens, model.logits(tokens)) for tokens in passages]


def quantize_with_llama_cpp(type_name, weights, importance=None):
    """Return the blocks from the function that llama-quantize calls for each tensor."""
    from llama_cpp import llama_cpp as bindings

    quant_type = TYPES[type_name]
    blocks = np.zeros((len(weights), quant_type.get_row_bytes(weights.shape[1])), np.uint8)
    sizes = map(c_int64, (0, *weights.shape))
    importance_pointer = None if importance is None else importance.ctypes
    bindings._lib.ggml_quantize_chunk(quant_type.ggml_id, weights.ctypes, blocks.ctypes, *sizes, importance_pointer)
    return blocks


@pytest.mark.parametrize("type_name", RARE_SCALE_OFFSETS)
def test_llama_cpp_blocks_decode_exactly(type_name, weights):
    blocks = quantize_with_llama_cpp(type_name, weights, importance=(weights**2).mean(axis=0))
    tensor = StoredTensor.from_bytes_factory(TYPES[type_name], weights.shape, lambda: blocks)
    rows = T.lookup(
        T.wrap_storage(open_backend().store_matrix(tensor), weights.shape), T.array(range(130), np.int32)
    ).numpy()
    np.testing.assert_array_equal(rows, gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name]))
    assert (rows * weights).sum() > 0.2 * (weights**2).sum()


@pytest.mark.parametrize("type_name", ["Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q5_1"])
def test_quantization_error_is_below_llama_cpp(type_name, weights):
    ropewalk_error, llama_cpp_error = (
        ((gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name]) - weights) ** 2).mean()
        for blocks in (
            open_backend().encode_rows(TYPES[type_name], weights),
            quantize_with_llama_cpp(type_name, weights),
        )
    )
    print(f"\n{type_name}: {ropewalk_error / llama_cpp_error:.3f} of llama.cpp's squared error")
    assert ropewalk_error < llama_cpp_error


@pytest.mark.parametrize("quant", ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"])
def test_recipe_matches_llama_cpp_types_size_and_divergence(quant, f16_path, reference_logits, tmp_path):
    import llama_cpp as library

    ropewalk_path = ropewalk.convert(f16_path, tmp_path / "ropewalk.gguf", quant=quant)
    llama_cpp_path = tmp_path / "llama_cpp.gguf"
    parameters = library.llama_model_quantize_default_params()
    parameters.ftype = RECIPES[quant].file_type
    assert library.llama_model_quantize(os.fsencode(f16_path), os.fsencode(llama_cpp_path), parameters) == 0
    types = []
    divergences = []
    for path in (ropewalk_path, llama_cpp_path):
        types.append({name: tensor.type for name, tensor in open_checkpoint(path).tensors.items()})
        with ropewalk.load(path, exact=True) as model:
            divergences.append(
                np.mean([compute_mean_kl(logits, model.logits(tokens)) for tokens, logits in reference_logits])
            )
    print(f"\n{quant}: KL {divergences[0]:.5f}, and llama.cpp's {divergences[1]:.5f}")
    assert types[0] == types[1]
    assert ropewalk_path.stat().st_size <= llama_cpp_path.stat().st_size
    assert divergences[0] <= divergences[1]


@pytest.mark.parametrize("quant", ["F16", "Q8_0", "Q4_K_M"])
def test_llama_cpp_loads_conversion_with_same_token_ids(quant, reference_logits, tmp_path):
    out = ropewalk.convert(SMOLLM, tmp_path / "out.gguf", quant=quant)
    tokens, _ = reference_logits[0]
    llama_model = load_llama_cpp(out)
    for text, (ids, _) in zip(PASSAGES, reference_logits, strict=True):
        assert llama_model.tokenize(text.encode(), special=True)[:400] == ids
    assert compute_mean_kl(compute_logits(out, tokens[:64]), compute_llama_cpp_logits(llama_model, tokens[:64])) < 0.02
