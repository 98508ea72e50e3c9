"""Gated DeltaNet layers: their hyperparameters, their tensors, and the layouts in which files store those."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint, StoredTensor
from ropewalk.formats.architecture import Metadata
from ropewalk.formats.checkpoint import MAX_HEAD_SIZE
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.rearrangement import IndexArray, Rearrangement, rearrange_tensors, split_rows
from ropewalk.models.config import MetadataReader, ModelConfig
from ropewalk.models.weights import WeightSource

MAX_KERNEL_SIZE = 16  # the taps of a convolution are unrolled
_MAX_HEAD_COUNT = 1024

HF_MODULE_NAMES = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
HF_PARAMETER_NAMES = {"linear_attn.A_log": "ssm_a_log", "linear_attn.dt_bias": "ssm_dt.bias"}
HF_DEFAULTS = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


class DeltaNetConfig(NamedTuple):
    key_head_count: int
    value_head_count: int
    key_size: int
    value_size: int
    kernel_size: int

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Read the `ssm.` keys. Raise ModelFileError if they are inconsistent."""
        keys = MetadataReader(checkpoint, f"{checkpoint.architecture}.ssm.")
        key_head_count = keys.get_count("group_count", maximum=_MAX_HEAD_COUNT)
        value_head_count = keys.get_count("time_step_rank", maximum=_MAX_HEAD_COUNT)
        value_width = keys.get_count("inner_size", maximum=value_head_count * MAX_HEAD_SIZE)
        if value_head_count % key_head_count or value_width % value_head_count:
            raise checkpoint.build_error(
                f"{value_head_count} value heads cannot evenly share {key_head_count} key heads "
                f"and {value_width} channels"
            )
        return cls(
            key_head_count=key_head_count,
            value_head_count=value_head_count,
            key_size=keys.get_count("state_size", maximum=MAX_HEAD_SIZE),
            value_size=value_width // value_head_count,
            kernel_size=keys.get_count("conv_kernel", maximum=MAX_KERNEL_SIZE),
        )

    @property
    def key_width(self) -> int:
        return self.key_head_count * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_head_count * self.value_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_width + self.value_width


def load_convolution(
    weights: WeightSource, name: str, channel_count: int, kernel_size: int, dilation: int = 1
) -> nn.CausalConvolution:
    """Load `name`.weight, which files store as [channel_count, kernel_size]."""
    weight = weights.load_array(f"{name}.weight", (channel_count, kernel_size))
    is_constant = isinstance(weight.data, np.ndarray)  # then it is transposed now, and not in every step
    return nn.CausalConvolution(name, T.array(weight.data.T) if is_constant else weight.T, dilation)


def load_delta_net(
    config: ModelConfig,
    weights: WeightSource,
    layer_index: int,
    gate_activation: Callable[[T.Array], T.Array] = T.silu,
    grouped: bool = False,
) -> nn.GatedDeltaNet:
    """Load one layer. `grouped` selects Qwen3-Next's layout: value heads in transformers' order, and `ssm_ba`."""
    sizes = DeltaNetConfig.from_checkpoint(config.checkpoint)
    prefix = f"blk.{layer_index}."
    head_count = sizes.value_head_count

    def load_projection(name: str, output_size: int) -> nn.Linear:
        return weights.load_linear(prefix + name, config.hidden_size, output_size)

    return nn.GatedDeltaNet(
        name=prefix + "ssm",
        key_head_count=sizes.key_head_count,
        key_size=sizes.key_size,
        grouped=grouped,
        qkv=load_projection("attn_qkv", sizes.qkv_width),
        gate=load_projection("attn_gate", sizes.value_width),
        beta_alpha=(
            (load_projection("ssm_ba", 2 * head_count),)
            if grouped
            else (load_projection("ssm_beta", head_count), load_projection("ssm_alpha", head_count))
        ),
        convolution=load_convolution(weights, prefix + "ssm_conv1d", sizes.qkv_width, sizes.kernel_size),
        decay_rate=weights.load_vector(prefix + "ssm_a", head_count),
        time_step_bias=weights.load_vector(prefix + "ssm_dt.bias", head_count),
        norm=weights.load_rms_norm(prefix + "ssm_norm", sizes.value_size, config.norm_epsilon),
        gate_activation=gate_activation,
        output=weights.load_linear(prefix + "ssm_out", sizes.value_width, config.hidden_size),
    )


