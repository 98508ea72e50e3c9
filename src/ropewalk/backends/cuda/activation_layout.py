"""The layouts of the bfloat16 activations that a matmul with stored weights reads.

A step is 128 columns. Member m of a quad multiplies its columns 32 m to 32 m + 31, which share their scales, so the
columns of a step are permuted. bfloat16 has the range of float32, so rows need no scale.
"""

from enum import Enum, auto

import numpy as np

from ropewalk.backends.compiler.ir_builder import Index, Pointer, Value, i64, u16
from ropewalk.backends.cuda import ptx
from ropewalk.integer_math import ceil_div

PACKED_DTYPE = np.dtype(np.uint16)
STEP_COLUMNS = 128
TOKEN_TILE = 8  # the width of one `mma`
_MAX_DIRECT_TOKENS = 32


def count_steps(column_count: int) -> int:
    return ceil_div(column_count, STEP_COLUMNS)


class ActivationLayout(Enum):
    DIRECT = auto()  # [token][step][4 loads][member][8 columns], read from global memory into registers
    STAGED = auto()  # [token tile][step][16 matrices][token][member][2 columns], copied to shared memory

    @staticmethod
    def from_token_bound(token_bound: int) -> "ActivationLayout":
        return ActivationLayout.DIRECT if token_bound <= _MAX_DIRECT_TOKENS else ActivationLayout.STAGED

    def store_value(self, packed: Pointer, token: Value, column: Value, padded_width: Index, value: Value) -> None:
        """Round the float32 `value` and store it as `column` of `token`."""
        step_start = column & -STEP_COLUMNS
        member = column // 32 % 4
        if self is ActivationLayout.DIRECT:
            first_token = token
            offset = step_start + column // 8 % 4 * 32 + member * 8 + column % 8
        else:
            first_token = token & -TOKEN_TILE
            offset = step_start * TOKEN_TILE + column // 2 % 16 * 64 + token % TOKEN_TILE * 8 + member * 2 + column % 2
        row_start = first_token.to(i64) * (padded_width.to(i64) if isinstance(padded_width, Value) else padded_width)
        (packed + row_start)[offset] = ptx.pack_halves(value, value, "bf16").to(u16)


def get_staged_column(position: Value) -> Value:
    """Return the column of a step that the staged layout stores at `position` among a token's 128."""
    return position // 2 % 4 * 32 + position // 8 * 2 + position % 2
