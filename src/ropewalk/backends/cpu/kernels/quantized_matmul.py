"""The matmul of packed activations and stored weights, for every element type and any number of tokens.

A work item is one strip (32 rows of weights) for one tile (up to 64 tokens); `weight_layout` and `activation_layout`
describe both operands. Each step (32 columns) of weights is unpacked once and applied to all tokens of the tile. An
output is always summed step by step in the same order, so it is batch-invariant. The elementwise ops that follow (a
bias, a gate, a residual, packing for the next matmul) are fused as an epilogue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from ropewalk.backends.compiler.fused_expression import ExpressionOperands, FusedExpression
from ropewalk.backends.compiler.ir_builder import (
    Index,
    Pointer,
    Value,
    Variable,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_tiled_loop,
    f32,
    i32,
    make_lane_mask,
    select,
)
from ropewalk.backends.compiler.loop_codegen import RowEmitter
from ropewalk.backends.cpu.activation_layout import (
    TILE_TOKENS,
    ActivationLayout,
    BoundTerm,
    OffsetTerm,
    RecordTerm,
    SumTerm,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.lora import UpProjection
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.vector_ops import get_vector_ops
from ropewalk.backends.cpu.weight_layout import (
    PANELS_PER_BAND,
    STEP_COLUMNS,
    STRIP_ROWS,
    Band,
    PanelBuffers,
    StepPrefetcher,
    StepReader,
    WeightLayout,
)
from ropewalk.integer_math import ceil_div

_MAX_BLOCK_FACTORS = 32  # scales and minimums of one row in one block
_PREFETCH_DISTANCE = 8192  # bytes; 1 KiB and 16 KiB both measured 10% slower
_PANELS = range(PANELS_PER_BAND)
STRIP_SCRATCH_BYTES = (TILE_TOKENS + _MAX_BLOCK_FACTORS) * STRIP_ROWS * 4  # per matmul


class _MemoryAccumulator:
    """A vector in memory, with the interface of a Variable."""

    def __init__(self, address: Pointer, lanes: int) -> None:
        self._address = address
        self._lanes = lanes

    @property
    def value(self) -> Value:
        return self._address.load(self._lanes)

    @value.setter
    def value(self, new_value: Value) -> None:
        self._address.store(new_value)


type Accumulators = Sequence[Sequence[Variable | _MemoryAccumulator]]  # [token][panel]
type StepFunction = Callable[[Sequence[Pointer], Accumulators], None]  # adds one step, given each token's record
# For a matmul's index and a step, a function from (first, offset) to the record of the tile's token `first + offset`.
type RecordLocator = Callable[[int, Value], Callable[[Index, int], Pointer]]


def get_record_terms(target: Target, layout: WeightLayout) -> list[RecordTerm]:
    """Return the terms that an activation record must hold for a matmul with weights in `layout`."""
    coarse_offsets = _get_offset_terms(target, layout, with_fine_bits=False) if layout.fine_bits else []
    return [*_get_offset_terms(target, layout), *_get_sum_terms(layout), *coarse_offsets, *_get_bound_terms(layout)]


def _get_offset_terms(target: Target, layout: WeightLayout, with_fine_bits: bool = True) -> list[OffsetTerm]:
    """Return one term per group. Without their fine bits, codes allow a faster dot product over each half step."""
    skipped_bits = 0 if with_fine_bits else layout.fine_bits
    column_count = STEP_COLUMNS // (layout.groups_per_step if with_fine_bits else 2)
    byte_dot, center = target.select_byte_dot(
        layout.max_code >> skipped_bits, layout.zero_point >> skipped_bits, column_count
    )
    return [
        OffsetTerm(byte_dot=byte_dot, center=center, first_column=column, column_count=column_count)
        for column in range(0, STEP_COLUMNS, column_count)
    ]


def _get_sum_terms(layout: WeightLayout) -> list[SumTerm]:
    if not layout.quant_type.minimum:
        return []
    column_count = STEP_COLUMNS // layout.groups_per_step
    return [SumTerm(first_column=column, column_count=column_count) for column in range(0, STEP_COLUMNS, column_count)]


def _get_bound_terms(layout: WeightLayout) -> list[BoundTerm]:
    if not layout.fine_bits:
        return []
    return [BoundTerm(max_fine_value=(1 << layout.fine_bits) - 1, positive=positive) for positive in (True, False)]


@dataclass(frozen=True)
class Microkernel:
    """Emits one step of a matmul, for one weight layout and one activation layout.

    If `with_fine_bits` is False, the weights' fine bits are not read, and are assumed to maximize each step's integer
    sum. Rounding is monotonic, so the result is then an upper bound without any added margin.
    """

    weight_layout: WeightLayout
    activation_layout: ActivationLayout
    with_fine_bits: bool = True

    def get_token_unroll_sizes(self, target: Target) -> tuple[int, ...]:
        """Return how many tokens to process at once, largest first.

        Four tokens by two panels take eight accumulators, and no more fit in the registers beside a step's codes.
        """
        if self.activation_layout.terms is None:
            return target.float_accumulator_count // PANELS_PER_BAND, 4, 1
        return 4, 1

    def unpack_step(
        self, target: Target, band: Band, step: Value, scratch: Pointer, prefetch_distance: int
    ) -> StepFunction:
        """Load one step of `band` into registers, and return the function that applies it to tokens."""
        prefetcher = StepPrefetcher(band, step, prefetch_distance, self.with_fine_bits)
        readers = [StepReader(target, band, step, panel, prefetcher) for panel in _PANELS]
        if self.activation_layout.terms is None:
            return self._unpack_float_step(target, readers)
        return self._unpack_int8_step(target, readers, self._load_factors(target, band, step, scratch))

    def _load_factors(self, target: Target, band: Band, step: Value, scratch: Pointer) -> list[list[Value]]:
        """Return, for each panel, the scale of every group and then the minimums if there are any.

        A K-quant's factors are decoded into `scratch` at a block's first step, where every shift is a constant.
        """
        layout = self.weight_layout
        block_steps = layout.steps_per_block

        def decode_factors(reader: StepReader) -> list[Value]:
            return [*reader.load_scales(), *reader.load_minimums()]

        if block_steps == 1 or not layout.quant_type.scale.codes:
            return [decode_factors(StepReader(target, band, step, panel)) for panel in _PANELS]
        factor_count = layout.groups_per_step + len(_get_sum_terms(layout))
        with emit_if((step % block_steps).equals(0)):
            for step_in_block in range(block_steps):
                reader = StepReader(target, band, step // block_steps * block_steps + step_in_block)
                for index, factor in enumerate(decode_factors(reader), step_in_block * factor_count):
                    (scratch + index * layout.band_rows).store(factor)
        factors = scratch + step % block_steps * factor_count * layout.band_rows
        return [
            [(factors + i * layout.band_rows + panel * layout.lanes).load(layout.lanes) for i in range(factor_count)]
            for panel in _PANELS
        ]

    def _unpack_float_step(self, target: Target, readers: list[StepReader]) -> StepFunction:
        decoders = (reader.make_column_decoder() for reader in readers)
        weights = [[decode_column(column) for column in range(STEP_COLUMNS)] for decode_column in decoders]

        def accumulate_step(records: Sequence[Pointer], accumulators: Accumulators) -> None:
            sums = [[accumulator.value for accumulator in row] for row in accumulators]
            activation_readers = [target.make_scalar_reader(record.cast(f32)) for record in records]
            for column in range(STEP_COLUMNS):
                for read_activation, row in zip(activation_readers, sums, strict=True):
                    activation = read_activation(column)
                    row[:] = [target.fma(weights[p][column], activation, row[p]) for p in _PANELS]
            for accumulator, value in zip(chain(*accumulators), chain(*sums), strict=True):
                accumulator.value = value

        return accumulate_step

    def _unpack_int8_step(self, target: Target, readers: list[StepReader], factors: list[list[Value]]) -> StepFunction:
        layout = self.weight_layout
        get_term_address = self.activation_layout.get_term_address
        group_count = layout.groups_per_step
        offsets = _get_offset_terms(target, layout, self.with_fine_bits)
        dot = offsets[0].byte_dot
        prepare_unit = partial(dot.prepare_table_weights, layout.table) if layout.table else dot.prepare_weights
        weights = [[prepare_unit(unit) for unit in reader.load_codes(self.with_fine_bits)] for reader in readers]
        units = {term: range(term.first_column // 4, (term.first_column + term.column_count) // 4) for term in offsets}
        initializers = {
            term: [dot.make_initializer([weights[p][unit] for unit in units[term]]) for p in _PANELS]
            for term in offsets
        }
        scales = [factors[p][:group_count] for p in _PANELS]
        minimums = [factors[p][group_count:] for p in _PANELS]
        if center_shift := offsets[0].center - layout.zero_point:  # The minimums compensate for another center.
            minimums = [
                [target.fma(scales[p][group], center_shift, value) for group, value in enumerate(minimums[p])]
                for p in _PANELS
            ]

        def compute_dots(records: Sequence[Pointer], offset: OffsetTerm) -> list[list[Value]]:
            """Return the integer dot products [token][panel] over the columns of `offset`."""
            words = [get_term_address(record, offset).load() if offset.center else i32(0) for record in records]
            sums = [[initialize(word) for initialize in initializers[offset]] for word in words]
            word_readers = [target.make_scalar_reader(record.cast(i32)) for record in records]
            for unit in units[offset]:
                for read_word, row in zip(word_readers, sums, strict=True):
                    word = read_word(unit)
                    row[:] = [dot.accumulate_products(row[p], weights[p][unit], word) for p in _PANELS]
            return [[dot.finalize_sum(total) for total in row] for row in sums]

        def compute_bounds(records: Sequence[Pointer]) -> list[list[Value]]:
            """Return the dot products [token][panel] that the fine bits would give if they maximized the output."""
            bounds = []
            for record, *halves in zip(records, *(compute_dots(records, term) for term in offsets), strict=True):
                positive, negative = (get_term_address(record, term).load() for term in _get_bound_terms(layout))
                fine_sums = [select(scales[p][0] < 0, negative, positive) for p in _PANELS]
                bounds.append([(halves[0][p] + halves[1][p] << layout.fine_bits) + fine_sums[p] for p in _PANELS])
            return bounds

        def accumulate_step(records: Sequence[Pointer], accumulators: Accumulators) -> None:
            first_dots = compute_dots(records, offsets[0]) if self.with_fine_bits else compute_bounds(records)
            sums = [[total.to(f32) for total in row] for row in first_dots]  # [token][panel]
            weight_scales = [scales[p][0] for p in _PANELS]  # what `sums` must still be multiplied by
            if group_count > 1:
                sums = [[row[p] * weight_scales[p] for p in _PANELS] for row in sums]
                weight_scales = [weight_scales[0].type(1)] * PANELS_PER_BAND
            for group in range(1, group_count):
                for row, dots in zip(sums, compute_dots(records, offsets[group]), strict=True):
                    row[:] = [target.fma(dots[p].to(f32), scales[p][group], row[p]) for p in _PANELS]
            for record, row, totals in zip(records, sums, accumulators, strict=True):
                activation_scale = self.activation_layout.get_scale_address(record).load()
                activation_sums = [get_term_address(record, term).load() for term in _get_sum_terms(layout)]
                for p in _PANELS:
                    value = totals[p].value  # Terms that do not depend on the dot product come first: 4% faster.
                    for weight_minimum, activation_sum in zip(minimums[p], activation_sums, strict=True):
                        value = target.fma(weight_minimum, activation_sum, value)
                    totals[p].value = target.fma(row[p], weight_scales[p] * activation_scale, value)

        return accumulate_step


class MatmulInputs(NamedTuple):
    """The kernel arguments of one matmul."""

    matrix: PanelBuffers
    activations: Any  # packed
    up_projections: tuple[UpProjection, ...]  # empty, or that of a LoRA adapter


def build_quantized_matmul_call(expression: FusedExpression) -> KernelCall:
    """Return the call that computes `expression.kernel_values`, with `expression` as their epilogue.

    Each of those nodes is a matmul with inputs (packed activations, matrix, ...), and all matrices have one shape.
    """
    nodes = expression.kernel_values
    output_size, input_size = nodes[0].inputs[1].shape
    microkernels = []
    inputs = []
    for node in nodes:
        activations, matrix = node.inputs[:2]
        up_projections = (UpProjection.from_nodes(*node.inputs[2:4]),) if len(node.inputs) > 3 else ()
        microkernels.append(Microkernel(matrix.data.layout, activations.get_param("activation_layout")))
        inputs.append(MatmulInputs(matrix=matrix.data.matrix, activations=activations, up_projections=up_projections))
    weight_bytes = sum(node.inputs[1].data.nbytes for node in nodes)
    type_names = "+".join(microkernel.weight_layout.type.name for microkernel in microkernels)

    def estimate_cost(token_count: int) -> tuple[int, int]:
        return weight_bytes * ceil_div(token_count, TILE_TOKENS), 2 * token_count * output_size * input_size * len(
            nodes
        )

    return KernelCall(
        kernel=compute_quantized_matmul,
        profile_name="product",
        grid=WorkGrid(nodes[0].shape[0], units_per_item=TILE_TOKENS, part_count=ceil_div(output_size, STRIP_ROWS)),
        constants=(tuple(microkernels), expression),
        arguments={"inputs": tuple(inputs), "operands": expression.get_operands(), "output_size": output_size},
        scratch_bytes=len(nodes) * STRIP_SCRATCH_BYTES,
        label=f"{type_names} {output_size}x{input_size}",
        cost=estimate_cost,
    )


def compute_quantized_matmul(
    target: Target,
    item: WorkItem,
    microkernels: tuple[Microkernel, ...],
    expression: FusedExpression,
    *,
    inputs: tuple[MatmulInputs, ...],
    operands: ExpressionOperands,
    output_size: Value,
) -> None:
    """Compute the strip `item.part_index` for the item's tokens, and apply the epilogue."""
    multiply_strip(target, item, microkernels, inputs)
    emit_epilogue(target, item, expression, operands, output_size)


