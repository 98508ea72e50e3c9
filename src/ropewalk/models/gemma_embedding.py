"""EmbeddingGemma: Gemma 3 with bidirectional attention. Its directories and Ollama's files call it Gemma 3."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

from ropewalk.formats import Checkpoint
from ropewalk.formats.hf.config import HFConfig, TranslatedConfig
from ropewalk.formats.hf.pooling import FIRST_DENSE_INDEX
from ropewalk.models import gemma3
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.encoder import get_symmetric_window
from ropewalk.models.weights import WeightSource

_BIDIRECTIONAL_KEY = "use_bidirectional_attention"
_TEXT_MODEL_TYPE = gemma3.GEMMA3.hf_model_types["gemma3_text"]


@dataclass(frozen=True)
class BidirectionalDecoder(Decoder):
    bidirectional: ClassVar[bool] = True


def build_gemma_embedding(config: ModelConfig, weights: WeightSource) -> BidirectionalDecoder:
    decoder = gemma3.build_gemma3(config, weights)
    for attention in decoder.attention_layers:
        width = attention.cache_spec.sliding_window
        window = get_symmetric_window(width) if width else None
        attention.cache_spec = replace(attention.cache_spec, sliding_window=window, cache_index=int(bool(width)))
    return BidirectionalDecoder(**vars(decoder))


def _translate_config(config: HFConfig) -> TranslatedConfig:
    translated = _TEXT_MODEL_TYPE.translate_config(config)
    if not config.text.get(_BIDIRECTIONAL_KEY):
        return translated
    hyperparameters = translated.hyperparameters | {"attention.causal": False}
    return translated._replace(hyperparameters=hyperparameters, tie_word_embeddings=True)


def _detect_embedding_variant(model: Checkpoint) -> Checkpoint:
    if model.metadata.get("gemma3.attention.causal") is not False and "dense.0.weight" not in model.tensors:
        return gemma3.GEMMA3.normalize_checkpoint(model)

    def rename_ollama_tensor(name: str) -> str:
        name = re.sub(r"^dense\.(\d)\.", lambda match: f"dense_{FIRST_DENSE_INDEX + int(match[1])}.", name)
        return "output_norm.weight" if name == "norm.weight" else name

    tensors = {rename_ollama_tensor(name): tensor for name, tensor in model.tensors.items()}
    return replace(model, tensors=tensors).rename_architecture(GEMMA_EMBEDDING)


GEMMA_EMBEDDING = replace(
    gemma3.GEMMA3,
    name="gemma-embedding",
    build_network=build_gemma_embedding,
    is_encoder=True,
    hf_model_types={},
    projectors=(),
)
# Gemma 3's spec, which also recognizes this variant.
GEMMA3 = replace(
    gemma3.GEMMA3,
    hf_model_types={
        **gemma3.GEMMA3.hf_model_types,
        "gemma3_text": _TEXT_MODEL_TYPE._replace(translate_config=_translate_config, handled_keys=[_BIDIRECTIONAL_KEY]),
    },
    normalize_checkpoint=_detect_embedding_variant,
)
