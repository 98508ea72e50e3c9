"""Quantization recipes, which conversion and loading share."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from support import tiny_models
from support.comparisons import assert_bitwise_equal
from support.stored_matrices import draw_normal, make_random_blocks

import ropewalk
from ropewalk.backends import open_backend
from ropewalk.formats import Checkpoint, StoredTensor
from ropewalk.formats.quant_recipes import RECIPES
from ropewalk.formats.quant_types import F32
from ropewalk.models import open_checkpoint
from ropewalk.models.weights import CheckpointWeights


def write_k_quant_model(path, down):
    """Write a model in which only the row length of `ffn_down` is a multiple of the K-quant block size."""
    tensors = {
        f"blk.{layer}.ffn_{projection}.weight": draw_normal(256, 96) / 10
        for layer in range(4)
        for projection in ("gate", "up")
    }
    tensors |= {f"blk.{layer}.ffn_down.weight": down for layer in range(4)}
    return tiny_models.write_gguf("gemma3", path, metadata={"gemma3.feed_forward_length": 256}, tensors=tensors)


def compute_logits(source, **options):
    with ropewalk.load(source, **options) as model:
        return model.logits(tiny_models.REFERENCE_TOKENS[:9])


def select_type_name(recipe, name, column_count, untied=False):
    metadata = {"general.architecture": "gemma3", "gemma3.block_count": 18}
    tensor = StoredTensor(F32, (8, column_count), None)
    model = Checkpoint("model", Path(), metadata, {"output.weight": tensor} if untied else {})
    return RECIPES[recipe].select_type(f"{name}.weight", tensor, model).name


def test_q4_k_m_matches_published_gemma_3_270m_types():
    for layer in range(18):
        is_sensitive = layer in (0, 1, 4, 7, 10, 13, 15, 16, 17)
        assert select_type_name("Q4_K_M", f"blk.{layer}.attn_v", 640) == ("Q8_0" if is_sensitive else "Q5_0")
        assert select_type_name("Q4_K_M", f"blk.{layer}.ffn_down", 2048) == ("Q6_K" if is_sensitive else "Q4_K")
        assert select_type_name("Q4_K_M", f"blk.{layer}.attn_output", 1024) == "Q4_K"
    assert select_type_name("Q4_K_M", "token_embd", 640) == "Q8_0"


def test_recipe_selects_types_for_untied_embedding_and_unaligned_rows():
    assert [select_type_name("Q5_K_M", name, 512, untied=True) for name in ("token_embd", "output")] == ["Q5_K", "Q6_K"]
    assert [select_type_name("Q5_K_M", "blk.2.ffn_up", column_count) for column_count in (256, 96, 100)] == [
        "Q5_K",
        "Q5_1",
        "F16",
    ]


@pytest.mark.parametrize(("quant", "types"), [("Q4_K_M", {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}), ("BF16", {"BF16"})])
def test_converted_file_matches_load_time_quantization(tmp_path, quant, types):
    source = write_k_quant_model(tmp_path / "in.gguf", draw_normal(96, 256) / 10)
    out = ropewalk.convert(source, tmp_path / "out.gguf", quant=quant)
    reader = gguf.GGUFReader(out)
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", *types}
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{quant}"]
    assert_bitwise_equal(compute_logits(out), compute_logits(source, quant=quant))


def test_widened_type_counts_loaded_size_and_converts_unchanged(tmp_path):
    blocks = make_random_blocks("TQ1_0", 96, 256)
    source = write_k_quant_model(tmp_path / "in.gguf", ("TQ1_0", blocks))
    stored_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(source).tensors)
    assert CheckpointWeights(open_checkpoint(source), open_backend()).nbytes == stored_bytes + 4 * 96 * (66 - 54)
    written = gguf.GGUFReader(ropewalk.convert(source, tmp_path / "out.gguf")).tensors
    assert all(np.array_equal(tensor.data, blocks) for tensor in written if "ffn_down" in tensor.name)


def test_load_names_tensor_that_cannot_be_quantized(tmp_path):
    source = write_k_quant_model(tmp_path / "in.gguf", np.full((96, 256), np.inf))
    with pytest.raises(ropewalk.Error, match=r"blk\.0\.ffn_down\.weight has values that are infinite"):
        ropewalk.load(source, quant="Q4_K_M")
