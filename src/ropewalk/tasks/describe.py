"""Describes a model and estimates its memory, without loading its weights."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from ropewalk import nn
from ropewalk.backends import open_backend
from ropewalk.backends.devices import get_scarcest_memory
from ropewalk.engine.kv_cache.manager import plan_page_storage
from ropewalk.engine.kv_cache.page_pool import count_pages
from ropewalk.engine.kv_cache.recurrent_state import compute_state_offsets
from ropewalk.engine.loader import (
    apply_preset_sampling,
    get_preset_adapter,
    get_preset_template,
    resolve_context_length,
)
from ropewalk.engine.params import SamplingParams
from ropewalk.errors import Error
from ropewalk.formats import Checkpoint, StoredTensor
from ropewalk.formats.lora import open_adapter, read_adapter_template
from ropewalk.formats.mmproj import VISION_TENSOR_PREFIXES
from ropewalk.formats.stores.resolver import resolve_model
from ropewalk.formats.stores.stored_model import Preset, StoredModel
from ropewalk.models import (
    ARCHITECTURES,
    CheckpointWeights,
    ModelConfig,
    get_network_builder,
    get_pooling_type,
    open_checkpoint,
    open_projector,
)
from ropewalk.models.moe import get_active_fraction
from ropewalk.models.pooled_head import is_reranker, load_pooled_head
from ropewalk.models.validation import ShapeOnlyWeights
from ropewalk.models.weights import split_qkv_tensors
from ropewalk.text import ChatTemplate, load_tokenizer
from ropewalk.text.infill import find_infill_tokens

# The values of general.file_type that denote a mixture of quantization types.
_MIXED_FILE_TYPES = {
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    21: "Q2_K_S",
    26: "IQ3_XS",
    27: "IQ3_M",
    29: "IQ2_M",
    30: "IQ4_XS",
}
_COUNT_UNITS = ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, ""))


@dataclass(frozen=True)
class ModelDescription:
    source: Path | StoredModel  # without its preset's adapter
    preset: Preset
    architecture: str
    parameter_count: int
    active_parameter_count: int  # without the experts that a token does not use
    expert_count: int  # per layer; 0 in a dense model
    used_expert_count: int  # per token
    context_length: int
    hidden_size: int
    parameter_counts_by_type: Mapping[str, int]  # in descending order
    quantization: str
    file_bytes: int
    weight_bytes: int  # in memory, including a vision encoder
    page_specs: Sequence[tuple[int, int | None]]  # for each layer, the bytes of a KV page and the sliding window
    state_bytes: int  # of one sequence's recurrent state
    has_vision_encoder: bool
    is_embedding_model: bool  # or a reranker
    is_reranker: bool
    template: str | None  # the chat template's Jinja source, or None if a built-in template is used
    supports_reasoning: bool
    supports_infill: bool

    @property
    def format(self) -> str:
        return "safetensors" if Path(self.source).is_dir() else "gguf"

    @property
    def parameter_size(self) -> str:
        return format_parameter_count(self.parameter_count)

    @property
    def capabilities(self) -> list[str]:
        """By Ollama's names. Every generative model has "tools", because a grammar enforces the call format."""
        if self.is_embedding_model:
            return ["rerank" if self.is_reranker else "embedding"]
        capabilities = ["completion", "tools"]
        if self.has_vision_encoder:
            capabilities.append("vision")
        if self.supports_reasoning:
            capabilities.append("thinking")
        if self.supports_infill:
            capabilities.append("insert")
        return capabilities

    def compute_cache_bytes(self, token_count: int) -> int:
        """Return the size of the KV cache and the recurrent state for one sequence of `token_count` tokens."""
        page_count = count_pages(token_count)
        return self.state_bytes + sum(
            page_bytes * min(page_count, count_pages(window or token_count) + 1)
            for page_bytes, window in self.page_specs
        )

    def read_metadata(self) -> Mapping[str, Any]:
        """Read the GGUF metadata. It is not cached, because the vocabulary is large."""
        return open_checkpoint(self.source).metadata


def format_parameter_count(count: int) -> str:
    """Return `count` as Ollama formats it, such as "4.3B"."""
    unit, suffix = next((unit, suffix) for unit, suffix in _COUNT_UNITS if count >= unit)
    return f"{count / unit:.1f}".removesuffix(".0") + suffix


