"""The ops of a mixture of experts.

Each token is assigned to k experts, listed by rank in `expert_ids` [token_count, k]. Values with one row for each
assignment are [token_count, k, size]. Expert weights are stacked matrices, whose first axis is the expert.
"""

from functools import reduce

from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.errors import InputError
from ropewalk.tensor.arithmetic import add, where
from ropewalk.tensor.core import FLOAT_DTYPES, Array, Op, Operand, array, format_type, promote_operands
from ropewalk.tensor.indexing import check_bounds
from ropewalk.tensor.linear_algebra import STORED
from ropewalk.tensor.reductions import reduce_row_sum, select_top_k
from ropewalk.tensor.views import arange, broadcast_to, expand_dims, full, slice_axis, swapaxes

__all__ = ["expert_linear", "gather_expert_scores", "select_experts", "sum_experts"]


def select_experts(scores: Array, k: int) -> Array:
    """Return int32 [token_count, k]: the columns of the k largest `scores` [token_count, expert_count] of each token.

    They are in descending order, and a tie goes to the lower index. Raises InputError if k is out of range.
    """
    if scores.ndim != 2 or not 1 <= k <= scores.shape[1]:
        raise InputError(f"k={k} experts cannot be selected from scores of {format_type(scores)}.")
    return select_top_k(scores, full(scores.shape[:1], k, INDEX_DTYPE), k)


def gather_expert_scores(scores: Array, expert_ids: Array) -> Array:
    """Return [token_count, k]: each token's `scores` [token_count, expert_count] at its `expert_ids`."""
    is_selected = expand_dims(expert_ids, 2) == arange(scores.shape[1])
    return reduce_row_sum(where(is_selected, expand_dims(scores, 1), 0)).reshape(expert_ids.shape)


def _add_ranks(x: Array) -> Array:
    token_count, k, size = x.shape
    return reduce(add, (slice_axis(x, 1, range(rank, rank + 1)).reshape(token_count, size) for rank in range(k)))


_SUM_EXPERTS = Op("sum_experts", definition=_add_ranks)
_SUM_EXPERTS.register_gradient(lambda dy, y, x: broadcast_to(expand_dims(dy, 1), x.shape))


def sum_experts(x: Array) -> Array:
    """Sum `x` [token_count, k, size] over its second axis, in order of rank. Raises InputError for another shape."""
    if x.ndim != 3 or not x.shape[1]:
        raise InputError(f"sum_experts needs [token_count, k, size] with k >= 1, not {format_type(x)}.")
    return _SUM_EXPERTS.make_node([x], (x.shape[0], x.shape[2]), x.dtype)


# In these primitives, `x` is [token_count, size] if a token's experts share their input, else [token_count, k, size].
# (x, matrices [expert_count, inputs, outputs], expert_ids): each assignment's `x @ matrices[expert]`. If the matrices
# are stored, this is the gradient of `expert_linear`.
_EXPERT_MATMUL = Op("expert_matmul")
# (x, y, expert_ids) -> [expert_count, inputs, outputs]: the sum of `outer(x, y)` over each expert's assignments.
_EXPERT_OUTER_PRODUCT = Op("expert_outer_product")
# (x, stored matrices [expert_count, outputs, inputs], expert_ids, then scale and bias as the parameters say).
_EXPERT_LINEAR = Op("expert_linear")


def _multiply_experts(x: Array, matrices: Array, expert_ids: Array) -> Array:
    return _EXPERT_MATMUL.make_node([x, matrices, expert_ids], (*expert_ids.shape, matrices.shape[2]), x.dtype)


def _multiply_transposed(x: Array, matrices: Array, expert_ids: Array, **affine: Array | None) -> Array:
    """Return each assignment's `x @ matrices[expert].T`. Only stored matrices take a `scale` and a `bias`."""
    if matrices.op is not STORED:
        return _multiply_experts(x, swapaxes(matrices, 1, 2), expert_ids)
    inputs = [x, matrices, expert_ids, *(table for table in affine.values() if table is not None)]
    flags = {f"has_{name}": affine.get(name) is not None for name in ("scale", "bias")}
    return _EXPERT_LINEAR.make_node(inputs, (*expert_ids.shape, matrices.shape[1]), x.dtype, **flags)


def _sum_outer_products(x: Array, y: Array, expert_ids: Array, expert_count: int) -> Array:
    return _EXPERT_OUTER_PRODUCT.make_node([x, y, expert_ids], (expert_count, x.shape[-1], y.shape[-1]), x.dtype)


