"""RoPE against a reference that rotates one pair at a time."""

import math
from dataclasses import fields, replace
from typing import get_args

import numpy as np
import pytest
from support.arrays import assert_close, assert_gradients, compute_vjp, make_random_arrays

from ropewalk import tensor as T
from ropewalk.tensor.rotary import Mode

YARN = {"scaling": "yarn", "factor": 4.0, "original_context": 512}
CASES = {
    "full": {"dims": 80},
    "partial": {"dims": 22, "base": 1e6},
    "factors": {"dims": 80, "frequency_factors": tuple(np.linspace(1, 8, 40))},
    "linear": {"dims": 80, "scaling": "linear", "factor": 8.0},
    "unscaled": {"dims": 80, "scaling": "none", "factor": 8.0},
    "yarn": {"dims": 80, **YARN},
    "yarn-tuned": {"dims": 22, **YARN, "beta_fast": 8, "beta_slow": 2, "extrapolation": 0.5, "attention_factor": 1.1},
    "yarn-without-ramp": {"dims": 22, **YARN, "extrapolation": 0.0},
}


SECTIONS = {"normal": (), "neox": (), "mrope": (2, 4, 3, 1), "interleaved": (5, 3, 2), "vision": (6, 5)}
# With the mode and its sections, no field is left at its default.
NON_DEFAULT_FIELDS = CASES["yarn-tuned"] | {"base": 500.0, "frequency_factors": tuple(np.linspace(1, 3, 11))}
NON_DEFAULT_FIELDS |= {"xpos_base": 512.0, "xpos_down": True, "truncate": False}
POSITIONS = np.array([[0, 1, 7, 300, 41], [3, 0, 9, 20, 5], [8, 2, 2, 100, 0], [1, 6, 4, 0, 77]])


def get_axis_and_frequency_index(pair, rope):
    """Return the position axis of `pair`, and the index of its frequency."""
    if not rope.sections:
        return 0, pair
    i = pair % sum(rope.sections)
    if rope.mode == "interleaved":
        return next((axis for axis in (1, 2) if i % 3 == axis and i < 3 * rope.sections[axis]), 0), pair
    axis, index = [(axis, index) for axis, count in enumerate(rope.sections) for index in range(count)][i]
    return axis, 2 * index if rope.mode == "vision" else pair