def translate_delta_net_config(config: JsonConfig) -> Metadata:
    """Return the `ssm.` hyperparameters."""
    value_head_count = config.get_integer("linear_num_value_heads")
    return {
        "ssm.conv_kernel": config.get_integer("linear_conv_kernel_dim"),
        "ssm.state_size": config.get_integer("linear_key_head_dim"),
        "ssm.group_count": config.get_integer("linear_num_key_heads"),
        "ssm.time_step_rank": value_head_count,
        "ssm.inner_size": value_head_count * config.get_integer("linear_value_head_dim"),
    }


def build_value_head_rearrangements(checkpoint: Checkpoint) -> dict[str, Rearrangement]:
    """Reorder value heads from transformers' [key head][repeat] to GGUF's [repeat][key head]."""
    sizes = DeltaNetConfig.from_checkpoint(checkpoint)

    def reorder_heads(head_size: int) -> IndexArray:
        indices = np.arange(sizes.value_head_count * head_size)
        return indices.reshape(sizes.key_head_count, -1, head_size).swapaxes(0, 1).ravel()

    value_rows = reorder_heads(sizes.value_size)
    qkv_rows = np.concatenate([np.arange(2 * sizes.key_width), 2 * sizes.key_width + value_rows])
    rows = {"attn_qkv": qkv_rows, "ssm_conv1d": qkv_rows, "attn_gate": value_rows}
    rows |= dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_a_log", "ssm_dt"), reorder_heads(1))
    rearrangements = {module: Rearrangement({module: indices}) for module, indices in rows.items()}
    return rearrangements | {"ssm_out": Rearrangement(columns=value_rows)}


def build_qkvz_rearrangements(checkpoint: Checkpoint) -> dict[str, Rearrangement]:
    """Split Qwen3-Next's input projection, whose rows are [key head][q | k | v | gate]."""
    sizes = DeltaNetConfig.from_checkpoint(checkpoint)
    groups = np.arange(sizes.qkv_width + sizes.value_width).reshape(sizes.key_head_count, -1)
    boundaries = np.cumsum([sizes.key_size, sizes.key_size, sizes.value_width // sizes.key_head_count])
    *qkv_rows, gate_rows = (part.ravel() for part in np.split(groups, boundaries, axis=1))
    return {"ssm_in": Rearrangement({"attn_qkv": np.concatenate(qkv_rows), "attn_gate": gate_rows})}


def normalize_delta_net_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with the tensors that `load_delta_net` reads, whichever program wrote it."""
    sizes = DeltaNetConfig.from_checkpoint(checkpoint)
    splits = build_qkvz_rearrangements(checkpoint) | {
        "attn_qkv_gate": split_rows(attn_qkv=sizes.qkv_width, attn_gate=sizes.value_width),
        "ssm_beta_alpha": split_rows(ssm_beta=sizes.value_head_count, ssm_alpha=sizes.value_head_count),
    }
    tensors = dict(_normalize_tensor(name, tensor) for name, tensor in checkpoint.tensors.items())
    return replace(checkpoint, tensors=rearrange_tensors(tensors, splits, checkpoint.build_error))


def _normalize_tensor(name: str, tensor: StoredTensor) -> tuple[str, StoredTensor]:
    if name.endswith(".ssm_dt"):  # Ollama's name
        return f"{name}.bias", tensor
    if name.endswith(".ssm_a_log"):
        compute_rates = np.errstate(over="ignore")(lambda: -np.exp(tensor.decode()))
        return name.removesuffix("_log"), StoredTensor.from_float32_factory(tensor.shape, compute_rates)
    if name.endswith("_conv1d.weight") and len(tensor.shape) == 3 and tensor.shape[1] == 1:
        return name, tensor.to_float32().rearrange_elements(tensor.shape[::2])
    return name, tensor
