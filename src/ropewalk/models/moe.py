"""Loads a mixture of experts from the `expert_` metadata keys and the `ffn_*_exps` tensors."""

from collections.abc import Callable

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import ModelFileError
from ropewalk.models.config import ModelConfig
from ropewalk.models.weights import WeightSource

type Activation = Callable[[T.Array], T.Array]

MAX_USED_EXPERTS = 64  # the sum over a token's experts is unrolled
# The values of `expert_gating_func`. The last is a softmax over only the selected logits.
_SOFTMAX, _SIGMOID, _SELECTED_SOFTMAX = 1, 2, 3


def has_experts(config: ModelConfig, layer_index: int) -> bool:
    """Return whether the layer has a mixture of experts, and not a dense feed-forward network."""
    if not config.expert_count or f"blk.{layer_index}.ffn_down.weight" in config.checkpoint.tensors:
        return False
    return layer_index >= (config.get_value(int, "leading_dense_block_count") or 0)


def load_router(config: ModelConfig, weights: WeightSource, layer_index: int) -> nn.Router:
    expert_count = config.get_count("expert_count")
    gating = config.get_value(int, "expert_gating_func") or _SOFTMAX
    if gating not in (_SOFTMAX, _SIGMOID, _SELECTED_SOFTMAX):
        raise ModelFileError(f"{config.checkpoint.name}: expert_gating_func {gating} is not supported.")
    if (config.get_value(int, "expert_group_count") or 1) > 1:
        raise ModelFileError(f"{config.checkpoint.name}: routing by expert groups is not supported.")
    normalize = config.get_value(bool, "expert_weights_norm")
    bias_name = f"blk.{layer_index}.exp_probs_b.bias"
    return nn.Router(
        projection=weights.load_linear(f"blk.{layer_index}.ffn_gate_inp", config.hidden_size, expert_count),
        k=config.get_count("expert_used_count", maximum=min(expert_count, MAX_USED_EXPERTS)),
        scoring="sigmoid" if gating == _SIGMOID else "softmax",
        normalize=gating == _SELECTED_SOFTMAX or (gating == _SOFTMAX if normalize is None else normalize),
        scale=config.get_float("expert_weights_scale", default=1.0) or 1.0,
        selection_bias=weights.load_vector(bias_name, expert_count) if bias_name in weights else None,
    )


def load_experts(
    config: ModelConfig, weights: WeightSource, layer_index: int, activation: Activation = T.silu
) -> nn.Experts:
    """Load the routed experts, each of which computes `down(activation(gate(x)) * up(x))`."""
    prefix = f"blk.{layer_index}.ffn_"
    size = _get_expert_size(config, layer_index)
    return nn.Experts(
        gate=weights.load_expert_linear(prefix + "gate_exps", config.expert_count, config.hidden_size, size),
        up=weights.load_expert_linear(prefix + "up_exps", config.expert_count, config.hidden_size, size),
        down=weights.load_expert_linear(prefix + "down_exps", config.expert_count, size, config.hidden_size),
        combine=lambda gate, up: activation(gate) * up,
    )


def load_moe(
    config: ModelConfig, weights: WeightSource, layer_index: int, activation: Activation = T.silu
) -> nn.MixtureOfExperts:
    """Load the router and the experts, and the shared expert and its gate if the model has them."""
    prefix = f"blk.{layer_index}.ffn_"
    moe = nn.MixtureOfExperts(
        load_router(config, weights, layer_index), load_experts(config, weights, layer_index, activation)
    )
    if size := _get_intermediate_size(config, "expert_shared_feed_forward_length", prefix + "down_shexp.weight"):
        moe.shared_expert = nn.GatedFFN(
            gate=weights.load_linear(prefix + "gate_shexp", config.hidden_size, size),
            up=weights.load_linear(prefix + "up_shexp", config.hidden_size, size),
            down=weights.load_linear(prefix + "down_shexp", size, config.hidden_size),
            activation=activation,
        )
        if (gate_name := prefix + "gate_inp_shexp.weight") in weights:
            moe.shared_gate = weights.load_array(gate_name, (1, config.hidden_size))
    return moe


def get_active_fraction(config: ModelConfig, tensor_name: str) -> float:
    """Return the fraction of a layer's tensor that one token uses, which is below 1 for routed experts."""
    if config.expert_count and "_exps." in tensor_name:
        return config.get_count("expert_used_count") / config.expert_count
    return 1.0


def count_expert_activations(config: ModelConfig) -> int:
    """Return about how many values for each token a layer's routed experts keep for the backward pass."""
    if not config.expert_count:
        return 0
    size = _get_expert_size(config, config.layer_count - 1)
    return config.get_count("expert_used_count") * (3 * size + config.hidden_size)


def _get_expert_size(config: ModelConfig, layer_index: int) -> int:
    size = _get_intermediate_size(config, "expert_feed_forward_length", f"blk.{layer_index}.ffn_down_exps.weight")
    return size or config.get_layer_config(layer_index).intermediate_size


def _get_intermediate_size(config: ModelConfig, key: str, down_name: str) -> int:
    """Return the value of `key`. Many files omit it; then return the input size of `down_name`, or 0 without that."""
    if config.get_value(int, key):
        return config.get_count(key)
    down = config.checkpoint.tensors.get(down_name)
    return down.shape[-1] if down else 0
