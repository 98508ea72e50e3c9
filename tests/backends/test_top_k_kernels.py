"""Top-k selection, and the matmul that prunes outputs which cannot be in the top k."""

import gguf
import numpy as np
import pytest
from support.comparisons import assert_bitwise_equal

from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.formats import StoredTensor
from ropewalk.formats.quant_types import Q8_0
from ropewalk.integer_math import ceil_div

pytestmark = pytest.mark.usefixtures("target")

ROW_COUNT = 20_011
COLUMN_COUNT = 96


class TopKMatmul:
    """One Q8_0 matrix, stored both for top-k pruning and in the default layout. Half of its scales are negative."""

    def __init__(self, mutate_blocks=lambda blocks: None, masked=False):
        self.rng = np.random.default_rng(0)
        data = gguf.quantize(
            self.rng.standard_normal((ROW_COUNT, COLUMN_COUNT), np.float32), gguf.GGMLQuantizationType.Q8_0
        )
        blocks = data.reshape(ROW_COUNT, -1, Q8_0.block_bytes)
        blocks[..., 1] ^= self.rng.choice(np.uint8([0, 0x80]), blocks.shape[:2])
        mutate_blocks(blocks)
        backend = open_backend(threads=3)
        tokens = T.SymbolicDim("tokens", 4)
        tensor = StoredTensor.from_bytes_factory(Q8_0, (ROW_COUNT, COLUMN_COUNT), lambda: data)
        pruned, unpruned = (
            T.wrap_storage(backend.store_matrix(tensor, for_top_k=for_top_k), tensor.shape)
            for for_top_k in (True, False)
        )
        x = T.placeholder((tokens, COLUMN_COUNT))
        top_k = T.placeholder((tokens, 1 + ceil_div(ROW_COUNT, 32))[: 1 + masked], np.int32)
        self.matrices = pruned, unpruned
        self.program = T.Program(backend, [x, top_k], [T.linear(x, pruned, top_k=top_k), T.linear(x, unpruned)])

    def __call__(self, *top_ks):
        return self.program(self.rng.standard_normal((len(top_ks), COLUMN_COUNT), np.float32), np.int32(top_ks))


def assert_same_top_k(pruned, unpruned, top_k):
    is_top_k = unpruned >= np.sort(unpruned)[-top_k]
    assert_bitwise_equal(pruned[is_top_k], unpruned[is_top_k])
    assert pruned[~is_top_k].max() < unpruned[is_top_k].min()
    assert (pruned >= unpruned).all()


@pytest.mark.parametrize("top_k", [1, 2, 40, 128])
def test_pruning_keeps_top_k_exact_and_other_outputs_lower(top_k):
    matmul = TopKMatmul()
    for _ in range(20):
        (pruned,), (unpruned,) = matmul(top_k)
        assert_same_top_k(pruned, unpruned, top_k)
        assert (pruned != unpruned).any()  # otherwise nothing was pruned


def test_pruning_uses_each_tokens_k():
    matmul = TopKMatmul()
    top_ks = (1, 3, 2, 1)
    for iteration in range(5):
        for pruned, unpruned, top_k in zip(*matmul(*top_ks), top_ks, strict=True):
            assert_same_top_k(pruned, unpruned, top_k)
            assert iteration or (pruned != unpruned).any()


def test_pruning_backs_off_after_too_many_survivors():
    matmul = TopKMatmul()
    matmul(128, 128)
    assert_bitwise_equal(*matmul(1, 1))
    assert any((pruned != unpruned).any() for pruned, unpruned in (matmul(1, 1) for _ in range(110)))


@pytest.mark.parametrize("allowed_fractions", [(0.001,), (0.9,), (0.5, 0.0002, 1.0)])
def test_masked_outputs_do_not_affect_top_k(allowed_fractions):
    matmul = TopKMatmul(masked=True)
    allowed = (
        matmul.rng.random((len(allowed_fractions), 32 * ceil_div(ROW_COUNT, 32))) < np.array(allowed_fractions)[:, None]
    )
    top_ks = np.insert(np.packbits(allowed, axis=1, bitorder="little").view(np.int32), 0, 6, axis=1)
    pruned, unpruned = matmul(*top_ks)
    selected = T.select_top_k(T.array(pruned), T.array(top_ks), max_k=6).numpy()
    for row, ids in enumerate(selected):
        expected = [index for index in np.argsort(-unpruned[row]) if allowed[row, index]][:6]
        assert ids[ids >= 0].tolist() == expected
        assert_bitwise_equal(pruned[row, expected], unpruned[row, expected])


@pytest.mark.parametrize("low_bits", [0, 3])
def test_upper_bound_holds_for_extreme_fine_bits(low_bits):
    def set_low_bits(blocks):
        blocks[..., 2:] = blocks[..., 2:] & 0xFC | low_bits
        blocks[1::2] = blocks[:-1:2]  # and every output ties with another

    matmul = TopKMatmul(set_low_bits)
    for _ in range(20):
        (pruned,), (unpruned,) = matmul(5)
        assert_same_top_k(pruned, unpruned, 5)


@pytest.mark.parametrize("top_ks", [(0,), (129,), (-1,), (1, 40, 0)])
def test_top_k_matmul_is_exact_when_pruning_is_disabled(top_ks):
    assert_bitwise_equal(*TopKMatmul()(*top_ks))


def test_pruning_propagates_nan():
    def insert_nan_scale(blocks):
        blocks[15_000, 1, :2] = 0xFF

    (pruned,), _ = TopKMatmul(insert_nan_scale)(1)
    assert np.isnan(pruned).nonzero()[0].tolist() == [15_000]


def test_lookup_includes_fine_bits():
    rows = T.array([0, 17, 9_999, ROW_COUNT - 1], np.int32)
    assert_bitwise_equal(*(T.lookup(matrix, rows).numpy() for matrix in TopKMatmul().matrices))


@pytest.mark.parametrize("column_count", [3, 32, 1001])
def test_select_top_k_matches_stable_sort(column_count):
    x = np.random.default_rng(column_count).integers(-40, -1, (7, column_count)).astype(np.float32)  # with many ties
    x[1] = np.arange(column_count)
    x[2, 1:] = -np.inf
    x[3, -1] = np.nan
    top_ks = [1, 8, 8, 5, 8, 0, 9]
    selected = T.select_top_k(T.array(x), T.array(top_ks, np.int32), max_k=8).numpy()
    for row, k, actual in zip(np.where(np.isnan(x), np.inf, x), top_ks, selected, strict=True):
        expected = [column for column in np.argsort(-row, kind="stable")[: k if k <= 8 else 0] if row[column] > -np.inf]
        assert actual.tolist() == expected + [-1] * (8 - len(expected))
