"""A mixture of experts: a router that selects k experts for each token, and the experts' feed-forward networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ropewalk import tensor as T
from ropewalk.nn.layers import GatedFFN, Linear
from ropewalk.nn.module import Module

_MIN_WEIGHT_SUM = 1e-20


class Routing(NamedTuple):
    """Each token's experts by rank, and the weights of their outputs. Both are [token_count, k]."""

    expert_ids: T.Array
    weights: T.Array


@dataclass(eq=False)
class Router(Module):
    """Selects the `k` experts with the highest scores.

    Attributes:
        projection: Computes one logit per expert.
        k: The number of experts per token.
        scoring: The function from logits to scores.
        normalize: Whether the selected scores are divided by their sum.
        scale: Multiplies the weights.
        selection_bias: Added to the scores for the selection only.
    """

    projection: Linear
    k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    selection_bias: T.Array | None = None

    def __call__(self, x: T.Array) -> Routing:
        logits = self.projection(x)
        scores = T.softmax(logits) if self.scoring == "softmax" else T.sigmoid(logits)
        # Both functions are monotonic, but may round unequal logits to one score.
        ids = T.select_experts(logits if self.selection_bias is None else scores + self.selection_bias, self.k)
        if self.normalize and self.scoring == "softmax":
            weights = T.softmax(T.gather_expert_scores(logits, ids))
        else:
            weights = T.gather_expert_scores(scores, ids)
            if self.normalize:
                weights = weights / (weights.sum(-1, keepdims=True) + _MIN_WEIGHT_SUM)
        return Routing(ids, weights if self.scale == 1 else weights * self.scale)


@dataclass(eq=False)
class ExpertLinear(Module):
    """One linear layer for each expert. The attributes are arguments of `T.expert_linear`."""

    weight: T.Array
    scale: T.Array | None = None
    bias: T.Array | None = None
    low_rank: tuple[T.Array, T.Array] | None = None

    def __call__(self, x: T.Array, expert_ids: T.Array) -> T.Array:
        return T.expert_linear(x, self.weight, expert_ids, self.scale, self.bias, self.low_rank)


@dataclass(eq=False)
class Experts(Module):
    """Gated feed-forward networks. `combine` maps the gate and up projections to the input of `down`."""

    gate: ExpertLinear
    up: ExpertLinear
    down: ExpertLinear
    combine: Callable[[T.Array, T.Array], T.Array]

    def __call__(self, x: T.Array, routing: Routing) -> T.Array:
        """Return the weighted sum of the selected experts' outputs for `x` [token_count, hidden_size]."""
        ids = routing.expert_ids
        outputs = self.down(self.combine(self.gate(x, ids), self.up(x, ids)), ids)
        return T.sum_experts(outputs * T.expand_dims(routing.weights, 2))


@dataclass(eq=False)
class MixtureOfExperts(Module):
    """Routed experts, plus an optional shared expert that every token uses, with an optional sigmoid gate."""

    router: Router
    experts: Experts
    shared_expert: GatedFFN | None = None
    shared_gate: T.Array | None = None  # [1, hidden_size]

    def __call__(self, x: T.Array) -> T.Array:
        y = self.experts(x, self.router(x))
        if self.shared_expert is None:
            return y
        if self.shared_gate is None:
            return y + self.shared_expert(x)
        return y + self.shared_expert(x) * T.sigmoid((x * self.shared_gate).sum(-1, keepdims=True))
