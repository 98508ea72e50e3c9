"""Selects the GPU kernels for each fusion group of a lowered graph, and merges independent calls into launches."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.fusion import EXPERT_MATMUL, WEIGHT_MATMUL, FusionGroup
from ropewalk.backends.cuda.expression_codegen import GpuExpression
from ropewalk.backends.cuda.kernel_call import CallContext, KernelCall
from ropewalk.backends.cuda.kernels import (
    dense_attention,
    dense_matmul,
    experts,
    fused_rows,
    gather,
    kv_cache,
    paged_attention,
    quantized_matmul,
    recurrent,
    repack,
    sparse_attention,
    tiled_attention,
    top_k,
)
from ropewalk.backends.graph import FusionClass, Node
from ropewalk.errors import DeviceUnavailableError

type CallBuilder = Callable[[CallContext], list[KernelCall]]

_MAX_LAUNCH_CALLS = 3  # such as the Q, K and V projections

# By op name, for the ops that are never fused.
_CALL_BUILDERS: dict[str, Callable[[Node, CallContext], list[KernelCall]]] = {
    "attend": paged_attention.build_attention_calls,
    "attend_blocks": sparse_attention.build_attend_calls,
    "attend_with_bias": paged_attention.build_attention_calls,
    "attention_forward": dense_attention.build_dense_attention_calls,
    "attention_key_gradient": dense_attention.build_dense_attention_calls,
    "attention_query_gradient": dense_attention.build_dense_attention_calls,
    "block_mask": sparse_attention.build_mask_calls,
    "cached_convolution": recurrent.build_convolution_calls,
    "cached_delta_rule": recurrent.build_cached_delta_rule_calls,
    "delta_rule": recurrent.build_delta_rule_calls,
    "delta_rule_gradient": recurrent.build_delta_rule_gradient_calls,
    "dense_experts": experts.build_dense_expert_calls,
    "dequantize": repack.build_lookup_calls,
    "expert_outer_product": experts.build_outer_product_calls,
    "load_kv": kv_cache.build_load_kv_calls,
    "locate_slots": kv_cache.build_slot_calls,
    "lookup": repack.build_lookup_calls,
    "lora_projection": dense_matmul.build_row_product_calls,
    "masked_attention_forward": dense_attention.build_dense_attention_calls,
    "masked_attention_key_gradient": dense_attention.build_dense_attention_calls,
    "masked_attention_query_gradient": dense_attention.build_dense_attention_calls,
    "matmul": dense_matmul.build_matmul_calls,
    "reduce_columns": fused_rows.build_reduce_columns_calls,
    "retain_columns": top_k.build_retain_calls,
    "row_product": dense_matmul.build_row_product_calls,
    "scatter_add": gather.build_indexing_calls,
    "select_blocks": sparse_attention.build_select_calls,
    "store_block_keys": sparse_attention.build_store_keys_calls,
    "take": gather.build_indexing_calls,
    "take_stored": gather.build_indexing_calls,
    "tiled_attention": tiled_attention.build_tiled_attention_calls,
    "top_k": top_k.build_top_k_calls,
    "transpose_weights": repack.build_transpose_calls,
}


def select_kernels(group: FusionGroup) -> CallBuilder:
    """Return the builder of the calls for `group`. Raises DeviceUnavailableError if its op has no GPU kernel."""
    node = group.nodes[0]
    if group.matmuls:
        fused_nodes = [member for member in group.nodes if member.op not in (WEIGHT_MATMUL, EXPERT_MATMUL)]
        epilogue = GpuExpression(fused_nodes, group.outputs, group.matmuls)
        if group.matmuls[0].op is EXPERT_MATMUL:
            return partial(experts.build_expert_calls, epilogue)
        return lambda context: [quantized_matmul.build_matmul_call(epilogue, context)]
    if node.op.name == "concatenate":
        expressions = list(_split_concatenation(node))
    elif node.op.fusion_class is not FusionClass.OPAQUE:
        expressions = [GpuExpression(group.nodes, group.outputs)]
    elif node.op.name in _CALL_BUILDERS and (node.op.name != "top_k" or node.inputs[0].dtype == np.float32):
        return partial(_CALL_BUILDERS[node.op.name], node)
    else:
        raise DeviceUnavailableError(
            f"The op {node.op.name} has no GPU kernel for {node.inputs[0].dtype}. Use device cpu."
        )
    return lambda context: [fused_rows.build_fused_call(expression, context) for expression in expressions]


def _split_concatenation(node: Node) -> Iterable[GpuExpression]:
    for copy, destination in views.split_concatenation(node):
        yield GpuExpression([copy], [copy], destinations=[destination])


def build_launches(stages: Sequence[Sequence[CallBuilder]], context: CallContext) -> list[list[KernelCall]]:
    """Return the calls of each launch, in order. Independent calls of one kernel function share a launch."""
    launches: list[list[KernelCall]] = []
    for builders in stages:
        batches: dict[tuple[int, object], list[KernelCall]] = {}
        for builder in builders:
            phase = 0
            for call in builder(context):
                phase += call.follows_previous_call
                if call.block_count:
                    batches.setdefault((phase, call.kernel), []).append(call)
        for _, calls in sorted(batches.items(), key=lambda item: item[0][0]):
            launches += [calls[start : start + _MAX_LAUNCH_CALLS] for start in range(0, len(calls), _MAX_LAUNCH_CALLS)]
    return launches
