"""What the file readers and the tokenizer must know about an architecture.

Architectures are declared in `ropewalk.models`, whose specs extend these classes. The loader passes them down.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ropewalk.formats.checkpoint import Checkpoint
    from ropewalk.formats.hf.config import HFModelType
    from ropewalk.formats.hf.json_config import JsonConfig
    from ropewalk.formats.rearrangement import Rearrangement

type Metadata = dict[str, Any]

# From transformers' module names to GGUF's, for a decoder that is laid out like Llama.
DECODER_MODULE_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class FormatSpec:
    """How an architecture's files are read.

    Attributes:
        name: The value of GGUF's `general.architecture`.
        hf_model_types: The values of `model_type` in config.json that load as this architecture.
        hf_module_names: Maps transformers' module names to GGUF's, in checkpoints and in PEFT adapters.
        hf_parameter_names: Likewise for entire names that do not end in `.weight` or `.bias`.
        normalize_checkpoint: Applied to a GGUF file or a translated directory when it is opened. It rewrites variant
            layouts, such as Ollama's, to the one that the model is built from and that is exported.
        interleaves_qk: Whether GGUF stores the rows of Q and K with rotary pairs adjacent.
        interleaves_gate_up: Whether transformers stores the experts' gate and up rows alternately.
        build_hf_rearrangements: Returns how GGUF conversion permutes or splits matrices, by their translated names.
        norm_weight_offset: What GGUF conversion adds to the weights of norms.
        offset_norm_pattern: Is found in the GGUF module name of each of those norms.
        uses_wordpiece: Whether a transformers directory may have BERT's tokenizer files.
        classifier_activation: The default for the first layer of a ranking head, or None if the head has one layer.
        add_space_prefix: SentencePiece's setting for a GGUF file that lacks the key.
        default_template: The Jinja chat template for a file that has none.
        default_template_supports_reasoning: Whether a model without a template reasons, given `</think>` as a token.
        fallback_template: Used if there is no `default_template` and no special token identifies a chat format.
    """

    name: str
    hf_model_types: Mapping[str, HFModelType] = field(default_factory=dict)
    hf_module_names: Mapping[str, str] = field(default_factory=DECODER_MODULE_NAMES.copy)
    hf_parameter_names: Mapping[str, str] = field(default_factory=dict)
    normalize_checkpoint: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
    interleaves_qk: bool = False
    interleaves_gate_up: bool = False
    build_hf_rearrangements: Callable[[Checkpoint], Mapping[str, Rearrangement]] = lambda checkpoint: {}
    norm_weight_offset: float = 0.0
    offset_norm_pattern: str = r"_norm$"
    uses_wordpiece: bool = False
    classifier_activation: str | None = None
    add_space_prefix: bool = True
    default_template: str | None = None
    default_template_supports_reasoning: bool = False
    fallback_template: str | None = None


type FormatSpecs = Mapping[str, FormatSpec]  # by name

GENERIC_SPEC = FormatSpec(name="unknown")  # for projectors, adapters and unsupported architectures


class OllamaProjectorFormat(NamedTuple):
    """How Ollama stores a vision encoder in the text model's file."""

    architectures: Collection[str]
    complete_metadata: Callable[[Checkpoint, Metadata], Metadata]  # (the file, its keys under mmproj's names)


@dataclass(frozen=True, kw_only=True, eq=False)
class ProjectorFormatSpec:
    """How a vision encoder's files are read.

    Attributes:
        name: The value of GGUF's `clip.projector_type`.
        hf_model_types: The values of `model_type` in config.json that have this encoder.
        hf_default_activation: The default of `vision_config.hidden_act`.
        translate_hf_config: Maps (config.json, its `vision_config`, the image processor's config) to the metadata
            keys that follow `clip.vision.`.
        image_mean: The default for each RGB channel. Ollama's files omit the key.
        image_std: Likewise.
        required_token: A token that the text model must have, where its architecture and sizes do not identify it.
        fuses_qkv: Whether llama.cpp requires Q, K and V as one tensor.
        ollama_format: None if Ollama has no single-file layout for this encoder.
    """

    name: str
    hf_model_types: Collection[str]
    hf_default_activation: str
    translate_hf_config: Callable[[JsonConfig, JsonConfig, JsonConfig], Metadata]
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    required_token: str | None = None
    fuses_qkv: bool = False
    ollama_format: OllamaProjectorFormat | None = None
