"""The output head in training: the targets' log-probabilities, a loss of them, and its gradient."""

from dataclasses import replace

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.finetune.losses import TracedLoss
from ropewalk.models import Decoder

_LOGIT_CHUNK_ROWS = 128  # with a vocabulary of 262,144, the logits of all rows would be larger than the model


def compute_logprobs(decoder: Decoder, hidden_states: T.Array, labels: T.Array) -> T.Array:
    """Return the log-probability of each label, [target_count]."""
    chunks = [hidden_states]
    for rows in _split_rows(len(labels)):  # each chunk is scheduled after the previous one, and reuses its memory
        chunks.append(-T.cross_entropy(decoder.compute_logits(T.after(hidden_states[rows], chunks[-1])), labels[rows]))
    return T.concatenate(chunks[1:])


def compute_surrogate_loss(
    decoder: Decoder, hidden_states: T.Array, labels: T.Array, loss: TracedLoss, trains_head: bool
) -> tuple[T.Array, T.Array]:
    """Return a scalar that has the gradient of `loss` but keeps no logits alive, and the log-probabilities.

    A row's log-probability depends on no other row, so its gradient is computed with its logits and scaled afterwards.
    The head's own gradient is a sum over rows, so with `trains_head` the scales come from an earlier pass over the
    logits. That pass is dead code if `loss` is linear.
    """
    frozen_states = T.stop_gradient(hidden_states)
    frozen_decoder = replace(decoder, output=T.map_arrays(T.stop_gradient, decoder.output)) if trains_head else decoder
    compute_scales = T.grad(lambda logprobs: loss(logprobs)[0])
    scales = compute_scales(compute_logprobs(frozen_decoder, frozen_states, labels)) if trains_head else None

    def compute_chunk(states: T.Array, output: nn.Linear, rows: slice) -> tuple[T.Array, T.Array]:
        logprobs = -T.cross_entropy(replace(decoder, output=output).compute_logits(states), labels[rows])
        return (logprobs if scales is None else logprobs * scales[rows]).sum(), logprobs

    differentiate_chunk = T.value_and_grad(compute_chunk, (0, 1) if trains_head else (0,))
    logprob_chunks = []
    state_gradients: list[T.Array] = []
    head_gradients: dict[str, T.Array] = {}
    for rows in _split_rows(len(labels)):
        states = frozen_states[rows]
        for dependency in (*state_gradients[-1:], *head_gradients.values()):
            states = T.after(states, dependency)
        (_, logprobs), gradients = differentiate_chunk(states, frozen_decoder.output, rows)
        logprob_chunks.append(logprobs)
        state_gradients.append(gradients[0])
        for name, gradient in gradients[1].items() if trains_head else ():
            head_gradients[name] = head_gradients[name] + gradient if name in head_gradients else gradient

    logprobs = T.concatenate(logprob_chunks)
    state_gradient = T.concatenate(state_gradients)
    if scales is None:
        state_gradient = state_gradient * compute_scales(logprobs)[:, None]
    surrogate = (hidden_states * T.stop_gradient(state_gradient)).sum()
    for name, gradient in head_gradients.items():
        surrogate = surrogate + (decoder.output.parameters()[name] * T.stop_gradient(gradient)).sum()
    return surrogate, logprobs


def _split_rows(row_count: int) -> list[slice]:
    return [slice(start, start + _LOGIT_CHUNK_ROWS) for start in range(0, row_count, _LOGIT_CHUNK_ROWS)]
