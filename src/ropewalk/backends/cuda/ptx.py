"""The PTX instructions that kernels use. This is the only module that names them.

In the fragments of `mma`, lane 4 * quad + member of a warp holds rows `quad` and `quad + 8`, and the columns
2 * member and 2 * member + 1 of every eight.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from ropewalk.backends.compiler.ir_builder import (
    Index,
    Operand,
    Pointer,
    Type,
    Value,
    call_overloaded,
    emit_instruction,
    emit_loop,
    f16,
    f32,
    i32,
    i64,
    minimum,
    u16,
    u32,
    u64,
)
from ropewalk.backends.compiler.loop_codegen import VectorOps
from ropewalk.backends.compiler.math_functions import bind_math_functions
from ropewalk.backends.cuda.device import GpuTarget

WARP_THREADS = 32
BLOCK_WARPS = 8
BLOCK_THREADS = BLOCK_WARPS * WARP_THREADS  # of every kernel, so that independent calls can share a launch
SHARED_SYMBOL = "shared_memory"
GLOBAL_SPACE = 1
_SHARED_SPACE = 3
_MMA_REGISTERS = "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}"

type HalfFormat = Literal["f16", "bf16"]


def _get_constraint(operand: Type | Pointer) -> str:
    if isinstance(operand, Pointer):
        return "l"
    return {("f", 32): "f", ("f", 64): "d"}.get((operand.kind, operand.bits), "l" if operand.bits == 64 else "r")


def _emit(
    text: str, results: Sequence[Type], *operands: Value | Pointer, is_pure: bool = False, tied_count: int = 0
) -> list[Value]:
    """The first `tied_count` operands share the registers of the results."""
    constraints = [f"={_get_constraint(result)}" for result in results] + list(map(str, range(tied_count)))
    constraints += [_get_constraint(item if isinstance(item, Pointer) else item.type) for item in operands[tied_count:]]
    return emit_instruction(text, ",".join(constraints + ["~{memory}"] * (not is_pure)), results, operands, is_pure)


def _format_registers(start: int, count: int) -> str:
    return "{" + ",".join(f"${index}" for index in range(start, start + count)) + "}"


def get_thread_index() -> Value:
    return _emit("mov.u32 $0, %tid.x;", [i32], is_pure=True)[0] & BLOCK_THREADS - 1


def get_block_index() -> Value:
    return _emit("mov.u32 $0, %ctaid.x;", [i32], is_pure=True)[0]


def get_lane() -> Value:
    return get_thread_index() % WARP_THREADS


def get_warp() -> Value:
    """Return the warp's index in its block. The shuffle tells the assembler that branches on it are uniform."""
    return shuffle(get_thread_index() // WARP_THREADS, 0, "idx")


def emit_range(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Emit a loop with a 32-bit index."""
    return emit_loop(i32(start), i32(stop), step)


def get_shared_memory(element: Type) -> Pointer:
    """Return the start of the block's shared memory."""
    (address,) = _emit(f"mov.u32 $0, {SHARED_SYMBOL};", [u32], is_pure=True)
    return Pointer.from_address(address.to(i64), element, _SHARED_SPACE)


def synchronize_block() -> None:
    _emit("bar.sync 0;", [])


def allow_next_launch(target: GpuTarget) -> None:
    if target.has_dependent_launch:
        _emit("griddepcontrol.launch_dependents;", [])


def wait_for_inputs(target: GpuTarget) -> None:
    """Wait for the previous kernel. Before this, a kernel may only read weights, constants and dimension sizes."""
    if target.has_dependent_launch:
        _emit("griddepcontrol.wait;", [])


def prefetch_bytes(target: GpuTarget, address: Pointer, byte_count: Index) -> None:
    """Start loading a range into the L2 cache, if the GPU can. Both arguments must be multiples of 16."""
    if target.has_dependent_launch:
        _emit("cp.async.bulk.prefetch.L2.global [$0], $1;", [], address, i32(byte_count))


def load_words(address: Pointer, count: int) -> list[Value]:
    """Load 1, 2 or 4 words with one instruction."""
    vector = address.cast(u32).load(count)
    return [vector[index] for index in range(count)]


def stream_words(address: Pointer, count: int) -> list[Value]:
    """Like `load_words`, for read-only data that is used once and should not displace the L1 cache."""
    vector = f".v{count}" * (count > 1)
    return _emit(
        f"ld.global.nc.L1::no_allocate{vector}.u32 {_format_registers(0, count)}, [${count}];", [u32] * count, address
    )


def store_words(address: Pointer, words: Sequence[Value]) -> None:
    """Store 1, 2 or 4 words to global memory with one instruction."""
    vector = f".v{len(words)}" * (len(words) > 1)
    _emit(f"st.global{vector}.u32 [$0], {_format_registers(1, len(words))};", [], address, *words)


def copy_async(shared_target: Pointer, source: Pointer) -> None:
    """Start copying 16 bytes to shared memory."""
    _emit("cp.async.cg.shared.global [$0], [$1], 16;", [], shared_target, source)


def commit_copies() -> None:
    _emit("cp.async.commit_group;", [])


def wait_for_copies(target: GpuTarget, pending_group_count: int) -> None:
    """Wait until at most `pending_group_count` of this thread's committed groups are incomplete."""
    _emit(f"cp.async.wait_group {pending_group_count};", [])
    if target.has_wgmma:
        _emit("fence.proxy.async.shared::cta;", [])


def shuffle(value: Value, lane: Index, mode: Literal["idx", "bfly"]) -> Value:
    """Return `value` of `lane`, or with "bfly" of the lane whose index differs by the bits of `lane`."""
    if value.type.bits == 64:
        low, high = (shuffle((value.view(u64) >> shift).to(u32), lane, mode).to(u64) for shift in (0, 32))
        return (low | high << 32).view(value.type)
    return _emit(f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;", [value.type], value, i32(lane))[0]


def reduce_lanes(value: Value, combine: Callable[[Value, Value], Value], lane_count: int = WARP_THREADS) -> Value:
    """Return, in every lane, the reduction over its group of `lane_count` adjacent lanes."""
    for bit in range(lane_count.bit_length() - 1):
        value = combine(value, shuffle(value, 1 << bit, "bfly"))
    return value


def collect_votes(condition: Value) -> Value:
    """Return a word whose bit i is `condition` of lane i."""
    text = "{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}"
    return _emit(text, [u32], condition.to(u32))[0]


def count_votes(condition: Value) -> tuple[Value, Value]:
    """Return how many lower lanes meet `condition`, and how many of all lanes."""
    votes = collect_votes(condition)
    lower_votes = votes & (u32(1) << get_lane().view(u32)) - 1
    return call_overloaded("ctpop", lower_votes).view(i32), call_overloaded("ctpop", votes).view(i32)


def find_highest_bit(word: Value) -> Value:
    return _emit("bfind.u32 $0, $1;", [i32], word, is_pure=True)[0]


def increment_shared(counter: Pointer) -> Value:
    """Atomically add 1 to an int32 in shared memory, and return its previous value."""
    return _emit("atom.shared.add.u32 $0, [$1], 1;", [i32], counter)[0]


def permute_bytes(low: Operand, high: Operand, selector: Operand) -> Value:
    """Return the bytes of `low` (0 to 3) and `high` (4 to 7) that the four nibbles of `selector` index."""
    return _emit("prmt.b32 $0, $1, $2, $3;", [u32], u32(low), u32(high), u32(selector), is_pure=True)[0]


def pack_halves(low: Value, high: Value, half_format: HalfFormat) -> Value:
    """Round two float32 values to 16 bits each."""
    return _emit(f"cvt.rn.{half_format}x2.f32 $0, $1, $2;", [u32], high, low, is_pure=True)[0]


def fma_bfloat_pairs(a: Operand, b: Operand, c: Operand) -> Value:
    return _emit("fma.rn.bf16x2 $0, $1, $2, $3;", [u32], u32(a), u32(b), u32(c), is_pure=True)[0]


def find_maximum(a: Value, b: Value) -> Value:
    """Return the larger float32, ignoring a NaN."""
    return _emit("max.f32 $0, $1, $2;", [f32], a, b, is_pure=True)[0]


def exp2_approximate(x: Value) -> Value:
    """Return 2**x within 2 ULP. It is exactly 1 at 0."""
    return _emit("ex2.approx.ftz.f32 $0, $1;", [f32], x, is_pure=True)[0]


def mma(sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value], half_format: HalfFormat) -> list[Value]:
    """Return the fragment of `sums` [16, 8] + `a` [16, 16] @ `b` [16, 8]."""
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{half_format}.{half_format}.f32 {_MMA_REGISTERS};"
    return _emit(text, [f32] * 4, *a, *b, *sums)


def round_to_tf32(x: Value) -> Value:
    """Return an operand of `mma_tf32`, which ignores the low 13 bits. A NaN from an operation has all of them set."""
    return (minimum(x.view(i32), 0x7FFFEFFF) + 0x1000).view(u32)


def mma_tf32(sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    """Return the fragment of `sums` [16, 8] + `a` [16, 8] @ `b` [8, 8]. A lane's inner indices are member + (0, 4)."""
    return _emit(f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {_MMA_REGISTERS};", [f32] * 4, *a, *b, *sums)


def load_matrices(row_address: Pointer) -> list[Value]:
    """Load the fragments of four 8 x 8 matrices in shared memory. Each lane passes the address of one row."""
    return _emit("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0,$1,$2,$3}, [$4];", [u32] * 4, row_address)


def start_warpgroup_mma(
    sums: Sequence[Value], fragments: Sequence[Sequence[Value]], tile: Pointer, column_group_bytes: int
) -> list[Value]:
    """Start the bfloat16 `mma` of each of `fragments` in turn, in four warps, for len(sums) / 4 groups of 8 columns.

    `tile` is in shared memory, as 8 x 8 matrices of 128 bytes: two for each fragment, in groups `column_group_bytes`
    apart. The result must pass through `wait_for_warpgroup_mma`.
    """
    count = len(sums)
    descriptor = (tile.to_address() & 0x3FFFF) >> 4 | (128 >> 4) << 16 | (column_group_bytes >> 4) << 32
    operands = [word for index, fragment in enumerate(fragments) for word in (*fragment, descriptor + 16 * index)]
    instructions = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.bf16.bf16 "
        f"{_format_registers(0, count)}, {_format_registers(first, 4)}, ${first + 4}, 1, 1, 1, 0;"
        for first in range(2 * count, 2 * count + len(operands), 5)
    )
    text = " ".join(["wgmma.fence.sync.aligned;", *instructions, "wgmma.commit_group.sync.aligned;"])
    return _emit(text, [f32] * count, *sums, *operands, tied_count=count)


def wait_for_warpgroup_mma(target: GpuTarget, sums: list[Value], pending_count: int) -> list[Value]:
    """Return `sums` once at most `pending_count` calls of `start_warpgroup_mma` are incomplete."""
    if not target.has_wgmma:
        return sums
    return _emit(f"wgmma.wait_group.sync.aligned {pending_count};", [f32] * len(sums), *sums, tied_count=len(sums))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return call_overloaded("fma", a, b, c)


def from_half(bits: Value) -> Value:
    return bits.to(u16).view(f16).to(f32)


def to_half(x: Value) -> Value:
    return x.to(f16).view(u16)


def clamp_below(index: Value, count: Index) -> Value:
    """Return `index`, or the last valid index if it is at least `count`, so that a load needs no branch."""
    return minimum(index, count - 1)


class _MathTarget:
    fma = staticmethod(fma)


SCALAR_OPS = VectorOps(lanes=0, math_functions=bind_math_functions(_MathTarget()), from_half=from_half, to_half=to_half)
