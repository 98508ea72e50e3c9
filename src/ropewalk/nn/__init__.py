"""The `Module` base class, and the layers shared by all architectures."""

from ropewalk.nn.attention import Attention
from ropewalk.nn.cache_spec import BlockKeySpec, KVCacheSpec, RecurrentStateSpec
from ropewalk.nn.dropout import Dropout, enable_dropout
from ropewalk.nn.experts import ExpertLinear, Experts, MixtureOfExperts, Router, Routing
from ropewalk.nn.forward_batch import BlockIndex, ForwardBatch, ImageEmbeddings, PackedBatch, Positions, gather_rows
from ropewalk.nn.layers import Embedding, GatedFFN, LayerNorm, Linear, RMSNorm, Sequential
from ropewalk.nn.lookup_table import LookupTable
from ropewalk.nn.module import Module, get_generator, seed
from ropewalk.nn.recurrent import CausalConvolution, GatedDeltaNet
from ropewalk.nn.residual_streams import HyperConnection, NgramEmbedding, StreamMixer, StreamNorm
from ropewalk.nn.sparse_attention import SparseAttention

__all__ = [
    "Attention",
    "BlockIndex",
    "BlockKeySpec",
    "CausalConvolution",
    "Dropout",
    "Embedding",
    "ExpertLinear",
    "Experts",
    "ForwardBatch",
    "GatedDeltaNet",
    "GatedFFN",
    "HyperConnection",
    "ImageEmbeddings",
    "KVCacheSpec",
    "LayerNorm",
    "Linear",
    "LookupTable",
    "MixtureOfExperts",
    "Module",
    "NgramEmbedding",
    "PackedBatch",
    "Positions",
    "RMSNorm",
    "RecurrentStateSpec",
    "Router",
    "Routing",
    "Sequential",
    "SparseAttention",
    "StreamMixer",
    "StreamNorm",
    "enable_dropout",
    "gather_rows",
    "get_generator",
    "seed",
]