def _sum_if_shared(gradient: Array, x: Array) -> Array:
    return sum_experts(gradient) if x.ndim == 2 else gradient


@_EXPERT_MATMUL.register_gradient
def _differentiate_matmul(dy: Array, y: Array, x: Array, matrices: Array, ids: Array) -> tuple[Array | None, ...]:
    dx = _sum_if_shared(_multiply_transposed(dy, matrices, ids), x)
    return dx, None if matrices.op is STORED else _sum_outer_products(x, dy, ids, len(matrices)), None


@_EXPERT_OUTER_PRODUCT.register_gradient
def _differentiate_outer_product(dz: Array, z: Array, x: Array, y: Array, ids: Array) -> tuple[Array | None, ...]:
    return _sum_if_shared(_multiply_transposed(y, dz, ids), x), _multiply_experts(x, dz, ids), None


@_EXPERT_LINEAR.register_gradient
def _differentiate_linear(
    dy: Array, y: Array, x: Array, matrices: Array, ids: Array, *affine: Array, has_scale: bool, has_bias: bool
) -> tuple[Array | None, ...]:
    table_gradients = []
    ones = full((len(x), 1), 1, x.dtype)
    if has_scale:
        products = dy * _multiply_transposed(x, matrices, ids)
        table_gradients.append(_sum_outer_products(ones, products, ids, len(matrices)).squeeze(1))
    if has_bias:
        table_gradients.append(_sum_outer_products(ones, dy, ids, len(matrices)).squeeze(1))
    dx = _multiply_experts(dy * affine[0][ids] if has_scale else dy, matrices, ids)
    return _sum_if_shared(dx, x), None, None, *table_gradients


def expert_linear(
    x: Operand,
    matrices: Array,
    expert_ids: Operand,
    scale: Array | None = None,
    bias: Array | None = None,
    low_rank: tuple[Array, Array] | None = None,
) -> Array:
    """Return [token_count, k, outputs]: `x @ matrices[e].T * scale[e] + bias[e]` for each e in `expert_ids`.

    Args:
        x: [token_count, inputs], or [token_count, k, inputs] with a row for each of a token's experts.
        matrices: [expert_count, outputs, inputs], which may be stored.
        expert_ids: int32 [token_count, k].
        scale: [expert_count, outputs].
        bias: [expert_count, outputs].
        low_rank: A LoRA adapter for each expert, (a [expert_count, rank, inputs], b [expert_count, rank, outputs]).
            It adds `x @ a[e].T @ b[e]`.

    Raises:
        InputError: If the shapes or dtypes do not match, or an id is out of range.
    """
    x, matrices, expert_ids = array(x), array(matrices), array(expert_ids)
    if (
        matrices.ndim != 3
        or expert_ids.ndim != 2
        or 0 in (*matrices.shape, expert_ids.shape[1])
        or x.shape not in ((expert_ids.shape[0], matrices.shape[2]), (*expert_ids.shape, matrices.shape[2]))
        or x.dtype != matrices.dtype
        or x.dtype not in FLOAT_DTYPES
    ):
        raise InputError(
            "expert_linear needs float x [token_count, inputs] or [token_count, k, inputs], matrices [expert_count, "
            "outputs, inputs] of the same dtype and expert_ids [token_count, k]; "
            f"not {format_type(x)}, {format_type(matrices)} and {format_type(expert_ids)}."
        )
    expert_count, output_size, input_size = matrices.shape
    expert_ids = check_bounds(expert_ids, expert_count, allow_negative=False)

    def validate_operand(name: str, operand: Array, *shape: int) -> Array:
        (operand,) = promote_operands(name, [operand], [x.dtype])
        if operand.shape != (expert_count, *shape):
            raise InputError(f"{name} has shape {operand.shape}, expected {(expert_count, *shape)}.")
        return operand

    scale = None if scale is None else validate_operand("scale", scale, output_size)
    bias = None if bias is None else validate_operand("bias", bias, output_size)
    if matrices.op is STORED:
        y = _multiply_transposed(x, matrices, expert_ids, scale=scale, bias=bias)
    else:
        y = _multiply_transposed(x, matrices, expert_ids)
        y = y if scale is None else y * scale[expert_ids]
        y = y if bias is None else y + bias[expert_ids]
    if low_rank:
        rank = max((1, *low_rank[0].shape[1:2]))
        a = validate_operand("low_rank[0]", low_rank[0], rank, input_size)
        b = validate_operand("low_rank[1]", low_rank[1], rank, output_size)
        y = y + _multiply_experts(_multiply_transposed(x, a, expert_ids), b, expert_ids)
    return y
