"""The causal convolution and the gated delta rule, token by token, with the state in registers.

A convolution's region of a slot is [history rows, logged rows][channel]. A head's delta rule matrix is
[value column][key channel]: its columns are independent, so a warp takes one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    Variable,
    clamp_index,
    emit_if,
    i32,
    i64,
    minimum,
    select,
)
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall, make_scratch, wrap_address
from ropewalk.backends.cuda.kernels.dense_attention import compute_dot, load_channels, store_channels
from ropewalk.backends.cuda.kernels.fused_rows import build_reduction_call
from ropewalk.backends.graph import Node
from ropewalk.backends.recurrent_state import (
    MAX_LOGGED_TOKENS,
    SequenceField,
    align_state_size,
    get_delta_record_size,
    get_delta_rule_state_size,
)
from ropewalk.integer_math import ceil_div

_CHECKPOINT_INTERVAL = 16  # tokens between the states that the gradient retains


class SequenceStep(NamedTuple):
    """A row of the sequence table, with every index clamped. See SequenceField."""

    first_token: Value
    commit_token: Value
    stop_token: Value
    state: Pointer
    is_new: Value
    replay_count: Value


class StateRegion(NamedTuple):
    """The kernel arguments that locate one op's region in every slot."""

    memory: Any
    slot_count: Any
    slot_stride: Any
    sequences: Any
    sequence_count: Any
    snapshot_slots: Any
    token_count: Any

    @staticmethod
    def from_node(node: Node) -> "StateRegion":
        slots, sequences, snapshot_slots = node.inputs[:3]
        pool = slots.data
        memory = wrap_address(pool.address + 4 * node.get_param("offset"), pool, "f4")
        return StateRegion(
            memory, pool.count, pool.float_count, sequences, sequences.shape[0], snapshot_slots, snapshot_slots.shape[0]
        )

    def get_address(self, slot: Value) -> Pointer:
        return self.memory + clamp_index(slot, self.slot_count.to(i64)) * self.slot_stride.to(i64)

    def load_sequence(self, index: Value) -> SequenceStep:
        row = self.sequences + index * len(SequenceField)
        first, commit, stop = (
            clamp_index(row[field], self.token_count.to(i64) + 1).to(i32)
            for field in (SequenceField.FIRST_TOKEN, SequenceField.COMMIT_TOKEN, SequenceField.STOP_TOKEN)
        )
        replay_count = row[SequenceField.REPLAY_COUNT]
        state = self.get_address(row[SequenceField.SLOT])
        return SequenceStep(
            first, commit, stop, state, replay_count < 0, clamp_index(replay_count, MAX_LOGGED_TOKENS + 1).to(i32)
        )


def build_convolution_calls(node: Node, context: CallContext) -> list[KernelCall]:
    _, sequences, _, source, weight = node.inputs
    kernel_size, channel_count = weight.shape
    arguments = {
        "region": StateRegion.from_node(node),
        "source": source,
        "weight": weight,
        "out": node,
        "channel_count": channel_count,
    }
    block_count = ceil_div(context.get_bound(sequences.shape[0]) * channel_count, ptx.BLOCK_THREADS)
    return [KernelCall(convolve_causal, block_count, (kernel_size, node.get_param("dilation")), arguments)]


