"""Data points with labels, their iteration order, and the size of the validation split."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ropewalk.errors import InputError
from ropewalk.validation import validate_integer


class Dataset:
    """Data points along the first axis, grouped in shards of `shard_size` points that a shuffle keeps contiguous.

    `data` and `labels` are never copied or modified, so they may be memory maps. Raises `InputError` if they are not
    numeric arrays of equal length, or if that length is not a multiple of `shard_size`.
    """

    def __init__(self, data: ArrayLike, labels: ArrayLike | None = None, shard_size: int = 1) -> None:
        self.data = _validate_array("data", data)
        self.labels = None if labels is None else _validate_array("labels", labels)
        if self.labels is not None and len(self.labels) != len(self.data):
            raise InputError(f"The dataset has {len(self.data)} points, but {len(self.labels)} labels.")
        self.shard_size = validate_integer("shard_size", shard_size)
        self.order = np.arange(len(self.data))
        self._get_shard_indices(len(self))  # validates the length

    def __len__(self) -> int:
        return len(self.order)

    def _get_shard_indices(self, count: int) -> NDArray[np.intp]:
        """Return the indices of the first `count` points, as [shard_count, shard_size]."""
        if validate_integer("count", count, 0, len(self)) % self.shard_size:
            raise InputError(f"The point count, {count}, is not a multiple of shard_size={self.shard_size}.")
        return self.order[:count].reshape(-1, self.shard_size)

    def shuffled(self, seed: int | Sequence[int] | np.random.Generator, count: int | None = None) -> Self:
        """Return a view of the same data in which the shards of the first `count` points (default: all) are permuted.

        Raises `InputError` if `count` is out of range or is not a multiple of `shard_size`.
        """
        shards = np.random.default_rng(seed).permutation(self._get_shard_indices(len(self) if count is None else count))
        result = copy.copy(self)
        result.order = np.concatenate([shards.ravel(), self.order[shards.size :]])
        return result

    def batch(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Return the data and the labels (or None) at positions `start` to `stop` of the current order."""
        indices = self.order[start:stop]
        return self.data[indices], None if self.labels is None else self.labels[indices]


def compute_validation_size(val_split: float, total_count: int, unit: str) -> int:
    """Return how many of `total_count` items to hold out: the fraction `val_split`, rounded up.

    Raises `InputError`, in which the items are called `unit`, if no training item would remain.
    """
    # The tolerance absorbs rounding error: 0.07 * 100 is slightly above 7 in floating point.
    validation_count = math.ceil(val_split * total_count * (1 - 1e-12))
    if validation_count >= total_count:
        raise InputError(f"Of {total_count} {unit}, val_split={val_split} leaves none to train on.")
    return validation_count


def _validate_array(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"The dataset's {name} cannot be converted to an array: {error}") from error
    if not array.ndim or array.dtype.kind not in "fiub":
        raise InputError(
            f"The dataset's {name} must be numbers of shape [point_count, ...], not {array.dtype}{list(array.shape)}."
        )
    return array
