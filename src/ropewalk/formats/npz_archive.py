"""Serialized training state: a NumPy `.npz` archive of arrays plus a JSON header. Pickle is never used."""

import io
import json
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import Error
from ropewalk.formats.atomic_write import write_atomically

type Header = dict[str, Any]


def write_archive(path: Path, header: Header, arrays: Mapping[str, Any]) -> None:
    """Write `header` and `arrays` to `path` atomically. Raise InputError if `path` cannot be written."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, header=np.array(json.dumps(header).encode()), **arrays)


@contextmanager
def read_archive(
    path: Path, error_type: type[Error], advice: str = ""
) -> Iterator[tuple[Header, dict[str, NDArray[Any]]]]:
    """Yield the header and the arrays of the archive at `path`.

    Raise `error_type` if the file is unreadable or corrupt; in the second case `advice` ends the message. An exception
    from the `with` body that is not a ropewalk Error is also reported as corruption.
    """
    try:
        with zipfile.ZipFile(path) as archive, np.errstate(all="raise"):
            if sum(member.file_size for member in archive.filelist) > path.stat().st_size:
                raise ValueError("it unpacks to more than its own size")
            # Reading a member in full verifies its checksum before NumPy parses it.
            members = ((name, io.BytesIO(archive.read(name))) for name in archive.namelist())
            with warnings.catch_warnings(action="ignore"):  # Python's parser warns about some invalid .npy headers
                arrays = {name.removesuffix(".npy"): np.lib.format.read_array(data) for name, data in members}
            yield json.loads(arrays.pop("header").item()), arrays
    except Error:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise error_type(f"Training state cannot be read from {path}: {error.strerror}.") from error
    except Exception as error:  # the ZIP and .npy parsers raise about a dozen exception types
        raise error_type(f"{path} is damaged, or is not a checkpoint ({error}).{advice}") from error


def validate_count(value: Any) -> int:
    """Return `value`. Raise ValueError unless it is an int in [0, 2**63)."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is not a non-negative 64-bit integer")
    return value


def validate_finite(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values`. Raise ValueError if any element is infinite or NaN."""
    if not np.isfinite(values).all():
        raise ValueError("it has values that are infinite or NaN")
    return values
