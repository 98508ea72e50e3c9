"""MPNet: BERT without token types, whose attention scores have a learned bias for each bucket of distances."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig
from ropewalk.models import bert
from ropewalk.models.config import ModelConfig
from ropewalk.models.encoder import Encoder, EncoderBatch
from ropewalk.models.weights import WeightSource

_BUCKET_COUNT = 32  # half for the keys on each side of the query
_MAX_DISTANCE = 128  # longer ones share its bucket


@dataclass(eq=False, kw_only=True)
class RelativeBiasAttention(nn.Attention):
    position_bias: T.Array  # [head_count, 2 * _MAX_DISTANCE + 1], by the key's index less the query's

    def attend(
        self, x: T.Array, batch: nn.ForwardBatch, query_indices: T.Array | None, index: nn.BlockIndex | None = None
    ) -> T.Array:
        q = self._split_heads(self.q(x), norm=None)
        attend = cast(EncoderBatch, batch).attend_with_bias
        attended = attend(self.cache_spec, q, self.scale, query_indices, self.position_bias)
        return self.output(attended.reshape(attended.shape[0], -1))


def build_mpnet(config: ModelConfig, weights: WeightSource) -> Encoder:
    encoder = bert.build_bert(config, weights, has_token_types=False)
    bucket_biases = weights.load_array("attn_rel_b.weight", (_BUCKET_COUNT, config.head_count)).numpy()
    position_bias = T.array(bucket_biases[_compute_buckets()].T)
    layers = [
        replace(layer, attn=RelativeBiasAttention(**vars(layer.attn), position_bias=position_bias))
        for layer in cast(list[bert.BertLayer], encoder.layers)
    ]
    return replace(encoder, layers=layers)


def _compute_buckets() -> NDArray[np.integer]:
    """Return each offset's bucket. A side has 8 for one distance each, then two for each doubling of the distance."""
    offsets = np.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1)
    side_count = _BUCKET_COUNT // 2
    exact_count = side_count // 2
    distances = np.abs(offsets)
    logarithmic = exact_count + (2 * np.log2(np.maximum(distances, exact_count) / exact_count)).astype(int)
    return np.where(distances < exact_count, distances, logarithmic.clip(max=side_count - 1)) + side_count * (
        offsets > 0
    )


def _translate_config(config: HFConfig) -> TranslatedConfig:
    config.text.validate_value("relative_attention_num_buckets", _BUCKET_COUNT)
    return bert.translate_config(config, skips_padding_positions=True)


MPNET = replace(
    bert.BERT,
    name="mpnet",
    build_network=build_mpnet,
    hf_model_types={"mpnet": HFModelType(_translate_config, defaults={})},
    hf_module_names=bert.HF_MODULE_NAMES
    | {f"attention.attn.{name}": f"attn_{name}" for name in "qkv"}
    | {
        "attention.attn.o": "attn_output",
        "attention.LayerNorm": "attn_output_norm",
        "encoder.relative_attention_bias": "attn_rel_b",
    },
)
