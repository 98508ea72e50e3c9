"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers over several residual streams, with sparse attention and n-grams."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import ModelFileError
from ropewalk.formats import Checkpoint
from ropewalk.formats.checkpoint import MAX_HEAD_SIZE
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig
from ropewalk.formats.hf.experts import EXPERT_COUNT_KEYS
from ropewalk.formats.mtp import report_removed_mtp_block
from ropewalk.formats.rearrangement import Rearrangement, rearrange_tensors, split_rows
from ropewalk.models import delta_net, ngram_table, qwen35
from ropewalk.models.config import MetadataReader, ModelConfig
from ropewalk.models.decoder import Decoder, load_decoder, load_ffn
from ropewalk.models.moe import has_experts, load_moe
from ropewalk.models.qwen import get_text_config
from ropewalk.models.weights import WeightSource
from ropewalk.tensor.sparse_attention import BLOCK_SIZES

_SILU_GATE_KEY = "ssm.silu_output_gate"  # not one of llama.cpp's keys
_MAX_STREAM_COUNT = 16  # the mean over streams is unrolled
_MAX_MIXER_RANK = 1 << 16
_MAX_INDEX_HEAD_COUNT = 64
_MAX_SELECTED_TOKENS = 1 << 16

_HF_DEFAULTS = qwen35.MOE_HF_DEFAULTS | {
    "partial_rotary_factor": 1.0,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_DENSE_HF_DEFAULTS = _HF_DEFAULTS | {"num_experts": 0, "indexer_n_heads": 16}
_HF_MIXER_NAMES = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "output_hc",
}
_HF_MIXER_PART_NAMES = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_HF_MODULE_NAMES = {
    **qwen35.QWEN35.hf_module_names,
    **ngram_table.HF_MODULE_NAMES,
    **{
        f"{hf_mixer}.{hf_part}": f"{mixer}_{part}"
        for hf_mixer, mixer in _HF_MIXER_NAMES.items()
        for hf_part, part in _HF_MIXER_PART_NAMES.items()
    },
    "self_attn.indexer.index_qk_proj": "indexer_qk",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
}


@dataclass(frozen=True)
class Qwen4Layer:
    ngram_embedding: nn.NgramEmbedding | None
    attn_connection: nn.HyperConnection
    attn: nn.GatedDeltaNet | nn.SparseAttention | nn.Attention
    ffn_connection: nn.HyperConnection
    ffn: nn.GatedFFN | nn.MixtureOfExperts

    def __call__(self, hidden_states: T.Array, batch: nn.ForwardBatch, output_indices: T.Array | None) -> T.Array:
        streams = self.ngram_embedding(hidden_states, batch) if self.ngram_embedding else hidden_states
        attended = self.attn(self.attn_connection(streams), batch, output_indices)
        streams = self.attn_connection.add_output(nn.gather_rows(output_indices, streams), attended)
        return self.ffn_connection.add_output(streams, self.ffn(self.ffn_connection(streams)))


@dataclass(frozen=True)
class Qwen4Decoder(Decoder):
    stream_count: int = 1

    def embed_tokens(self, batch: nn.ForwardBatch) -> T.Array:
        """Return [token_count, stream_count, hidden_size]: every stream starts as the embedding."""
        embeddings = T.expand_dims(super().embed_tokens(batch), 1)
        return T.broadcast_to(embeddings, (embeddings.shape[0], self.stream_count, embeddings.shape[2]))


def build_qwen4(config: ModelConfig, weights: WeightSource) -> Decoder:
    recurrent_layers = qwen35.get_recurrent_layers(config)
    stream_count, rank = _get_mixer_sizes(config)
    width = stream_count * config.hidden_size
    gate_activation = T.silu if config.get_value(bool, _SILU_GATE_KEY) else T.sigmoid
    ngram_layer_index = ngram_table.get_ngram_layer_index(config)
    ngram_embedding = None
    if ngram_layer_index is not None:
        ngram_embedding = ngram_table.load_ngram_embedding(config, weights, ngram_layer_index, stream_count)

    def load_mixer(name: str) -> nn.StreamMixer:
        return nn.StreamMixer(
            norm=ngram_table.load_stream_norm(config, weights, f"{name}_norm", stream_count),
            down=weights.load_linear(f"{name}_down", width, rank),
            up=weights.load_linear(f"{name}_up", rank, width),
        )

    def load_connection(name: str) -> nn.HyperConnection:
        inject = weights.load_linear(f"{name}_inject", width, stream_count)
        return nn.HyperConnection(**vars(load_mixer(name)), inject=inject)

    def load_layer(index: int) -> Qwen4Layer:
        return Qwen4Layer(
            ngram_embedding=ngram_embedding if index == ngram_layer_index else None,
            attn_connection=load_connection(f"blk.{index}.hc_attn"),
            attn=(
                delta_net.load_delta_net(config, weights, index, gate_activation)
                if recurrent_layers[index]
                else _load_sparse_attention(config, weights, index)
            ),
            ffn_connection=load_connection(f"blk.{index}.hc_ffn"),
            ffn=(load_moe if has_experts(config, index) else load_ffn)(config, weights, index, T.silu),
        )

    decoder = load_decoder(config, weights, load_layer, output_norm=load_mixer("output_hc"))
    decoder = replace(decoder, lookup_table=ngram_embedding.table if ngram_embedding else None)
    return Qwen4Decoder(**vars(decoder), stream_count=stream_count)


