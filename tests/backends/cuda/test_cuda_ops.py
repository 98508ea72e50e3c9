"""Fused expressions, dense matmul, indexing and top-k on the GPU, against the CPU back end."""

import numpy as np
import pytest
from support.gpu_devices import open_test_backend, run_function
from support.stored_matrices import draw_normal

from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.tensor.program import get_input_specs
from ropewalk.tensor.reductions import retain_columns

INDICES = np.array([2, -1, 0, 2], np.int32)
CASES = {
    "math": (lambda x: T.tanh(x) + T.exp(x) * T.sin(x) + T.log(abs(x)) + T.gelu(x), [(5, 7)]),
    "broadcast": (lambda x, y: T.where(x > y, x, y * 2), [(3, 1, 5), (4, 1)]),
    "cast": (
        lambda x: (x * 100).astype(np.int32).astype(np.float32) + x.astype(np.float16).astype(np.float32),
        [(1100,)],
    ),
    "strided": (lambda x: T.concatenate([x.T[::2], x.T[1:3] + 1]), [(6, 5)]),
    "softmax": (T.softmax, [(9, 40)]),
    "layer_norm": (T.layer_norm, [(3, 700)]),
    "wide_rows": (T.log_softmax, [(2, 6500)]),
    "float64": (lambda x: T.logsumexp(x.astype(np.float64)), [(3, 70)]),
    "column_sum": (lambda x: x.sum(0) + x.max(0), [(150, 3)]),
    "rope": (
        lambda x: T.rope(x, T.arange(3) * 1000, T.Rope(dims=8)) + T.rope(x, T.arange(3), T.Rope(mode="normal")),
        [(3, 2, 12)],
    ),
    "matmul": (lambda a, b: a @ b, [(2, 1, 70, 37), (3, 37, 66)]),
    "transposed_matmul": (lambda a, b: a.T @ b.T, [(200, 5), (3, 200)]),
    "gather": (lambda x: x[T.array(INDICES)], [(4, 6)]),
    "scatter_add": (T.grad(lambda x: (x[T.array(INDICES)] ** 2).sum()), [(4, 6)]),
    "empty": (lambda x: x.sum(1), [(3, 0)]),
}


@pytest.mark.parametrize("name", CASES)
def test_op_matches_cpu(name):
    function, shapes = CASES[name]
    values = [draw_normal(*shape) for shape in shapes]
    backends = open_test_backend(), open_backend()
    (actual,), (expected,) = (run_function(backend, lambda *x: [function(*x)], *values) for backend in backends)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


def test_top_k_matches_cpu_with_ties_masks_and_non_finite_values(gpu):
    logits = draw_normal(7, 2000)
    logits[1] = 1  # every key reaches the first threshold, which overflows the candidate list
    logits[2, [7, 900]] = np.nan, np.inf
    logits[3, 5:] = -np.inf
    filters = np.full((7, 1 + 63), -1, np.int32)
    filters[:, 0] = [1, 20, 5, 9, 12, 0, 33]
    filters[4, 1:] = 0x01000010

    def select_columns(x, filters):
        columns = T.select_top_k(x, filters, 32)
        return [columns, retain_columns(x, columns)]

    columns, retained = run_function(gpu, select_columns, logits, filters)
    np.testing.assert_array_equal(columns, run_function(open_backend(), select_columns, logits, filters)[0])
    for row, selected in enumerate(columns):
        defined = selected[selected >= 0] if selected[0] >= 0 else slice(None)
        np.testing.assert_array_equal(retained[row, defined], logits[row, defined])


def test_buffers_pass_between_programs_without_a_download(gpu, monkeypatch):
    values = draw_normal(3, 5)
    program = T.Program.from_function(gpu, lambda x, y: [x + y], get_input_specs([values, values]))
    with monkeypatch.context() as patch:
        patch.setattr(gpu.device, "download_array", None)
        (doubled,) = program.run_on_device(gpu.upload_array(values), values)
        (quadrupled,) = program.run_on_device(doubled, doubled)
    np.testing.assert_array_equal(np.stack([doubled, quadrupled]), [2 * values, 4 * values])
