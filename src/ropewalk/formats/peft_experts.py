"""Converts PEFT's adapters for experts to stacked matrices: A [expert, rank, inputs] and B [expert, outputs, rank]."""

import re
from collections.abc import Mapping

from ropewalk.formats.checkpoint import Checkpoint, StoredTensor
from ropewalk.formats.expert_layout import ErrorBuilder
from ropewalk.formats.hf.experts import stack_expert_tensors

# With `target_parameters`, PEFT wraps the experts' module once for each parameter, and does not save their names.
_WRAPPED_PATTERN = re.compile(r"(?P<wrapper>(?P<module>.+\.experts)(\.base_layer)*)\.lora_A\.weight")


def stack_expert_adapters(
    tensors: Mapping[str, StoredTensor], base: Checkpoint, build_error: ErrorBuilder
) -> dict[str, StoredTensor]:
    """Return `tensors` with the experts' matrices stacked, under the names `experts.NAME_proj.lora_[AB].weight`."""
    stacked = stack_expert_tensors(tensors, build_error)
    down = next((tensor for name, tensor in base.tensors.items() if name.endswith(".ffn_down_exps.weight")), None)
    for match in filter(None, map(_WRAPPED_PATTERN.fullmatch, tensors)):
        a, b = (stacked.pop(f"{match['wrapper']}.lora_{suffix}.weight", None) for suffix in "AB")
        if a is None or b is None or down is None or (len(a.shape), len(b.shape), len(down.shape)) != (2, 2, 3):
            raise build_error(f"{match['wrapper']} is not an adapter for the experts of {base.name}")
        expert_count, hidden_size, intermediate_size = down.shape
        projections = {(hidden_size, 2 * intermediate_size): "gate_up", (intermediate_size, hidden_size): "down"}
        projection = projections.get((a.shape[1], b.shape[0]))
        if not projection or a.shape[0] != b.shape[1] or a.shape[0] % expert_count:
            raise build_error(f"{match['wrapper']} has the shapes {a.shape} and {b.shape}, which fit no expert matrix")
        rank = a.shape[0] // expert_count
        prefix = f"{match['module']}.{projection}_proj"
        stacked[f"{prefix}.lora_A.weight"] = a.rearrange_elements((expert_count, rank, a.shape[1]))
        stacked[f"{prefix}.lora_B.weight"] = _move_experts_first(b, expert_count, rank)
    return stacked


def _move_experts_first(b: StoredTensor, expert_count: int, rank: int) -> StoredTensor:
    """PEFT's B is [outputs, rank, expert]."""
    shape = (expert_count, b.shape[0], rank)
    return b.rearrange_elements(shape, lambda values: values.reshape(-1, rank, expert_count).transpose(2, 0, 1))
