"""The inline PTX instructions, written from the manual's descriptions and fragment layouts."""

import re
from functools import partial

import numpy as np

_INSTRUCTIONS = {}  # by pattern; the pattern's groups are the first arguments


def find_instruction(text):
    for pattern, function in _INSTRUCTIONS.items():
        if match := re.search(pattern, text):
            return partial(function, *match.groups())
    raise NotImplementedError(text)


def _register(pattern):
    return lambda function: _INSTRUCTIONS.setdefault(pattern, function)


def fused_multiply_add(a, b, c):
    return (a.astype(np.longdouble if a.itemsize == 8 else np.float64) * b + c).astype(a.dtype)


def _round_to_half(values, half_format):
    if half_format == "f16":
        return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), np.uint32(0x7FFF), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _unpack_halves(words, half_format):
    """Return float64 [..., 2], or [..., 1] for TF32."""
    if half_format == "tf32":
        return (words & 0xFFFFE000).view(np.float32).astype(np.float64)[..., None]
    halves = np.stack([words & 0xFFFF, words >> 16], axis=-1)
    values = halves.astype(np.uint16).view(np.float16) if half_format == "f16" else (halves << 16).view(np.float32)
    return values.astype(np.float64)


@_register(r"^mov\.u32 \$0, (.*);")
def _read_special(name, threads):
    return {"%tid.x": threads.thread_indices, "%ctaid.x": threads.block_indices}.get(name, np.zeros(1, np.uint32))


@_register(r"^bar\.sync")
def _synchronize_block(threads):
    threads.require_convergence(256)
    threads.shared_tracker.record_barrier(threads.mask[::256])


@_register(r"^griddepcontrol\.wait")
def _wait_for_previous_kernel(threads):
    threads.has_waited |= threads.mask


@_register(r"^cp\.async\.commit_group")
def _commit_copies(threads):
    threads.copy_groups.append([])


@_register(r"^cp\.async\.wait_group (\d+)")
def _wait_for_copies(pending_count, threads):
    active = threads.active
    while len(threads.copy_groups) > 1 + int(pending_count):
        for copying_threads, target, words in threads.copy_groups.pop(0):
            threads.active = copying_threads
            threads.store(target, words, is_shared=True)
    threads.active = active


@_register(r"^(?:griddepcontrol\.launch_dependents|fence)")
def _order_memory(_):
    """These have no effect in lockstep."""


@_register(r"^cp\.async\.bulk\.prefetch")
def _prefetch(threads, address, size):
    assert not (threads.broadcast(size)[threads.active] % 16).any()
    for end in (address, address + size - np.uint64(16)):
        threads.load(end, np.uint32, 4, is_shared=False)


@_register(r"^cp\.async\.cg")
def _copy_to_shared(threads, target, source):
    """The target is NaN until the copy is awaited."""
    words = threads.load(source, np.uint32, 4, is_shared=False)
    threads.store(target, np.full_like(words, 0xFFFFFFFF), is_shared=True)
    threads.copy_groups[-1].append((threads.active, target, words))


@_register(r"^ld\.global.*?(?:\.v(\d))?\.u32")
def _load_words(count, threads, address):
    words = threads.load(address, np.uint32, int(count or 1), is_shared=False)
    return words if count else words[0]


@_register(r"^st\.global")
def _store_words(threads, address, *words):
    threads.store(address, np.stack(np.broadcast_arrays(*words)), is_shared=False)