def describe_model(
    source: str | os.PathLike[str],
    *,
    mmproj: str | None = None,
    quant: str | None = None,
    ctx_size: int | None = None,
    chat_template: str | None = None,
) -> ModelDescription:
    """Describe the model that `load` would give with these options. Raise the errors that it would raise."""
    resolved = resolve_model(source, ARCHITECTURES)
    files = resolved.strip_preset() if isinstance(resolved, StoredModel) else resolved
    preset = resolved.preset if isinstance(resolved, StoredModel) else Preset()
    backend = open_backend(threads=1)
    checkpoint = open_checkpoint(files)
    build_network = get_network_builder(checkpoint)
    config = ModelConfig(checkpoint)
    weights = ShapeOnlyWeights(split_qkv_tensors(config), backend, quant)
    network = build_network(config, weights)
    weights.validate_all_used()
    load_pooled_head(config)
    projector = _open_optional_projector(checkpoint, mmproj)
    tokenizer = load_tokenizer(checkpoint)
    sampling_defaults = SamplingParams.from_checkpoint(checkpoint)
    is_embedding_model = get_pooling_type(config) is not None
    if isinstance(resolved, StoredModel):
        apply_preset_sampling(sampling_defaults, resolved)
        if adapter := get_preset_adapter(resolved):
            open_adapter(adapter, split_qkv_tensors(config), projector)
            chat_template = chat_template or read_adapter_template(adapter)
        if not is_embedding_model:
            chat_template = chat_template or get_preset_template(resolved, tokenizer)

    text_tensors = [
        tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(VISION_TENSOR_PREFIXES)
    ]
    tensors = [*text_tensors, *(projector.tensors.values() if projector else ())]
    parameter_counts = _count_parameters_by_type(tensors)
    file_type = checkpoint.get_metadata("general.file_type", int) or 0
    stored_quantization = _MIXED_FILE_TYPES.get(file_type, _count_parameters_by_type(text_tensors).most_common()[0][0])
    tensor_bytes = sum(tensor.type.get_row_bytes(prod(tensor.shape)) for tensor in tensors)

    def get_page_spec(spec: nn.KVCacheSpec) -> tuple[int, int | None]:
        return plan_page_storage(backend, spec, layer_count=1)[1], spec.sliding_window

    return ModelDescription(
        source=files,
        preset=preset,
        architecture=checkpoint.architecture,
        parameter_count=parameter_counts.total(),
        active_parameter_count=parameter_counts.total() - _count_inactive_parameters(config),
        expert_count=config.expert_count,
        used_expert_count=config.get_count("expert_used_count") if config.expert_count else 0,
        context_length=resolve_context_length(config, network, ctx_size or preset.context_length),
        hidden_size=config.hidden_size,
        parameter_counts_by_type=dict(parameter_counts.most_common()),
        quantization=quant.upper() if quant else stored_quantization,
        file_bytes=resolved.size if isinstance(resolved, StoredModel) else tensor_bytes,
        weight_bytes=weights.nbytes + (CheckpointWeights(projector, backend, quant).nbytes if projector else 0),
        page_specs=[get_page_spec(spec) for spec in network.cache_specs],
        state_bytes=4 * compute_state_offsets(network.state_specs)[-1],
        has_vision_encoder=projector is not None,
        is_embedding_model=is_embedding_model,
        is_reranker=is_reranker(config),
        template=chat_template or tokenizer.chat_template,
        supports_reasoning=ChatTemplate(tokenizer, checkpoint.spec, chat_template).supports_reasoning,
        supports_infill=find_infill_tokens(tokenizer) is not None,
    )


def get_available_memory() -> int:
    """Return the bytes that another model can use: the host's, or those of a GPU in use if it has fewer."""
    return get_scarcest_memory()


def _open_optional_projector(model: Checkpoint, mmproj: str | None) -> Checkpoint | None:
    """Ignore an invalid projector unless `mmproj` names it: the model still accepts text."""
    try:
        return open_projector(model, mmproj)
    except Error:
        if mmproj is not None:
            raise
        return None


def _count_inactive_parameters(config: ModelConfig) -> int:
    tensors = config.checkpoint.tensors.items()
    return round(sum(prod(tensor.shape) * (1 - get_active_fraction(config, name)) for name, tensor in tensors))


def _count_parameters_by_type(tensors: Sequence[StoredTensor]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for tensor in tensors:
        counts[tensor.type.name] += prod(tensor.shape)
    return counts
