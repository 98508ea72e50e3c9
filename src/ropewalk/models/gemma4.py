"""Gemma 4's text model. Depending on its size, it has shared KV, per-layer embeddings, tied K and V, or experts."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats.row_reader import DISK_TABLE_NAME
from ropewalk.models import gemma4_formats
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder, build_cache_spec, load_attention, load_decoder, load_ffn
from ropewalk.models.gemma4_template import LARGE_MODEL_TEMPLATE
from ropewalk.models.moe import load_experts, load_router
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.vision.gemma4 import GEMMA4_PROJECTOR, GEMMA4_UNIFIED_PROJECTOR
from ropewalk.models.weights import WeightSource
from ropewalk.tensor.views import slice_axis


@dataclass(frozen=True)
class ExpertBranch:
    """Routed experts, which run beside the layer's dense FFN."""

    router_norm: nn.RMSNorm
    router: nn.Router
    pre_ffw_norm_2: nn.RMSNorm
    experts: nn.Experts
    post_ffw_norm_1: nn.RMSNorm
    post_ffw_norm_2: nn.RMSNorm

    def __call__(self, hidden_states: T.Array, dense_output: T.Array) -> T.Array:
        routing = self.router(self.router_norm(hidden_states) * hidden_states.shape[1] ** -0.5)
        expert_output = self.experts(self.pre_ffw_norm_2(hidden_states), routing)
        return self.post_ffw_norm_1(dense_output) + self.post_ffw_norm_2(expert_output)


@dataclass(frozen=True)
class PerLayerGate:
    """Mixes a layer's own embedding of each token into the hidden states."""

    inp_gate: nn.Linear
    proj: nn.Linear
    post_norm: nn.RMSNorm

    def __call__(self, hidden_states: T.Array, embeddings: T.Array) -> T.Array:
        return self.post_norm(self.proj(T.gelu_tanh(self.inp_gate(hidden_states)) * embeddings))


