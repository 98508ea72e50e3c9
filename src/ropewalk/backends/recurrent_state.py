"""The device-independent contract between the engine and the kernels that carry state from one token to the next.

A *slot* holds one sequence's state for all recurrent ops of a model, as float32. Each op owns a region of it: the
state itself, and a log of the updates by draft tokens. The next step replays the updates that were accepted.
"""

from enum import IntEnum

from ropewalk.integer_math import ceil_div

MAX_LOGGED_TOKENS = 7  # with the preceding token, a multiple of the register tile; the logs are a fifth of a slot
STATE_ALIGNMENT = 64  # floats: regions, and the rows of a delta rule state, are padded to a multiple of this


class SequenceField(IntEnum):
    """The columns of the int32 table that describes each sequence of a step."""

    FIRST_TOKEN = 0  # in the batch
    COMMIT_TOKEN = 1  # The tokens before this one update the state. Later ones are drafts, and are only logged.
    STOP_TOKEN = 2
    SLOT = 3
    REPLAY_COUNT = 4  # logged tokens to apply first; or -1 at the start of a sequence, where the state is zero


def align_state_size(float_count: int) -> int:
    """Return `float_count` rounded up to a multiple of STATE_ALIGNMENT."""
    return ceil_div(float_count, STATE_ALIGNMENT) * STATE_ALIGNMENT


def get_convolution_state_size(channel_count: int, kernel_size: int, dilation: int = 1) -> int:
    """Return the floats in a causal convolution's region: its most recent input rows, then the logged ones."""
    return ((kernel_size - 1) * dilation + MAX_LOGGED_TOKENS) * channel_count


def get_delta_record_size(key_size: int, value_size: int) -> int:
    """Return the floats in one logged delta rule update: the value correction, the key and the decay."""
    return align_state_size(value_size) + key_size + 1


def get_delta_rule_state_size(head_count: int, key_size: int, value_size: int) -> int:
    """Return the floats in a gated delta rule's region: for each value head, its matrix and then its log."""
    log_size = align_state_size(MAX_LOGGED_TOKENS * get_delta_record_size(key_size, value_size))
    return head_count * (key_size * align_state_size(value_size) + log_size)
