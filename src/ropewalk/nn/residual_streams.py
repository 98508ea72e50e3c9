"""Layers over several parallel residual streams (hyper-connections), which are [token_count, stream_count, size]."""

from dataclasses import dataclass
from functools import reduce
from operator import add

from ropewalk import tensor as T
from ropewalk.nn.forward_batch import ForwardBatch
from ropewalk.nn.layers import Linear
from ropewalk.nn.lookup_table import LookupTable
from ropewalk.nn.module import Module
from ropewalk.nn.recurrent import CausalConvolution

_MIN_GATE_MAGNITUDE = 1e-6  # bounds the gradient of the square root


@dataclass(eq=False)
class StreamNorm(Module):
    """An RMSNorm with separate statistics and weights for each stream."""

    weight: T.Array  # [stream_count, size]
    eps: float

    def __call__(self, streams: T.Array) -> T.Array:
        return T.rms_norm(streams, eps=self.eps) * self.weight


@dataclass(eq=False)
class StreamMixer(Module):
    """Mixes the streams into one sublayer input, by a low-rank gate on every channel."""

    norm: StreamNorm
    down: Linear
    up: Linear

    def __call__(self, streams: T.Array) -> T.Array:
        """Return [token_count, size]."""
        stream_count = streams.shape[1]
        normalized = self.normalize_streams(streams)
        gated = T.sigmoid(self.up(T.silu(self.down(normalized) / stream_count))) * normalized
        return reduce(add, T.split(gated, stream_count, axis=1)) / stream_count

    def normalize_streams(self, streams: T.Array) -> T.Array:
        """Return [token_count, stream_count * size]. The compiler merges repeated calls."""
        return self.norm(streams).reshape(streams.shape[0], -1)


@dataclass(eq=False)
class HyperConnection(StreamMixer):
    """A StreamMixer that also adds the sublayer's output to each stream, with a gate for each."""

    inject: Linear

    def add_output(self, streams: T.Array, output: T.Array) -> T.Array:
        """Return `streams` plus the gated `output` [token_count, size] of the sublayer that read them."""
        token_count, stream_count, size = streams.shape
        gates = 2 * T.sigmoid(self.inject(self.normalize_streams(streams)) / stream_count)
        return streams + gates.reshape(token_count, stream_count, 1) * output.reshape(token_count, 1, size)


@dataclass(eq=False)
class NgramEmbedding(Module):
    """Adds the embedding of each token's n-grams to the streams, gated by its similarity to each of them."""

    table: LookupTable
    table_scale: T.Array | float
    key: Linear
    value: Linear
    key_norm: StreamNorm
    query_norm: StreamNorm
    convolution_norm: StreamNorm
    convolution: CausalConvolution

    def __call__(self, streams: T.Array, batch: ForwardBatch) -> T.Array:
        token_count, _, size = streams.shape
        embeddings = batch.lookup_rows(self.table) * self.table_scale
        keys = self.key_norm(self.key(embeddings).reshape(streams.shape))
        similarity = (keys * self.query_norm(streams)).sum(-1, keepdims=True) * size**-0.5
        magnitude = T.sqrt(T.maximum(abs(similarity), _MIN_GATE_MAGNITUDE))
        gates = T.sigmoid(T.where(similarity < 0, -magnitude, T.where(similarity > 0, magnitude, 0)))
        values = gates * self.value(embeddings).reshape(token_count, 1, size)
        convolved = self.convolution(self.convolution_norm(values).reshape(token_count, -1), batch)
        return streams + values + T.silu(convolved.reshape(streams.shape))
