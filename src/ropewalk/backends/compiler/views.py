"""Lowers reshapes, transposes and slices to views: an offset and strides into another node's memory."""

from collections.abc import Iterator
from math import prod

from ropewalk.backends.graph import FusionClass, Node, Op, Shape, get_max_size

VIEW = Op("view")  # inputs: the node that owns the memory, then any control dependencies
_COPY = Op("broadcast", FusionClass.ELEMENTWISE)

type Strides = tuple[int, ...]  # in elements, and 0 along an axis of size 1


def get_contiguous_strides(shape: Shape) -> Strides:
    """Return the row-major strides of `shape`."""
    return tuple(0 if size == 1 else prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def get_base(node: Node) -> Node:
    """Return the node that owns the memory of `node`."""
    return node.inputs[0] if node.op is VIEW else node


def get_offset(node: Node) -> int:
    """Return the offset of `node` within its base, in elements."""
    return node.get_param("offset") if node.op is VIEW else 0


def get_strides(node: Node) -> Strides:
    """Return the strides of `node`, in elements."""
    return node.get_param("strides") if node.op is VIEW else get_contiguous_strides(node.shape)


def is_contiguous(node: Node) -> bool:
    """Return whether `node` has row-major strides."""
    return node.op is not VIEW or get_strides(node) == get_contiguous_strides(node.shape)


def make_copy(node: Node) -> Node:
    """Return a node that copies `node` into contiguous memory of its own."""
    return type(node)(_COPY, (node,), node.shape, node.dtype)


def make_contiguous(node: Node) -> Node:
    """Return `node` if it is contiguous, otherwise a copy."""
    return node if is_contiguous(node) else make_copy(node)


def make_view(
    source: Node, shape: Shape, strides: Strides, offset: int = 0, dependencies: tuple[Node, ...] = ()
) -> Node:
    """Return a view that starts `offset` elements after the start of `source`, and is read after `dependencies`."""
    strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    base = get_base(source)
    offset += get_offset(source)
    if source.op is VIEW:
        dependencies += source.inputs[1:]
    if (shape, strides, offset) == (base.shape, get_contiguous_strides(shape), 0) and not dependencies:
        return base
    return type(source)(VIEW, (base, *dependencies), shape, source.dtype, (("offset", offset), ("strides", strides)))


def split_concatenation(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yield a copy of each non-empty input of the concatenation `node`, with its slice of the result."""
    strides = get_strides(node)
    axis = node.get_param("axis")
    start = 0
    for source in node.inputs:
        if source.nbytes:
            yield make_copy(source), make_view(node, source.shape, strides, start * strides[axis])
        start += source.shape[axis]


def lower_to_view(node: Node) -> Node | None:
    """Return the view equivalent to `node`, or None if its op does more than rearrange elements."""
    match node.op.name, node.inputs:
        case "after", (source, dependency):
            return make_view(source, node.shape, get_strides(source), dependencies=(dependency,))
        case "transpose", (source,):
            return make_view(source, node.shape, tuple(get_strides(source)[axis] for axis in node.get_param("axes")))
        case "slice", (source,):
            axis = node.get_param("axis")
            indices = node.get_param("indices")
            strides = get_strides(source)
            sliced_strides = (*strides[:axis], strides[axis] * indices.step, *strides[axis + 1 :])
            return make_view(source, node.shape, sliced_strides, strides[axis] * indices.start)
        case "reshape", (source,):
            reshaped_strides = _compute_reshaped_strides(source, node.shape)
            if reshaped_strides is None:
                return make_view(make_copy(source), node.shape, get_contiguous_strides(node.shape))
            return make_view(source, node.shape, reshaped_strides)
    return None


def _compute_reshaped_strides(source: Node, shape: Shape) -> Strides | None:
    """Return None if a copy is needed, because an axis of `shape` spans source axes that are not evenly spaced."""
    if is_contiguous(source) or 0 in shape:
        return get_contiguous_strides(shape)
    source_axes = [
        (get_max_size(size), stride)
        for size, stride in zip(source.shape, get_strides(source), strict=True)
        if size != 1
    ]
    strides = []
    # The source elements that are not yet assigned to a new axis, and their spacing.
    remaining_count = 1
    stride = 0
    for size in map(get_max_size, reversed(shape)):
        while remaining_count % size:
            source_size, source_stride = source_axes.pop()
            if remaining_count <= 1:
                stride = source_stride
            elif source_stride != stride * remaining_count:
                return None
            remaining_count *= source_size
        strides.append(stride)
        remaining_count //= size
        stride *= size
    return tuple(reversed(strides))
