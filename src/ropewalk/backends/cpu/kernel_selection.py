"""Selects the CPU kernel for each fusion group of a lowered graph."""

from collections.abc import Callable

from ropewalk.backends.compiler.fused_expression import FusedExpression
from ropewalk.backends.compiler.fusion import EXPERT_MATMUL, WEIGHT_MATMUL, FusionGroup, fuse_nodes
from ropewalk.backends.cpu.kernel_call import KernelCall
from ropewalk.backends.cpu.kernels import (
    block_attention,
    block_selection,
    causal_convolution,
    delta_rule,
    dense_attention,
    expert_linear,
    expert_plan,
    fused_loops,
    gather,
    grouped_matmul,
    kv_cache,
    lora,
    matmul,
    paged_attention,
    quantized_matmul,
    quantized_matmul_backward,
    top_k_matmul,
)
from ropewalk.backends.graph import Node

# By op name, for the ops that are never fused and whose work grid does not depend on the thread count.
_CALL_BUILDERS: dict[str, Callable[[Node], KernelCall]] = {
    "take": gather.build_gather_call,
    "scatter_add": gather.build_scatter_add_call,
    "top_k": gather.build_top_k_call,
    "lora_projection": lora.build_down_projection_call,
    "lookup": gather.build_lookup_call,
    "reduce_columns": fused_loops.build_reduce_columns_call,
    "init_top_k_bounds": top_k_matmul.build_init_bounds_call,
    "store_kv": kv_cache.build_store_kv_call,
    "load_kv": kv_cache.build_load_kv_call,
    "plan_attention": paged_attention.build_plan_call,
    "attention_states": paged_attention.build_attention_states_call,
    "merge_attention": paged_attention.build_merge_call,
    "cached_convolution": causal_convolution.build_convolution_call,
    "cached_delta_rule": delta_rule.build_cached_delta_rule_call,
    "store_block_keys": block_selection.build_store_keys_call,
    "select_blocks": block_selection.build_select_blocks_call,
    "block_mask": block_selection.build_block_mask_call,
    "attend_blocks": block_attention.build_block_attention_call,
    "delta_rule": delta_rule.build_delta_rule_call,
    "delta_rule_gradient": delta_rule.build_delta_rule_gradient_call,
    "plan_experts": expert_plan.build_plan_call,
    "permute_expert_rows": expert_plan.build_permute_call,
    **dict.fromkeys(grouped_matmul.OP_NAMES, grouped_matmul.build_grouped_call),
    **dict.fromkeys(dense_attention.KERNELS, dense_attention.build_dense_attention_call),
}


def build_stages(outputs: list[Node], thread_count: int) -> list[list[KernelCall]]:
    """Return the kernel calls that compute the lowered `outputs`, as stages of mutually independent calls."""
    stages = [
        [call for group in groups for call in _build_calls(group, thread_count)] for groups in fuse_nodes(outputs)
    ]
    return [stage for stage in stages if stage]


def _build_calls(group: FusionGroup, thread_count: int) -> list[KernelCall]:
    first_node = group.nodes[0]
    op_name = first_node.op.name
    if op_name in _CALL_BUILDERS:
        return [_CALL_BUILDERS[op_name](first_node)]
    if op_name in ("matmul", "linear_gradient"):
        return [matmul.build_matmul_call(first_node, thread_count)]
    if op_name == "quantized_matmul_backward":
        return [quantized_matmul_backward.build_backward_call(first_node, thread_count)]
    if op_name == "concatenate":
        return fused_loops.build_concatenate_calls(first_node)
    fused_nodes = [node for node in group.nodes if node.op not in (WEIGHT_MATMUL, EXPERT_MATMUL)]
    expression = FusedExpression(fused_nodes, group.outputs, group.matmuls)
    if not group.matmuls:
        return [fused_loops.build_fused_call(expression)]
    if group.matmuls[0].op is EXPERT_MATMUL:
        return [expert_linear.build_expert_linear_call(expression)]
    if top_k_matmul.has_top_k_bounds(expression):
        return [top_k_matmul.build_top_k_matmul_call(expression)]
    return [quantized_matmul.build_quantized_matmul_call(expression)]
