"""The lowering rules that all back ends share: composite expansion, and copies of inputs that kernels cannot read."""

from ropewalk.backends.compiler import views
from ropewalk.backends.graph import FusionClass, Node, SymbolicDim
from ropewalk.errors import InputError
from ropewalk.integer_math import ceil_div

REDUCTION_CHUNK_ROWS = 64
_OPS_WITH_STRIDED_INPUTS = ("view", "concatenate", "linear", "matmul", "reshape", "transpose", "slice", "after")
_OPS_WITH_STRIDED_MATRICES = ("expert_matmul", "grouped_matmul")
# By op name: the index of the one input that may be back-end storage.
_STORAGE_INPUT_INDICES = dict.fromkeys(("lookup", "store_kv", "load_kv", "cached_convolution", "cached_delta_rule"), 0)
_STORAGE_INPUT_INDICES |= dict.fromkeys(
    ("linear", "linear_gradient", "attend", "attend_with_bias", "attention_states"), 1
)
_STORAGE_INPUT_INDICES |= dict.fromkeys(("expert_linear", "grouped_matmul", "expert_matmul"), 1)
_STORAGE_INPUT_INDICES |= dict.fromkeys(("store_block_keys", "select_blocks", "attend_blocks"), 0)


def materialize_output(output: Node) -> Node:
    """Copy `output` unless it covers a whole buffer that the program writes."""
    base = views.get_base(output)
    _validate_storage_inputs(None, base)
    is_output_dynamic, is_base_dynamic = (
        any(isinstance(size, SymbolicDim) for size in node.shape) for node in (output, base)
    )
    covers_base = views.is_contiguous(output) and base.nbytes == output.nbytes and is_output_dynamic == is_base_dynamic
    return output if base.inputs and covers_base else views.make_copy(output)


def _validate_storage_inputs(allowed_index: int | None, *inputs: Node) -> None:
    if any(node.op.name == "stored" and index != allowed_index for index, node in enumerate(inputs)):
        raise InputError("Stored weights can be used only by linear and lookup.")


def legalize_node(node: Node) -> Node | None:
    """Return the replacement of `node`, or None if it is a primitive whose inputs a kernel can read."""
    name = node.op.name
    inputs = node.inputs
    # Elementwise and rowwise composites are fused as they are, and expanded only if their kernel must be compiled.
    if node.op.definition and node.op.fusion_class is FusionClass.OPAQUE:
        return node.expand_composite()
    _validate_storage_inputs(_STORAGE_INPUT_INDICES.get(name), *inputs)
    if node.op.fusion_class is FusionClass.ELEMENTWISE:  # a fused expression broadcasts implicitly
        legal_inputs = tuple(source.inputs[0] if source.op.name == "broadcast" else source for source in inputs)
    elif node.op.fusion_class is FusionClass.ROWWISE or name in _OPS_WITH_STRIDED_INPUTS:
        legal_inputs = (inputs[0], inputs[1], *map(views.make_contiguous, inputs[2:])) if name == "linear" else inputs
    elif name in _OPS_WITH_STRIDED_MATRICES:
        legal_inputs = (views.make_contiguous(inputs[0]), inputs[1], views.make_contiguous(inputs[2]))
    else:
        legal_inputs = tuple(map(views.make_contiguous, inputs))
    if any(legal is not original for legal, original in zip(legal_inputs, inputs, strict=True)):
        return node.with_inputs(legal_inputs)
    return None


def split_column_reduction(node: Node) -> Node | None:
    """Rewrite a long column reduction as one over chunks of rows, and one over their results.

    Returns None if `node` already has one result for each chunk.
    """
    (source,) = node.inputs
    outer_size, result_count, inner_size = node.shape
    chunk_count = ceil_div(source.shape[1], REDUCTION_CHUNK_ROWS)
    if chunk_count <= result_count:
        return None
    partial_results = type(node)(node.op, (source,), (outer_size, chunk_count, inner_size), node.dtype, node.params)
    return node.with_inputs((partial_results,))
