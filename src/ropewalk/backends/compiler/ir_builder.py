"""The typed layer over llvmlite that kernels are written in. Running a kernel's Python code emits its LLVM IR.

Python loops and functions are unrolled and inlined; `emit_loop`, `emit_while` and `emit_if` emit native control flow.
Scalars and Python numbers broadcast against vectors. Float arithmetic is strict: nothing is reordered or fused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

type Operand = Value | int | float
type Index = Value | int

_builder: Any = None  # of the function being traced; only one is traced at a time
_staging_buffer: Pointer | None = None  # its stack slot for one vector, if the target has no masked loads and stores
_is_aligned = False  # whether every load and store is aligned to its size, which a GPU requires
_POINTER = ir.PointerType()
_STAGING_BYTES = 256


@dataclass(frozen=True)
class Type:
    """A scalar type, or a vector type such as `f32 * 8`. Calling it makes a constant or broadcasts a scalar."""

    kind: str  # as in NumPy: f, i, u or b
    bits: int
    lanes: int = 0  # 0 for a scalar

    @staticmethod
    def from_dtype(dtype: np.dtype) -> Type:
        """Return the scalar type that holds `dtype`. Booleans and float16 are held as unsigned integers."""
        return Type("u" if dtype.char in "?e" else dtype.kind, dtype.itemsize * 8)

    def __mul__(self, lanes: int) -> Type:
        return replace(self, lanes=lanes)

    @property
    def llvm(self) -> Any:
        float_types = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        scalar = float_types[self.bits]() if self.kind == "f" else ir.IntType(self.bits)
        return ir.VectorType(scalar, self.lanes) if self.lanes else scalar

    @property
    def suffix(self) -> str:
        """The type's suffix in the names of LLVM's overloaded intrinsics, such as `v8f32`."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.kind == "f" else "i") + str(self.bits)

    def __call__(self, value: Operand | Sequence[int | float]) -> Value:
        if not isinstance(value, Value):
            python_type = float if self.kind == "f" else int
            if isinstance(value, Sequence):
                return Value(self.llvm([python_type(element) for element in value]), self)
            value = Value((self * 0).llvm(python_type(value)), self * 0)
        if value.type == self:
            return value
        assert value.type == self * 0, f"cannot broadcast {value.type} to {self}"
        single_lane = _builder.insert_element((self * 1).llvm(ir.Undefined), value.llvm, ir.IntType(32)(0))
        return Value(_builder.shuffle_vector(single_lane, single_lane, (i32 * self.lanes).llvm(None)), self)