def get_strip_result(item: WorkItem, matmul_index: int, token: Index = 0) -> Pointer:
    """Return the address of a token's sums. The scratch is [matmul][token of the tile, then block factor][row]."""
    return item.scratch.cast(f32) + matmul_index * (TILE_TOKENS + _MAX_BLOCK_FACTORS) * STRIP_ROWS + token * STRIP_ROWS


def emit_epilogue(
    target: Target, item: WorkItem, expression: FusedExpression, operands: ExpressionOperands, output_size: Value
) -> None:
    """Apply `expression` to the sums in the item's scratch, and store its results."""
    column = item.part_index * STRIP_ROWS
    for is_full in emit_if_else(column + STRIP_ROWS <= output_size):
        mask = None if is_full else make_lane_mask(output_size - column, STRIP_ROWS)
        for token in emit_loop(item.start, item.stop):
            sums = [
                get_strip_result(item, index, token - item.start).load(STRIP_ROWS)
                for index in range(len(expression.kernel_values))
            ]
            RowEmitter(get_vector_ops(target), expression, operands, [token], item.unit_count).emit_vector(
                column, mask, sums
            )


def multiply_strip(
    target: Target,
    item: WorkItem,
    microkernels: Sequence[Microkernel],
    inputs: Sequence[MatmulInputs],
    locate_records: RecordLocator | None = None,
    max_unrolled_tokens: int = 1,
) -> None:
    """Compute the item's sums for every matmul, into its scratch. By default, the activations are in tiles.

    Each token count up to `max_unrolled_tokens` gets a loop of its own, which is faster but takes longer to compile.

    The matrices are interleaved step by step. Alternating band by band restarts the hardware prefetcher, and was 10%
    slower.
    """
    layout = microkernels[0].weight_layout
    bands_per_strip = STRIP_ROWS // layout.band_rows
    step_count = inputs[0].matrix.steps
    token_count = item.stop - item.start
    matmul_indices = range(len(inputs))
    zeros = (f32 * layout.lanes)(0)

    def get_sum_addresses(index: int, band_in_strip: Value, token: Index) -> list[Pointer]:
        return [
            get_strip_result(item, index, token) + band_in_strip * layout.band_rows + panel * layout.lanes
            for panel in _PANELS
        ]

    def locate_tiled_records(index: int, step: Value) -> Callable[[Index, int], Pointer]:
        packing = microkernels[index].activation_layout
        records = packing.get_record_pointer(inputs[index].activations, item.start, step, item.unit_count, step_count)
        return lambda first, offset: records + first * packing.record_bytes + offset * packing.record_bytes

    def unpack_step(
        index: int, band_in_strip: Value, step: Value
    ) -> tuple[StepFunction, Callable[[Index, int], Pointer]]:
        """Return the step's function, and the function that addresses its records."""
        microkernel = microkernels[index]
        band = Band(microkernel.weight_layout, inputs[index].matrix, item.part_index * bands_per_strip + band_in_strip)
        get_record = (locate_records or locate_tiled_records)(index, step)
        factor_scratch = get_strip_result(item, index, TILE_TOKENS)
        prefetch_distance = _PREFETCH_DISTANCE // len(inputs)
        return microkernel.unpack_step(target, band, step, factor_scratch, prefetch_distance), get_record

    def multiply_few_tokens(band_in_strip: Value, count: int) -> None:
        """The accumulators stay in registers, and codes are unpacked as they are used."""
        addresses = [[get_sum_addresses(index, band_in_strip, t) for t in range(count)] for index in matmul_indices]
        accumulators = [
            [
                [Variable(address.load(layout.lanes) if matmul.up_projections else zeros) for address in row]
                for row in rows
            ]
            for matmul, rows in zip(inputs, addresses, strict=True)
        ]
        for step in emit_loop(step_count):
            for index in matmul_indices:
                accumulate_step, get_record = unpack_step(index, band_in_strip, step)
                accumulate_step([get_record(0, t) for t in range(count)], accumulators[index])
        for address, total in zip(chain(*chain(*addresses)), chain(*chain(*accumulators)), strict=True):
            address.store(total.value)

    def multiply_token_tile(band_in_strip: Value) -> None:
        """The accumulators are in the scratch."""
        for token in emit_loop(token_count):
            for index in matmul_indices:
                if not inputs[index].up_projections:
                    for address in get_sum_addresses(index, band_in_strip, token):
                        address.store(zeros)
        for step in emit_loop(step_count):
            for index, microkernel in enumerate(microkernels):
                accumulate_step, get_record = unpack_step(index, band_in_strip, step)
                for first, count in emit_tiled_loop(token_count, microkernel.get_token_unroll_sizes(target)):
                    addresses = [get_sum_addresses(index, band_in_strip, first + t) for t in range(count)]
                    accumulators = [[_MemoryAccumulator(address, layout.lanes) for address in row] for row in addresses]
                    accumulate_step([get_record(first, t) for t in range(count)], accumulators)

    for index in matmul_indices:
        for up_projection in inputs[index].up_projections:
            up_projection.write_strip(target, item, get_strip_result(item, index))
    for band_in_strip in emit_loop(bands_per_strip):
        for count in range(1, max_unrolled_tokens + 1):
            with emit_if(token_count.equals(count)):
                multiply_few_tokens(band_in_strip, count)
        with emit_if(token_count > max_unrolled_tokens):
            multiply_token_tile(band_in_strip)
