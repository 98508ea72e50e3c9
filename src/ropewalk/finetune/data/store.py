"""Holds the samples of a dataset in a temporary file, so that memory does not grow with their size."""

import hashlib
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import InputError
from ropewalk.finetune.data.example import Example, Sample

_MAX_MEMORY_BYTES = 32 << 20


class SampleStore:
    """An append-only list with statistics. The file is anonymous, and is in `directory` because /tmp is often RAM."""

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES, dir=str(directory) if directory else None)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._resident_samples: dict[int, Sample] = {}  # those with images or records, which may not be picklable
        self._digest = hashlib.sha256()
        self.starts_group = bytearray()  # for each sample, false if it repeats turns of the previous one
        self.record_indices = array("q")  # for each sample, among all records of the data
        self.record_count = 0
        self.image_hashes: list[bytes] = []
        self.target_count = 0
        self.max_token_id = 0

    def __len__(self) -> int:
        return len(self.starts_group)

    @property
    def digest(self) -> str:
        """Identifies the tokens and the loss masks. Checkpoints store it."""
        return self._digest.hexdigest()

    def append_sample(self, sample: Sample, starts_group: bool, record_index: int) -> None:
        fields = [(example.token_ids.tobytes(), example.loss_mask.tobytes()) for example in sample]
        for example, (token_bytes, mask_bytes) in zip(sample, fields, strict=True):
            self._digest.update(len(mask_bytes).to_bytes(8, "little") + token_bytes + mask_bytes)
            self.target_count += mask_bytes.count(1)
            self.max_token_id = max(self.max_token_id, int(example.token_ids.max()))
            if example.placeholders or example.rollout_prompt:
                self.image_hashes += (placeholder.image.content_hash for placeholder in example.placeholders)
                self._resident_samples[len(self)] = sample
            if example.rollout_prompt:
                self._digest.update(example.rollout_prompt.reference.encode())
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(fields)))
        except OSError as error:
            raise InputError(f"Cannot write the tokenized data in {self._directory}: {error.strerror}.") from error
        self.starts_group.append(starts_group)
        self.record_indices.append(record_index)

    def read_sample(self, index: int) -> Sample:
        """Return a sample. None may be appended afterwards."""
        if index in self._resident_samples:
            return self._resident_samples[index]
        self._file.seek(self._offsets[index])
        fields = pickle.loads(self._file.read(self._offsets[index + 1] - self._offsets[index]))
        return tuple(Example(np.frombuffer(tokens, np.int32), np.frombuffer(mask, np.bool_)) for tokens, mask in fields)


class SampleView(Sequence[Sample]):
    """The samples of `store` at `indices`, or all."""

    def __init__(self, store: SampleStore, indices: NDArray[np.integer] | None = None) -> None:
        self._store = store
        self._indices: Any = range(len(store)) if indices is None else indices

    def __len__(self) -> int:
        return len(self._indices)

    def list_record_indices(self) -> list[int]:
        return sorted({self._store.record_indices[index] for index in self._indices})

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        if isinstance(index, slice):
            return SampleView(self._store, self._indices[index])
        return self._store.read_sample(int(self._indices[index]))
