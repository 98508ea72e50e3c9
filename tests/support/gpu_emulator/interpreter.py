"""Executes a traced kernel. A scalar is an array over threads (or of size 1), and a vector has a leading axis."""

import operator

import numpy as np
from llvmlite import ir

from ropewalk.backends.cuda.jit import KERNEL_NAME
from ropewalk.backends.cuda.ptx import BLOCK_THREADS
from support.gpu_emulator.instructions import find_instruction, fused_multiply_add
from support.gpu_emulator.memory import Memory
from support.gpu_emulator.races import SharedMemoryTracker

_BATCH_BLOCKS = 64
_EXIT = 1 << 30
_SHARED_SPACE = 3
_FLOAT_DTYPES = {"half": np.float16, "float": np.float32, "double": np.float64}


def get_dtype(llvm_type):
    """Integers and pointers are unsigned."""
    if isinstance(llvm_type, ir.VectorType):
        return get_dtype(llvm_type.element)
    if isinstance(llvm_type, ir.IntType):
        return np.dtype(bool if llvm_type.width == 1 else f"u{llvm_type.width // 8}")
    return np.dtype(_FLOAT_DTYPES.get(str(llvm_type), np.uint64))


def _to_signed(x):
    return x.view(f"i{x.itemsize}")


_OPERATORS = {
    **dict.fromkeys(("add", "fadd"), operator.add),
    **dict.fromkeys(("sub", "fsub"), operator.sub),
    **dict.fromkeys(("mul", "fmul"), operator.mul),
    "fdiv": operator.truediv,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "lshr": operator.rshift,
    "ashr": lambda a, b: (_to_signed(a) >> _to_signed(b)).view(a.dtype),
    "fneg": operator.neg,
    "select": np.where,
    "extractelement": lambda vector, index: vector[index[0]],
}
_CASTS = dict.fromkeys(("zext", "trunc", "uitofp", "fpext", "fptrunc", "inttoptr", "ptrtoint"), np.ndarray.astype) | {
    **dict.fromkeys(("sext", "sitofp"), lambda x, dtype: _to_signed(x).astype(dtype)),
    "fptosi": lambda x, dtype: x.astype(np.int64).astype(dtype),
    "bitcast": np.ndarray.view,
}
_INTRINSICS = {
    "fma": fused_multiply_add,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "ctpop": lambda x: np.bitwise_count(x).astype(x.dtype),
}


