"""The supported architectures and vision encoders, by their GGUF names."""

from collections.abc import Callable
from typing import cast

from ropewalk.errors import InputError, ModelFileError
from ropewalk.formats import Checkpoint, mmproj
from ropewalk.formats.file_reader import ModelFile
from ropewalk.formats.hf.pooling import RANK_POOLING_KEY, PoolingType
from ropewalk.models import (
    bert,
    gemma4,
    gemma_embedding,
    gpt_oss,
    granite,
    llama,
    mistral3,
    modern_bert,
    mpnet,
    muse_glimmer,
    phi3,
    qwen,
    qwen3_moe,
    qwen3_vl,
    qwen4,
    qwen35,
    smollm3,
)
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.pooled_head import is_reranker
from ropewalk.models.spec import ArchitectureSpec, Network, ProjectorSpec
from ropewalk.models.vision.encoder import VisionConfig
from ropewalk.models.vision.interface import VisionEncoder
from ropewalk.models.weights import WeightSource

_SPECS = (
    gemma_embedding.GEMMA3,
    gemma4.GEMMA4,
    llama.LLAMA,
    mistral3.MISTRAL3,
    smollm3.SMOLLM3,
    phi3.PHI3,
    muse_glimmer.MUSE_GLIMMER,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen3_moe.QWEN3_MOE,
    qwen.QWEN2_VL,
    qwen.OLLAMA_QWEN25_VL,
    qwen3_vl.QWEN3_VL,
    qwen3_vl.QWEN3_VL_MOE,
    qwen35.QWEN3_NEXT,
    qwen35.QWEN35,
    qwen35.QWEN35_MOE,
    qwen4.QWEN4,
    granite.GRANITE,
    granite.GRANITE_MOE,
    gpt_oss.GPT_OSS,
    gpt_oss.OLLAMA_GPT_OSS,
    bert.BERT,
    bert.NOMIC_BERT,
    mpnet.MPNET,
    modern_bert.MODERN_BERT,
    gemma_embedding.GEMMA_EMBEDDING,
)
ARCHITECTURES = {spec.name: spec for spec in _SPECS}
PROJECTORS = {projector.name: projector for spec in _SPECS for projector in spec.projectors}


def get_architecture(checkpoint: Checkpoint) -> ArchitectureSpec:
    """Return the spec that `general.architecture` names. Raise ModelFileError if it is not supported."""
    if checkpoint.architecture not in ARCHITECTURES:
        name = checkpoint.architecture[:40] + "…" * (len(checkpoint.architecture) > 40)
        raise ModelFileError(
            f"{checkpoint.name}: the architecture {name!r} is not supported. "
            f"The supported architectures are {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[checkpoint.architecture]


def get_network_builder(checkpoint: Checkpoint) -> Callable[[ModelConfig, WeightSource], Network]:
    """Return the builder of a decoder or an encoder. Raise ModelFileError if the architecture is not supported."""
    return get_architecture(checkpoint).build_network


def get_decoder_builder(checkpoint: Checkpoint) -> Callable[[ModelConfig, WeightSource], Decoder]:
    """Like `get_network_builder`, but raise InputError for an encoder."""
    spec = get_architecture(checkpoint)
    if spec.is_encoder:
        raise InputError(f"{checkpoint.name} is an encoder, which predicts no tokens.")
    return cast(Callable[[ModelConfig, WeightSource], Decoder], spec.build_network)


def get_pooling_type(config: ModelConfig) -> PoolingType | None:
    """Return the pooling type of an embedding model or a reranker, or None for a generative model.

    Raise ModelFileError if the pooling type or `attention.causal` is not supported.
    """
    checkpoint = config.checkpoint
    is_encoder = get_architecture(checkpoint).is_encoder
    value = config.get_value(int, "pooling_type") or (PoolingType.MEAN if is_encoder else 0)
    if is_reranker(config):
        value = config.get_value(int, RANK_POOLING_KEY) or (PoolingType.FIRST if is_encoder else PoolingType.LAST)
    if value and value not in list(PoolingType):
        raise ModelFileError(
            f"{checkpoint.name}: pooling type {value} is not supported. "
            "The supported types are 1 (mean), 2 (CLS), 3 (last) and 4 (rank)."
        )
    if config.get_value(bool, "attention.causal") is is_encoder:
        direction = "causal" if is_encoder else "bidirectional"
        raise ModelFileError(
            f"{checkpoint.name}: a {checkpoint.architecture} model with {direction} attention is not supported."
        )
    return PoolingType(value) if value else None


def get_projector_spec(projector: Checkpoint) -> ProjectorSpec:
    """Return the spec that `clip.projector_type` names. Raise ModelFileError if it is not supported."""
    projector_type = projector.require_metadata(mmproj.PROJECTOR_TYPE_KEY, str)
    if projector_type not in PROJECTORS:
        raise ModelFileError(
            f"{projector.name}: the projector type {projector_type!r} is not supported. "
            f"The supported types are {', '.join(PROJECTORS)}."
        )
    return PROJECTORS[projector_type]


def accepts_projector(model: Checkpoint, spec: ProjectorSpec) -> bool:
    """Return whether `model`'s architecture and vocabulary suit the vision encoder `spec`."""
    architecture = ARCHITECTURES.get(model.architecture)
    if not architecture or spec not in architecture.projectors:
        return False
    if spec.required_token is None:
        return True
    if model.path.is_dir():
        token_bytes = spec.required_token.encode()
        return any(token_bytes in ModelFile(path).read_bytes() for path in model.path.glob("*token*.json"))
    return spec.required_token in (model.get_metadata("tokenizer.ggml.tokens", list) or ())


def validate_projector(projector: Checkpoint, model: Checkpoint) -> Checkpoint:
    """Return `projector`. Raise ModelFileError if its type or its output size does not match `model`."""
    hidden_size = model.get_metadata(f"{model.architecture}.embedding_length", int)
    deepstack_count = model.get_metadata(f"{model.architecture}.n_deepstack_layers", int) or 0
    spec = get_projector_spec(projector)
    if not accepts_projector(model, spec):
        reason = f"it is of type {spec.name}, which this {model.architecture} model does not accept"
    elif (output_size := mmproj.get_output_size(projector)) != hidden_size:
        reason = f"its embeddings have size {output_size}, not {hidden_size}"
    elif (output_count := len(mmproj.get_deepstack_layers(projector))) != deepstack_count:
        reason = f"it has {output_count} deepstack outputs, not {deepstack_count}"
    else:
        return projector
    raise ModelFileError(f"{projector.name} is the projector of another model than {model.name}: {reason}.")


def build_vision_encoder(projector: Checkpoint, weights: WeightSource, text_config: ModelConfig) -> VisionEncoder:
    """Build the encoder of a projector from `open_projector`. Raise ModelFileError if it is another model's."""
    spec = get_projector_spec(validate_projector(projector, text_config.checkpoint))
    return spec.build_encoder(VisionConfig(projector, spec), weights)
