"""The gated delta rule, token by token, over cached state or over a pack of sequences; and its gradient.

The columns of a head's matrix are independent, so it is stored as *tiles* [tile][key channel][column], and each tile
passes over all tokens while it stays in the L1 cache. A chunked form would depend on where a prompt is split.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Mask,
    Pointer,
    Value,
    Variable,
    emit_if,
    emit_loop,
    emit_vector_loop,
    make_lane_mask,
    minimum,
    select,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.state_slots import StateRegion
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.graph import Node
from ropewalk.backends.recurrent_state import (
    MAX_LOGGED_TOKENS,
    STATE_ALIGNMENT,
    align_state_size,
    get_delta_record_size,
    get_delta_rule_state_size,
)
from ropewalk.integer_math import ceil_div

_TILE_VECTORS = 4  # per row: with two sums per row, enough accumulators to saturate the FMA units
_DOT_LANES = 16  # the same on every target
_CHECKPOINT_INTERVAL = 16  # tokens between the states that the gradient retains; it recomputes the others


@dataclass(frozen=True)
class HeadConfig:
    """The compile-time parameters of the kernels."""

    key_size: int
    value_size: int
    grouped: bool


class HeadInputs(NamedTuple):
    """The kernel arguments for the operands of `apply_delta_rule`."""

    q: Any
    k: Any
    v: Any
    decay: Any
    beta: Any
    key_head_count: Any
    head_count: Any


def _get_config_and_inputs(node: Node, first_operand: int) -> tuple[HeadConfig, HeadInputs]:
    q, k, v, decay, beta = node.inputs[first_operand : first_operand + 5]
    config = HeadConfig(key_size=q.shape[2], value_size=v.shape[2], grouped=node.get_param("grouped"))
    return config, HeadInputs(q, k, v, decay, beta, key_head_count=q.shape[1], head_count=v.shape[1])


def _get_max_tile_bytes(node: Node, config: HeadConfig) -> int:
    return node.dtype.itemsize * config.key_size * STATE_ALIGNMENT


class _Update(NamedTuple):
    """S = decay * S + outer(key, correction), for the columns of one tile."""

    decay: Value
    key: Pointer
    correction: Value


class _HeadEmitter:
    """Emits the steps of the recurrence for value head `head`. A tile's row is one wide vector."""

    def __init__(self, target: Target, config: HeadConfig, inputs: HeadInputs, head: Value) -> None:
        self._target = target
        self._config = config
        self._inputs = inputs
        self._head = head
        group_size = inputs.head_count // inputs.key_head_count
        self._key_head = head // group_size if config.grouped else head % inputs.key_head_count
        self.width = min(_TILE_VECTORS * target.lanes, STATE_ALIGNMENT)
        self.zeros = (inputs.v.element * self.width)(0)
        self.tile_size = config.key_size * self.width
        self.tile_count = ceil_div(config.value_size, self.width)

    def get_head_index(self, token: Value) -> Value:
        return token * self._inputs.head_count + self._head

    def get_key_row(self, array: Pointer, token: Value) -> Pointer:
        """Return the row of q or k that this head reads."""
        return array + (token * self._inputs.key_head_count + self._key_head) * self._config.key_size

    def get_value_row(self, array: Pointer, token: Value) -> Pointer:
        return array + self.get_head_index(token) * self._config.value_size

    def load_columns(self, row: Pointer, tile_index: Value) -> Value:
        """Return the tile's columns of a row of `value_size` elements, with zeros beyond its end."""
        return (row + tile_index * self.width).load(self.width, self._make_column_mask(tile_index))

    def store_columns(self, row: Pointer, tile_index: Value, values: Value) -> None:
        (row + tile_index * self.width).store(values, self._make_column_mask(tile_index))

    def _make_column_mask(self, tile_index: Value) -> Mask | None:
        value_size = self._config.value_size
        return make_lane_mask(value_size - tile_index * self.width, self.width) if value_size % self.width else None

    def clear_tile(self, tile: Pointer) -> None:
        for offset in emit_loop(0, self.tile_size, self.width):
            (tile + offset).store(self.zeros)

    def copy_tile(self, source: Pointer, destination: Pointer) -> None:
        for offset in emit_loop(0, self.tile_size, self.width):
            (destination + offset).store((source + offset).load(self.width))

    def multiply_tile(self, tile: Pointer, *vectors: Pointer) -> list[Value]:
        """Return `vector @ tile` for each of `vectors`, in one pass over the tile."""
        totals = [Variable(self.zeros) for _ in vectors]
        for row in emit_loop(self._config.key_size):
            values = (tile + row * self.width).load(self.width)
            for vector, total in zip(vectors, totals, strict=True):
                total.value = self._target.fma(vector[row], values, total.value)
        return [total.value for total in totals]

    def update_tile(
        self, source: Pointer, destination: Pointer, update: _Update, next_tile: Pointer | None = None
    ) -> None:
        """Write `source` with `update` applied to `destination`, which may be the same. Prefetch `next_tile`."""
        for row in emit_loop(self._config.key_size):
            offset = row * self.width
            if next_tile:
                _prefetch_elements(next_tile + offset, self.width, level=2)
            decayed = (source + offset).load(self.width) * update.decay
            (destination + offset).store(self._target.fma(update.key[row], update.correction, decayed))

    def compute_error(self, token: Value, tile_index: Value, key_products: Value) -> Value:
        """Return the token's value minus what the decayed state predicts for its key."""
        values = self.load_columns(self.get_value_row(self._inputs.v, token), tile_index)
        return self._target.fma(-self._inputs.decay[self.get_head_index(token)], key_products, values)

    def build_update(self, token: Value, error: Value) -> _Update:
        index = self.get_head_index(token)
        key = self.get_key_row(self._inputs.k, token)
        return _Update(decay=self._inputs.decay[index], key=key, correction=error * self._inputs.beta[index])

    def emit_token(self, tile: Pointer, tile_index: Value, token: Value, out: Pointer) -> _Update:
        """Write the tile's columns of the token's output, and return the update that the caller must apply.

        q @ (decay * S + outer(k, correction)) is expanded, so that both products read the old state in one pass.
        """
        inputs = self._inputs
        key_size = self._config.key_size
        query, key = (self.get_key_row(array, token) for array in (inputs.q, inputs.k))
        for array in (inputs.q, inputs.k):  # rows are too far apart for the hardware prefetcher
            _prefetch_elements(self.get_key_row(array, token + 1), min(key_size, 256))
        for array in (inputs.v, out):
            _prefetch_elements(self.get_value_row(array, token + 1) + tile_index * self.width, self.width)
        similarity = Variable((query.element * _DOT_LANES)(0))
        for channel, mask in emit_vector_loop(key_size, _DOT_LANES):
            query_channels, key_channels = ((vector + channel).load(_DOT_LANES, mask) for vector in (query, key))
            similarity.value = self._target.fma(query_channels, key_channels, similarity.value)
        query_products, key_products = self.multiply_tile(tile, query, key)
        update = self.build_update(token, self.compute_error(token, tile_index, key_products))
        result = self._target.fma(similarity.value.sum(), update.correction, query_products * update.decay)
        self.store_columns(self.get_value_row(out, token), tile_index, result)
        return update


