"""The causal depthwise convolution over cached state. Its region of a slot is [history rows, logged rows][channel]."""

from ropewalk.backends.compiler.ir_builder import (
    Index,
    Pointer,
    Value,
    emit_if,
    emit_loop,
    emit_vector_loop,
    f32,
    minimum,
    select,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.state_slots import StateRegion
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.graph import Node
from ropewalk.backends.recurrent_state import MAX_LOGGED_TOKENS
from ropewalk.integer_math import ceil_div

_ITEM_CHANNELS = 1024  # 4 KiB of each row, so that the hardware prefetcher follows it
_LANES = 16


def build_convolution_call(node: Node) -> KernelCall:
    _, sequences, _, x, weight = node.inputs
    kernel_size, channel_count = weight.shape
    dilation = node.get_param("dilation")
    arguments = {
        "region": StateRegion.from_node(node),
        "x": x,
        "weight": weight,
        "out": node,
        "channel_count": channel_count,
    }
    return KernelCall(
        kernel=convolve_causal,
        grid=WorkGrid(sequences.shape[0], part_count=ceil_div(channel_count, _ITEM_CHANNELS)),
        constants=(kernel_size, dilation),
        arguments=arguments,
        scratch_bytes=4 * _ITEM_CHANNELS * ((kernel_size - 1) * dilation + 1),
    )


def convolve_causal(
    target: Target,
    item: WorkItem,
    kernel_size: int,
    dilation: int,
    *,
    region: StateRegion,
    x: Pointer,
    weight: Pointer,
    out: Pointer,
    channel_count: Value,
) -> None:
    """Convolve a range of channels of one sequence. The scratch memory is a ring buffer of the latest input rows."""
    history_length = (kernel_size - 1) * dilation
    sequence = region.load_sequence(item.start)
    first_channel = item.part_index * _ITEM_CHANNELS
    width = minimum(channel_count - first_channel, _ITEM_CHANNELS)

    def get_ring_row(token: Value, window_index: Index) -> Pointer:
        """Row 0 of the window of `token` is its oldest input, and row `history_length` is its own."""
        return item.scratch.cast(f32) + (token + window_index) % (history_length + 1) * _ITEM_CHANNELS

    def get_row(matrix: Pointer, row: Index) -> Pointer:
        return matrix + (row * channel_count + first_channel)

    def copy_row(source: Pointer, destination: Pointer) -> None:
        for channel, mask in emit_vector_loop(width, _LANES):
            (destination + channel).store((source + channel).load(_LANES, mask), mask)

    def store_history(next_token: Value, state: Pointer) -> None:
        for row in emit_loop(history_length):
            copy_row(get_ring_row(next_token, row), get_row(state, row))

    for row in emit_loop(history_length):
        source = get_row(sequence.state, sequence.replay_count + row)
        for channel, mask in emit_vector_loop(width, _LANES):
            values = select(sequence.is_new, 0, (source + channel).load(_LANES, mask))
            (get_ring_row(sequence.first_token, row) + channel).store(values)
    for token in emit_loop(sequence.first_token, sequence.stop_token):
        copy_row(get_row(x, token), get_ring_row(token, history_length))
        tap_rows = [get_ring_row(token, tap * dilation) for tap in range(kernel_size)]
        for channel, mask in emit_vector_loop(width, _LANES):
            total = (f32 * _LANES)(0)
            for tap, tap_row in enumerate(tap_rows):
                factors = (get_row(weight, tap) + channel).load(_LANES, mask)
                total = target.fma((tap_row + channel).load(_LANES, mask), factors, total)
            (get_row(out, token) + channel).store(total, mask)
        with emit_if(region.snapshot_slots[token] >= 0):
            store_history(token + 1, region.get_address(region.snapshot_slots[token]))
        with emit_if((token + 1).equals(sequence.commit_token)):
            store_history(token + 1, sequence.state)
        log_index = token - sequence.commit_token
        with emit_if((log_index >= 0) & (log_index < MAX_LOGGED_TOKENS)):
            copy_row(get_row(x, token), get_row(sequence.state, history_length + log_index))
