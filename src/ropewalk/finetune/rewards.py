"""The rewards of GRPO: a Python function, or one that is built in."""

import hashlib
import json
import math
import re
import runpy
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ropewalk.errors import InputError
from ropewalk.finetune.data.example import RolloutPrompt
from ropewalk.text.parsers.reasoning import THINK_TAG_PARSER
from ropewalk.validation import validate_path

type RewardFunction = Callable[[str, str, dict[str, Any]], float]  # (prompt, completion, record)

_FORMS = "exact, regex:PATTERN, json-schema:FILE, FILE.py:FUNCTION or a Python function"


class Reward(NamedTuple):
    name: str  # identifies it in a checkpoint
    score: Callable[[RolloutPrompt, str], float]
    needs_reference: bool = False
    path: Path | None = None  # the file that defines it


def resolve_reward(reward: str | RewardFunction | None) -> Reward:
    """Return the reward that the option `reward` names. Raises `InputError` if it is invalid or cannot be loaded."""
    if callable(reward):
        return _wrap_function(reward, getattr(reward, "__qualname__", type(reward).__name__))
    if not isinstance(reward, str):
        raise InputError(f"objective grpo needs reward (--reward): {_FORMS}; not {reward!r}.")
    kind, _, argument = reward.partition(":")
    if reward == "exact":
        return Reward(reward, lambda prompt, text: float(_get_answer(text) == _get_answer(prompt.reference)), True)
    if kind == "regex" and argument:
        try:
            pattern = re.compile(argument, re.DOTALL)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"reward has an invalid regular expression: {error}.") from None
        return Reward(reward, lambda _, text: float(pattern.fullmatch(_get_answer(text)) is not None))
    if kind == "json-schema" and argument:
        return _load_schema_reward(validate_path("reward", argument))
    filename, _, function_name = reward.rpartition(":")
    if not filename.endswith(".py"):
        raise InputError(f"reward must be {_FORMS}; not {reward!r}.")
    path = validate_path("reward", filename)
    try:
        function = runpy.run_path(str(path), run_name=path.stem).get(function_name)
    except Exception as error:  # the file is the user's program
        raise InputError(f"reward cannot be loaded from {path}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise InputError(f"reward names {function_name!r}, but {path} defines no such function.")
    return _wrap_function(function, function_name)._replace(path=path)


def _get_answer(completion: str) -> str:
    """Built-in rewards ignore the reasoning and surrounding whitespace."""
    return completion.rpartition(THINK_TAG_PARSER.end_marker)[2].strip()


def _wrap_function(function: RewardFunction, name: str) -> Reward:
    def score_completion(prompt: RolloutPrompt, completion: str) -> float:
        try:
            value = function(prompt.text, completion, dict(prompt.record))
        except Exception as error:
            raise InputError(
                f"The reward function {name} raised {type(error).__name__}: {error}. The completion was {completion!r}."
            ) from error
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise InputError(f"The reward function {name} must return a finite number, not {value!r}.")
        return float(value)

    return Reward(name, score_completion)


def _load_schema_reward(path: Path) -> Reward:
    import jsonschema
    import referencing.exceptions

    try:
        source = path.read_bytes()
        schema = json.loads(source)
        validator_type = jsonschema.validators.validator_for(schema if isinstance(schema, Mapping) else {})
        validator_type.check_schema(schema)
    except (OSError, ValueError, RecursionError, jsonschema.SchemaError) as error:
        raise InputError(f"reward cannot read a JSON schema from {path}: {getattr(error, 'message', error)}.") from None
    validator = validator_type(schema, registry=referencing.Registry())  # the default one downloads remote references

    def reject_constant(name: str) -> None:
        raise ValueError(name)

    def score_completion(_: RolloutPrompt, completion: str) -> float:
        try:
            return float(validator.is_valid(json.loads(_get_answer(completion), parse_constant=reject_constant)))
        except (ValueError, RecursionError):
            return 0.0
        except referencing.exceptions.Unresolvable as error:
            raise InputError(f"The schema in {path} has a reference that is not in the file: {error}.") from None

    return Reward(f"json-schema:{hashlib.sha256(source).hexdigest()}", score_completion, path=path)