f16, f32, f64 = (Type("f", bits) for bits in (16, 32, 64))
i8, i16, i32, i64 = (Type("i", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (Type("u", bits) for bits in (8, 16, 32, 64))
boolean = Type("b", 1)


def promote_operands(*operands: Operand) -> list[Value]:
    """Return `operands` as values of the type with the most lanes among them, or i64 if all are Python numbers."""
    types = (operand.type for operand in operands if isinstance(operand, Value))
    common_type = max(types, key=lambda candidate: candidate.lanes, default=i64)
    return [common_type(operand) for operand in operands]


def _make_binary_operator(
    float_op: str, signed_op: str, unsigned_op: str = "", reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def emit_binary_op(self: Value, other: Operand) -> Value:
        a, b = promote_operands(other, self) if reflected else promote_operands(self, other)
        instruction = {"f": float_op, "i": signed_op}.get(a.type.kind, unsigned_op or signed_op)
        return Value(getattr(_builder, instruction)(a.llvm, b.llvm), a.type)

    return emit_binary_op


def _make_comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def emit_comparison(self: Value, other: Operand) -> Value:
        a, b = promote_operands(self, other)
        instruction = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(a.type.kind, "icmp_unsigned")
        return Value(getattr(_builder, instruction)(symbol, a.llvm, b.llvm), boolean * a.type.lanes)

    return emit_comparison


class Value:
    """A scalar or vector SSA value. `//` and `%` require non-negative operands."""

    def __init__(self, llvm: Any, type: Type) -> None:
        self.llvm = llvm
        self.type = type

    __add__ = __radd__ = _make_binary_operator("fadd", "add")
    __mul__ = __rmul__ = _make_binary_operator("fmul", "mul")
    __sub__ = _make_binary_operator("fsub", "sub")
    __rsub__ = _make_binary_operator("fsub", "sub", reflected=True)
    __truediv__ = _make_binary_operator("fdiv", "")
    __rtruediv__ = _make_binary_operator("fdiv", "", reflected=True)
    __floordiv__ = _make_binary_operator("", "udiv")
    __mod__ = _make_binary_operator("", "urem")
    __and__ = _make_binary_operator("", "and_")
    __or__ = _make_binary_operator("", "or_")
    __xor__ = _make_binary_operator("", "xor")
    __lshift__ = _make_binary_operator("", "shl")
    __rshift__ = _make_binary_operator("", "ashr", "lshr")
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    equals = _make_comparison("==")
    not_equals = _make_comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A traced value has no truth value at trace time. Use emit_if or select.")

    def __neg__(self) -> Value:
        return Value(_builder.fneg(self.llvm), self.type) if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return call_overloaded("fabs", self) if self.type.kind == "f" else maximum(self, -self)

    def to(self, element: Type) -> Value:
        """Convert each lane to `element`. Floats converted to integers are truncated and must be in range."""
        source = self.type
        target = element * source.lanes
        if source.kind == target.kind == "f":
            instruction = "fpext" if target.bits > source.bits else "fptrunc"
        elif "f" in (source.kind, target.kind):
            instruction = "fptosi" if source.kind == "f" else "sitofp" if source.kind == "i" else "uitofp"
        else:
            instruction = "trunc" if target.bits < source.bits else "sext" if source.kind == "i" else "zext"
        return Value(getattr(_builder, instruction)(self.llvm, target.llvm), target)

    def view(self, element: Type) -> Value:
        """Reinterpret the bits as lanes of type `element`."""
        target = element * (self.type.lanes * self.type.bits // element.bits)
        return Value(_builder.bitcast(self.llvm, target.llvm), target)

    def __getitem__(self, lanes: Index | slice | Sequence[int]) -> Value:
        """Extract one lane, or shuffle `lanes` into a new vector."""
        if isinstance(lanes, Value | int):
            return Value(_builder.extract_element(self.llvm, i64(lanes).llvm), self.type * 0)
        indices = range(self.type.lanes)[lanes] if isinstance(lanes, slice) else lanes
        shuffle_mask = (i32 * len(indices))(indices)
        return Value(_builder.shuffle_vector(self.llvm, self.llvm, shuffle_mask.llvm), self.type * len(indices))

    def reduce_lanes(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce to a scalar by repeatedly combining the two halves, an order that does not depend on the target."""
        half = self.type.lanes // 2
        return combine(self[:half], self[half:]).reduce_lanes(combine) if half else self[0]

    def sum(self) -> Value:
        return self.reduce_lanes(Value.__add__)

    def all(self) -> Value:
        return call_intrinsic(f"llvm.vector.reduce.and.{self.type.suffix}", boolean, self)

    def max(self) -> Value:
        return self.reduce_lanes(maximum)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join vectors of one type. Their number must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low = concatenate(vectors[: len(vectors) // 2])
    high = concatenate(vectors[len(vectors) // 2 :])
    lanes = 2 * low.type.lanes
    return Value(_builder.shuffle_vector(low.llvm, high.llvm, (i32 * lanes)(range(lanes)).llvm), low.type * lanes)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Return `if_true` in the lanes where `condition` holds, and `if_false` in the others."""
    a, b = promote_operands(if_true, if_false)
    common_type = a.type * max(a.type.lanes, condition.type.lanes)
    return Value(_builder.select(condition.llvm, common_type(a).llvm, common_type(b).llvm), common_type)


def maximum(a: Operand, b: Operand) -> Value:
    """Return the lane-wise maximum. As in SIMD instructions, the result is `b` if either operand is NaN."""
    a, b = promote_operands(a, b)
    return select(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """Return the lane-wise minimum, or `b` if either operand is NaN."""
    a, b = promote_operands(a, b)
    return select(a < b, a, b)


def clamp_index(index: Value, count: Index) -> Value:
    """Return `index`, which was read from memory, as an i64 clamped to [0, count)."""
    return maximum(minimum(index.to(i64), count - 1), 0)


class Mask(Value):
    """A boolean vector that is true in the first `count` lanes."""

    def __init__(self, count: Value, lanes: int) -> None:
        is_active = (i32 * lanes)(range(lanes)) < maximum(minimum(count, lanes), 0).to(i32)
        super().__init__(is_active.llvm, is_active.type)
        self.count = count


def make_lane_mask(count: Index, lanes: int) -> Mask:
    """Return a mask of `lanes` lanes whose first `count` are active."""
    return Mask(i64(count), lanes)


def call_intrinsic(name: str, result: Type | None, *arguments: Value | Pointer) -> Value:
    """Call the LLVM intrinsic `name`, whose return type is `result` (None for void)."""
    module = _builder.module
    operands = [argument.llvm for argument in arguments]
    if name not in module.globals:
        signature = ir.FunctionType(result.llvm if result else ir.VoidType(), [operand.type for operand in operands])
        ir.Function(module, signature, name)
    return Value(_builder.call(module.globals[name], operands), result or boolean)


def call_overloaded(name: str, *operands: Operand) -> Value:
    """Call the overloaded intrinsic `llvm.<name>`, whose operands and result share a type."""
    values = promote_operands(*operands)
    return call_intrinsic(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)


def emit_assembly(text: str, constraints: str, value: Value) -> Value:
    """Emit inline assembly that takes `value` and returns a value of the same type."""
    signature = ir.FunctionType(value.type.llvm, [value.type.llvm])
    return Value(_builder.asm(signature, text, constraints, [value.llvm], True), value.type)


def emit_instruction(
    text: str, constraints: str, results: Sequence[Type], operands: Sequence[Value | Pointer], is_pure: bool
) -> list[Value]:
    """Emit inline assembly with any number of results. Unless `is_pure`, it is never moved, duplicated or removed."""
    types = [result.llvm for result in results]
    result_type = ir.LiteralStructType(types) if len(types) > 1 else types[0] if types else ir.VoidType()
    signature = ir.FunctionType(result_type, [operand.llvm.type for operand in operands])
    call = _builder.asm(signature, text, constraints, [operand.llvm for operand in operands], not is_pure)
    call.attributes.add("readnone" if is_pure else "convergent")
    if len(results) == 1:
        return [Value(call, results[0])]
    return [Value(_builder.extract_value(call, index), result) for index, result in enumerate(results)]


def _get_alignment(value_type: Type) -> int:
    return max(1, value_type.lanes) * value_type.bits // 8 if _is_aligned else 1


class Pointer:
    """A typed address. `p + n` advances by n elements; `p[n]` loads or stores one."""

    def __init__(self, llvm: Any, element: Type) -> None:
        self.llvm = llvm
        self.element = element

    @staticmethod
    def from_address(address: Value, element: Type, address_space: int = 0) -> Pointer:
        """Convert the integer `address` to a pointer to `element`."""
        return Pointer(_builder.inttoptr(address.llvm, ir.PointerType(addrspace=address_space)), element)

    def to_address(self) -> Value:
        """Convert this pointer to an integer."""
        return Value(_builder.ptrtoint(self.llvm, u64.llvm), u64)

    def __add__(self, count: Index) -> Pointer:
        offset = count.to(i64) if isinstance(count, Value) else i64(count)
        return Pointer(_builder.gep(self.llvm, [offset.llvm], source_etype=self.element.llvm), self.element)

    def cast(self, element: Type) -> Pointer:
        """Return the same address as a pointer to `element`."""
        return Pointer(self.llvm, element)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Operand) -> None:
        (self + index).store(self.element(value))

    def load(self, lanes: int = 0, mask: Mask | None = None) -> Value:
        """Load a scalar, or a vector of `lanes`. Lanes outside `mask` are not read and are set to zero."""
        value_type = self.element * lanes
        if mask is None:
            return Value(_builder.load(self.llvm, typ=value_type.llvm, align=_get_alignment(value_type)), value_type)
        if _staging_buffer:
            source, is_full = self._select_buffer(_staging_buffer, mask)
            with emit_if(~is_full):
                source.store(value_type(0))
                for lane in emit_loop(mask.count):
                    source[lane] = self[lane]
            return source.load(lanes)
        return call_intrinsic(f"llvm.masked.load.{value_type.suffix}.p0", value_type, self, i32(1), mask, value_type(0))

    def store(self, value: Value, mask: Mask | None = None) -> None:
        """Store `value`. Lanes outside `mask` are not written."""
        assert value.type * 0 == self.element, f"cannot store {value.type} through a pointer to {self.element}"
        if mask is None:
            _builder.store(value.llvm, self.llvm, align=_get_alignment(value.type))
        elif _staging_buffer:
            destination, is_full = self._select_buffer(_staging_buffer, mask)
            destination.store(value)
            with emit_if(~is_full):
                for lane in emit_loop(mask.count):
                    self[lane] = destination[lane]
        else:
            call_intrinsic(f"llvm.masked.store.{value.type.suffix}.p0", None, value, self, i32(1), mask)

    def _select_buffer(self, staging_buffer: Pointer, mask: Mask) -> tuple[Pointer, Value]:
        """Return this address if `mask` is full, otherwise `staging_buffer`; and whether it is full.

        LLVM's own emulation of masked accesses has a branch for every lane.
        """
        assert mask.type.lanes * self.element.bits <= 8 * _STAGING_BYTES
        is_full = mask.count >= mask.type.lanes
        return Pointer(_builder.select(is_full.llvm, self.llvm, staging_buffer.llvm), self.element), is_full

    def prefetch(self, level: int = 1) -> None:
        """Prefetch the cache line into cache `level`. Any address is safe."""
        call_intrinsic("llvm.prefetch.p0", None, self, i32(0), i32(4 - level), i32(1))

    def atomic_load(self) -> Value:
        """Load one element with sequentially consistent ordering."""
        value = _builder.load_atomic(self.llvm, "seq_cst", self.element.bits // 8, typ=self.element.llvm)
        return Value(value, self.element)

    def atomic_update(self, operation: str, value: Operand) -> Value:
        """Apply the read-modify-write `operation` ("add" or "xchg") and return the previous value."""
        return Value(_builder.atomic_rmw(operation, self.llvm, self.element(value).llvm, "seq_cst"), self.element)


def call_address(address: Value, *arguments: Value | Pointer) -> None:
    """Call the void native function at `address`."""
    operands = [argument.llvm for argument in arguments]
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    function = _builder.inttoptr(address.llvm, signature.as_pointer())
    _builder.call(function, operands, cconv=_builder.function.calling_convention)


class Variable:
    """A mutable value that can cross native control flow. LLVM promotes it to a register."""

    def __init__(self, initial: Operand) -> None:
        self.type = initial.type if isinstance(initial, Value) else i64
        with _builder.goto_entry_block():
            self._slot = _builder.alloca(self.type.llvm)
        self.value = self.type(initial)

    @property
    def value(self) -> Value:
        return Value(_builder.load(self._slot), self.type)

    @value.setter
    def value(self, new_value: Operand) -> None:
        _builder.store(self.type(new_value).llvm, self._slot)


@contextmanager
def emit_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit a native loop that repeats the `with` body while `condition()` holds."""
    header_block, body_block, exit_block = (_builder.append_basic_block() for _ in range(3))
    _builder.branch(header_block)
    _builder.position_at_end(header_block)
    _builder.cbranch(condition().llvm, body_block, exit_block)
    _builder.position_at_end(body_block)
    yield
    _builder.branch(header_block)
    _builder.position_at_end(exit_block)


def emit_loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """Emit a native loop with the arguments of `range`. The `for` body is traced once."""
    start, stop = (0, start) if stop is None else (start, stop)
    index = Variable(start)
    with emit_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def emit_tiled_loop(count: Index, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover [0, count) with (start, size) tiles, using each of `sizes` while it fits. Traces once per size."""
    start = i64(0)
    for size in dict.fromkeys(sizes):
        stop = start + (count - start) // size * size
        for index in emit_loop(start, stop, size):
            yield index, size
        start = stop


def emit_vector_loop(count: Index, lanes: int) -> Iterator[tuple[Value, Mask | None]]:
    """Cover [0, count) with (start, mask) pairs: full vectors with no mask, then a masked tail."""
    tail_start = i64(count) // lanes * lanes
    for index in emit_loop(0, tail_start, lanes):
        yield index, None
    with emit_if(tail_start < count):
        yield tail_start, make_lane_mask(count - tail_start, lanes)


def emit_if(condition: Value) -> AbstractContextManager[None]:
    """Emit a native branch that runs the `with` body if `condition` holds."""
    return _builder.if_then(condition.llvm)


def emit_if_else(condition: Value) -> Iterator[bool]:
    """Trace the `for` body twice: with True for the branch where `condition` holds, and with False for the other."""
    with _builder.if_else(condition.llvm) as (then_block, else_block):
        with then_block:
            yield True
        with else_block:
            yield False


def trace_function(
    name: str, body: Callable[[Pointer, Value, Pointer], None], has_masks: bool, calling_convention: str
) -> str:
    """Trace `body` and return the IR of `void name(int64 *arguments, int64 index, byte *scratch)`.

    All CPU functions have this signature. `has_masks` says whether the target has masked loads and stores.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER, i64.llvm, _POINTER]), name)
    function.calling_convention = calling_convention
    function.attributes.add("nounwind")
    function.attributes.alignstack = 64  # spilled vectors that straddle cache lines slow a matmul by up to 25%
    arguments, index, scratch = function.args
    with trace_into(function, has_masks=has_masks, is_aligned=False):
        body(Pointer(arguments, i64), Value(index, i64), Pointer(scratch, u8))
    return str(module)


@contextmanager
def trace_into(function: Any, *, has_masks: bool, is_aligned: bool) -> Iterator[None]:
    """Emit the `with` body into the empty void `function`, whose signature is the target's choice."""
    global _builder, _staging_buffer, _is_aligned
    _builder = ir.IRBuilder(function.append_basic_block())
    _staging_buffer = None if has_masks else Pointer(_builder.alloca(u64.llvm, _STAGING_BYTES // 8), u8)
    _is_aligned = is_aligned
    body_block = function.append_basic_block()
    _builder.branch(body_block)  # the entry block holds only the allocas
    _builder.position_at_end(body_block)
    yield
    _builder.ret_void()
