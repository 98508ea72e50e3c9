"""The element types of stored tensors. A quantization type is a declaration of its bit layout.

Weight i of a block is `scale * (code[i] - zero_point) + minimum`, or `scale * table[code[i]]`. The decoder here, and a
back end's quantization, repacking, gather and matmul kernels, are all derived from these declarations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BitPlane:
    """`width` adjacent bits of every code. `locate_bits(i)` is their (byte offset, bit shift) in a block for code i."""

    width: int
    locate_bits: Callable[[int], tuple[int, int]]


@dataclass(frozen=True)
class Codes:
    """`count` small integers per block, each assembled from `planes`, least significant plane first."""

    count: int
    planes: tuple[BitPlane, ...]
    signed: bool = False  # two's complement bytes

    @property
    def bits(self) -> int:
        """The number of bits per code."""
        return sum(plane.width for plane in self.planes)

    def get_plane_shifts(self) -> list[tuple[BitPlane, int]]:
        """Return each plane with the index of its lowest bit in the assembled code."""
        return list(zip(self.planes, accumulate((plane.width for plane in self.planes), initial=0), strict=False))

    def split_plane(self, widths: tuple[int, ...]) -> Codes:
        """Return equivalent codes in which the only plane is split into planes of `widths` bits."""
        (plane,) = self.planes

        def build_subplane(width: int, shift: int) -> BitPlane:
            return BitPlane(width, lambda i: (plane.locate_bits(i)[0], plane.locate_bits(i)[1] + shift))

        planes = tuple(map(build_subplane, widths, accumulate(widths, initial=0)))
        return Codes(count=self.count, planes=planes, signed=self.signed)

    def decode(self, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the codes [block_count, count] of `blocks` [block_count, block_bytes]."""
        codes = np.zeros((len(blocks), self.count), np.uint8)
        for plane, shift in self.get_plane_shifts():
            byte_offsets, bit_shifts = np.array([plane.locate_bits(i) for i in range(self.count)]).T
            codes |= (blocks[:, byte_offsets] >> bit_shifts.astype(np.uint8) & (1 << plane.width) - 1) << shift
        return (codes.view(np.int8) if self.signed else codes).astype(np.float32)