@_register(r"^atom\.shared\.add")
def _increment_shared(threads, address):
    """Threads take turns in reverse order, since a kernel may not rely on any order."""
    results = np.zeros(threads.count, np.uint32)
    memory, addresses = threads.resolve_addresses(address, is_shared=True)
    memory.load_elements(addresses, results.dtype, 1)
    counters = memory.contents.view(np.uint32)
    for thread, index in zip(threads.active[::-1], addresses[::-1] // 4, strict=True):
        results[thread] = counters[index]
        counters[index] += 1
    return results


@_register(r"^shfl\.sync\.(\w+)")
def _shuffle(mode, threads, values, lane):
    threads.require_convergence(32)
    own = np.arange(threads.count)
    return threads.broadcast(values)[own ^ lane % 32 if mode == "bfly" else own // 32 * 32 + lane % 32]


@_register(r"vote\.sync\.ballot")
def _collect_votes(threads, condition):
    threads.require_convergence(32)
    return np.packbits(threads.broadcast(condition) != 0, bitorder="little").view(np.uint32).repeat(32)


@_register(r"^bfind")
def _find_highest_bit(_, word):
    return (np.frexp(word.astype(np.float64))[1] - 1).astype(np.uint32)


@_register(r"^prmt")
def _permute_bytes(_, low, high, selector):
    assert not (selector & 0x8888).any()
    source = low.astype(np.uint64) | high.astype(np.uint64) << 32
    return sum((source >> 8 * (selector >> 4 * index & 7) & 0xFF) << 8 * index for index in range(4)).astype(np.uint32)


@_register(r"^cvt\.rn\.(\w+)x2")
def _pack_halves(half_format, _, high, low):
    return _round_to_half(high, half_format) << 16 | _round_to_half(low, half_format)


@_register(r"^fma\.rn\.bf16x2")
def _fma_pairs(_, *words):
    a, b, c = (_unpack_halves(word, "bf16") for word in words)
    halves = _round_to_half(a * b + c, "bf16")
    return halves[..., 0] | halves[..., 1] << 16


@_register(r"^max\.f32")
def _find_maximum(_, a, b):
    return np.fmax(a, b)


@_register(r"^ex2\.approx")
def _exp2(_, x):
    return np.where(x < -126, 0, np.exp2(x))


def _get_active_warps(threads, registers):
    """Return [warp, quad, member, register]."""
    return np.stack([threads.broadcast(values)[threads.active] for values in registers], -1).reshape(
        -1, 8, 4, len(registers)
    )


def _multiply_fragments(threads, sums, a_words, b, half_format):
    """`b` is [warp, inner, column_count]."""
    # Register 2 * h + r holds row 8 * r + quad and columns 8 * h + 2 * member + (0, 1), or in TF32 4 * h + member.
    a = _unpack_halves(_get_active_warps(threads, a_words), half_format).reshape(len(b), 8, 4, 2, 2, -1)
    product = a.transpose(0, 4, 1, 3, 2, 5).reshape(len(b), 16, -1) @ b
    # Register 4 * j + 2 * r + e holds row 8 * r + quad and column 8 * j + 2 * member + e.
    fragments = product.reshape(len(b), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(sums), -1)
    results = np.stack([threads.broadcast(values) for values in sums])
    results[:, threads.active] += fragments
    return results


@_register(r"^mma\.sync.*\.f32\.(\w+)\.\w+\.f32 ")
def _mma(half_format, threads, *operands):
    threads.require_convergence(32)
    # Register h holds rows 8 * h + 2 * member + (0, 1) of column `quad`.
    b = _unpack_halves(_get_active_warps(threads, operands[4:6]), half_format).transpose(0, 3, 2, 4, 1)
    return _multiply_fragments(threads, operands[6:], operands[:4], b.reshape(len(b), -1, 8), half_format)


@_register(r"^ldmatrix")
def _load_matrices(threads, row_address):
    threads.require_convergence(32)
    rows = threads.load(row_address, np.uint32, 4, is_shared=True)
    return rows.reshape(4, -1, 4, 8).transpose(2, 1, 3, 0).reshape(4, -1)


@_register(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16")
def _warpgroup_mma(width, threads, *operands):
    threads.require_convergence(128)
    column_count = int(width)
    sums = operands[: column_count // 2]
    lane = threads.thread_indices.astype(np.uint64) % 32
    for start in range(len(sums), len(operands), 5):
        descriptor = operands[start + 4]
        address, inner_stride, column_stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        # A lane reads one row of a matrix: of 8 columns of the result, and the first or last 8 inner indices.
        first_address = address + lane % 8 * 16 + lane // 8 % 2 * inner_stride + lane // 16 * column_stride
        rows = [
            threads.load(first_address + group * column_stride, np.uint32, 4, is_shared=True)[:, threads.active]
            for group in range(0, column_count // 8, 2)
        ]
        b = _unpack_halves(np.stack(rows), "bf16").reshape(len(rows), 4, -1, 2, 2, 8, 2).transpose(2, 4, 1, 6, 0, 3, 5)
        sums = _multiply_fragments(threads, sums, operands[start : start + 4], b.reshape(-1, 16, column_count), "bf16")
    return sums


@_register(r"^wgmma\.wait_group")
def _wait_for_warpgroup_mma(_, *sums):
    return sums
