"""Lowers a graph until every node is a view, part of a fused expression, or the result of a GPU kernel."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.fusion import EXPERT_MATMUL, PACK_ACTIVATIONS, WEIGHT_MATMUL
from ropewalk.backends.compiler.legalization import legalize_node, materialize_output, split_column_reduction
from ropewalk.backends.cuda.activation_layout import PACKED_DTYPE, STEP_COLUMNS, count_steps
from ropewalk.backends.cuda.kernel_call import wrap_address
from ropewalk.backends.cuda.kv_pages import WRITE_KV
from ropewalk.backends.cuda.weight_layout import WeightLayout, count_expert_rows
from ropewalk.backends.graph import FusionClass, Node, Op, Shape, rewrite_graph
from ropewalk.formats.quant_types import BF16, F32

_ADD = Op("add", FusionClass.ELEMENTWISE)
_DENSE_EXPERTS = Op("dense_experts")
_TILED_ATTENTION = Op("tiled_attention")
_DEQUANTIZE = Op("dequantize")
_GATHER = Op("take_stored")
_LOCATE_SLOTS = Op("locate_slots")
_MATMUL = Op("matmul")
_ROW_PRODUCT = Op("row_product")
_TRANSPOSE_WEIGHTS = Op("transpose_weights")


def lower_graph(outputs: Sequence[Node], exact: bool) -> list[Node]:
    """Return `outputs` in an equivalent graph. With `exact=True`, weights and activations are not rounded."""
    legal_outputs = [materialize_output(node) for node in rewrite_graph(outputs, _legalize_node)]
    lowered_outputs = rewrite_graph(legal_outputs, partial(_lower_node, exact))
    # A dynamic output is written to host memory, so no kernel may read it.
    return [
        views.make_copy(node) if node.is_dynamic and node.op.name != "retain_columns" else node
        for node in lowered_outputs
    ]


def _legalize_node(node: Node) -> Node | None:
    if node.op.name == "retain_columns":
        is_legal = all(map(views.is_contiguous, node.inputs))
        return None if is_legal else node.with_inputs(tuple(map(views.make_contiguous, node.inputs)))
    if (legal_node := legalize_node(node)) is not None:
        return legal_node
    return split_column_reduction(node) if node.op.name == "reduce_columns" else views.lower_to_view(node)


def make_node(op: Op, inputs: Sequence[Node], shape: Shape, like: Node, **params: object) -> Node:
    """Return a node with the class and dtype of `like`. The class matters to composites that read it."""
    return type(like)(op, tuple(inputs), shape, like.dtype, tuple(params.items()))


def _lower_node(exact: bool, node: Node) -> Node | None:
    match node.op.name:
        case "linear":
            return _lower_linear(node, exact)
        case "linear_gradient":
            return _lower_linear_gradient(node, exact)
        case "expert_linear":
            return _lower_expert_linear(node, exact)
        case "expert_matmul":
            source, matrices, expert_ids = node.inputs
            weights = _get_float_weights(matrices, source) if matrices.op.name == "stored" else matrices
            return make_node(_DENSE_EXPERTS, (source, weights, expert_ids), node.shape, node)
        case "attention_forward" | "attention_query_gradient" | "attention_key_gradient" as kind:
            if not exact and _fits_tensor_cores(node):
                return make_node(_TILED_ATTENTION, node.inputs, node.shape, node, kind=kind, **dict(node.params))
        case "lookup" if node.inputs[0].data.layout.type is F32:
            return make_node(_GATHER, node.inputs, node.shape, node)
        case "store_kv":
            pages, keys, values, *locations = node.inputs
            pool = pages.data
            slots = Node(_LOCATE_SLOTS, (pages, *locations), (*keys.shape[:2], 1), np.dtype(np.int64))
            memory = wrap_address(pool.get_layer_address(node.get_param("layer")), pool)
            memory = type(node)(memory.op, (), (), memory.dtype, data=memory.data)
            return make_node(WRITE_KV, (keys, values, slots, memory), keys.shape, node, layout=pool.layout)
    return None


def pack_activations(source: Node) -> Node:
    """Return `source` [tokens, columns] in the layout that a matmul reads."""
    shape = (source.shape[0], count_steps(source.shape[1]) * STEP_COLUMNS)
    base = views.get_base(source)
    is_attention = base.op.name == "attend" and views.is_contiguous(source) and base.shape[0] == source.shape[0]
    if is_attention and shape[1] == source.shape[1] == base.shape[1] * base.shape[2]:
        return Node(base.op, base.inputs, shape, PACKED_DTYPE, base.params)  # it writes that layout itself
    return _pack_rows(source, is_row_major=False)


def _pack_rows(source: Node, is_row_major: bool) -> Node:
    shape = (*source.shape[:-1], count_steps(source.shape[-1]) * STEP_COLUMNS)
    return Node(PACK_ACTIVATIONS, (source,), shape, PACKED_DTYPE, (("is_row_major", is_row_major),))


def _get_float_weights(matrix: Node, reader: Node) -> Node:
    """Return `matrix` as an array. Depending on `reader` keeps decoded matrices from all being live."""
    if matrix.data.layout.type is F32:
        return matrix
    if len(matrix.shape) == 2:
        return make_node(_DEQUANTIZE, (matrix, reader), matrix.shape, matrix)
    expert_count, row_count, column_count = matrix.shape
    expert_rows = count_expert_rows(matrix.data.layout, row_count)
    rows = make_node(_DEQUANTIZE, (matrix, reader), (expert_count * expert_rows, column_count), matrix)
    return views.make_view(rows, matrix.shape, (expert_rows * column_count, column_count, 1))


def _lower_expert_linear(node: Node, exact: bool) -> Node:
    source, matrices, *other_inputs = node.inputs
    layout = matrices.data.layout
    if exact or layout.type is F32:
        weights = _get_float_weights(matrices, source)
        shape, strides = (
            (first, third, second) for first, second, third in (weights.shape, views.get_strides(weights))
        )
        inputs = (source, views.make_view(weights, shape, strides), *other_inputs)
        return make_node(_DENSE_EXPERTS, inputs, node.shape, node, **dict(node.params))
    inputs = (_pack_rows(source, is_row_major=True), matrices, *other_inputs)
    return make_node(
        EXPERT_MATMUL, inputs, node.shape, node, layout=layout, result_scale=layout.result_scale, **dict(node.params)
    )


def _fits_tensor_cores(attention: Node) -> bool:
    """Return whether the rows of a dense attention op can be loaded as vectors of four float32."""
    arrays = [source for source in attention.inputs if len(source.shape) == 3 and source.shape[2] > 1]
    is_aligned = all(views.get_offset(source) % 4 == 0 for source in arrays) and attention.inputs[0].shape[2] % 4 == 0
    return attention.dtype == np.float32 and is_aligned


def _lower_linear(node: Node, exact: bool) -> Node:
    source, matrix, *optional_inputs = node.inputs
    layout = matrix.data.layout
    if exact or layout.type is F32:
        inputs = (views.make_contiguous(source), _get_float_weights(matrix, source))
        result = make_node(_ROW_PRODUCT, inputs, node.shape, node)
    else:
        inputs = (pack_activations(source), matrix)
        result = make_node(WEIGHT_MATMUL, inputs, node.shape, node, layout=layout, result_scale=layout.result_scale)
    if node.get_param("has_lora"):
        result = make_node(_ADD, (result, make_node(_MATMUL, optional_inputs[:2], node.shape, node)), node.shape, node)
    return result


def _lower_linear_gradient(node: Node, exact: bool) -> Node:
    """The transposed weights are a temporary bfloat16 matrix, so the forward kernel serves the backward pass too."""
    gradient, matrix = node.inputs
    layout = matrix.data.layout
    if exact or layout.type is F32:
        return make_node(_MATMUL, (gradient, _get_float_weights(matrix, gradient)), node.shape, node)
    shape = tuple(count_steps(size) * STEP_COLUMNS for size in reversed(matrix.shape))
    inputs = (pack_activations(gradient), Node(_TRANSPOSE_WEIGHTS, (matrix, gradient), shape, np.dtype(np.float16)))
    return make_node(
        WEIGHT_MATMUL, inputs, node.shape, node, layout=WeightLayout(BF16), result_scale=layout.result_scale
    )
