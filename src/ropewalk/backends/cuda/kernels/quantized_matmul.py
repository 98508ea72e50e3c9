"""The matmul with stored weights, on tensor cores, for every weight type but float32 and for every token count.

Weights are dequantized to bfloat16 in registers, and are the wide operand of `mma`. The steps of a row are divided
into segments that depend on the matrix alone, and the segments' float32 sums are added in order. With few tokens each
segment has its own warp; with many, a warp loops over them. Both give the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ropewalk.backends.compiler.fused_expression import ExpressionOperands
from ropewalk.backends.compiler.ir_builder import Pointer, Value, Variable, emit_if, f32, i32, i64, minimum, u8, u32
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.activation_layout import (
    PACKED_DTYPE,
    STEP_COLUMNS,
    TOKEN_TILE,
    ActivationLayout,
    count_steps,
    get_staged_column,
)
from ropewalk.backends.cuda.expression_codegen import Column, ElementEmitter, GpuExpression
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall
from ropewalk.backends.cuda.weight_layout import PANEL_ROWS, TILE_ROWS, WeightLayout
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

_TARGET_WARP_COUNT = 2048  # segments are added until a matrix has about this many warps' worth
_PIPELINE_DEPTH = 2  # steps in registers, with few tokens
_PREFETCH_STEPS = 8  # steps requested from the L2 cache in advance
_STAGE_COUNT = 3  # steps of activations in shared memory, with many tokens
_STEP_BYTES = 2 * STEP_COLUMNS * TOKEN_TILE  # of one token tile
_RESULT_PADDING = 4  # floats after each token's results in shared memory, which avoids bank conflicts
_EPILOGUE_UNROLL = 8


class MatmulSpec(NamedTuple):
    """The matrices of a call, which have one shape, and the part of the result that a block computes."""

    layouts: tuple[WeightLayout, ...]
    result_scales: tuple[float, ...]
    source_indices: tuple[int, ...]  # which activations each matrix multiplies
    step_count: int
    segment_count: int
    block_rows: int
    block_tokens: int

    @property
    def segment_steps(self) -> int:
        return ceil_div(self.step_count, self.segment_count)

    @property
    def result_stride(self) -> int:
        return self.block_rows + _RESULT_PADDING

    @property
    def result_floats(self) -> int:
        """The size of one matrix's results, or of one segment's, in shared memory."""
        return self.block_tokens * self.result_stride

    @property
    def direct_shared_bytes(self) -> int:
        return 4 * len(self.layouts) * self.segment_count * self.result_floats

    def tile_directly(self, token_count: int) -> "MatmulSpec":
        """Return a copy with the tile of `emit_segment_sums` for about `token_count` tokens."""
        is_wide = token_count > TOKEN_TILE and len(self.layouts) <= 2
        warp_tiles = 2 if is_wide and self.segment_count > 1 and len(self.layouts) == 1 else 1
        return self._replace(
            block_rows=PANEL_ROWS // self.segment_count * warp_tiles, block_tokens=TOKEN_TILE << is_wide
        )

    def describe_matrices(self, row_count: int) -> str:
        return f"{' '.join(layout.type.name for layout in self.layouts)} {row_count}x{self.step_count * STEP_COLUMNS}"

    def count_costs(self, row_count: int, token_count: int) -> tuple[int, int]:
        """Return the bytes of the weights, and the operations."""
        column_count = self.step_count * STEP_COLUMNS
        nbytes = sum(layout.count_bytes(row_count, column_count) for layout in self.layouts)
        return nbytes, 2 * len(self.layouts) * token_count * row_count * column_count

    @property
    def staged_shared_bytes(self) -> int:
        """The last matrix's results replace the stages."""
        stage_bytes = _STAGE_COUNT * self.block_tokens // TOKEN_TILE * _STEP_BYTES
        return 4 * self.result_floats * (len(self.layouts) - 1) + max(stage_bytes, 4 * self.result_floats)


class MatmulOperands(NamedTuple):
    weights: tuple[Pointer, ...]
    activations: tuple[Pointer, ...]
    token_count: Value
    token_block_count: Value
    epilogue: ExpressionOperands