class Threads:
    """The state of a batch of blocks."""

    def __init__(self, memory, launch_tracker, launch, blocks):
        shared_bytes = launch.shared_bytes
        self.count = len(blocks) * BLOCK_THREADS
        self.thread_indices = np.tile(np.arange(BLOCK_THREADS, dtype=np.uint32), len(blocks))
        self.block_indices = np.repeat(np.array(blocks, np.uint32), BLOCK_THREADS)
        self.mask = np.ones(self.count, bool)
        self.active = np.arange(self.count)
        self.has_waited = np.full(self.count, not launch.may_start_early)
        self.copy_groups = [[]]  # of asynchronous copies that have not completed; the last one is still open
        self._global = memory
        self._launch_tracker = launch_tracker
        stride = (shared_bytes // 128 + 2) * 128
        self._shared = Memory(stride * len(blocks))
        self.shared_tracker = SharedMemoryTracker(len(blocks), stride)
        self._shared_starts = np.repeat(np.arange(len(blocks), dtype=np.uint64) * np.uint64(stride), BLOCK_THREADS)
        for index in range(len(blocks)):
            self._shared.map_range(index * stride, shared_bytes)

    def broadcast(self, values):
        return values if values.shape[-1] == self.count else np.broadcast_to(values, (*values.shape[:-1], self.count))

    def require_convergence(self, group_size):
        groups = self.mask.reshape(-1, group_size)
        assert (groups.all(axis=1) == groups.any(axis=1)).all(), f"only some of {group_size} threads are active"

    def resolve_addresses(self, addresses, is_shared):
        addresses = addresses + self._shared_starts if is_shared else self.broadcast(addresses)
        return self._shared if is_shared else self._global, addresses[self.active]

    def _record_access(self, addresses, nbytes, is_shared, is_write):
        if is_shared:
            self.shared_tracker.record_access(addresses, nbytes, self.active, is_write)
        else:
            self._launch_tracker.record_access(addresses, self.has_waited[self.active], is_write)

    def load(self, addresses, dtype, count, is_shared):
        memory, addresses = self.resolve_addresses(addresses, is_shared)
        values = np.zeros((count, self.count), dtype)
        values[:, self.active] = memory.load_elements(addresses, np.dtype(dtype), count)
        self._record_access(addresses, values.itemsize * count, is_shared, is_write=False)
        return values

    def store(self, addresses, values, is_shared):
        memory, addresses = self.resolve_addresses(addresses, is_shared)
        values = self.broadcast(np.atleast_2d(values))[:, self.active]
        memory.store_elements(addresses, values)
        self._record_access(addresses, values.itemsize * len(values), is_shared, is_write=True)


class Kernel:
    def __init__(self, module):
        function = module.globals[KERNEL_NAME]
        # Control flow is structured, so threads reconverge if the block that was emitted first always runs first.
        blocks = sorted(function.blocks, key=lambda block: int(block.terminator.name.lstrip(".")))
        self._block_indices = {id(block): index for index, block in enumerate(blocks)}
        self._registers = []
        self._slots = {}
        self._argument_slots = list(map(self._get_slot, function.args))
        self._blocks = [list(map(self._translate, block.instructions)) for block in blocks]

    def _get_slot(self, value):
        if id(value) not in self._slots:
            self._slots[id(value)] = len(self._registers)
            is_constant = isinstance(value, ir.Constant)
            self._registers.append(np.array([value.constant]).astype(get_dtype(value.type)) if is_constant else None)
        return self._slots[id(value)]

    def _translate(self, instruction):
        """Return a function of the threads and the operands, the operands' slots and the result's slot."""
        name = instruction.opname
        operands = list(instruction.operands)
        result = instruction
        if isinstance(instruction, ir.CallInstr):
            callee = operands.pop(0)
            if isinstance(callee, ir.InlineAsm):
                function = find_instruction(callee.asm)
            else:
                function = _ignore_threads(_INTRINSICS[callee.name.split(".")[1]])
        elif name == "store" and isinstance(operands[1], ir.AllocaInstr):
            result = operands[1]
            function = lambda threads, value, old: np.where(threads.mask, value, old)  # noqa: E731
        elif name == "br":
            targets = [self._block_indices[id(block)] for block in operands if isinstance(block, ir.Block)]
            operands = operands[: len(targets) - 1]
            function = lambda _, *condition: np.where(*condition, *targets) if condition else targets[0]  # noqa: E731
        else:
            function = _translate_plain(instruction)
        return function, list(map(self._get_slot, operands)), self._get_slot(result)

    def run_grid(self, memory, launch_tracker, launch):
        block_count = launch.block_count
        for first_block in range(0, block_count, _BATCH_BLOCKS):
            registers = list(self._registers)
            for slot, word in zip(self._argument_slots, launch.arguments, strict=True):
                registers[slot] = np.array([word], np.int64).view(np.uint64)
            threads = Threads(
                memory, launch_tracker, launch, range(block_count)[first_block : first_block + _BATCH_BLOCKS]
            )
            next_blocks = np.zeros(threads.count, np.int32)
            with np.errstate(all="ignore"):
                while (block_index := next_blocks.min()) != _EXIT:
                    threads.mask = next_blocks == block_index
                    threads.active = np.flatnonzero(threads.mask)
                    for function, operands, result in self._blocks[block_index]:
                        registers[result] = function(threads, *[registers[slot] for slot in operands])
                    next_blocks = np.where(threads.mask, registers[result], next_blocks)
            assert threads.has_waited.all(), "a thread ends without waiting for the previous kernel"


def _ignore_threads(function):
    return lambda _, *operands: function(*operands)


def _translate_plain(instruction):
    name = instruction.opname
    operands = instruction.operands
    dtype = get_dtype(instruction.type)
    if name in _OPERATORS:
        return _ignore_threads(_OPERATORS[name])
    if name in _CASTS:
        return lambda _, x: _CASTS[name](x, dtype)
    match name:
        case "icmp" | "fcmp":
            compare = getattr(operator, instruction.op[-2:])
            if instruction.op == "one":
                return lambda _, a, b: (a < b) | (a > b)
            return lambda _, a, b: compare(_to_signed(a), _to_signed(b)) if instruction.op[0] == "s" else compare(a, b)
        case "getelementptr":
            size = np.uint64(get_dtype(instruction.source_etype).itemsize)
            return lambda _, pointer, index: pointer + index * size
        case "extractvalue":
            return lambda _, values: values[instruction.indices[0]]
        case "alloca":
            return lambda _: np.zeros(1, get_dtype(instruction.allocated_type))
        case "load" if isinstance(operands[0], ir.AllocaInstr):
            return lambda _, value: value
        case "load":
            is_shared = operands[0].type.addrspace == _SHARED_SPACE
            if isinstance(instruction.type, ir.VectorType):
                return lambda threads, pointer: threads.load(pointer, dtype, instruction.type.count, is_shared)
            return lambda threads, pointer: threads.load(pointer, dtype, 1, is_shared)[0]
        case "store":
            return lambda threads, value, pointer: threads.store(
                pointer, value, operands[1].type.addrspace == _SHARED_SPACE
            )
        case "ret void":
            return lambda _: _EXIT
    raise NotImplementedError(name)
