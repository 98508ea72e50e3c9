"""Translates the settings and the tensors of a mixture of experts from transformers' format."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ropewalk.formats.architecture import Metadata
from ropewalk.formats.checkpoint import StoredTensor
from ropewalk.formats.expert_layout import ErrorBuilder, map_experts, stack_tensors
from ropewalk.formats.hf.json_config import JsonConfig

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts")  # for `HFModelType.handled_keys`

# The additions to `FormatSpec.hf_module_names` for experts that are laid out like Qwen's.
EXPERT_MODULE_NAMES = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "gate_up", "down")},
    **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
}

_SINGLE_EXPERT_PATTERN = re.compile(r"(?P<prefix>.+\.experts)\.(?P<index>\d{1,9})\.(?P<suffix>.+)")
_STACKED_PATTERN = re.compile(r"(?P<module>.+\.experts\.(gate_up|down)_proj)(_(?P<parameter>bias))?")
_OPTIONAL_SIZE_KEYS = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
}


def translate_expert_config(config: JsonConfig, used_count_key: str = "num_experts_per_tok") -> Metadata:
    """Return the `expert_` hyperparameters."""
    count_key = next((key for key in reversed(EXPERT_COUNT_KEYS) if key in config), EXPERT_COUNT_KEYS[0])
    metadata: Metadata = {
        "expert_count": config.get_integer(count_key),
        "expert_used_count": config.get_integer(used_count_key),
        **{gguf_key: config.get_integer(key) for key, gguf_key in _OPTIONAL_SIZE_KEYS.items() if config.get(key)},
    }
    if "norm_topk_prob" in config:
        metadata["expert_weights_norm"] = bool(config.get("norm_topk_prob"))
    return metadata


def stack_expert_tensors(tensors: Mapping[str, StoredTensor], build_error: ErrorBuilder) -> dict[str, StoredTensor]:
    """Return `tensors` with each projection of a layer's experts as `experts.NAME.weight` [expert, output, input].

    Checkpoints have a tensor for each expert, or stacked tensors without the suffix, which may be transposed.
    """
    stacked: dict[str, StoredTensor] = {}
    groups: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _SINGLE_EXPERT_PATTERN.fullmatch(name):
            groups[f"{match['prefix']}.{match['suffix']}"][int(match["index"])] = tensor
        elif match := _STACKED_PATTERN.fullmatch(name):
            if not match["parameter"] and _is_transposed(tensors, name.rpartition(".")[0]):
                expert_count, input_size, output_size = tensor.shape
                tensor = map_experts(tensor, (expert_count, output_size, input_size), lambda x: x.swapaxes(1, 2))
            stacked[f"{match['module']}.{match['parameter'] or 'weight'}"] = tensor
        else:
            stacked[name] = tensor
    for name, group in groups.items():
        if name in stacked or max(group) >= len(group) or len({(x.type, x.shape) for x in group.values()}) > 1:
            raise build_error(f"the experts of {name} are not numbered from 0, or differ in shape or type")
        stacked[name] = stack_tensors([group[index] for index in range(len(group))])
    return stacked


def _is_transposed(tensors: Mapping[str, StoredTensor], prefix: str) -> bool:
    """The two tensors are (E, 2F, D) and (E, D, F), or transposed, (E, D, 2F) and (E, F, D)."""
    match [tensors[name].shape for name in (f"{prefix}.gate_up_proj", f"{prefix}.down_proj") if name in tensors]:
        case [(_, _, gate_up_columns), (_, down_rows, _)]:
            return gate_up_columns == 2 * down_rows
    return False
