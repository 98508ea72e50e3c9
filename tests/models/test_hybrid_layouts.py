"""Qwen3.5, Qwen3-Next and Qwen4 in each layout that GGUF files have, and the settings that are refused."""

import gguf
import numpy as np
import pytest
from support.architectures import LOGIT_ROWS, TOKENS, get_cases

import ropewalk
from ropewalk import ModelFileError
from ropewalk.formats import StoredTensor
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.gguf_writer import OutputTensor, write_gguf
from ropewalk.formats.quant_types import F32, Q8_0
from ropewalk.formats.rearrangement import Rearrangement, concatenate_rows, rearrange_tensors
from ropewalk.models import open_checkpoint
from ropewalk.models.ngram_table import NgramHasher
from ropewalk.nn.lookup_table import IMAGE_TOKEN, NO_TOKEN
from ropewalk.tasks.describe import describe_model


class EditableFile:
    """The converted file of a case, with its metadata and float32 tensors open to changes."""

    def __init__(self, name, directory):
        self.case = get_cases()[name]
        self._directory = directory
        source = open_gguf(ropewalk.convert(self.case.write_hf_model(directory / "hf"), directory / "source.gguf"))
        self.prefix = f"{source.architecture}."
        self.metadata = {**source.metadata, **source.typed_numbers}
        self.tensors = {name: tensor.decode() for name, tensor in source.tensors.items()}

    def merge_rows(self, merged, *parts):
        for layer in range(3):
            if all(f"blk.{layer}.{part}.weight" in self.tensors for part in parts):
                rows = [self.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
                self.tensors[f"blk.{layer}.{merged}.weight"] = np.concatenate(rows)

    def append_mtp_block(self):
        self.metadata |= {self.prefix + "block_count": 4, self.prefix + "nextn_predict_layers": 1}
        for key in {self.prefix + "attention.recurrent_layers", self.prefix + "attention.compress_ratios"} & {
            *self.metadata
        }:
            self.metadata[key] = self.metadata[key][[0, 1, 2, 1]]
        self.tensors["blk.3.nextn.eh_proj.weight"] = np.ones((96, 192), np.float32)

    def use_ollama_keys(self):
        del self.metadata[self.prefix + "attention.recurrent_layers"]
        self.metadata[self.prefix + "attention.head_count_kv"] = np.uint32([0, 2, 0])
        self.tensors = {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in self.tensors.items()}

    def write_file(self, name="edited.gguf", tensors=None):
        tensors = {
            name: OutputTensor(F32, values.shape, [values]) for name, values in (tensors or self.tensors).items()
        }
        write_gguf(self._directory / name, self.metadata, tensors)
        return self._directory / name

    def assert_matches_transformers(self, path=None):
        with ropewalk.load(path or self.write_file(), exact=True, threads=1) as model:
            assert (
                abs(model.logits(TOKENS)[LOGIT_ROWS] - self.case.load_reference()["logits"]).max() < self.case.tolerance
            )


@pytest.mark.parametrize("name", ["qwen35", "qwen4_moe"])
def test_merged_layout_with_mtp_block_matches_transformers(name, tmp_path, caplog):
    file = EditableFile(name, tmp_path)
    file.merge_rows("attn_qkv_gate", "attn_qkv", "attn_gate")
    file.merge_rows("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    file.merge_rows("attn_qkv", "attn_q", "attn_k", "attn_v")
    for mixer in ("hc_attn", "hc_ffn"):
        file.merge_rows(f"{mixer}_down_inject", f"{mixer}_down", f"{mixer}_inject")
    file.append_mtp_block()
    file.assert_matches_transformers()

    converted = open_gguf(ropewalk.convert(file.write_file(), tmp_path / "converted.gguf"))
    assert "multi-token prediction block" in caplog.text
    source = open_gguf(tmp_path / "source.gguf")
    assert (converted.tensors.keys(), converted.metadata.keys()) == (source.tensors.keys(), source.metadata.keys())


def test_ollama_layout_matches_transformers(tmp_path):
    file = EditableFile("qwen35moe", tmp_path)
    file.use_ollama_keys()
    del file.metadata["qwen35moe.rope.dimension_sections"]
    file.metadata |= {"qwen35moe.rope.mrope_section": np.int32([3, 3, 2]), "qwen35moe.ssm.v_head_reordered": True}
    file.metadata["qwen35moe.feed_forward_length"] = 0
    file.tensors["mtp.fc.weight"] = np.ones((96, 192), np.float32)
    file.assert_matches_transformers()
    metadata = open_checkpoint(file.write_file()).metadata
    assert metadata["qwen35moe.rope.dimension_sections"].tolist() == [3, 3, 2, 0]
    assert metadata["qwen35moe.attention.head_count_kv"] == 2


def test_unsplit_qwen3next_projection_matches_transformers(tmp_path):
    file = EditableFile("qwen3next", tmp_path)
    file.use_ollama_keys()
    for layer in (0, 2):
        del file.tensors[f"blk.{layer}.attn_qkv.weight"], file.tensors[f"blk.{layer}.attn_gate.weight"]
        hf_name = f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
        file.tensors[f"blk.{layer}.ssm_in.weight"] = file.case.build_weights()[hf_name]
    file.assert_matches_transformers()


def test_ngram_table_loads_scaled_from_separate_file(tmp_path):
    file = EditableFile("qwen4_moe", tmp_path)
    table = file.tensors.pop("per_layer_token_embd.weight")
    path = file.write_file("no-ple-model.gguf")
    with pytest.raises(ModelFileError, match=r"beside the file as ple-model\.gguf"):
        ropewalk.load(path)
    file.write_file(
        "ple-model.gguf", {"per_layer_token_embd.weight": table / 4, "per_layer_token_embd.scale": np.float32([4])}
    )
    file.assert_matches_transformers(path)


def test_mtp_tensors_in_safetensors_are_skipped(tmp_path):
    case = get_cases()["qwen35"]
    case.write_hf_model(tmp_path, case.build_weights() | {"mtp.fc.weight": np.ones((96, 192), np.float32)})
    description = describe_model(tmp_path)
    assert description.parameter_count == sum(values.size for values in case.build_weights().values())
    assert description.compute_cache_bytes(0) == description.state_bytes > 2 * 6 * 16 * 16 * 4


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen35", {"linear_num_key_heads": 4}, "6 value heads cannot evenly share 4 key heads"),
        ("qwen35", {"linear_num_key_heads": 3}, "but the metadata implies 192 rows"),
        ("qwen35", {"linear_num_value_heads": 2**20}, "time_step_rank cannot be 1048576"),
        ("qwen35", {"layer_types": ["mamba"] * 3}, "layer_types"),
        ("qwen4_moe", {"indexer_compress_ratio": 3}, "blocks of 3 is not supported"),
        ("qwen4_moe", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ("qwen4_moe", {"ple_layer_ids": [1, 3]}, "must belong to one of the 3 layers"),
        ("qwen4_moe", {"heads_per_ngram": 1, "ple_embed_dim": 48}, "hash constants do not describe 2 heads"),
        ("qwen4_moe", {"output_gate_type": "relu"}, "output_gate_type"),
    ],
)
def test_inconsistent_config_is_refused(name, overrides, message, tmp_path):
    with pytest.raises(ModelFileError, match=message):
        describe_model(get_cases()[name].write_hf_model(tmp_path, **overrides))


def test_ngram_hash_restarts_at_eos_and_replaces_image_tokens():
    multipliers = [2**44 + 1, 2**43 + 3, 2**42 + 5]
    hasher = NgramHasher(
        np.int64(multipliers), np.int64([[0], [101]]), np.int64([[101], [103]]), 7, image_token_id=9, video_token_id=10
    )
    windows = [[3, 4, 5], [3, 7, 5], [7, 4, 5], [3, 4, 7], [NO_TOKEN, NO_TOKEN, 5], [3, IMAGE_TOKEN, IMAGE_TOKEN]]
    effective_windows = [[3, 4, 5], [7, 7, 5], [7, 4, 5], [3, 4, 7], [7, 7, 5], [3, 9, 9]]
    expected = []
    for oldest, previous, token in effective_windows:
        bigram_hash = token * multipliers[0] ^ previous * multipliers[1]
        expected.append([bigram_hash % 101, 101 + (bigram_hash ^ oldest * multipliers[2]) % 103])
    assert hasher(np.int64(windows)).tolist() == expected


@pytest.mark.parametrize(("run_length", "expected_type"), [(32, Q8_0), (16, F32)])
def test_rearrangement_matches_numpy_for_any_row_range(run_length, expected_type):
    generator = np.random.default_rng(0)
    blocks = gguf.quantize(generator.standard_normal((20, 128), np.float32), gguf.GGMLQuantizationType.Q8_0)
    source = StoredTensor.from_bytes_factory(Q8_0, (20, 128), blocks.view)
    joined = concatenate_rows([source.slice_rows(*rows) for rows in ((0, 3), (3, 4), (4, 20))])
    rows = generator.permutation(np.arange(20).reshape(5, 4)).ravel()
    columns = generator.permutation(np.arange(128).reshape(-1, run_length)).ravel()
    rearrangements = {"x": Rearrangement({"y": rows}, columns)}
    (result,) = rearrange_tensors({"blk.0.x.weight": joined}, rearrangements, ValueError).values()
    assert result.type is expected_type
    for start, stop in np.sort([generator.choice(22, 2, replace=False) for _ in range(30)]).clip(max=(19, 22)).tolist():
        np.testing.assert_array_equal(result.decode(start, stop), source.decode()[rows][start:stop, columns])
