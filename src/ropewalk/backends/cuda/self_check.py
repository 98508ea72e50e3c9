"""Compares a GPU's tensor-core kernels with the CPU back end, once for each GPU model, driver and version."""

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.compiler import kernel_cache
from ropewalk.backends.cpu.backend import CpuBackend
from ropewalk.backends.cuda.backend import CudaBackend
from ropewalk.backends.cuda.device import Device
from ropewalk.backends.graph import Node, Op
from ropewalk.backends.interface import INDEX_DTYPE, PAGE_SIZE, Backend, PageShape
from ropewalk.errors import DeviceError, DeviceUnavailableError
from ropewalk.formats.checkpoint import StoredTensor
from ropewalk.formats.quant_types import F32, Q4_K

_TOKEN_COUNTS = (3, 70)  # which select different kernels
_HEAD_SIZE = 32
_MATRIX_SHAPE = (4 * _HEAD_SIZE, 256)
_TOLERANCE = 0.03  # several times the rounding error of either back end


def validate_device(device: Device) -> None:
    """Raise DeviceUnavailableError unless `device` agrees with the CPU and is batch-invariant."""
    key = f"{device.name} {device.target} {device.driver_version}"
    name = "checked_" + kernel_cache.compute_digest(key.encode()).hex()[:32]
    path = kernel_cache.get_kernel_path(kernel_cache.compute_cache_version(), name)
    if kernel_cache.read_kernel(path) is not None:
        return
    host = CpuBackend(threads=1)
    expected = _compute_attention(host, _TOKEN_COUNTS[1])
    try:
        few, many = (_compute_attention(CudaBackend(device, host), count) for count in _TOKEN_COUNTS)
    except DeviceError as error:
        raise DeviceUnavailableError(f"{device.name} failed its self-check: {error}") from error
    relative_error = np.linalg.norm(many - expected) / np.linalg.norm(expected)
    is_batch_invariant = np.array_equal(few, many[: len(few)])
    if not (relative_error < _TOLERANCE and is_batch_invariant):
        raise DeviceUnavailableError(
            f"{device.name} failed its self-check: relative error {relative_error:.2g} (limit: {_TOLERANCE}), "
            f"batch-invariant: {is_batch_invariant}. Use device cpu."
        )
    kernel_cache.write_kernel(path, b"")


def _compute_attention(backend: Backend, token_count: int) -> NDArray[np.float32]:
    """Return causal self-attention over a quantized projection of random tokens."""

    def make_node(name: str, inputs: tuple[Node, ...], shape: tuple[int, ...], **params: object) -> Node:
        return Node(Op(name), inputs, shape, np.dtype(np.float32), tuple(params.items()))

    def make_leaf(name: str, data: object, shape: tuple[int, ...], dtype: type | np.dtype = np.float32) -> Node:
        return Node(Op(name), (), shape, np.dtype(dtype), data=data)

    generator = np.random.default_rng(0)
    weights = generator.standard_normal(_MATRIX_SHAPE, np.float32) / 16
    tokens = generator.standard_normal((PAGE_SIZE, _MATRIX_SHAPE[1]), np.float32)[:token_count]
    tensor = StoredTensor.from_bytes_factory(F32, _MATRIX_SHAPE, lambda: weights)
    matrix = make_leaf("stored", backend.store_matrix(tensor, Q4_K), _MATRIX_SHAPE)
    pool = backend.reserve_pages(PageShape(layer_count=1, head_count=4, head_size=_HEAD_SIZE), 1)
    pool.commit_page(0)
    pages = make_leaf("stored", pool, ())
    zeros, indices, stops = (
        make_leaf("constant", np.array(values, INDEX_DTYPE), (token_count,), INDEX_DTYPE)
        for values in ([0] * token_count, range(token_count), range(1, token_count + 1))
    )
    source = make_leaf("constant", tokens, tokens.shape)
    projected = make_node("linear", (source, matrix), (token_count, _MATRIX_SHAPE[0]), has_lora=False, has_top_k=False)
    heads = make_node("reshape", (projected,), (token_count, 4, _HEAD_SIZE))
    kv_write = make_node("store_kv", (pages, heads, heads, zeros, zeros, indices), (0,), layer=0)
    inputs = (heads, pages, kv_write, zeros, zeros, indices, stops)
    attended = make_node("attend", inputs, heads.shape, layer=0, scale=0.05, window=None)
    results = backend.compile_graph([], [attended]).run([], {})
    assert results
    return results[0]
