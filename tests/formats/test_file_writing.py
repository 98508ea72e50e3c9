import errno
import os
import stat

import gguf
import numpy as np
import pytest
from support import tiny_models

from ropewalk import InputError
from ropewalk.formats.atomic_write import write_atomically
from ropewalk.formats.gguf_writer import OutputTensor, write_gguf
from ropewalk.formats.output_file import check_writable
from ropewalk.formats.quant_types import F16, F32
from ropewalk.models import open_checkpoint


def test_atomic_write_creates_complete_file_with_default_permissions(tmp_path):
    (tmp_path / "reference").touch()
    with write_atomically(tmp_path / "out") as temporary_path:
        temporary_path.write_text("new")
        assert not (tmp_path / "out").exists()
    assert sorted(os.listdir(tmp_path)) == ["out", "reference"] and (tmp_path / "out").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == stat.S_IMODE((tmp_path / "reference").stat().st_mode)


@pytest.mark.parametrize(
    ("failure", "expected_error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), InputError, "out: No space"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_atomic_write_failure_leaves_only_old_file(tmp_path, failure, expected_error, message):
    (tmp_path / "out").write_text("old")
    with pytest.raises(expected_error, match=message), write_atomically(tmp_path / "out") as temporary_path:
        temporary_path.write_text("half")
        raise failure
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "old"


def test_check_writable_rejects_inputs_and_their_links(tmp_path):
    first_shard = tiny_models.write_gguf("llama", tmp_path / "split.gguf", split_max_tensors=20)
    second_shard = first_shard.with_name(first_shard.name.replace("00001-of", "00002-of"))
    directory = tiny_models.write_hf_model("llama", tmp_path / "model")
    (directory / "model.safetensors").rename(tmp_path / "blob")
    (directory / "model.safetensors").symlink_to(tmp_path / "blob")
    (tmp_path / "symlink").symlink_to(first_shard)
    (tmp_path / "hardlink").hardlink_to(second_shard)
    inputs = open_checkpoint(first_shard), directory
    for out in (first_shard, second_shard, "symlink", "hardlink", "blob", "model/config.json", "model/tokenizer.model"):
        with pytest.raises(InputError, match="overwrite the input"):
            check_writable(tmp_path / out, *inputs)
    (directory / "older.gguf").touch()
    for out in ("split.gguf", "model/older.gguf", "model/new.gguf"):
        check_writable(tmp_path / out, *inputs)


@pytest.mark.parametrize(
    ("out", "message"),
    [(".", "is a directory"), ("new/", "is a directory"), ("new/out", "new does not exist"), ("x" * 300, "too long")],
)
def test_check_writable_rejects_unwritable_path(tmp_path, out, message):
    with pytest.raises(InputError, match=message):
        check_writable(f"{tmp_path}/{out}")


def test_write_gguf_round_trips_through_gguf_package(tmp_path):
    values = {"a": 1, "b": 0.5, "c": True, "d": np.int64(-2), "e": "é", "f": ["x", ""], "g": np.array([3, 4], np.int16)}
    unaligned = np.arange(3, dtype=np.float16)
    rows = np.arange(10, dtype=np.float32).reshape(2, 5)
    tensors = {"unaligned": OutputTensor(F16, (3,), [unaligned]), "rows": OutputTensor(F32, (2, 5), iter(rows))}
    write_gguf(tmp_path / "out", values | {"general.alignment": 64}, tensors)
    reader = gguf.GGUFReader(tmp_path / "out")
    types = [" ".join(type.name for type in reader.fields[key].types) for key in values]
    assert types == ["UINT32", "FLOAT32", "BOOL", "INT64", "STRING", "ARRAY STRING", "ARRAY INT16"]
    assert [reader.fields[key].contents() for key in values] == [1, 0.5, True, -2, "é", ["x", ""], [3, 4]]
    assert [tensor.data.tolist() for tensor in reader.tensors] == [unaligned.tolist(), rows.tolist()]