def _load_sparse_attention(
    config: ModelConfig, weights: WeightSource, layer_index: int
) -> nn.SparseAttention | nn.Attention:
    attention = qwen35.load_gated_attention(config, weights, layer_index)
    block_size = config.get_layer_counts("attention.compress_ratios", [0] * config.layer_count)[layer_index]
    if not block_size:
        return attention
    head_count, key_size = _get_index_sizes(config)
    max_tokens = config.get_count("attention.indexer.top_k", maximum=_MAX_SELECTED_TOKENS)
    if block_size not in BLOCK_SIZES or max_tokens % block_size:
        raise ModelFileError(
            f"{config.checkpoint.name}: sparse attention to {max_tokens} tokens in blocks of {block_size} is not "
            f"supported. The block size must be one of {BLOCK_SIZES}, and divide the token count."
        )
    if attention.rope and key_size < (attention.rope.dims or 0):
        raise config.checkpoint.build_error(f"its index keys have {key_size} channels, fewer than RoPE rotates")
    prefix = f"blk.{layer_index}.indexer."
    return nn.SparseAttention(
        attention=attention,
        cache_spec=nn.BlockKeySpec(1, key_size, cache_index=config.layer_count + layer_index, block_size=block_size),
        max_block_count=max_tokens // block_size,
        q=weights.load_linear(prefix + "q_proj", config.hidden_size, head_count * key_size),
        k=weights.load_linear(prefix + "k_proj", config.hidden_size, key_size),
        q_norm=weights.load_rms_norm(prefix + "q_norm", key_size, config.norm_epsilon),
        k_norm=weights.load_rms_norm(prefix + "k_norm", key_size, config.norm_epsilon),
    )


def _get_mixer_sizes(config: MetadataReader) -> tuple[int, int]:
    """Return the number of streams, and the rank of their gates."""
    stream_count = config.get_count("hyper_connection.count", maximum=_MAX_STREAM_COUNT)
    return stream_count, config.get_count("hyper_connection.low_rank", maximum=_MAX_MIXER_RANK)


def _get_index_sizes(config: MetadataReader) -> tuple[int, int]:
    """Return the number of the indexer's query heads, and their size."""
    head_count = config.get_count("attention.indexer.head_count", maximum=_MAX_INDEX_HEAD_COUNT)
    return head_count, config.get_count("attention.indexer.key_length", maximum=MAX_HEAD_SIZE)


def _build_hf_rearrangements(checkpoint: Checkpoint) -> dict[str, Rearrangement]:
    head_count, key_size = _get_index_sizes(MetadataReader(checkpoint, f"{checkpoint.architecture}."))
    index_rows = split_rows(**{"indexer.q_proj": head_count * key_size, "indexer.k_proj": key_size})
    return delta_net.build_value_head_rearrangements(checkpoint) | {"indexer_qk": index_rows}


def _normalize_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint = ngram_table.normalize_ngram_table(qwen35.normalize_hybrid_checkpoint(checkpoint))
    stream_count, rank = _get_mixer_sizes(ModelConfig(checkpoint))
    splits = {
        f"{name}_down_inject": split_rows(**{f"{name}_down": rank, f"{name}_inject": stream_count})
        for name in ("hc_attn", "hc_ffn")
    }
    return replace(checkpoint, tensors=rearrange_tensors(checkpoint.tensors, splits, checkpoint.build_error))


def _prepare_export(checkpoint: Checkpoint) -> Checkpoint:
    if ModelConfig(checkpoint).get_value(bool, _SILU_GATE_KEY):
        logging.getLogger("ropewalk").warning(
            f"The output_gate_type of {checkpoint.name} is silu. llama.cpp assumes sigmoid, so its output will differ."
        )
    return report_removed_mtp_block(checkpoint)


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    text.validate_value("indexer_kv_heads", 1)
    if text.get("output_gate_type") not in (None, "silu", "sigmoid"):
        raise text.build_invalid_error("output_gate_type", "sigmoid or silu")
    translated = qwen35.translate_hybrid_config(config)
    is_recurrent = translated.hyperparameters["attention.recurrent_layers"]
    block_size = text.get_integer("indexer_compress_ratio")
    metadata = ngram_table.translate_ngram_config(config) | {
        "hyper_connection.count": text.get_integer("hc_count", minimum=2),
        "hyper_connection.low_rank": text.get_integer("hc_lowrank"),
        "attention.indexer.head_count": text.get_integer("indexer_n_heads"),
        "attention.indexer.key_length": text.get_integer("indexer_head_dim"),
        "attention.indexer.top_k": text.get_integer("indexer_budget"),
        "attention.compress_ratios": np.where(is_recurrent, 0, block_size).astype(np.int32),
    }
    if (
        text.get("output_gate_type") != "sigmoid"
    ):  # transformers' default, which no release has, and GGUF has no key for
        metadata[_SILU_GATE_KEY] = True
    return translated._replace(hyperparameters=translated.hyperparameters | metadata)


_MOE_MODEL_TYPE = HFModelType(_translate_config, _HF_DEFAULTS, get_text_config, EXPERT_COUNT_KEYS)
QWEN4 = replace(
    qwen35.QWEN35,
    name="qwen4exp",
    build_network=build_qwen4,
    hf_model_types={
        **dict.fromkeys(("qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"), _MOE_MODEL_TYPE),
        **dict.fromkeys(("qwen4", "qwen4_text"), HFModelType(_translate_config, _DENSE_HF_DEFAULTS, get_text_config)),
    },
    hf_module_names=_HF_MODULE_NAMES,
    build_hf_rearrangements=_build_hf_rearrangements,
    normalize_checkpoint=_normalize_checkpoint,
    prepare_export=_prepare_export,
)