@dataclass(frozen=True)
class Factor:
    """A scale or a minimum: `multiplier * half * (code - zero_point)`, with one code per group of weights.

    `half` is the float16 at byte `half_offset`. Either it or the codes may be absent. With `minifloat`, each code is an
    unsigned 8-bit float in that format, and its value is halved.
    """

    half_offset: int | None
    codes: Codes | None = None
    zero_point: float = 0
    multiplier: float = 1
    minifloat: Literal["E8M0", "E4M3"] | None = None

    @property
    def half_bytes(self) -> int:
        """The size of the float16, or 0 if there is none."""
        return 0 if self.half_offset is None else 2

    def decode(self, blocks: NDArray[np.uint8], block_size: int) -> NDArray[np.float32]:
        """Return the factors of `blocks` [block_count, block_bytes], broadcastable to [block_count, block_size]."""
        value = np.full((len(blocks), 1), self.multiplier, np.float32)
        if self.half_offset is not None:
            value *= np.ascontiguousarray(blocks[:, self.half_offset : self.half_offset + 2]).view("<f2")
        if self.codes:
            group_size = block_size // self.codes.count
            value = np.repeat(value * self._convert_codes(self.codes.decode(blocks)), group_size, axis=1)
        return value

    def _convert_codes(self, codes: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.minifloat == "E8M0":
            return _get_gguf_class("MXFP4").e8m0_to_fp32_half(codes.astype(np.uint32))
        if self.minifloat == "E4M3":
            return _get_gguf_class("NVFP4").ue4m3_to_fp32(codes.astype(np.uint8)).astype(np.float32)
        return codes - self.zero_point


@dataclass(frozen=True, eq=False)
class ElementType:
    """`block_size` weights stored in `block_bytes` bytes. Blocks never span rows, so rows decode independently."""

    name: str
    ggml_id: int = field(repr=False)
    block_size: int = field(repr=False)
    block_bytes: int = field(repr=False)

    def get_row_bytes(self, column_count: int) -> int:
        """Return the encoded size of `column_count` weights, which must be a multiple of `block_size`."""
        return column_count // self.block_size * self.block_bytes

    @property
    def loaded_type(self) -> ElementType:
        """The type that a matrix of this type has after loading."""
        return self

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the weights [..., column_count] encoded in `data` [..., row_bytes]."""
        raise NotImplementedError

    def is_finite(self, data: NDArray[np.uint8]) -> bool:
        """Return whether no weight encoded in `data` [..., row_bytes] is infinite or NaN."""
        return bool(np.isfinite(self.decode(data)).all())


class FloatType(ElementType):
    """An unquantized floating-point type."""

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        if self is BF16:  # the upper 16 bits of a float32
            return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        if self is F8_E4M3:
            return _E4M3_VALUES.take(data)
        return data.view(f"<f{self.block_bytes}").astype(np.float32)


def _build_e4m3_table() -> NDArray[np.float32]:
    """Read as a float16, the 4 exponent and 3 mantissa bits give a value that is 256 times too small."""
    codes = np.arange(256, dtype=np.uint16)
    values = (codes >> 7 << 15 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 0x7F == 0x7F, np.float32(np.nan), values)


_E4M3_VALUES = _build_e4m3_table()


@dataclass(frozen=True, eq=False)
class QuantType(ElementType):
    """A block quantization type with one code per weight."""

    codes: Codes = field(repr=False)
    scale: Factor = field(repr=False)
    minimum: Factor | None = field(default=None, repr=False)
    zero_point: int = field(default=0, repr=False)
    get_table: Callable[[], Sequence[int]] | None = field(default=None, repr=False)  # at most 16 int8 values

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        blocks = data.reshape(-1, self.block_bytes)
        codes = self.codes.decode(blocks)
        if self.get_table:
            levels = np.array(self.get_table(), np.float32)[codes.astype(np.uint8)]
        else:
            levels = codes - self.zero_point
        weights = self.scale.decode(blocks, self.block_size) * levels
        if self.minimum:
            weights += self.minimum.decode(blocks, self.block_size)
        return weights.reshape(*data.shape[:-1], -1)

    def is_finite(self, data: NDArray[np.uint8]) -> bool:
        if self.scale.half_offset is None:
            return super().is_finite(data)
        blocks = data.reshape(-1, self.block_bytes)
        offsets = [factor.half_offset for factor in (self.scale, self.minimum) if factor]
        halves = (blocks[:, offset : offset + 2].view("<f2") for offset in offsets if offset is not None)
        return all(np.isfinite(half).all() for half in halves)  # codes are integers, so only these can be non-finite


@dataclass(frozen=True, eq=False)
class CodebookType(ElementType):
    """A type in which one code encodes several weights.

    That is slow to decode, so loading converts it losslessly to `widened_type`.
    """

    widened_type: QuantType = field(repr=False)

    @property
    def loaded_type(self) -> QuantType:
        return self.widened_type

    def get_grid(self) -> NDArray[np.float32]:
        """Return the codebook of an IQ type, with shape [code_count, weights_per_code]."""
        gguf_class = _get_gguf_class(self.name)
        gguf_class.init_grid()
        return gguf_class.grid.reshape(gguf_class.grid_shape)

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        return _get_gguf_class(self.name).dequantize(data)


@dataclass(frozen=True, eq=False)
class TernaryType(CodebookType):
    """A byte is a fraction of 256 whose base-3 digits are codes. The block ends with its float16 scale.

    `runs` has (byte count, digits per byte) for each run of bytes. A byte's successive digits are one run apart.
    """

    runs: tuple[tuple[int, int], ...] = field(repr=False)

    def locate_digits(self) -> list[tuple[int, int]]:
        """Return each code's byte offset, and the power of 3 that shifts its digit to the front."""
        starts = accumulate((byte_count for byte_count, _ in self.runs), initial=0)
        return [
            (start + byte, 3**digit)
            for start, (byte_count, digit_count) in zip(starts, self.runs, strict=False)
            for digit in range(digit_count)
            for byte in range(byte_count)
        ]

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        blocks = data.reshape(-1, self.block_bytes)
        byte_offsets, powers = np.array(self.locate_digits(), np.uint16).T
        levels = ((blocks[:, byte_offsets] * powers & 0xFF) * 3 >> 8).astype(np.float32) - 1
        return (Factor(self.block_bytes - 2).decode(blocks, self.block_size) * levels).reshape(*data.shape[:-1], -1)


def _get_gguf_class(type_name: str) -> Any:
    """Return the gguf package's class for `type_name`, which holds its lookup tables."""
    import gguf.quants

    return getattr(gguf.quants, type_name)


def _make_table_getter(type_name: str) -> Callable[[], Sequence[int]]:
    return lambda: _get_gguf_class(type_name).kvalues


def _make_plane(width: int, offset: int, run_length: int) -> BitPlane:
    """Return a plane of `width` bits that starts at byte `offset`.

    The first `run_length` codes occupy the lowest bits of `run_length` consecutive bytes, the next `run_length` codes
    the bits above those, and so on. When the bytes are full, the pattern repeats in the following bytes.
    """
    codes_per_byte = 8 // width

    def locate_bits(index: int) -> tuple[int, int]:
        byte_offset = offset + index // (run_length * codes_per_byte) * run_length + index % run_length
        return byte_offset, index // run_length % codes_per_byte * width

    return BitPlane(width, locate_bits)


def _make_codes(count: int, *planes: BitPlane, signed: bool = False) -> Codes:
    return Codes(count, planes, signed)


# Q4_K and Q5_K store eight 6-bit scales and minimums in bytes 4..15. The first four of each are in the low 6 bits of
# bytes 4..7 and 8..11. The last four have their low nibbles in bytes 12..15 and their high bits above the first four.
_K_SCALE = Factor(
    half_offset=0,
    codes=_make_codes(
        8,
        BitPlane(4, lambda i: (4 + i, 0) if i < 4 else (8 + i, 0)),
        BitPlane(2, lambda i: (4 + i, 4) if i < 4 else (i, 6)),
    ),
)
_K_MINIMUM = Factor(
    half_offset=2,
    codes=_make_codes(
        8,
        BitPlane(4, lambda i: (8 + i, 0) if i < 4 else (8 + i, 4)),
        BitPlane(2, lambda i: (8 + i, 4) if i < 4 else (4 + i, 6)),
    ),
    multiplier=-1,
)
_Q6_K_SCALE = Factor(half_offset=208, codes=_make_codes(16, _make_plane(8, 192, 1), signed=True))
_Q2_K_SCALE = Factor(half_offset=80, codes=_make_codes(16, BitPlane(4, lambda i: (i, 0))))
_Q2_K_MINIMUM = Factor(half_offset=82, codes=_make_codes(16, BitPlane(4, lambda i: (i, 4))), multiplier=-1)
_Q3_K_SCALE = Factor(
    half_offset=108, codes=_make_codes(16, _make_plane(4, 96, 8), _make_plane(2, 104, 4)), zero_point=32
)
_IQ4_XS_SCALE = Factor(half_offset=0, codes=_make_codes(8, _make_plane(4, 4, 1), _make_plane(2, 2, 1)), zero_point=32)
_MXFP4_SCALE = Factor(half_offset=None, codes=_make_codes(1, _make_plane(8, 0, 1)), minifloat="E8M0")
_NVFP4_SCALE = Factor(half_offset=None, codes=_make_codes(4, _make_plane(8, 0, 1)), minifloat="E4M3")

_Q5_0_CODES = _make_codes(32, _make_plane(4, 6, 16), _make_plane(1, 2, 1))
_Q5_1_CODES = _make_codes(32, _make_plane(4, 8, 16), _make_plane(1, 4, 1))
_Q3_K_CODES = _make_codes(256, _make_plane(2, 32, 32), _make_plane(1, 0, 32))
_Q5_K_CODES = _make_codes(256, _make_plane(4, 48, 32), _make_plane(1, 16, 32))
_Q6_K_CODES = _make_codes(256, _make_plane(4, 0, 64), _make_plane(2, 128, 32))

_get_iq4_table = _make_table_getter("IQ4_NL")
_get_mxfp4_table = _make_table_getter("MXFP4")
_get_nvfp4_table = _make_table_getter("NVFP4")


def _make_grid_type(
    name: str, ggml_id: int, block_bytes: int, code_bits: int, group_count: int, multiplier: float
) -> CodebookType:
    """Return an IQ type that widens to `code_bits` bits per weight and `group_count` 4-bit scales per block.

    The top bit of a widened code is the sign, and the other bits index the magnitudes that occur in the grid. IQ1
    weights are -1, 0 or 1, plus or minus 1/8. Their table is in units of 1/8, and the top bit is that delta's sign.
    """

    def get_table() -> list[int]:
        levels = np.resize(_get_gguf_class(name).grid_map, 1 << code_bits - 1)
        halves = [8 * levels + 1, 8 * levels - 1] if name.startswith("IQ1") else [levels, -levels]
        return np.concatenate(halves).tolist()

    planes = (_make_plane(4, 0, 32),) if code_bits == 4 else (_make_plane(2, 0, 32), _make_plane(1, 64, 32))
    scales_offset = 32 * code_bits
    half_offset = scales_offset + group_count // 2
    scale_codes = _make_codes(group_count, _make_plane(4, scales_offset, 1))
    widened_type = QuantType(
        name=f"wide {name}",
        ggml_id=-1,
        block_size=256,
        block_bytes=half_offset + 2,
        codes=_make_codes(256, *planes),
        scale=Factor(half_offset, scale_codes, zero_point=-0.5, multiplier=multiplier),
        get_table=get_table,
    )
    return CodebookType(name, ggml_id, block_size=256, block_bytes=block_bytes, widened_type=widened_type)


F32 = FloatType("F32", 0, block_size=1, block_bytes=4)
F16 = FloatType("F16", 1, block_size=1, block_bytes=2)
BF16 = FloatType("BF16", 30, block_size=1, block_bytes=2)
F8_E4M3 = FloatType("F8_E4M3", 43, block_size=1, block_bytes=1)
# The float32 products of 8-bit weights and their scales. By default they are loaded and written as Q8_0.
DEQUANTIZED = FloatType("F8_E4M3 with scales", 0, block_size=1, block_bytes=4)
U8 = ElementType("U8", -1, block_size=1, block_bytes=1)  # packed codes or exponents in safetensors; never decoded
# The positional columns are name, ggml_id, block_size, block_bytes, codes, scale and minimum.
Q4_0 = QuantType("Q4_0", 2, 32, 18, _make_codes(32, _make_plane(4, 2, 16)), Factor(0), zero_point=8)
Q4_1 = QuantType("Q4_1", 3, 32, 20, _make_codes(32, _make_plane(4, 4, 16)), Factor(0), Factor(2))
Q5_0 = QuantType("Q5_0", 6, 32, 22, _Q5_0_CODES, Factor(0), zero_point=16)
Q5_1 = QuantType("Q5_1", 7, 32, 24, _Q5_1_CODES, Factor(0), Factor(2))
Q8_0 = QuantType("Q8_0", 8, 32, 34, _make_codes(32, _make_plane(8, 2, 1), signed=True), Factor(0))
Q4_K = QuantType("Q4_K", 12, 256, 144, _make_codes(256, _make_plane(4, 16, 32)), _K_SCALE, _K_MINIMUM)
Q5_K = QuantType("Q5_K", 13, 256, 176, _Q5_K_CODES, _K_SCALE, _K_MINIMUM)
Q6_K = QuantType("Q6_K", 14, 256, 210, _Q6_K_CODES, _Q6_K_SCALE, zero_point=32)
TQ2_0 = QuantType("TQ2_0", 35, 256, 66, _make_codes(256, _make_plane(2, 0, 32)), Factor(64), zero_point=1)
MXFP4 = QuantType("MXFP4", 39, 32, 17, _make_codes(32, _make_plane(4, 1, 16)), _MXFP4_SCALE, get_table=_get_mxfp4_table)
_WIDE_PTQ1_0 = QuantType("wide PTQ1_0", -1, 128, 34, _make_codes(128, _make_plane(2, 0, 32)), Factor(32), zero_point=1)
_OTHER_TYPES = (  # other modules reach these only through TYPES
    QuantType("Q2_K", 10, 256, 84, _make_codes(256, _make_plane(2, 16, 32)), _Q2_K_SCALE, _Q2_K_MINIMUM),
    QuantType("Q3_K", 11, 256, 110, _Q3_K_CODES, _Q3_K_SCALE, zero_point=4),
    QuantType("IQ4_NL", 20, 32, 18, _make_codes(32, _make_plane(4, 2, 16)), Factor(0), get_table=_get_iq4_table),
    QuantType("IQ4_XS", 23, 256, 136, _make_codes(256, _make_plane(4, 8, 16)), _IQ4_XS_SCALE, get_table=_get_iq4_table),
    MXFP4,
    QuantType("NVFP4", 40, 64, 36, _make_codes(64, _make_plane(4, 4, 8)), _NVFP4_SCALE, get_table=_get_nvfp4_table),
    TQ2_0,
    QuantType("Q1_0", 41, 128, 18, _make_codes(128, _make_plane(1, 2, 1)), Factor(0), get_table=lambda: (-1, 1)),
    QuantType("Q2_0", 42, 64, 18, _make_codes(64, _make_plane(2, 2, 1)), Factor(0), zero_point=1),
    TernaryType("TQ1_0", 34, 256, 54, widened_type=TQ2_0, runs=((32, 5), (16, 5), (4, 4))),
    TernaryType("PTQ1_0", 143, 128, 28, widened_type=_WIDE_PTQ1_0, runs=((16, 5), (8, 5), (2, 4))),
    _make_grid_type("IQ1_S", 19, block_bytes=50, code_bits=3, group_count=8, multiplier=1 / 4),
    _make_grid_type("IQ1_M", 29, block_bytes=56, code_bits=3, group_count=16, multiplier=1 / 4),
    _make_grid_type("IQ2_XXS", 16, block_bytes=66, code_bits=3, group_count=8, multiplier=1 / 4),
    _make_grid_type("IQ2_XS", 17, block_bytes=74, code_bits=3, group_count=16, multiplier=1 / 4),
    _make_grid_type("IQ2_S", 22, block_bytes=82, code_bits=3, group_count=16, multiplier=1 / 4),
    _make_grid_type("IQ3_XXS", 18, block_bytes=98, code_bits=4, group_count=8, multiplier=1 / 2),
    _make_grid_type("IQ3_S", 21, block_bytes=110, code_bits=4, group_count=8, multiplier=2),
)

TYPES: dict[str, ElementType] = {
    element_type.name: element_type
    for element_type in (F32, F16, BF16, F8_E4M3, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, *_OTHER_TYPES)
}
