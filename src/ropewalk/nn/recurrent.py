"""Layers that mix tokens through a state of fixed size instead of a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass

from ropewalk import tensor as T
from ropewalk.nn.cache_spec import RecurrentStateSpec
from ropewalk.nn.forward_batch import ForwardBatch, gather_rows
from ropewalk.nn.layers import Linear, RMSNorm
from ropewalk.nn.module import Module

_L2_NORM_EPSILON = 1e-6  # added to the sum of squares


@dataclass(eq=False)
class CausalConvolution(Module):
    """A depthwise convolution over the current and the preceding tokens. `name` is unique within a model."""

    name: str
    weight: T.Array  # [kernel_size, channel_count]
    dilation: int = 1

    @property
    def state_spec(self) -> RecurrentStateSpec:
        kernel_size, channel_count = self.weight.shape
        return RecurrentStateSpec(self.name, T.get_convolution_state_size(channel_count, kernel_size, self.dilation))

    def __call__(self, x: T.Array, batch: ForwardBatch) -> T.Array:
        return T.convolve_causal(x, self.weight, batch.get_recurrent_state(self.state_spec), self.dilation)


@dataclass(eq=False)
class GatedDeltaNet(Module):
    """Linear attention by the gated delta rule. `name` is unique within a model."""

    name: str
    key_head_count: int
    key_size: int
    grouped: bool  # see `T.apply_delta_rule`
    qkv: Linear
    convolution: CausalConvolution
    # One projection each for beta and the decay; or one whose outputs are [key head][beta | decay][value head].
    beta_alpha: tuple[Linear, Linear] | tuple[Linear]
    decay_rate: T.Array  # [value_head_count], negative
    time_step_bias: T.Array  # [value_head_count]
    norm: RMSNorm  # per value head
    gate: Linear
    gate_activation: Callable[[T.Array], T.Array]
    output: Linear

    @property
    def state_spec(self) -> RecurrentStateSpec:
        float_count = T.get_delta_rule_state_size(len(self.decay_rate), self.key_size, len(self.norm.weight))
        return RecurrentStateSpec(self.name, float_count)

    def __call__(self, x: T.Array, batch: ForwardBatch, query_indices: T.Array | None = None) -> T.Array:
        """Mix `x` [token_count, hidden_size]. With `query_indices`, return only those tokens' rows."""
        token_count = x.shape[0]
        head_count = len(self.decay_rate)
        key_width = self.key_head_count * self.key_size
        q, k, v = T.split(self.convolution(self.qkv(x), batch), [key_width, 2 * key_width], axis=1)
        beta, alpha = self._project_beta_alpha(x)
        mixed = T.apply_delta_rule(
            self._normalize_heads(q, scale=self.key_size**-0.5),
            self._normalize_heads(k, scale=1.0),
            T.silu(v.reshape(token_count, head_count, -1)),
            decay=T.exp(self.decay_rate * T.softplus(alpha + self.time_step_bias)),
            beta=T.sigmoid(beta),
            state=batch.get_recurrent_state(self.state_spec),
            grouped=self.grouped,
        )
        mixed = self.norm(gather_rows(query_indices, mixed))
        gate = self.gate_activation(self.gate(gather_rows(query_indices, x)))
        return self.output(mixed.reshape(gate.shape) * gate)

    def _project_beta_alpha(self, x: T.Array) -> list[T.Array]:
        outputs = [projection(x) for projection in self.beta_alpha]
        if len(outputs) == 2:
            return outputs
        halves = T.split(outputs[0].reshape(x.shape[0], self.key_head_count, -1), 2, axis=2)
        return [half.reshape(x.shape[0], -1) for half in halves]

    def _normalize_heads(self, x: T.Array, scale: float) -> T.Array:
        """Return silu(x) as [token_count, key_head_count, key_size], with each head scaled to the length `scale`."""
        heads = T.silu(x.reshape(x.shape[0], self.key_head_count, self.key_size))
        return T.rms_norm(heads, eps=_L2_NORM_EPSILON / self.key_size) * (scale * self.key_size**-0.5)
