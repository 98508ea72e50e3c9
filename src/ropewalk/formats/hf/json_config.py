"""Validated access to the JSON configuration files of a transformers or PEFT directory."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import ModelFileError
from ropewalk.formats.file_reader import ModelFile

_MAX_INTEGER = 2**31 - 1  # of any count or token id


@dataclass(frozen=True)
class JsonConfig:
    """A JSON object. A null counts as absent, but unlike an absent key it overrides `with_defaults`.

    The typed getters raise ModelFileError for an invalid value, and for an absent key that has no default.
    """

    display_name: str  # of the file, for error messages
    values: Mapping[str, Any]

    @classmethod
    def from_file(cls, path: Path, model_name: str) -> Self:
        return cls(f"{model_name}/{path.name}", ModelFile(path).read_json_object())

    @classmethod
    def from_optional_file(cls, path: Path, model_name: str) -> Self:
        """Read `path`, or return an empty config if it does not exist."""
        return cls.from_file(path, model_name) if path.exists() else cls(model_name, {})

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def with_defaults(self, defaults: Mapping[str, Any]) -> JsonConfig:
        return JsonConfig(self.display_name, {**defaults, **self.values})

    def get_section(self, key: str) -> JsonConfig:
        """Return the object under `key`, which is empty if the key is absent."""
        values = self._get_validated(key, {}, "an object", lambda value: isinstance(value, dict))
        return JsonConfig(self.display_name, values)

    def get_integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        def is_valid(value: Any) -> bool:
            return type(value) is int and minimum <= value <= _MAX_INTEGER

        return self._get_validated(key, default, f"an integer of at least {minimum}", is_valid)

    def get_float(self, key: str, default: float | None = None, allow_zero: bool = False) -> float:
        """Return a finite positive number, or zero with `allow_zero`."""

        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and (1e-30 < value < 1e30 or (allow_zero and value == 0))

        return float(self._get_validated(key, default, "a positive number", is_valid))

    def get_integers(self, key: str, default: list[int]) -> NDArray[np.int32]:
        def is_valid(values: Any) -> bool:
            return isinstance(values, list) and all(type(item) is int and 0 <= item <= _MAX_INTEGER for item in values)

        return np.array(self._get_validated(key, default, "a list of non-negative integers", is_valid), np.int32)

    def get_floats(self, key: str) -> NDArray[np.float32]:
        def is_valid(values: Any) -> bool:
            return isinstance(values, list) and all(type(item) in (int, float) and abs(item) < 1e30 for item in values)

        return np.array(self._get_validated(key, None, "a list of numbers", is_valid), np.float32)

    def get_token_ids(self, key: str) -> list[int]:
        """Return the id or ids under `key`, without the -1 that some configs write for none."""
        value = self.get(key)
        if value is None:
            return []
        token_ids = value if isinstance(value, list) else [value]
        if not all(type(token_id) is int and token_id <= _MAX_INTEGER for token_id in token_ids):
            raise self.build_invalid_error(key, "a token id or a list of them")
        return [token_id for token_id in token_ids if token_id >= 0]

    def validate_value(self, key: str, expected: object) -> None:
        """Raise ModelFileError if `key` is present with a value other than `expected`."""
        if key in self and self.get(key) != expected:
            raise self.build_unsupported_error(key, f"This model requires {json.dumps(expected)}.")

    def build_invalid_error(self, key: str, expected: str) -> ModelFileError:
        return ModelFileError(f"{self._format_entry(key)}, but must be {expected}.")

    def build_unsupported_error(self, key: str, explanation: str) -> ModelFileError:
        return ModelFileError(f"{self._format_entry(key)}, which is not supported. {explanation}")

    def _get_validated(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        value = self.values[key] if key in self else default
        if not is_valid(value):
            raise self.build_invalid_error(key, expected)
        return value

    def _format_entry(self, key: str) -> str:
        text = json.dumps(self.get(key)) if key in self else "missing"
        return f"{self.display_name}: {key} is {text if len(text) <= 60 else text[:57] + '...'}"