def convolve_causal(
    block: Block,
    kernel_size: int,
    dilation: int,
    *,
    region: StateRegion,
    source: Pointer,
    weight: Pointer,
    out: Pointer,
    channel_count: Value,
) -> None:
    """Convolve one channel of one sequence in each thread."""
    history_length = (kernel_size - 1) * dilation
    thread = block.get_global_thread()

    def locate(matrix: Pointer, row: Value | int) -> Pointer:
        return matrix + (channel_count * row + thread % channel_count)

    def store_history(state: Pointer) -> None:
        for row, value in enumerate(history):
            locate(state, row).store(value.value)

    with emit_if(thread // channel_count < region.sequence_count):
        sequence = region.load_sequence(thread // channel_count)
        factors = [locate(weight, tap).load() for tap in range(kernel_size)]
        history = [
            Variable(select(sequence.is_new, 0, locate(sequence.state, sequence.replay_count + row).load()))
            for row in range(history_length)
        ]
        for token in ptx.emit_range(sequence.first_token, sequence.stop_token):
            window = [*(value.value for value in history), locate(source, token).load()]
            snapshot_slot = region.snapshot_slots[token]
            total = out.element(0)
            for factor, element in zip(factors, window[::dilation], strict=True):
                total = ptx.fma(element, factor, total)
            locate(out, token).store(total)
            for value, element in zip(history, window[1:], strict=True):
                value.value = element
            with emit_if(snapshot_slot >= 0):
                store_history(region.get_address(snapshot_slot))
            log_index = token - sequence.commit_token
            with emit_if(log_index.equals(-1)):
                store_history(sequence.state)
            with emit_if((log_index >= 0) & (log_index < MAX_LOGGED_TOKENS)):
                locate(sequence.state, log_index + history_length).store(window[-1])


class DeltaSpec(NamedTuple):
    key_size: int
    value_size: int
    key_head_count: int
    head_count: int
    grouped: bool

    @property
    def column_count(self) -> int:
        """Over all heads."""
        return self.head_count * self.value_size


class DeltaInputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    decay: Any
    beta: Any


class _Update(NamedTuple):
    """column = decay * column + correction * key, where correction = beta * error."""

    key: list[Value]
    decay: Value
    beta: Value
    error: Value


class _MatrixColumn:
    """The warp's column of one head's matrix. `index` counts over sequences, heads and columns."""

    def __init__(self, spec: DeltaSpec, inputs: DeltaInputs, index: Value) -> None:
        self._spec = spec
        self._inputs = inputs
        self.sequence_index = index // spec.column_count
        self.head = index // spec.value_size % spec.head_count
        self.column = index % spec.value_size
        group_size = spec.head_count // spec.key_head_count
        self._key_head = self.head // group_size if spec.grouped else self.head % spec.key_head_count
        self._elements = [Variable(inputs.v.element(0)) for _ in range(0, spec.key_size, ptx.WARP_THREADS)]

    @property
    def values(self) -> list[Value]:
        return [element.value for element in self._elements]

    @values.setter
    def values(self, values: Sequence[Value]) -> None:
        for element, value in zip(self._elements, values, strict=True):
            element.value = value

    def get_matrix(self, state: Pointer) -> Pointer:
        return state + self.head * get_delta_rule_state_size(1, self._spec.key_size, self._spec.value_size)

    def get_record(self, state: Pointer, log_index: Value) -> tuple[Pointer, Pointer]:
        """Return the addresses of a logged update's corrections, and of its key, which the decay follows."""
        padded_size = align_state_size(self._spec.value_size)
        log = self.get_matrix(state) + self._spec.key_size * padded_size
        record = log + log_index * get_delta_record_size(self._spec.key_size, self._spec.value_size)
        return record, record + padded_size

    def load_state(self, state: Pointer) -> None:
        self.values = load_channels(self.get_matrix(state), self.column, self._spec.key_size)

    def store_state(self, state: Pointer) -> None:
        store_channels(self.get_matrix(state), self.column, self._spec.key_size, self.values)

    def load_key_row(self, array: Pointer, token: Value) -> list[Value]:
        return load_channels(array, token * self._spec.key_head_count + self._key_head, self._spec.key_size)

    def get_value_index(self, token: Value) -> Value:
        return (token * self._spec.head_count + self.head).to(i64) * self._spec.value_size + self.column.to(i64)

    def apply_update(self, key: Sequence[Value], decay: Value, correction: Value) -> None:
        self.values = [
            ptx.fma(channel, correction, value * decay) for channel, value in zip(key, self.values, strict=True)
        ]

    def compute_update(self, token: Value) -> _Update:
        inputs = self._inputs
        key = self.load_key_row(inputs.k, token)
        decay, beta = (array[token * self._spec.head_count + self.head] for array in (inputs.decay, inputs.beta))
        value = inputs.v[self.get_value_index(token)]
        return _Update(key, decay, beta, ptx.fma(-decay, compute_dot(key, self.values), value))

    def advance(self, token: Value, out: Pointer | None = None) -> _Update:
        """Apply the token's update, and write its output to `out`."""
        query = self.load_key_row(self._inputs.q, token)
        update = self.compute_update(token)
        self.apply_update(update.key, update.decay, update.beta * update.error)
        if out:
            result = compute_dot(query, self.values)
            with emit_if(ptx.get_lane().equals(0)):
                out[self.get_value_index(token)] = result
        return update


def _get_spec_and_inputs(node: Node, first_operand: int) -> tuple[DeltaSpec, DeltaInputs]:
    inputs = DeltaInputs(*node.inputs[first_operand : first_operand + 5])
    spec = DeltaSpec(
        inputs.q.shape[2], inputs.v.shape[2], inputs.q.shape[1], inputs.v.shape[1], node.get_param("grouped")
    )
    return spec, inputs


def build_cached_delta_rule_calls(node: Node, context: CallContext) -> list[KernelCall]:
    """Replaying is a separate call, because all columns read the keys of the old log, which the other overwrites."""
    spec, inputs = _get_spec_and_inputs(node, 3)
    arguments = {"region": StateRegion.from_node(node), "inputs": inputs}
    block_count = ceil_div(context.get_bound(node.inputs[1].shape[0]) * spec.column_count, ptx.BLOCK_WARPS)
    return [
        KernelCall(replay_accepted_drafts, block_count, (spec,), arguments),
        KernelCall(
            apply_cached_delta_rule, block_count, (spec,), arguments | {"out": node}, follows_previous_call=True
        ),
    ]


def replay_accepted_drafts(block: Block, spec: DeltaSpec, *, region: StateRegion, inputs: DeltaInputs) -> None:
    column = _MatrixColumn(spec, inputs, block.get_global_warp())
    with emit_if(column.sequence_index < region.sequence_count):
        sequence = region.load_sequence(column.sequence_index)
        with emit_if(sequence.replay_count > 0):
            column.load_state(sequence.state)
            for log_index in ptx.emit_range(0, sequence.replay_count):
                corrections, key = column.get_record(sequence.state, log_index)
                column.apply_update(
                    load_channels(key, i32(0), spec.key_size), key[spec.key_size], corrections[column.column]
                )
            column.store_state(sequence.state)


def apply_cached_delta_rule(
    block: Block, spec: DeltaSpec, *, region: StateRegion, inputs: DeltaInputs, out: Pointer
) -> None:
    """Commit the new tokens, and log the new drafts."""
    column = _MatrixColumn(spec, inputs, block.get_global_warp())
    with emit_if(column.sequence_index < region.sequence_count):
        sequence = region.load_sequence(column.sequence_index)
        with emit_if(~sequence.is_new):
            column.load_state(sequence.state)
        for token in ptx.emit_range(sequence.first_token, sequence.commit_token):
            snapshot_slot = region.snapshot_slots[token]
            column.advance(token, out)
            with emit_if(snapshot_slot >= 0):
                column.store_state(region.get_address(snapshot_slot))
        column.store_state(sequence.state)
        for token in ptx.emit_range(sequence.commit_token, sequence.stop_token):
            update = column.advance(token, out)
            with emit_if(token - sequence.commit_token < MAX_LOGGED_TOKENS):
                corrections, key = column.get_record(sequence.state, token - sequence.commit_token)
                corrections[column.column] = update.beta * update.error
                with emit_if(column.column.equals(0)):
                    store_channels(key, i32(0), spec.key_size, update.key)
                    key[spec.key_size] = update.decay


def build_delta_rule_calls(node: Node, _: CallContext) -> list[KernelCall]:
    spec, inputs = _get_spec_and_inputs(node, 0)
    arguments = {"inputs": inputs, "out": node, "token_count": node.shape[0]}
    return [KernelCall(apply_delta_rule, ceil_div(spec.column_count, ptx.BLOCK_WARPS), (spec,), arguments)]


def apply_delta_rule(block: Block, spec: DeltaSpec, *, inputs: DeltaInputs, out: Pointer, token_count: Value) -> None:
    column = _MatrixColumn(spec, inputs, block.get_global_warp())
    with emit_if(column.sequence_index.equals(0)):
        for token in ptx.emit_range(0, token_count):
            column.advance(token, out)


def build_delta_rule_gradient_calls(node: Node, _: CallContext) -> list[KernelCall]:
    spec, inputs = _get_spec_and_inputs(node, 0)
    token_count, _heads, row_size = node.shape
    part_count = ceil_div(spec.value_size, ptx.BLOCK_WARPS)
    state_count = _CHECKPOINT_INTERVAL + ceil_div(token_count, _CHECKPOINT_INTERVAL)
    parts = make_scratch(token_count * spec.head_count * part_count * row_size, node.dtype)
    states = make_scratch(spec.head_count * part_count * ptx.BLOCK_WARPS * state_count * spec.key_size, node.dtype)
    arguments = {
        "inputs": inputs,
        "dy": node.inputs[-1],
        "states": states,
        "parts": parts,
        "sizes": (token_count, state_count),
    }
    shared_bytes = ptx.BLOCK_WARPS * row_size * node.dtype.itemsize
    return [
        KernelCall(differentiate_delta_rule, spec.head_count * part_count, (spec,), arguments, shared_bytes),
        replace(
            build_reduction_call("sum", parts, node, (token_count * spec.head_count, 1, part_count, row_size)),
            follows_previous_call=True,
        ),
    ]


def differentiate_delta_rule(
    block: Block,
    spec: DeltaSpec,
    *,
    inputs: DeltaInputs,
    dy: Pointer,
    states: Pointer,
    parts: Pointer,
    sizes: tuple[Value, Value],
) -> None:
    """Write `parts` [token][head][block of columns][dq, dk, dv, ddecay, dbeta].

    A first pass retains the state before every chunk of tokens. Then, from the last chunk to the first, the chunk's
    states are recomputed and its tokens are differentiated in reverse.
    """
    token_count, state_count = sizes
    key_size = spec.key_size
    row_size = 2 * key_size + spec.value_size + 2
    part_count = ceil_div(spec.value_size, ptx.BLOCK_WARPS)
    warp = ptx.get_warp()
    column_index = block.number % part_count * ptx.BLOCK_WARPS + warp
    is_valid = column_index < spec.value_size  # a surplus warp has dy = 0, and so contributes zeros
    column, gradient = (
        _MatrixColumn(
            spec, inputs, block.number // part_count * spec.value_size + ptx.clamp_below(column_index, spec.value_size)
        )
        for _ in range(2)
    )
    states += block.get_global_warp().to(i64) * (state_count * key_size).to(i64)
    shared = ptx.get_shared_memory(parts.element)
    row = shared + warp * row_size
    for index in ptx.emit_range(ptx.get_lane(), row_size, ptx.WARP_THREADS):
        row[index] = 0
    ptx.synchronize_block()

    def differentiate_token(token: Value) -> None:
        old_values = column.values
        update = column.advance(token)
        output_gradient = select(is_valid, dy[column.get_value_index(token)], 0)
        gradient.apply_update(column.load_key_row(inputs.q, token), parts.element(1), output_gradient)
        correction_gradient = compute_dot(update.key, gradient.values)
        value_gradient = correction_gradient * update.beta
        key_gradient = [
            ptx.fma(state_gradient, update.beta * update.error, old_value * value_gradient * -update.decay)
            for state_gradient, old_value in zip(gradient.values, old_values, strict=True)
        ]
        store_channels(row, i32(0), key_size, [value * output_gradient for value in column.values])
        store_channels(row, i32(1), key_size, key_gradient)
        gradient.apply_update(update.key, parts.element(1), -value_gradient)
        decay_gradient = compute_dot(gradient.values, old_values)
        gradient.values = [value * update.decay for value in gradient.values]
        with emit_if(ptx.get_lane().equals(0)):
            row[2 * key_size + column.column] = value_gradient
            row[row_size - 2] = decay_gradient
            row[row_size - 1] = correction_gradient * update.error
        ptx.synchronize_block()
        part = parts + (token * (spec.head_count * part_count) + block.number).to(i64) * row_size
        for index in ptx.emit_range(ptx.get_thread_index(), row_size, ptx.BLOCK_THREADS):
            part[index] = sum((shared[index + other * row_size] for other in range(1, ptx.BLOCK_WARPS)), shared[index])
        ptx.synchronize_block()

    for token in ptx.emit_range(0, token_count):
        with emit_if((token % _CHECKPOINT_INTERVAL).equals(0)):
            store_channels(states, token // _CHECKPOINT_INTERVAL + _CHECKPOINT_INTERVAL, key_size, column.values)
        column.advance(token)
    chunk_count = state_count - _CHECKPOINT_INTERVAL
    for chunks_done in ptx.emit_range(0, chunk_count):
        first_token = (chunk_count - 1 - chunks_done) * _CHECKPOINT_INTERVAL
        length = minimum(token_count - first_token, _CHECKPOINT_INTERVAL)
        column.values = load_channels(states, state_count - 1 - chunks_done, key_size)
        for index in ptx.emit_range(0, length):
            store_channels(states, index, key_size, column.values)
            column.advance(first_token + index)
        for tokens_done in ptx.emit_range(0, length):
            column.values = load_channels(states, length - 1 - tokens_done, key_size)
            differentiate_token(first_token + length - 1 - tokens_done)
