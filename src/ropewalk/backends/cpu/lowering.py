"""Lowers a graph until every node is a view, part of a fused expression, or the result of a CPU kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.fusion import EXPERT_MATMUL, PACK_ACTIVATIONS, WEIGHT_MATMUL
from ropewalk.backends.compiler.legalization import legalize_node, materialize_output, split_column_reduction
from ropewalk.backends.cpu.activation_layout import ActivationLayout, RecordTerm
from ropewalk.backends.cpu.kernels import (
    expert_plan,
    grouped_matmul,
    matmul,
    paged_attention,
    quantized_matmul,
    top_k_matmul,
)
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.weight_layout import count_steps
from ropewalk.backends.graph import Node, Op, rewrite_graph, toposort
from ropewalk.formats.quant_types import QuantType

_LINEAR_OPS = ("linear", "expert_linear")
# By op name: the op that replaces it if its matrix is quantized.
_INT16_OPS = {"linear_gradient": Op("quantized_matmul_backward"), "grouped_matmul": grouped_matmul.GROUPED_INT16_MATMUL}


def lower_graph(target: Target, outputs: Sequence[Node], exact: bool) -> list[Node]:
    """Return `outputs` in an equivalent graph of only the ops that kernels implement.

    With `exact=True`, activations are not quantized. Raises InputError if an op cannot take stored weights.
    """
    lowered_outputs = [materialize_output(node) for node in rewrite_graph(outputs, _lower_node)]
    return _lower_linear_ops(target, lowered_outputs, exact)


def _lower_node(node: Node) -> Node | None:
    if (legal_node := legalize_node(node)) is not None:
        return legal_node
    name = node.op.name
    if name in ("matmul", "grouped_matmul") and not all(map(matmul.has_contiguous_axis, node.inputs)):
        return node.with_inputs(
            tuple(source if matmul.has_contiguous_axis(source) else views.make_copy(source) for source in node.inputs)
        )
    if name in ("expert_matmul", "expert_outer_product"):
        return grouped_matmul.lower_to_sorted_rows(node)
    if name == "expert_linear" and node.inputs[2].op is not expert_plan.PLAN_EXPERTS:
        x, matrices, expert_ids, *tables = node.inputs
        return node.with_inputs((x, matrices, expert_plan.make_plan(expert_ids, matrices.shape[0]), *tables))
    if name in ("attend", "attend_with_bias"):
        return paged_attention.split_attention(node)
    return split_column_reduction(node) if name == "reduce_columns" else views.lower_to_view(node)


def _lower_linear_ops(target: Target, outputs: list[Node], exact: bool) -> list[Node]:
    """Split each linear op into packing its activations, shared by all matrices that read them, and a matmul."""

    def uses_int8_activations(matrix: Node) -> bool:
        return matrix.op.name == "stored" and isinstance(matrix.data.layout.type, QuantType) and not exact

    order = toposort(outputs)
    record_terms: dict[Node, dict[RecordTerm, None]] = defaultdict(dict)
    for source, matrix in (node.inputs[:2] for node in order if node.op.name in _LINEAR_OPS):
        if uses_int8_activations(matrix):
            record_terms[source] |= dict.fromkeys(quantized_matmul.get_record_terms(target, matrix.data.layout))

    lowered: dict[Node, Node] = {}
    pack_nodes: dict[tuple[Node, ActivationLayout], Node] = {}
    for node in order:
        inputs = tuple(lowered[source] for source in node.inputs)
        if node.op.name in _INT16_OPS and uses_int8_activations(node.inputs[1]):
            lowered[node] = type(node)(_INT16_OPS[node.op.name], inputs, node.shape, node.dtype)
            continue
        if node.op.name not in _LINEAR_OPS:
            lowered[node] = node.with_inputs(inputs) if inputs else node
            continue
        source, matrix = node.inputs[:2]
        is_int8 = uses_int8_activations(matrix)
        layout = ActivationLayout.from_terms(record_terms[source]) if is_int8 else ActivationLayout(None)
        layout = replace(layout, is_row_major=node.op.name == "expert_linear")
        packed_shape = (*source.shape[:-1], count_steps(source.shape[-1]) * layout.record_bytes)
        packed = Node(
            PACK_ACTIVATIONS, (inputs[0],), packed_shape, np.dtype(np.uint8), (("activation_layout", layout),)
        )
        packed = pack_nodes.setdefault((source, layout), packed)
        if node.op.name == "expert_linear":
            lowered[node] = type(node)(EXPERT_MATMUL, (packed, *inputs[1:]), node.shape, node.dtype, node.params)
            continue
        lora_count = 2 * node.get_param("has_lora")  # `top_k` follows the LoRA pair
        lora_inputs = inputs[2 : 2 + lora_count]
        top_k_inputs = inputs[2 + lora_count :]
        supports_bounds = is_int8 and matrix.data.layout.fine_bits
        bounds = [top_k_matmul.build_top_k_bounds(top_k) for top_k in top_k_inputs if supports_bounds]
        lowered[node] = type(node)(WEIGHT_MATMUL, (packed, matrix, *lora_inputs, *bounds), node.shape, node.dtype)
    return [lowered[node] for node in outputs]
