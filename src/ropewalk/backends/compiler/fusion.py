"""Operator fusion: partitions a lowered graph into groups, each computed by one kernel, and assigns them to stages."""

from ropewalk.backends.compiler.views import VIEW
from ropewalk.backends.graph import FusionClass, Node, Op, toposort

# Lowering splits `linear` into these two ops. Elementwise consumers of the matmul are fused into its epilogue.
PACK_ACTIVATIONS = Op("pack", FusionClass.ELEMENTWISE)
WEIGHT_MATMUL = Op("weight_matmul")
EXPERT_MATMUL = Op("expert_weight_matmul")  # the same for `expert_linear`; its third input groups the tokens

_MAX_FUSED_NODES = 48  # per group, which bounds the compile time of one kernel


def _get_matmul_key(node: Node) -> tuple[object, ...]:
    """Matmuls with equal keys can share a kernel."""
    return node.inputs[1].shape, id(node.inputs[2]) if node.op is EXPERT_MATMUL else None


class FusionGroup:
    """The nodes that one kernel computes, in topological order."""

    def __init__(self, stage: int, nodes: list[Node]) -> None:
        self.stage = stage
        self.nodes = nodes
        self.matmuls = [node for node in nodes if node.op in (WEIGHT_MATMUL, EXPERT_MATMUL)]
        self.matmul_key = _get_matmul_key(self.matmuls[0]) if self.matmuls else None
        self.outputs: list[Node] = []  # the nodes that are read outside the group; set by `fuse_nodes`

    def can_fuse(self, node: Node, source: Node) -> bool:
        """Return whether `node` can be computed in the same kernel as `source`, a member of this group."""
        if self.matmuls:
            is_elementwise = node.op.fusion_class is FusionClass.ELEMENTWISE
            return is_elementwise and (node.op is PACK_ACTIVATIONS or node.shape == source.shape)
        is_opaque = FusionClass.OPAQUE in (node.op.fusion_class, source.op.fusion_class)
        return not is_opaque and node.shape[:-1] == source.shape[:-1]


def fuse_nodes(outputs: list[Node]) -> list[list[FusionGroup]]:
    """Return the fusion groups of each stage, for the lowered graph that computes `outputs`.

    Each node is scheduled as early as possible: fused with its latest inputs if all their groups accept it, otherwise
    one stage after them. Values therefore cross groups only from an earlier stage to a later one, and the groups of
    one stage are independent.
    """
    order = toposort(outputs)
    node_groups: dict[Node, FusionGroup] = {}
    node_stages: dict[Node, int] = {}  # -1 for leaves and their views
    for node in order:
        stage = max((node_stages[source] for source in node.inputs), default=-1)
        node_stages[node] = stage
        if not node.inputs or node.op is VIEW:
            continue
        latest_inputs = [source for source in node.inputs if node_stages[source] == stage]
        input_groups = list(dict.fromkeys(node_groups[source] for source in latest_inputs if source in node_groups))
        is_fusable = (
            all(source in node_groups and node_groups[source].can_fuse(node, source) for source in latest_inputs)
            and sum(len(group.nodes) for group in input_groups) < _MAX_FUSED_NODES
            and len({group.matmul_key for group in input_groups}) == 1
        )
        if is_fusable:
            members = [member for input_group in input_groups for member in input_group.nodes]
            group = FusionGroup(stage, [*members, node])
        else:
            group = FusionGroup(stage + 1, [node])
        node_groups |= dict.fromkeys(group.nodes, group)
        node_stages[node] = group.stage

    _sink_producers(order, outputs, node_groups)
    materialized = set(outputs)
    for node in order:
        materialized.update(source for source in node.inputs if node_groups.get(source) is not node_groups.get(node))
    stages: list[list[FusionGroup]] = [[] for _ in range(max(node_stages.values(), default=-1) + 1)]
    for group in dict.fromkeys(node_groups.values()):
        group.outputs = [node for node in group.nodes if node in materialized]
        stages[group.stage].append(group)
    return stages


def _sink_producers(order: list[Node], outputs: list[Node], node_groups: dict[Node, FusionGroup]) -> None:
    """Merge each group into its only consumer if both cover the same rows, so that its results are not stored."""
    # None stands for the caller, which reads the outputs.
    readers: dict[Node, list[Node | None]] = {node: [] for node in order} | {node: [None] for node in outputs}
    for node in order:
        for source in node.inputs:
            readers[source].append(node)
    for group in sorted(dict.fromkeys(node_groups.values()), key=lambda group: -group.stage):
        reader_groups = {
            None if reader is None else node_groups.get(reader) for node in group.nodes for reader in readers[node]
        }
        consumer, *other_consumers = reader_groups - {group}
        if other_consumers or consumer is None or group.matmuls or consumer.matmuls:
            continue
        merged_nodes = group.nodes + consumer.nodes
        if consumer.can_fuse(group.nodes[0], consumer.nodes[0]) and len(merged_nodes) <= _MAX_FUSED_NODES:
            consumer.nodes = merged_nodes
            node_groups |= dict.fromkeys(group.nodes, consumer)