@dataclass(frozen=True)
class Gemma4Layer:
    attn_norm: nn.RMSNorm
    attn: nn.Attention
    post_attention_norm: nn.RMSNorm
    ffn_norm: nn.RMSNorm
    ffn: nn.GatedFFN
    expert_branch: ExpertBranch | None
    post_ffw_norm: nn.RMSNorm
    per_layer_gate: PerLayerGate | None
    layer_output_scale: T.Array | float

    def __call__(
        self,
        hidden_states: T.Array,
        batch: nn.ForwardBatch,
        output_indices: T.Array | None,
        embeddings: T.Array | None = None,
    ) -> T.Array:
        """`embeddings` has only the rows at `output_indices`. So does `hidden_states`, if the layer shares its KV."""
        if self.attn.k:
            attention_output = self.attn(self.attn_norm(hidden_states), batch, output_indices)
            hidden_states = nn.gather_rows(output_indices, hidden_states)
        else:
            attention_output = self.attn.attend(self.attn_norm(hidden_states), batch, output_indices)
        hidden_states = hidden_states + self.post_attention_norm(attention_output)
        ffn_output = self.ffn(self.ffn_norm(hidden_states))
        if self.expert_branch:
            ffn_output = self.expert_branch(hidden_states, ffn_output)
        hidden_states = hidden_states + self.post_ffw_norm(ffn_output)
        if self.per_layer_gate and embeddings is not None:
            hidden_states = hidden_states + self.per_layer_gate(hidden_states, embeddings)
        return hidden_states * self.layer_output_scale


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Computes each token's embeddings for all layers, side by side, from a table and from the model's input."""

    size: int  # per layer
    per_layer_token_embd: nn.LookupTable | T.Array
    per_layer_model_proj: nn.Linear
    per_layer_proj_norm: nn.RMSNorm

    def __call__(self, inputs: T.Array, batch: nn.ForwardBatch) -> T.Array:
        table = self.per_layer_token_embd
        rows = T.lookup(table, batch.token_ids) if isinstance(table, T.Array) else batch.lookup_rows(table)
        token_count, hidden_size = inputs.shape
        projected = self.per_layer_model_proj(inputs).reshape(token_count, -1, self.size) * hidden_size**-0.5
        embeddings = self.per_layer_proj_norm(projected) + rows.reshape(projected.shape) * math.sqrt(self.size)
        return (embeddings * math.sqrt(0.5)).reshape(rows.shape)


@dataclass(frozen=True)
class Gemma4Decoder(Decoder):
    per_layer_embedding: PerLayerEmbedding | None = None
    shared_layer_count: int = 0  # the last layers, which write no KV

    def compute_hidden_states(self, batch: nn.ForwardBatch, recomputed_layer_count: int = 0) -> T.Array:
        """After the last write to the KV cache, only the rows at `batch.logits_indices` are computed."""
        hidden_states = self.embed_tokens(batch)
        embeddings = self.per_layer_embedding(hidden_states, batch) if self.per_layer_embedding else None
        output_indices = None
        for layer_index, layer in enumerate(self.layers):
            assert isinstance(layer, Gemma4Layer)
            if layer_index == len(self.layers) - self.shared_layer_count - 1:
                output_indices = batch.logits_indices
                embeddings = None if embeddings is None else nn.gather_rows(output_indices, embeddings)
            apply_layer = partial(layer, batch=batch, output_indices=output_indices)
            if embeddings is not None:
                size = embeddings.shape[1] // len(self.layers)
                columns = range(layer_index * size, (layer_index + 1) * size)
                apply_layer = partial(apply_layer, embeddings=slice_axis(embeddings, 1, columns))
            is_recomputed = layer_index < recomputed_layer_count
            hidden_states = T.recompute(apply_layer)(hidden_states) if is_recomputed else apply_layer(hidden_states)
        return self.output_norm(hidden_states)


def build_gemma4(config: ModelConfig, weights: WeightSource) -> Decoder:
    windows = config.get_sliding_windows(default_period=6)
    global_head_size = config.get_head_size(default=512)
    local_head_size = config.get_head_size(default=256, key_suffix="_swa")
    # The factors are 1 for the pairs that rotate, and 1e30 for the others.
    frequency_factors = tuple(weights.load_vector("rope_freqs.weight", global_head_size // 2).data.tolist())
    global_rope = config.build_rope(
        dims=config.get_rotary_dims(global_head_size),
        base=config.get_float("rope.freq_base", default=1e6),
        frequency_factors=frequency_factors,
        **config.get_rope_scaling(),
    )
    local_rope = config.build_rope(
        dims=config.get_rotary_dims(local_head_size, key_suffix="_swa"),
        base=config.get_float("rope.freq_base_swa", default=1e4),
    )
    shared_layer_count = config.get_value(int, "attention.shared_kv_layers") or 0
    cache_owners = _get_cache_owners(config, windows, shared_layer_count)
    per_layer_embedding = _load_per_layer_embedding(config, weights)

    def load_layer(index: int) -> Gemma4Layer:
        prefix = f"blk.{index}."

        def load_norm(name: str) -> nn.RMSNorm:
            return weights.load_rms_norm(prefix + name, config.hidden_size, config.norm_epsilon)

        window = windows[index]
        cache_spec = build_cache_spec(
            config, cache_owners[index], local_head_size if window else global_head_size, window
        )
        rope = local_rope if window else global_rope
        projections: Literal["kv", "k", ""] = "kv" if window or prefix + "attn_v.weight" in weights else "k"
        if cache_owners[index] != index:
            projections = ""
        attn = load_attention(config, weights, index, cache_spec, rope, 1.0, use_qk_norm=True, projections=projections)
        attn.v_norm = partial(T.rms_norm, eps=config.norm_epsilon)
        attn.always_causal = not window

        expert_branch = per_layer_gate = None
        if config.expert_count:
            expert_branch = ExpertBranch(
                router_norm=load_norm("router_norm"),
                router=load_router(config, weights, index),
                pre_ffw_norm_2=load_norm("pre_ffw_norm_2"),
                experts=load_experts(config, weights, index, T.gelu_tanh),
                post_ffw_norm_1=load_norm("post_ffw_norm_1"),
                post_ffw_norm_2=load_norm("post_ffw_norm_2"),
            )
        if per_layer_embedding:
            per_layer_gate = PerLayerGate(
                inp_gate=weights.load_linear(prefix + "inp_gate", config.hidden_size, per_layer_embedding.size),
                proj=weights.load_linear(prefix + "proj", per_layer_embedding.size, config.hidden_size),
                post_norm=load_norm("post_norm"),
            )
        scale_name = prefix + "layer_output_scale.weight"
        return Gemma4Layer(
            attn_norm=load_norm("attn_norm"),
            attn=attn,
            post_attention_norm=load_norm("post_attention_norm"),
            ffn_norm=load_norm("ffn_norm"),
            ffn=load_ffn(config, weights, index, T.gelu_tanh),
            expert_branch=expert_branch,
            post_ffw_norm=load_norm("post_ffw_norm"),
            per_layer_gate=per_layer_gate,
            layer_output_scale=weights.load_vector(scale_name, 1) if scale_name in weights else 1.0,
        )

    softcap = config.get_float("final_logit_softcapping", default=0.0)
    decoder = load_decoder(config, weights, load_layer, embedding_scale=math.sqrt(config.hidden_size), softcap=softcap)
    table = per_layer_embedding and per_layer_embedding.per_layer_token_embd
    decoder = replace(decoder, lookup_table=table) if isinstance(table, nn.LookupTable) else decoder
    return Gemma4Decoder(
        **vars(decoder), per_layer_embedding=per_layer_embedding, shared_layer_count=shared_layer_count
    )


def _get_cache_owners(config: ModelConfig, windows: list[int | None], shared_layer_count: int) -> list[int]:
    """Return the layer whose KV cache each layer reads: its own, or that of the last writer with the same window."""
    writer_count = config.layer_count - shared_layer_count
    last_writers = {window: index for index, window in enumerate(windows[: max(0, writer_count)])}
    if shared_layer_count < 0 or last_writers.keys() != set(windows):
        key = config.get_full_key("attention.shared_kv_layers")
        raise config.checkpoint.build_error(f"{key} is {shared_layer_count}, which leaves a layer without a KV cache")
    return [index if index < writer_count else last_writers[window] for index, window in enumerate(windows)]


def _load_per_layer_embedding(config: ModelConfig, weights: WeightSource) -> PerLayerEmbedding | None:
    if not config.get_value(int, "embedding_length_per_layer_input"):
        return None
    size = config.get_count("embedding_length_per_layer_input")
    shape = weights.get_row_count("token_embd.weight"), config.layer_count * size
    table: nn.LookupTable | T.Array
    if read_rows := weights.open_table(DISK_TABLE_NAME, *shape):
        table = nn.LookupTable(read_rows, shape[1], compute_row_ids=partial(np.maximum, 0))  # images use token 0
    else:
        table = weights.load_matrix(DISK_TABLE_NAME, *shape)
    return PerLayerEmbedding(
        size=size,
        per_layer_token_embd=table,
        per_layer_model_proj=weights.load_linear("per_layer_model_proj", config.hidden_size, shape[1]),
        per_layer_proj_norm=weights.load_rms_norm("per_layer_proj_norm", size, config.norm_epsilon),
    )


GEMMA4 = ArchitectureSpec(
    name="gemma4",
    build_network=build_gemma4,
    hf_model_types=gemma4_formats.HF_MODEL_TYPES,
    hf_module_names=gemma4_formats.HF_MODULE_NAMES,
    hf_parameter_names=gemma4_formats.HF_PARAMETER_NAMES,
    normalize_checkpoint=gemma4_formats.normalize_checkpoint,
    prepare_export=gemma4_formats.restore_router_scale_names,
    add_space_prefix=False,
    default_template=LARGE_MODEL_TEMPLATE,
    projectors=(GEMMA4_PROJECTOR, GEMMA4_UNIFIED_PROJECTOR),
)