def compute_frequency_and_magnitude(pair, frequency_index, rope):
    frequency = rope.base ** (-2 * frequency_index / rope.dims) / (rope.frequency_factors or {pair: 1})[pair]
    if rope.scaling != "yarn":
        return frequency / (rope.factor if rope.scaling == "linear" else 1), rope.attention_factor
    fast, slow = (
        rope.dims * math.log(rope.original_context / (2 * math.pi * beta), rope.base) / 2
        for beta in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    ramp = np.interp(frequency_index, [max(0, fast), min(rope.dims - 1, slow)], [rope.extrapolation, 0])
    yarn_factor = 1 + 0.1 * math.log(rope.factor) if rope.extrapolation else 1
    return frequency * (ramp + (1 - ramp) / rope.factor), rope.attention_factor * yarn_factor


def compute_reference_rope(x, positions, rope):
    expected = x.astype(np.float64)
    for pair in range(rope.dims // 2):
        a, b = (2 * pair, 2 * pair + 1) if rope.mode == "normal" else (pair, pair + rope.dims // 2)
        axis, frequency_index = get_axis_and_frequency_index(pair, rope)
        frequency, magnitude = compute_frequency_and_magnitude(pair, frequency_index, rope)
        p = np.atleast_2d(positions)[axis, :, None].astype(float)
        d = x.shape[-1]
        if rope.xpos_base:
            magnitude *= ((2 * pair + 0.4 * d) / (1.4 * d)) ** ((-p if rope.xpos_down else p) / rope.xpos_base)
        rotated = (expected[..., a] + 1j * expected[..., b]) * magnitude * np.exp(1j * frequency * p)
        expected[..., a] = rotated.real
        expected[..., b] = rotated.imag
    return expected


def make_non_default_case(mode):
    return POSITIONS if SECTIONS[mode] else POSITIONS[0], T.Rope(
        mode=mode, sections=SECTIONS[mode], **NON_DEFAULT_FIELDS
    )


@pytest.mark.parametrize("mode", ["normal", "neox"])
@pytest.mark.parametrize("case", CASES)
def test_rope_rotates_pairs_and_preserves_other_channels(case, mode, target):
    rope = T.Rope(mode=mode, **CASES[case])
    positions = np.array([0, 1, 7, 511, 100_000, 1_000_003], np.int32)
    x = np.random.default_rng(0).standard_normal((len(positions), 3, 80), np.float32)
    np.testing.assert_allclose(
        T.rope(x, positions, rope).numpy(), compute_reference_rope(x, positions, rope), atol=2e-6
    )


def test_non_default_case_covers_every_mode_and_field():
    assert tuple(SECTIONS) == get_args(Mode)
    positions, rope = make_non_default_case("mrope")
    (x,) = make_random_arrays((5, 2, 26))
    alternatives = {"mode": "interleaved", "sections": (4, 2, 3, 1), "dims": 24, "original_context": 64}
    for field in fields(T.Rope):
        assert getattr(rope, field.name) != field.default, field.name
        change = {field.name: alternatives.get(field.name, field.default)}
        changed = replace(rope, **change | ({"frequency_factors": (1,) * 12} if "dims" in change else {}))
        assert (
            abs(compute_reference_rope(x, positions, changed) - compute_reference_rope(x, positions, rope)).max() > 0.01
        ), field.name


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("mode", SECTIONS)
def test_rope_backward_is_adjoint_of_reference(mode, dtype):
    positions, rope = make_non_default_case(mode)
    x, dy = make_random_arrays((5, 2, 26), (5, 2, 26), dtype=dtype)
    y, (dx,) = compute_vjp(lambda x: T.rope(x, positions, rope), [x], dy)
    assert y.dtype == dtype
    assert_close(y, compute_reference_rope(x, positions, rope))
    rotated_bases = [compute_reference_rope(np.broadcast_to(basis, x.shape), positions, rope) for basis in np.eye(26)]
    assert_close(
        dx, np.stack([(rotated_basis * dy).sum(-1) for rotated_basis in rotated_bases], -1)
    )  # <R e, dy> = <e, dx> for each basis vector e


@pytest.mark.parametrize("mode", SECTIONS)
def test_rope_gradient_matches_finite_differences_for_strided_view(mode):
    assert_gradients(lambda x: T.rope(x.T, *make_non_default_case(mode)), make_random_arrays((26, 2, 5)))


def test_vision_mode_defaults_to_equal_row_and_column_sections():
    (x,) = make_random_arrays((5, 2, 16))
    halves = T.Rope(mode="vision", dims=16, sections=(4, 4))
    assert_close(T.rope(x, POSITIONS[:2], T.Rope(mode="vision")), compute_reference_rope(x, POSITIONS, halves))


@pytest.mark.parametrize("mode", ["mrope", "interleaved"])
def test_sectioned_modes_equal_neox_for_text_positions(mode):
    (x,) = make_random_arrays((5, 2, 20))
    rope = T.Rope(mode=mode, sections=(4, 3, 3))
    for positions in (POSITIONS[0], POSITIONS[[0, 0, 0]]):
        assert_close(T.rope(x, positions, rope), compute_reference_rope(x, POSITIONS, T.Rope(dims=20)))


@pytest.mark.parametrize(
    ("down", "expected"), [(False, [-0.6009, 2.7568, 1.9782, 2.0182]), (True, [-0.6038, 2.7703, 1.9816, 2.0216])]
)
def test_xpos_matches_ggml_test_vector(down, expected):
    y = T.rope(T.full((1, 1, 4), 2.0), [1], T.Rope(mode="normal", xpos_base=512, xpos_down=down))
    assert_close(y[0, 0], expected, 1e-4)


@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 0, 4), (1, 1, 2)])
def test_rope_supports_empty_and_minimal_shapes(shape):
    positions = np.arange(shape[0]) + 1
    rope = T.Rope(dims=2)
    assert_gradients(
        lambda x: T.rope(x, positions, rope),
        make_random_arrays(shape),
        lambda x: compute_reference_rope(x, positions, rope),
    )
