"""Reads scattered rows of a matrix that stays on disk while its model runs."""

import os
import sys
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ropewalk.concurrency import create_fork_safe_lock
from ropewalk.errors import ModelFileError
from ropewalk.formats.checkpoint import ByteArray, StoredTensor
from ropewalk.formats.file_reader import FileTensorReader

DISK_TABLE_NAME = "per_layer_token_embd.weight"  # the tensor that is only indexed, and so is never loaded


class RowReader:
    """Decodes rows of the matrix `tensor` on demand.

    If the matrix is a contiguous part of a file, that file is kept open, so deleting or replacing it does not affect a
    loaded model.
    """

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor = tensor
        self._row_bytes = tensor.type.get_row_bytes(tensor.shape[1])
        self._seek_lock = create_fork_safe_lock()
        self._source = tensor.read_range if isinstance(tensor.read_range, FileTensorReader) else None
        if self._source:
            with self._source.file.translate_os_errors():
                self._stream = self._source.file.path.open("rb", buffering=0)
            weakref.finalize(self, self._stream.close)

    def __call__(self, row_ids: NDArray[np.integer]) -> NDArray[np.float32]:
        """Return [len(row_ids), column_count]. Raise ModelFileError for an id out of range or a modified file."""
        row_count, column_count = self._tensor.shape
        unique_ids, inverse = np.unique(row_ids, return_inverse=True)
        if not len(unique_ids):
            return np.zeros((0, column_count), np.float32)
        if not 0 <= unique_ids[0] <= unique_ids[-1] < row_count:
            raise ModelFileError(f"Rows {unique_ids[0]} to {unique_ids[-1]} exceed a table of {row_count:,} rows.")
        with np.errstate(all="ignore"):  # the logits are checked for non-finite values
            return self._tensor.type.decode(self._read_encoded_rows(unique_ids.tolist()))[inverse]

    def _read_encoded_rows(self, row_ids: Sequence[int]) -> ByteArray:
        if not self._source:
            return np.concatenate([self._tensor.read(row_id, row_id + 1) for row_id in row_ids])
        file = self._source.file
        offsets = [self._source.location.offset + row_id * self._row_bytes for row_id in row_ids]
        with file.translate_os_errors():
            if sys.platform == "linux" and len(offsets) > 1:  # rows outside the page cache are then read in parallel
                for offset in offsets:
                    os.posix_fadvise(self._stream.fileno(), offset, self._row_bytes, os.POSIX_FADV_WILLNEED)
            data = b"".join(map(self._read_row_at, offsets))
            file.validate_unchanged(self._stream.fileno(), is_complete=len(data) == len(offsets) * self._row_bytes)
        return np.frombuffer(data, np.uint8).reshape(len(offsets), self._row_bytes)

    def _read_row_at(self, offset: int) -> bytes:
        if sys.platform != "win32":  # a forked child shares the stream's position
            return os.pread(self._stream.fileno(), self._row_bytes, offset)
        else:  # noqa: RET505
            with self._seek_lock:
                self._stream.seek(offset)
                return self._stream.read(self._row_bytes)
