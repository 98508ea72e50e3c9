"""Cached access to a module's parameters. Traversing the module costs as much as a small model's training step."""

from itertools import chain
from operator import is_
from typing import Any

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.nn.module import CONTAINER_TYPES, flatten_module, iterate_children


class ParameterBinding:
    """References to the containers that hold a module's parameters, valid until other code modifies the module."""

    def __init__(self, model: nn.Module) -> None:
        parameters = model.parameters()
        self.model = model
        self.names = tuple(parameters)
        self.arrays = list(parameters.values())
        self.signature = frozenset([(self.names, model.get_signature())])  # a frozenset caches its hash

        containers = _find_containers(model)
        locations = {
            f"{path}.{key}"[1:]: (container, key)
            for path, container in containers
            if not isinstance(container, tuple)
            for key, _ in iterate_children(container)
        }
        self._locations = [locations[name] for name in self.names] if locations.keys() >= parameters.keys() else None
        self._views = [container.values() if isinstance(container, dict) else container for _, container in containers]
        self._snapshot = list(chain(*self._views))

    def is_valid(self) -> bool:
        """Return whether every container still holds the objects that it held after the last write."""
        contents = list(chain(*self._views))
        return len(contents) == len(self._snapshot) and all(map(is_, contents, self._snapshot))

    def write_parameters(self, arrays: list[T.Array]) -> None:
        """Assign `arrays` to the module's parameters, in the order of `names`."""
        if self._locations is None:  # a parameter is in a tuple, which is immutable, or in a shared container
            self.model.update(dict(zip(self.names, arrays, strict=True)))
            return
        for (container, key), array in zip(self._locations, arrays, strict=True):
            container[key] = array
        self.arrays = arrays
        self._snapshot = list(chain(*self._views))


def _find_containers(model: nn.Module) -> list[tuple[str, Any]]:
    """Return the first path and the object of each dictionary, list, tuple and module `__dict__` in `model`."""
    containers: dict[int, tuple[str, Any]] = {}
    for path, value, _ in flatten_module(model):
        if isinstance(value, CONTAINER_TYPES):
            container = vars(value) if isinstance(value, nn.Module) else value
            containers.setdefault(id(container), (path, container))
    return list(containers.values())