def _prefetch_elements(address: Pointer, element_count: int, level: int = 1) -> None:
    for offset in range(0, element_count, CACHE_LINE_BYTES * 8 // address.element.bits):
        (address + offset).prefetch(level)


def build_cached_delta_rule_call(node: Node) -> KernelCall:
    config, inputs = _get_config_and_inputs(node, first_operand=3)
    region = StateRegion.from_node(node)
    matrix_bytes = 4 * inputs.head_count * config.key_size * config.value_size
    return KernelCall(
        kernel=apply_cached_delta_rule,
        grid=WorkGrid(region.sequences.shape[0], part_count=inputs.head_count),
        constants=(config,),
        arguments={"region": region, "inputs": inputs, "out": node},
        scratch_bytes=_get_max_tile_bytes(node, config),
        cost=lambda sequence_count: (2 * sequence_count * matrix_bytes, 0),
    )


def apply_cached_delta_rule(
    target: Target, item: WorkItem, config: HeadConfig, *, region: StateRegion, inputs: HeadInputs, out: Pointer
) -> None:
    """Advance one value head of one sequence: replay the accepted drafts, commit the new tokens, log the new drafts."""
    emitter = _HeadEmitter(target, config, inputs, item.part_index)
    sequence = region.load_sequence(item.start)
    head_stride = get_delta_rule_state_size(1, config.key_size, config.value_size)
    padded_size = align_state_size(config.value_size)

    def get_tile(state: Pointer, tile_index: Value) -> Pointer:
        return state + (item.part_index * head_stride + tile_index * emitter.tile_size)

    def get_record(log_index: Value) -> Pointer:
        record_size = get_delta_record_size(config.key_size, config.value_size)
        log = sequence.state + (item.part_index * head_stride + config.key_size * padded_size)
        return log + log_index * record_size

    for tile_index in emit_loop(emitter.tile_count):
        tile = get_tile(sequence.state, tile_index)
        with emit_if(sequence.is_new):
            emitter.clear_tile(tile)
        for log_index in emit_loop(sequence.replay_count):
            record = get_record(log_index)
            correction = (record + tile_index * emitter.width).load(emitter.width)
            key = record + padded_size
            emitter.update_tile(tile, tile, _Update(decay=key[config.key_size], key=key, correction=correction))
        is_last_tile = (tile_index + 1).equals(emitter.tile_count)
        next_tile = tile + select(is_last_tile, head_stride - tile_index * emitter.tile_size, emitter.tile_size)
        for token in emit_loop(sequence.first_token, sequence.commit_token):
            emitter.update_tile(tile, tile, emitter.emit_token(tile, tile_index, token, out), next_tile)
            with emit_if(region.snapshot_slots[token] >= 0):
                emitter.copy_tile(tile, get_tile(region.get_address(region.snapshot_slots[token]), tile_index))

    # A separate loop, because all tiles replay the keys of the old log, which this one overwrites.
    has_drafts = sequence.commit_token < sequence.stop_token
    for tile_index in emit_loop(select(has_drafts, emitter.tile_count, 0)):
        tile = item.scratch.cast(out.element)
        emitter.copy_tile(get_tile(sequence.state, tile_index), tile)
        for token in emit_loop(sequence.commit_token, sequence.stop_token):
            update = emitter.emit_token(tile, tile_index, token, out)
            emitter.update_tile(tile, tile, update)
            with emit_if(token - sequence.commit_token < MAX_LOGGED_TOKENS):
                record = get_record(token - sequence.commit_token)
                (record + tile_index * emitter.width).store(update.correction)
                for channel, mask in emit_vector_loop(config.key_size, _DOT_LANES):
                    (record + padded_size + channel).store((update.key + channel).load(_DOT_LANES, mask), mask)
                record[padded_size + config.key_size] = update.decay


def build_delta_rule_call(node: Node) -> KernelCall:
    config, inputs = _get_config_and_inputs(node, first_operand=0)
    return KernelCall(
        kernel=apply_delta_rule,
        grid=WorkGrid(inputs.head_count),
        constants=(config,),
        arguments={"inputs": inputs, "out": node, "token_count": node.shape[0]},
        scratch_bytes=_get_max_tile_bytes(node, config),
    )


def apply_delta_rule(
    target: Target, item: WorkItem, config: HeadConfig, *, inputs: HeadInputs, out: Pointer, token_count: Value
) -> None:
    """Compute one value head over all tokens, from a zero state."""
    emitter = _HeadEmitter(target, config, inputs, item.start)
    tile = item.scratch.cast(out.element)
    for tile_index in emit_loop(emitter.tile_count):
        emitter.clear_tile(tile)
        for token in emit_loop(token_count):
            emitter.update_tile(tile, tile, emitter.emit_token(tile, tile_index, token, out))


def build_delta_rule_gradient_call(node: Node) -> KernelCall:
    config, inputs = _get_config_and_inputs(node, first_operand=0)
    tile_count = 2 + _CHECKPOINT_INTERVAL + ceil_div(node.shape[0], _CHECKPOINT_INTERVAL)
    error_bytes = node.dtype.itemsize * _CHECKPOINT_INTERVAL * STATE_ALIGNMENT
    return KernelCall(
        kernel=differentiate_delta_rule,
        grid=WorkGrid(inputs.head_count),
        constants=(config,),
        arguments={"inputs": inputs, "dy": node.inputs[-1], "out": node, "token_count": node.shape[0]},
        scratch_bytes=error_bytes + tile_count * _get_max_tile_bytes(node, config),
    )


def differentiate_delta_rule(
    target: Target,
    item: WorkItem,
    config: HeadConfig,
    *,
    inputs: HeadInputs,
    dy: Pointer,
    out: Pointer,
    token_count: Value,
) -> None:
    """Write one value head's rows of `out`, each [dq, dk, dv, ddecay, dbeta].

    A first pass retains the state before every chunk of tokens. Then, from the last chunk to the first, the chunk's
    states are recomputed and its tokens are differentiated in reverse.
    """
    emitter = _HeadEmitter(target, config, inputs, item.start)
    width = emitter.width
    key_size = config.key_size
    row_size = 2 * key_size + config.value_size + 2
    chunk_count = (token_count + _CHECKPOINT_INTERVAL - 1) // _CHECKPOINT_INTERVAL
    errors = item.scratch.cast(out.element)  # [token of the chunk][column]
    state_gradient = errors + _CHECKPOINT_INTERVAL * width
    states = state_gradient + emitter.tile_size  # before each token of the chunk, and after its last
    checkpoints = states + (_CHECKPOINT_INTERVAL + 1) * emitter.tile_size

    def advance_state(source: Pointer, destination: Pointer, tile_index: Value, token: Value) -> Value:
        (key_products,) = emitter.multiply_tile(source, emitter.get_key_row(inputs.k, token))
        error = emitter.compute_error(token, tile_index, key_products)
        emitter.update_tile(source, destination, emitter.build_update(token, error))
        return error

    def differentiate_token(old_state: Pointer, error: Value, tile_index: Value, token: Value) -> None:
        dq = out + emitter.get_head_index(token) * row_size
        dk = dq + key_size
        query = emitter.get_key_row(inputs.q, token)
        decay, key, correction = emitter.build_update(token, error)
        output_gradient = emitter.load_columns(emitter.get_value_row(dy, token), tile_index)
        correction_gradient = Variable(emitter.zeros)
        for row in emit_loop(key_size):
            address = state_gradient + row * width
            gradient = target.fma(query[row], output_gradient, address.load(width))
            address.store(gradient)
            correction_gradient.value = target.fma(key[row], gradient, correction_gradient.value)
            dq[row] += ((old_state + emitter.tile_size + row * width).load(width) * output_gradient).sum()
        value_gradient = correction_gradient.value * inputs.beta[emitter.get_head_index(token)]
        emitter.store_columns(dk + key_size, tile_index, value_gradient)
        product_gradient = value_gradient * -decay  # of k @ S, for the state before its decay
        decay_gradient = Variable(emitter.zeros)
        for row in emit_loop(key_size):
            address = state_gradient + row * width
            gradient = address.load(width)
            old_values = (old_state + row * width).load(width)
            dk[row] += target.fma(gradient, correction, old_values * product_gradient).sum()
            gradient = target.fma(-key[row], value_gradient, gradient)
            decay_gradient.value = target.fma(gradient, old_values, decay_gradient.value)
            address.store(gradient * decay)
        dq[row_size - 2] += decay_gradient.value.sum()
        dq[row_size - 1] += (correction_gradient.value * error).sum()

    for token in emit_loop(token_count):
        for column, mask in emit_vector_loop(row_size, width):
            (out + emitter.get_head_index(token) * row_size + column).store(emitter.zeros, mask)
    for tile_index in emit_loop(emitter.tile_count):
        emitter.clear_tile(states)
        for token in emit_loop(token_count):
            with emit_if((token % _CHECKPOINT_INTERVAL).equals(0)):
                emitter.copy_tile(states, checkpoints + token // _CHECKPOINT_INTERVAL * emitter.tile_size)
            advance_state(states, states, tile_index, token)
        emitter.clear_tile(state_gradient)
        for chunks_done in emit_loop(chunk_count):
            chunk_index = chunk_count - 1 - chunks_done
            first_token = chunk_index * _CHECKPOINT_INTERVAL
            chunk_length = minimum(token_count - first_token, _CHECKPOINT_INTERVAL)
            emitter.copy_tile(checkpoints + chunk_index * emitter.tile_size, states)
            for index in emit_loop(chunk_length):
                state = states + index * emitter.tile_size
                error = advance_state(state, state + emitter.tile_size, tile_index, first_token + index)
                (errors + index * width).store(error)
            for tokens_done in emit_loop(chunk_length):
                index = chunk_length - 1 - tokens_done
                error = (errors + index * width).load(width)
                differentiate_token(states + index * emitter.tile_size, error, tile_index, first_token + index)
