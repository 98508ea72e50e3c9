"""Rotary position embedding (RoPE): one op and one parameter object, for the forward and the backward pass."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, Literal, cast, get_args

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.graph import FusionClass
from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.errors import InputError
from ropewalk.tensor.arithmetic import cos, exp, sin
from ropewalk.tensor.core import FLOAT16, FLOAT_DTYPES, Array, Op, Operand, array, promote_operands

__all__ = ["Rope", "rope"]

# Not `type` statements, for which `get_args` returns ().
Mode = Literal["normal", "neox", "mrope", "interleaved", "vision"]
Scaling = Literal["none", "linear", "yarn"]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """RoPE parameters. Pair i of the first `dims` channels rotates by position * frequency i; the rest pass through.

    In normal mode, pair i is channels (2i, 2i + 1); in the other modes, (i, i + dims / 2). `sections` gives the number
    of pairs for each position axis: in contiguous blocks (mrope), round-robin (interleaved), or in blocks whose
    frequencies each restart and decay twice as fast (vision, where the default is half for rows, half for columns).
    Raises InputError for invalid values.
    """

    mode: Mode = "neox"
    dims: int | None = None  # None is the head size
    base: float = 1e4
    sections: tuple[int, ...] = ()
    frequency_factors: tuple[float, ...] | None = None  # one divisor per pair
    scaling: Scaling = "none"
    factor: float = 1.0
    original_context: int = 0  # this, the betas and `extrapolation` are used only by YaRN
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    extrapolation: float = 1.0
    truncate: bool = True  # whether YaRN's ramp starts and ends at integer pair indices
    attention_factor: float = 1.0  # multiplies the magnitude, in addition to YaRN's own factor
    xpos_base: float = 0.0  # 0 disables xPos
    xpos_down: bool = False  # for keys, which get the reciprocal of the queries' decay

    def __post_init__(self) -> None:
        object.__setattr__(self, "sections", tuple(map(int, self.sections)))
        if self.frequency_factors is not None:
            object.__setattr__(self, "frequency_factors", tuple(map(float, self.frequency_factors)))
        if self.mode not in get_args(Mode) or self.scaling not in get_args(Scaling):
            raise InputError(
                f"RoPE mode {self.mode!r} with scaling {self.scaling!r} is not supported. "
                f"The modes are {', '.join(get_args(Mode))}; the scalings are {', '.join(get_args(Scaling))}."
            )
        must_be_positive = {"base": self.base - 1, "factor": self.factor, "attention_factor": self.attention_factor}
        must_be_positive |= {"xpos_base": self.xpos_base or 1, "extrapolation": self.extrapolation or 1}
        if self.scaling == "yarn":
            must_be_positive |= {name: getattr(self, name) for name in ("original_context", "beta_fast", "beta_slow")}
        for name, value in must_be_positive.items():
            if not 0 < value < math.inf:
                raise InputError(f"RoPE's {name} cannot be {getattr(self, name)}.")
        has_valid_sections = sum(self.sections) > 0 and min(self.sections) >= 0 and self.mode not in ("normal", "neox")
        if not has_valid_sections and (self.sections or self.mode in ("mrope", "interleaved")):
            raise InputError(f"RoPE mode {self.mode!r} cannot have the sections {self.sections}.")
        if self.dims is None:
            return
        if not isinstance(self.dims, int) or self.dims <= 0 or self.dims % 2:
            raise InputError(f"RoPE needs a positive even number of channels, not dims={self.dims}.")
        factors = self.frequency_factors
        if factors is not None and (len(factors) != self.dims // 2 or not all(factor > 0 for factor in factors)):
            raise InputError(f"RoPE needs {self.dims // 2} positive frequency factors for dims={self.dims}.")

    @property
    def magnitude(self) -> float:
        """The factor by which rotated channels are scaled."""
        has_yarn_factor = self.scaling == "yarn" and self.extrapolation != 0 and self.factor > 1
        return self.attention_factor * (1 + 0.1 * math.log(self.factor) if has_yarn_factor else 1)

    @property
    def _pair_indices(self) -> NDArray[np.int64]:
        assert self.dims
        return np.arange(self.dims // 2)

    def get_pair_axes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each pair's position axis, and its index within its section."""
        pairs = self._pair_indices
        halves = ((len(pairs) + 1) // 2,) * 2
        sections = np.array(self.sections or (halves if self.mode == "vision" else (len(pairs),)))
        indices = pairs % sections.sum()
        if self.mode == "interleaved":  # pairs beyond their axis's section use axis 0, as in transformers
            axes = indices % 3
            return np.where(indices < 3 * np.append(sections, (0, 0))[axes], axes, 0), indices
        section_ends = sections.cumsum()
        axes = section_ends.searchsorted(indices, "right")
        return axes, indices - (section_ends - sections)[axes]

    def compute_frequencies(self) -> NDArray[np.float64]:
        """Return each pair's rotation in radians per position, after scaling."""
        pairs = self._pair_indices
        frequency_indices = 2 * self.get_pair_axes()[1] if self.mode == "vision" else pairs
        unscaled = self.base ** (-frequency_indices / len(pairs)) / np.array(self.frequency_factors or 1.0)
        if self.scaling != "yarn":
            return unscaled / (self.factor if self.scaling == "linear" else 1)

        # Pairs with many rotations within the original context are extrapolated; slow pairs are interpolated.
        def find_frequency_index(rotation_count: float) -> float:
            return len(pairs) * math.log(self.original_context / (2 * math.pi * rotation_count)) / math.log(self.base)

        low, high = map(find_frequency_index, (self.beta_fast, self.beta_slow))
        low = max(0, math.floor(low) if self.truncate else low)
        high = min(2 * len(pairs) - 1, math.ceil(high) if self.truncate else high)
        ramp = np.clip((frequency_indices - low) / max(0.001, high - low), 0, 1)
        extrapolation_weights = self.extrapolation * (1 - ramp)
        return unscaled * (extrapolation_weights + (1 - extrapolation_weights) / self.factor)

    def compute_decay_rates(self, head_size: int) -> NDArray[np.float64]:
        """Return the logarithm of each pair's xPos decay per position."""
        rates = np.log((2 * self._pair_indices + 0.4 * head_size) / (1.4 * head_size)) / self.xpos_base
        return -rates if self.xpos_down else rates


def _build_rotary_table(*positions: Array, sine: bool, params: Rope, head_size: int, dtype: np.dtype) -> Array:
    """Return [token_count, 1, head_size]: each channel's cosine, or the signed sine that multiplies its partner."""

    def arrange_pairs(first: NDArray[np.float64], second: NDArray[np.float64], fill_value: float = 0) -> Array:
        channels = np.stack([first, second], axis=int(params.mode == "normal")).ravel()
        return array(np.concatenate([channels, np.full(head_size - len(channels), fill_value, np.float64)]))

    # In float32, an angle at position 100,000 would have an error of 0.004.
    coordinates = [axis.reshape(*axis.shape, 1, 1).astype(np.float64) for axis in positions]
    pair_axes = params.get_pair_axes()[0] if len(coordinates) > 1 else 0

    def multiply_by_position(rates: NDArray[np.float64], first_sign: int) -> Array:
        terms = []
        for axis, coordinate in enumerate(coordinates):
            axis_rates = rates * (pair_axes == axis)
            terms.append(coordinate * arrange_pairs(first_sign * axis_rates, axis_rates))
        return reduce(add, terms)

    frequencies = params.compute_frequencies()
    magnitudes = np.full(len(frequencies), params.magnitude, np.float64)
    angles = multiply_by_position(frequencies, -1)
    table = (sin if sine else cos)(angles) * arrange_pairs(magnitudes, magnitudes, fill_value=1)
    if params.xpos_base:
        table = table * exp(multiply_by_position(params.compute_decay_rates(head_size), 1))
    return table.astype(dtype)


# As an op, the table is deduplicated: it is computed once for all layers and for both passes.
_ROTARY_TABLE = Op("rotary_table", definition=_build_rotary_table)
_SWAP_PAIRS = Op("swap_pairs", FusionClass.ROWWISE)


def _rotate_pairs(x: Array, *positions: Array, params: Rope, backward: bool) -> Array:
    values = x.astype(np.float32) if x.dtype == FLOAT16 else x
    token_count, _, head_size = x.shape
    shape = (token_count, 1, head_size)
    dtype = values.dtype
    cosines, sines = (
        _ROTARY_TABLE.make_node(positions, shape, dtype, sine=sine, params=params, head_size=head_size, dtype=dtype)
        for sine in (False, True)
    )
    sine_terms = _SWAP_PAIRS(values, span=params.dims, adjacent=params.mode == "normal") * sines
    return (values * cosines - sine_terms if backward else values * cosines + sine_terms).astype(x.dtype)


_ROPE = Op("rope", definition=_rotate_pairs)


@_ROPE.register_gradient
def _differentiate_rope(
    dy: Array, y: Array, x: Array, *positions: Array, params: Rope, backward: bool
) -> tuple[Array | None, ...]:
    """Apply the transpose, not the inverse: the sine is negated, and all parameters are unchanged."""
    dx = _ROPE.make_node([dy, *positions], x.shape, x.dtype, params=params, backward=not backward)
    return dx, *[None] * len(positions)


def rope(x: Operand, positions: Operand | tuple[Array, ...], params: Rope) -> Array:
    """Rotate `x` [token_count, head_count, head_size]. Raises InputError if the shapes do not match `params`.

    `positions` is [token_count], or [axis_count, token_count] in a mode with sections. It may also be a tuple with
    one array per axis, which is required if the token count is symbolic.
    """
    is_tuple = isinstance(positions, tuple) and bool(positions) and isinstance(positions[0], Array)
    position_arrays = [array(values) for values in cast(Any, positions if is_tuple else [positions])]
    position_arrays = promote_operands("positions", position_arrays, [INDEX_DTYPE])
    is_multi_axis = is_tuple or position_arrays[0].ndim == 2
    axes = list(position_arrays[0]) if is_multi_axis and not is_tuple else position_arrays
    (x,) = promote_operands("rope", [array(x)], (*FLOAT_DTYPES, FLOAT16))
    if x.ndim != 3 or any(axis.shape != x.shape[:1] for axis in axes) or x.shape[2] < (params.dims or 0):
        raise InputError(
            f"rope needs x of [tokens, heads, {params.dims or 2} or more] and a position for each token, "
            f"not shapes {x.shape} and {position_arrays[0].shape}."
        )
    params = params if params.dims else replace(params, dims=x.shape[2])
    if is_multi_axis and (params.mode in ("normal", "neox") or len(axes) <= params.get_pair_axes()[0].max()):
        raise InputError(f"RoPE mode {params.mode!r} with sections {params.sections} cannot take {len(axes)} axes.")
    return _ROPE.make_node([x, *axes], x.shape, x.dtype, params=params, backward=False)
