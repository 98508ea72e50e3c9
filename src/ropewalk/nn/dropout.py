"""A dropout layer. It has no training flag: it is active in a copy of the model that was given a seed."""

from collections.abc import Iterator
from itertools import count

from ropewalk import tensor as T
from ropewalk.nn.module import Module, flatten_module
from ropewalk.tensor.random_masks import hash_integers
from ropewalk.validation import validate_number


class Dropout(Module):
    """Applies `T.dropout` in `optim.Trainer`'s training steps and after `enable_dropout`. Otherwise it does nothing."""

    _seeds: Iterator[T.Array] | None = None

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = validate_number("rate", rate, "[0, 1)")

    def __call__(self, x: T.Array) -> T.Array:
        return x if self._seeds is None else T.dropout(x, self.rate, next(self._seeds))


def find_dropout_layers(module: Module) -> list[Dropout]:
    """Return the `Dropout` layers in `module`."""
    return [value for _, value, _ in flatten_module(module) if isinstance(value, Dropout)]


def enable_dropout[M: Module](module: M, seed: int | T.Array) -> M:
    """Return a copy of `module` in which each call of a `Dropout` layer draws a new mask from `seed`."""
    module = module.with_parameters({})
    first_seed = hash_integers(T.array(seed))
    seeds = (first_seed + index for index in count())
    for layer in find_dropout_layers(module):
        layer._seeds = seeds
    return module
