"""Pooling and patch convolution: ops on non-overlapping tiles of an image."""

import numpy as np

from ropewalk.errors import InputError
from ropewalk.tensor.core import Array, Operand, array
from ropewalk.tensor.linear_algebra import linear
from ropewalk.tensor.views import moveaxis

__all__ = ["avg_pool", "max_pool", "patch_conv"]


def _split_into_tiles(x: Array, axis: int, tile_size: int | tuple[int, ...]) -> Array:
    """Split the negative `axis` and the next one into [rows, tile_height, columns, tile_width]."""
    sizes = (tile_size, tile_size) if isinstance(tile_size, int | np.integer) else tuple(tile_size)
    start = x.ndim + axis
    if x.ndim < 3 or len(sizes) != 2 or any(size < 1 or x.shape[start + i] % size for i, size in enumerate(sizes)):
        raise InputError(f"Axes {axis} and {axis + 1} of shape {x.shape} do not divide into tiles of {tile_size}.")
    height, width = x.shape[start : start + 2]
    tile_height, tile_width = sizes
    tiled_sizes = (height // tile_height, tile_height, width // tile_width, tile_width)
    return x.reshape(*x.shape[:start], *tiled_sizes, *x.shape[start + 2 :])


def patch_conv(images: Operand, weight: Operand, bias: Operand | None = None) -> Array:
    """Convolve with a stride equal to the kernel size: [..., channels, height, width] to [..., rows, columns, outputs].

    `weight` is [outputs, channels, patch_height, patch_width]. Raises InputError if the shapes do not match.
    """
    images, weight = array(images), array(weight)
    if weight.ndim != 4 or images.shape[-3:-2] != weight.shape[1:2]:
        raise InputError(f"images of shape {images.shape} do not match a patch weight of shape {weight.shape}.")
    patches = moveaxis(_split_into_tiles(images, -2, weight.shape[2:]), (-4, -2), (-5, -4))
    patch_elements = weight.size // max(len(weight), 1)
    y = linear(patches.reshape(*patches.shape[:-3], patch_elements), weight.reshape(len(weight), patch_elements))
    return y if bias is None else y + bias


def avg_pool(x: Operand, size: int | tuple[int, int]) -> Array:
    """Return the mean of each tile of [..., height, width, channels]. `size` must divide the height and width."""
    return _split_into_tiles(array(x), -3, size).mean(axis=(-4, -2))


def max_pool(x: Operand, size: int | tuple[int, int]) -> Array:
    """Return the maximum of each tile of [..., height, width, channels]. `size` must divide the height and width."""
    return _split_into_tiles(array(x), -3, size).max(axis=(-4, -2))