def count_segments(row_count: int, step_count: int) -> int:
    limit = min(ptx.BLOCK_WARPS, step_count, max(1, 2 * _TARGET_WARP_COUNT * TILE_ROWS // (row_count + 1)))
    return 1 << limit.bit_length() - 1


def get_matmul_spec(matmuls: Sequence[Node], token_output_count: int) -> tuple[MatmulSpec, list[Node]]:
    """Return the spec with the largest staged tile, and the distinct activations."""
    sources = list(dict.fromkeys(node.inputs[0] for node in matmuls))
    step_count = count_steps(sources[0].shape[-1])
    spec = MatmulSpec(
        layouts=tuple(node.get_param("layout") for node in matmuls),
        result_scales=tuple(node.get_param("result_scale") for node in matmuls),
        source_indices=tuple(sources.index(node.inputs[0]) for node in matmuls),
        step_count=step_count,
        segment_count=count_segments(token_output_count, step_count),
        block_rows=PANEL_ROWS,
        block_tokens=128,
    )
    return spec, sources


def build_matmul_call(expression: GpuExpression, context: CallContext) -> KernelCall:
    """Return the call for the matmuls that are the kernel values of `expression`, which is their epilogue."""
    matmuls = expression.kernel_values
    tokens, row_count = matmuls[0].shape
    token_bound = context.get_bound(tokens)
    spec, sources = get_matmul_spec(matmuls, row_count)
    panel_count = ceil_div(row_count, PANEL_ROWS)
    if ActivationLayout.from_token_bound(token_bound) is ActivationLayout.DIRECT:
        kernel = multiply_direct
        spec = spec.tile_directly(token_bound)
        shared_bytes = spec.direct_shared_bytes
    else:
        kernel = multiply_staged
        target = context.target
        while spec.staged_shared_bytes > target.max_shared_bytes or (
            spec.block_tokens > 32
            and (
                spec.block_tokens >= 2 * token_bound
                or 2 * panel_count * ceil_div(token_bound, spec.block_tokens) <= target.multiprocessor_count
            )
        ):
            spec = spec._replace(block_tokens=spec.block_tokens // 2)
        shared_bytes = spec.staged_shared_bytes
    token_block_count = ceil_div(token_bound, spec.block_tokens)
    weights = tuple(node.inputs[1] for node in matmuls)
    operands = (weights, tuple(sources), tokens, token_block_count, expression.operands)
    return KernelCall(
        kernel=kernel,
        block_count=panel_count * PANEL_ROWS // spec.block_rows * token_block_count,
        constants=(spec, expression),
        arguments={"operands": MatmulOperands._make(operands)},
        shared_bytes=shared_bytes,
        waits_for_inputs=all(node.data is not None for node in weights),  # a transposed matrix is a kernel's result
        label=spec.describe_matrices(row_count),
        cost=spec.count_costs(row_count, token_bound),
    )


def _assign(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = value


def _read(variables: Sequence[Variable]) -> list[Value]:
    return [variable.value for variable in variables]


def _store_sums(results: Pointer, spec: MatmulSpec, first_row: Value, sums: Sequence[Value]) -> None:
    """Store a tile's fragments, one for each token tile, in `results` [token][row]."""
    lane = ptx.get_lane()
    start = results + (lane % 4 * 2 * spec.result_stride + first_row + lane // 4)
    for index, value in enumerate(sums):
        start[(index // 4 * TOKEN_TILE + index % 2) * spec.result_stride + index // 2 % 2 * 8] = value


def _prefetch_steps(
    block: Block, spec: MatmulSpec, layout: WeightLayout, weights: Pointer, tile: Value, steps: tuple[Value, Value]
) -> None:
    """Prefetch the range `steps` of a tile, as far as it exists."""
    start, stop = steps
    record_count = (minimum(stop, spec.step_count) + layout.record_steps - 1) // layout.record_steps
    record_count -= start // layout.record_steps
    with emit_if(ptx.get_lane().equals(0) & (record_count > 0)):
        record = layout.get_record(weights, tile, start, spec.step_count)
        ptx.prefetch_bytes(block.target, record, record_count * layout.record_bytes)


def multiply_direct(block: Block, spec: MatmulSpec, expression: GpuExpression, *, operands: MatmulOperands) -> None:
    """Each warp multiplies one segment of a few tiles, with activations read straight from global memory."""
    first_token = block.number % operands.token_block_count * spec.block_tokens
    first_row = block.number // operands.token_block_count * spec.block_rows
    with emit_if(first_token < operands.token_count):
        weights = [pointer.cast(u8) for pointer in operands.weights]
        rows = [_get_quad_tokens(spec, first_token, operands.token_count)] * len(operands.activations)
        emit_segment_sums(block, spec, weights, operands.activations, first_row, rows)
        ptx.synchronize_block()
        emit_epilogue(spec, expression, operands, first_token, first_row, ActivationLayout.DIRECT)


def _get_quad_tokens(spec: MatmulSpec, first_token: Value, token_count: Value) -> list[Value]:
    first = first_token + ptx.get_lane() // 4
    return [ptx.clamp_below(first + offset, token_count) for offset in range(0, spec.block_tokens, TOKEN_TILE)]


def emit_segment_sums(
    block: Block,
    spec: MatmulSpec,
    weights: Sequence[Pointer],
    activations: Sequence[Pointer],
    first_row: Value,
    source_rows: Sequence[Sequence[Value]],
) -> None:
    """Write [matrix][segment][token][row] to shared memory. `source_rows` has the quad's row in each token tile."""
    tokens = source_rows[0]
    lane = ptx.get_lane()
    warp = ptx.get_warp()
    segment = warp % spec.segment_count
    warp_tiles = spec.block_rows * spec.segment_count // PANEL_ROWS
    warp_row = warp // spec.segment_count * warp_tiles * TILE_ROWS
    tiles = [
        (matrix, (first_row + warp_row) // TILE_ROWS + index) for matrix, index in np.ndindex(len(weights), warp_tiles)
    ]
    start = segment * spec.segment_steps
    stop = minimum(start + spec.segment_steps, spec.step_count)
    row_starts = [
        source + (row * (spec.step_count * STEP_COLUMNS) + lane % 4 * 8)
        for source, rows in zip(activations, source_rows, strict=True)
        for row in rows
    ]

    def load_weights(step: Value) -> list[list[Value]]:
        step = ptx.clamp_below(step, spec.step_count)
        return [
            spec.layouts[matrix].load_step(weights[matrix], tile, step, spec.step_count, lane) for matrix, tile in tiles
        ]

    def load_activations(step: Value) -> list[list[Value]]:
        step_offset = ptx.clamp_below(step, spec.step_count) * STEP_COLUMNS
        rows = [row_start + step_offset for row_start in row_starts]
        return [[word for index in range(4) for word in ptx.load_words(row + 32 * index, 4)] for row in rows]

    depth = min(spec.segment_steps, max(1, _PIPELINE_DEPTH // len(tiles)))
    weight_slots = [[list(map(Variable, words)) for words in load_weights(start + slot)] for slot in range(depth)]
    if spec.segment_steps > depth:
        for matrix, tile in tiles:
            steps = (start + depth, minimum(start + _PREFETCH_STEPS, stop))
            _prefetch_steps(block, spec, spec.layouts[matrix], weights[matrix], tile, steps)
    ptx.wait_for_inputs(block.target)
    activation_slots = [
        [list(map(Variable, words)) for words in load_activations(start + slot)] for slot in range(depth)
    ]
    sums = [[[Variable(f32(0)) for _ in range(4)] for _ in tokens] for _ in tiles]
    for first_step in ptx.emit_range(start, stop, depth):
        for slot, (weight_slot, activation_slot) in enumerate(zip(weight_slots, activation_slots, strict=True)):
            step = first_step + slot
            with emit_if(step < stop):
                columns = list(map(_read, activation_slot))
                fragments = [
                    spec.layouts[matrix].decode_fragments(_read(words))
                    for (matrix, _), words in zip(tiles, weight_slot, strict=True)
                ]
                for index, tile_index, token_tile in np.ndindex(8, len(tiles), len(tokens)):
                    source = spec.source_indices[tiles[tile_index][0]]
                    b = columns[source * len(tokens) + token_tile][2 * index : 2 * index + 2]
                    tile_sums = sums[tile_index][token_tile]
                    _assign(tile_sums, ptx.mma(_read(tile_sums), fragments[tile_index][index], b, "bf16"))
            if spec.segment_steps > depth:
                with emit_if(step + depth < stop):
                    next_words = load_weights(step + depth) + load_activations(step + depth)
                    for variables, words in zip(weight_slot + activation_slot, next_words, strict=True):
                        _assign(variables, words)
    for tile_index, ((matrix, _), fragment_sums) in enumerate(zip(tiles, sums, strict=True)):
        results = ptx.get_shared_memory(f32) + (segment + matrix * spec.segment_count) * spec.result_floats
        values = [value for fragment in fragment_sums for value in _read(fragment)]
        _store_sums(results, spec, warp_row + tile_index % warp_tiles * TILE_ROWS, values)


def multiply_staged(block: Block, spec: MatmulSpec, expression: GpuExpression, *, operands: MatmulOperands) -> None:
    """Each warp multiplies one tile by all the block's tokens, whose activations pass through shared memory."""
    first_token = block.number % operands.token_block_count * spec.block_tokens
    first_row = block.number // operands.token_block_count * PANEL_ROWS
    with emit_if(first_token < operands.token_count):
        for matrix in range(len(spec.layouts)):
            results = ptx.get_shared_memory(f32) + matrix * spec.result_floats
            totals = _emit_staged_sums(block, spec, operands, matrix, first_token, first_row, results.cast(u8))
            ptx.synchronize_block()
            _store_sums(results, spec, ptx.get_warp() * TILE_ROWS, totals)
        ptx.synchronize_block()
        emit_epilogue(spec, expression, operands, first_token, first_row, ActivationLayout.STAGED)


def _emit_staged_sums(
    block: Block,
    spec: MatmulSpec,
    operands: MatmulOperands,
    matrix: int,
    first_token: Value,
    first_row: Value,
    stages: Pointer,
) -> list[Value]:
    thread = ptx.get_thread_index()
    lane = ptx.get_lane()
    layout = spec.layouts[matrix]
    weights = operands.weights[matrix].cast(u8)
    tile = first_row // TILE_ROWS + ptx.get_warp()
    token_tile_count = spec.block_tokens // TOKEN_TILE
    stage_bytes = token_tile_count * _STEP_BYTES
    activations = operands.activations[spec.source_indices[matrix]].cast(u8) + thread * 16 % _STEP_BYTES
    sources = []  # for each of the thread's copies in a step
    for offset in range(0, stage_bytes, 16 * ptx.BLOCK_THREADS):
        token = first_token + (thread * 16 + offset) // _STEP_BYTES * TOKEN_TILE
        token_tile = ptx.clamp_below(token, operands.token_count) // TOKEN_TILE
        sources.append(activations + token_tile.to(i64) * (spec.step_count * _STEP_BYTES))

    def copy_activations(step: Value) -> None:
        with emit_if(step < spec.step_count):
            target = stages + (step % _STAGE_COUNT * stage_bytes + thread * 16)
            for index, source in enumerate(sources):
                ptx.copy_async(target + index * 16 * ptx.BLOCK_THREADS, source + step * _STEP_BYTES)
        ptx.commit_copies()

    def load_weights(step: Value) -> list[Value]:
        return layout.load_step(weights, tile, ptx.clamp_below(step, spec.step_count), spec.step_count, lane)

    _prefetch_steps(block, spec, layout, weights, tile, (i32(2), i32(_PREFETCH_STEPS)))
    current_words, next_words = (list(map(Variable, load_weights(i32(step)))) for step in range(2))
    ptx.wait_for_inputs(block.target)
    for stage_index in range(_STAGE_COUNT - 1):
        copy_activations(i32(stage_index))
    first_half = [list(map(Variable, fragment)) for fragment in layout.decode_fragments(_read(current_words))[:4]]
    totals = [Variable(f32(0)) for _ in range(4 * token_tile_count)]
    for start in ptx.emit_range(0, spec.step_count, spec.segment_steps):
        sums = [Variable(f32(0)) for _ in totals]
        for step in ptx.emit_range(start, minimum(start + spec.segment_steps, spec.step_count)):
            with emit_if((step % 2).equals(0)):
                _prefetch_steps(
                    block, spec, layout, weights, tile, (step + _PREFETCH_STEPS, step + _PREFETCH_STEPS + 2)
                )
            words = _read(current_words)
            _assign(current_words, _read(next_words))
            _assign(next_words, load_weights(step + 2))
            ptx.wait_for_copies(block.target, _STAGE_COUNT - 2)
            ptx.synchronize_block()
            copy_activations(step + _STAGE_COUNT - 1)
            stage = stages + step % _STAGE_COUNT * stage_bytes
            # Each half of the step is dequantized while the tensor cores multiply the other.
            values = _start_multiplying(block, _read(sums), list(map(_read, first_half)), stage)
            second_half = layout.decode_fragments(words)[4:]
            values = _start_multiplying(block, values, second_half, stage + _STEP_BYTES // 2)
            values = ptx.wait_for_warpgroup_mma(block.target, values, 1)
            for variables, fragment in zip(first_half, layout.decode_fragments(_read(current_words)), strict=False):
                _assign(variables, fragment)
            _assign(sums, ptx.wait_for_warpgroup_mma(block.target, values, 0))
        _assign(totals, [total + value for total, value in zip(_read(totals), _read(sums), strict=True)])
    return _read(totals)


def _start_multiplying(
    block: Block, sums: list[Value], fragments: Sequence[Sequence[Value]], stage: Pointer
) -> list[Value]:
    if block.target.has_wgmma:
        return ptx.start_warpgroup_mma(sums, fragments, stage, _STEP_BYTES)
    rows = stage + ptx.get_lane() * 16
    for pair, token_tile in np.ndindex(len(fragments) // 2, len(sums) // 4):
        words = ptx.load_matrices((rows + (token_tile * _STEP_BYTES + pair * 512)).cast(u32))
        span = slice(4 * token_tile, 4 * token_tile + 4)
        for index in range(2):
            sums[span] = ptx.mma(sums[span], fragments[2 * pair + index], words[2 * index : 2 * index + 2], "bf16")
    return sums


def load_result(spec: MatmulSpec, matrix: int, part_count: int, token: Value, row: Value) -> Value:
    """Return the sum of the `part_count` partial results in shared memory for the block's `token` and `row`."""
    results = ptx.get_shared_memory(f32) + (token * spec.result_stride + row)
    first, *others = (results[(matrix * part_count + part) * spec.result_floats] for part in range(part_count))
    return sum(others, first) * spec.result_scales[matrix]


def emit_epilogue(
    spec: MatmulSpec,
    expression: GpuExpression,
    operands: MatmulOperands,
    first_token: Value,
    first_row: Value,
    packed_layout: ActivationLayout,
) -> None:
    """Evaluate `expression` on the block's results in shared memory."""
    thread = ptx.get_thread_index()
    is_staged = packed_layout is ActivationLayout.STAGED
    row = thread % spec.block_rows
    if is_staged and all(node.dtype == PACKED_DTYPE for node in expression.results):
        row = get_staged_column(row)  # so that adjacent threads write adjacent addresses
    token_stride = ptx.BLOCK_THREADS // spec.block_rows
    unroll = min(_EPILOGUE_UNROLL, spec.block_tokens // token_stride) if is_staged else 1
    token_count = minimum(operands.token_count - first_token, spec.block_tokens)
    for start in ptx.emit_range(thread // spec.block_rows, token_count, token_stride * unroll):
        pending = []
        for token in (start + index * token_stride for index in range(unroll)):
            coordinates = [first_token + ptx.clamp_below(token, token_count)]
            emitter = ElementEmitter(expression, operands.epilogue, coordinates, packed_layout)
            column = Column(first_row + row)
            for matrix, node in enumerate(emitter.kernel_values):
                column.values[node] = load_result(spec, matrix, 1 if is_staged else spec.segment_count, token, row)
            pending.append((emitter, column, emitter.emit_results(column), token < token_count))
        for emitter, column, results, is_valid in pending:
            emitter.store_results(column, results, is_valid)
