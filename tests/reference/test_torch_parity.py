"""Values and gradients against PyTorch, for every op that it has."""

import operator
from functools import partial

import numpy as np
import pytest
from support.arrays import assert_close, compute_vjp, make_random_arrays

from ropewalk import tensor as T

pytestmark = pytest.mark.reference

X = (3, 5, 37)
ROW = (37,)
IDS = np.array([[2, 0, 2, 1, 1]] * 3)
Q = (2, 70, 4, 16)
KV = (2, 70, 2, 16)


def generate_cases(torch, F):
    """Yield a name, the ropewalk function, the PyTorch function, and the input shapes."""

    def make_torch_attention(**options):
        return lambda *qkv: F.scaled_dot_product_attention(
            *[tensor.transpose(1, 2) for tensor in qkv], enable_gqa=True, **options
        ).transpose(1, 2)

    def make_torch_pool(f):
        return lambda x: f(x.movedim(-1, 1), (2, 3)).movedim(1, -1)

    def compute_torch_cross_entropy(x, labels):
        return F.cross_entropy(x.movedim(-1, 1), labels, reduction="none")

    ids = torch.tensor(IDS)
    band = torch.ones(70, 70, dtype=bool).tril().triu(-8)
    for name in ("exp", "tanh", "sin", "cos", "erfc", "abs", "sigmoid", "relu", "square", "negative"):
        yield name, getattr(T, name), getattr(torch, name), X
    for name in ("log", "sqrt"):
        yield name, *[partial(lambda f, x: f(x * x + 0.1), getattr(xp, name)) for xp in (T, torch)], X
    for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum"):
        yield name, getattr(T, name), getattr(torch, name), X, ROW
    for name in ("sum", "mean", "softmax", "log_softmax", "logsumexp"):
        yield name, partial(getattr(T, name), axis=1), partial(getattr(torch, name), dim=1), X
    yield "max", lambda x: x.max((0, 2)), lambda x: x.amax((0, 2)), X
    yield "min", lambda x: x.min(1), lambda x: x.amin(1), X
    yield "var", lambda x: x.var(1), lambda x: x.var(1, correction=0), X
    yield "power", *[lambda x, y: (x * x + 0.5) ** y] * 2, X, ROW
    yield "clip", *[partial(lambda xp, x: xp.clip(x, -0.5, 1), xp) for xp in (T, torch)], X
    yield "where", *[partial(lambda xp, a, b: xp.where(a > b, a, b * 2), xp) for xp in (T, torch)], X, ROW
    yield "concatenate", *[partial(lambda xp, *x: xp.concatenate(x, 1), xp) for xp in (T, torch)], X, (3, 2, 37)
    yield "index", lambda x: x[IDS, 1::2], lambda x: x[ids, 1::2], X
    yield "take_along_axis", lambda x: T.take_along_axis(x, IDS, 1), lambda x: x.gather(1, ids), (3, 4)
    yield "silu", T.silu, F.silu, X
    yield "gelu", T.gelu, F.gelu, X
    yield "gelu_tanh", T.gelu_tanh, partial(F.gelu, approximate="tanh"), X
    yield "matmul", operator.matmul, operator.matmul, X, (2, 1, 37, 9)
    yield "linear", T.linear, F.linear, X, (9, 37)
    yield "lookup", lambda w: T.lookup(w, IDS), lambda w: F.embedding(ids, w), (4, 37)
    yield "rms_norm", partial(T.rms_norm, axis=1), lambda x, w: F.rms_norm(x, X[1:], w, 1e-6), X, X[1:]
    yield "layer_norm", T.layer_norm, lambda x, w, b: F.layer_norm(x, ROW, w, b), X, ROW, ROW
    yield "classes", lambda x: T.cross_entropy(x, IDS), lambda x: compute_torch_cross_entropy(x, ids), X
    yield "probabilities", T.cross_entropy, lambda x, p: compute_torch_cross_entropy(x, p.movedim(-1, 1)), X, X
    yield "causal", T.attention, make_torch_attention(is_causal=True), Q, KV, KV
    yield "bidirectional", partial(T.attention, causal=False, scale=0.3), make_torch_attention(scale=0.3), Q, KV, KV
    yield "window", partial(T.attention, window=9), make_torch_attention(attn_mask=band), Q, KV, KV
    yield "avg_pool", partial(T.avg_pool, size=(2, 3)), make_torch_pool(F.avg_pool2d), (2, 4, 9, 5)
    yield "max_pool", partial(T.max_pool, size=(2, 3)), make_torch_pool(F.max_pool2d), (2, 4, 9, 5)
    yield "patch_conv", T.patch_conv, lambda *x: F.conv2d(*x, stride=2).movedim(1, -1), (2, 3, 4, 6), (5, 3, 2, 2), (5,)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-5), (np.float64, 1e-11)])
def test_values_and_gradients_match_pytorch(dtype, tolerance):
    import torch

    for name, function, torch_function, *shapes in generate_cases(torch, torch.nn.functional):
        print(name)  # on a failure, the last name printed identifies the case
        inputs = make_random_arrays(*shapes, dtype=dtype)
        tensors = [torch.tensor(tensor, requires_grad=True) for tensor in inputs]
        expected = torch_function(*tensors)
        (dy,) = make_random_arrays(expected.shape, dtype=dtype, seed=1)
        expected.backward(torch.tensor(dy))
        y, gradients = compute_vjp(function, inputs, dy)
        for actual, reference in zip(
            [y, *gradients], [expected.detach(), *[tensor.grad for tensor in tensors]], strict=True
        ):
            assert_close(actual, reference.numpy(), tolerance)
