"""Lookup tables that stay on disk."""

import gguf
import numpy as np
import pytest
from support import tiny_models

from ropewalk import ModelFileError, nn
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.row_reader import RowReader

ROW_IDS = np.array([300, 0, 7, 300, 8])


def open_table(path, type_name="F32"):
    return open_gguf(tiny_models.write_gguf("llama", path, type_name)).tensors["token_embd.weight"]


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q4_0"])
def test_rows_match_reference_decoder(type_name, tmp_path):
    tensor = open_table(tmp_path / "model.gguf", type_name)
    expected = gguf.dequantize(tensor.read(), gguf.GGMLQuantizationType[type_name])
    np.testing.assert_array_equal(RowReader(tensor)(ROW_IDS), expected[ROW_IDS])
    np.testing.assert_array_equal(RowReader(tensor.slice_rows(2, 20))(np.array([5, 0])), expected[[7, 2]])


def test_out_of_range_row_raises(tmp_path):
    with pytest.raises(ModelFileError, match="exceed a table of 301 rows"):
        RowReader(open_table(tmp_path / "model.gguf"))(np.array([301]))


@pytest.mark.skipif("sys.platform == 'win32'", reason="an open file cannot be deleted")
def test_rows_are_readable_after_file_is_deleted(tmp_path):
    read_rows = RowReader(open_table(tmp_path / "model.gguf"))
    expected = read_rows(ROW_IDS)
    (tmp_path / "model.gguf").unlink()
    np.testing.assert_array_equal(read_rows(ROW_IDS), expected)


def test_truncated_file_raises(tmp_path):
    read_rows = RowReader(open_table(tmp_path / "model.gguf"))
    (tmp_path / "model.gguf").write_bytes(b"")
    with pytest.raises(ModelFileError, match="changed"):
        read_rows(ROW_IDS)


def test_token_windows_mark_sequence_starts_and_images():
    table = nn.LookupTable(np.float32, row_size=1, compute_row_ids=np.asarray, rows_per_token=3, history_length=2)
    expected = [[-1, -1, 5], [-1, 5, -2], [5, -2, 6], [-1, -1, 7]]
    assert table.read_packed(np.array([5, -99, 6, 7]), np.array([0, 1, 2, 0])).tolist() == expected
    assert table.read_chunks([([], [5]), ([5], [-99]), ([5, -99], [6]), ([], [7])]).tolist() == expected
    assert table.read_chunks([([-(2**62)], [-(2**62) - 1])]).tolist() == [[-1, -2, -3]]
