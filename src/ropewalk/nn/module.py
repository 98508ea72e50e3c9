"""The `Module` base class, and the traversal that finds and replaces its parameters."""

import copy
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.formats.npz_archive import read_archive, write_archive
from ropewalk.tensor.core import format_type
from ropewalk.tensor.linear_algebra import STORED
from ropewalk.tensor.trees import IdentityKey
from ropewalk.validation import validate_integer, validate_path

_FORMAT_VERSION = 1  # of `Module.save`
_generator = np.random.default_rng(0)


def seed(number: int) -> None:
    """Seed the generator that initializes the weights of new layers. A process starts with seed 0.

    Raises `InputError` unless `number` is a non-negative integer.
    """
    global _generator
    _generator = np.random.default_rng(validate_integer("seed", number, minimum=0))


def get_generator() -> np.random.Generator:
    """Return the random number generator that initializes the weights of new layers."""
    return _generator


class Module:
    """A layer or model.

    Its parameters are the float arrays among its attributes, including those in nested modules, lists, tuples and
    dictionaries. A module that is referenced twice counts once, which is how weights are tied. Weights that a back end
    stores in its own layout are never parameters.
    """

    _frozen: frozenset[str] = frozenset()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no __call__.")

    def freeze(self, *names: str) -> Self:
        """Exclude the attributes in `names` (by default, all) from the parameters, and return this module.

        Raises `InputError` if a name is not an attribute.
        """
        if unknown_names := [name for name in names if name not in vars(self)]:
            raise InputError(f"{type(self).__name__} has no attribute {unknown_names[0]!r} to freeze.")
        self._frozen = self._frozen | {*(names or vars(self))}
        return self

    def unfreeze(self) -> Self:
        """Undo every `freeze` call on this module, and return it."""
        self._frozen = frozenset()
        return self

    def parameters(self) -> dict[str, T.Array]:
        """Return the parameters by dotted name, such as `blocks.0.weight`."""
        return {path[1:]: value for path, value, is_parameter in flatten_module(self) if is_parameter}

    def get_signature(self) -> Hashable:
        """Return a key for everything except the parameters. A compiled function is traced again when it changes."""
        entries: list[tuple[str, object]] = []
        for path, value, is_parameter in flatten_module(self):
            if is_parameter:
                continue
            if isinstance(value, CONTAINER_TYPES):
                entries.append((path, type(value)))
            elif isinstance(value, T.Array) or not isinstance(value, Hashable):
                entries.append((path, IdentityKey(value)))
            else:
                entries.append((path, value))
        return tuple(entries)

    def with_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """Return a copy with new values for the named `parameters`. Raises `InputError` as `update` does."""
        return _unflatten_module(self, self._validate_parameters(parameters), copy.copy)

    def update(self, parameters: Mapping[str, Any]) -> Self:
        """Assign new values to the named `parameters` in place, and return this module.

        Raises `InputError`, and assigns nothing, if a name is unknown or a value has another shape or dtype.
        """
        return _unflatten_module(self, self._validate_parameters(parameters), lambda module: module)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every array, frozen or not, as a NumPy `.npz` archive. Raises `InputError` if that fails."""
        arrays = T.evaluate(self._get_arrays())
        header = {"version": _FORMAT_VERSION, "names": list(arrays)}
        write_archive(
            validate_path("path", path), header, {str(i): array.data for i, array in enumerate(arrays.values())}
        )

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Assign the arrays that `save` wrote to `path`, and return this module.

        Raises `InputError`, and assigns nothing, if the file is damaged or its names, shapes or dtypes differ.
        """
        with read_archive(validate_path("path", path), InputError) as (header, stored):
            if header["version"] != _FORMAT_VERSION:
                raise InputError(f"{path} has format version {header['version']}, not {_FORMAT_VERSION}.")
            arrays = {name: T.array(stored[str(index)]) for index, name in enumerate(header["names"])}
        saved, current = ({name: format_type(x) for name, x in xs.items()} for xs in (arrays, self._get_arrays()))
        if name := next((name for name in current | saved if saved.get(name) != current.get(name)), None):
            raise InputError(
                f"{path} is from another model: {name} is {saved.get(name, 'absent')} there, "
                f"and {current.get(name, 'absent')} here."
            )
        return _unflatten_module(self, arrays, lambda module: module)

    def _get_arrays(self) -> dict[str, T.Array]:
        entries = flatten_module(self)
        return {path[1:]: value for path, value, _ in entries if isinstance(value, T.Array) and value.op is not STORED}

    def _validate_parameters(self, parameters: Mapping[str, Any]) -> dict[str, T.Array]:
        current_arrays = self.parameters()
        new_arrays = {name: T.array(value) for name, value in parameters.items()}
        for name, new in new_arrays.items():
            if name not in current_arrays:
                raise InputError(f"{type(self).__name__} has no parameter {name!r}.")
            current = current_arrays[name]
            if (new.shape, new.dtype) != (current.shape, current.dtype):
                raise InputError(
                    f"Parameter {name} is {current.dtype} of shape {current.shape}, "
                    f"not {new.dtype} of shape {new.shape}."
                )
        return new_arrays


CONTAINER_TYPES = (Module, dict, list, tuple)


def iterate_children(container: Any) -> Iterable[tuple[Any, Any]]:
    """Return the (attribute name, key or index, value) pairs of an instance of `CONTAINER_TYPES`."""
    if isinstance(container, Module):
        return vars(container).items()
    return container.items() if isinstance(container, dict) else enumerate(container)


def flatten_module(module: Module) -> list[tuple[str, Any, bool]]:
    """Return (path, value, is_parameter) for every container and leaf in `module`, in pre-order.

    The root's path is empty, and a parameter's path is its name after a leading dot. A shared module is listed once.
    """
    entries: list[tuple[str, Any, bool]] = []
    visited_ids: set[int] = set()

    def visit_node(path: str, value: Any, is_frozen: bool) -> None:
        if isinstance(value, T.Array):
            entries.append((path, value, not is_frozen and value.dtype.kind == "f" and value.op is not STORED))
        elif not isinstance(value, CONTAINER_TYPES):
            entries.append((path, value, False))
        elif not isinstance(value, Module) or id(value) not in visited_ids:
            visited_ids.add(id(value))
            entries.append((path, value, False))
            frozen_names = value._frozen if isinstance(value, Module) else ()
            for key, child in iterate_children(value):
                visit_node(f"{path}.{key}", child, is_frozen or key in frozen_names)

    visit_node("", module, False)
    return entries


def _unflatten_module[M: Module](module: M, arrays: Mapping[str, T.Array], get_target: Callable[[Module], Module]) -> M:
    """Rebuild `module` with `arrays` substituted by name. Each module's attributes are written to `get_target(it)`."""
    targets_by_id: dict[int, Module] = {}

    def rebuild_node(path: str, value: Any) -> Any:
        if isinstance(value, T.Array):
            return arrays.get(path[1:], value)
        if not isinstance(value, CONTAINER_TYPES) or id(value) in targets_by_id:
            return targets_by_id.get(id(value), value)
        if isinstance(value, Module):
            targets_by_id[id(value)] = get_target(value)
        children = {key: rebuild_node(f"{path}.{key}", child) for key, child in iterate_children(value)}
        if isinstance(value, Module):
            vars(targets_by_id[id(value)]).update(children)
            return targets_by_id[id(value)]
        if isinstance(value, dict):
            return children
        return type(value)(*children.values()) if hasattr(value, "_fields") else type(value)(children.values())

    return rebuild_node("", module)
