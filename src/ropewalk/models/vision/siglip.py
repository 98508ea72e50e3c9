"""SigLIP: a square image of fixed size, learned position embeddings, and full attention."""

from functools import partial

from ropewalk import tensor as T
from ropewalk.formats.architecture import Metadata
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.models.vision.encoder import MAX_IMAGE_SIZE, VisionConfig, load_vision_layers
from ropewalk.models.weights import WeightSource


class Siglip:
    """Each output token is a square of `merge_size` × `merge_size` patches."""

    def __init__(self, config: VisionConfig, weights: WeightSource, default_merge_size: int) -> None:
        self.image_size = config.get_count("image_size", maximum=MAX_IMAGE_SIZE)
        self.merge_size = config.get_count("projector.scale_factor", default_merge_size)
        if self.image_size % (config.patch_size * self.merge_size):
            raise config.checkpoint.build_error(
                f"image_size {self.image_size} is not a multiple of "
                f"scale_factor {self.merge_size} times patch_size {config.patch_size}"
            )
        patches_per_side = self.image_size // config.patch_size
        self._tokens_per_side = patches_per_side // self.merge_size
        self.token_count = self._tokens_per_side**2
        self._patch_embd = weights.load_linear("v.patch_embd", 3 * config.patch_size**2, config.hidden_size)
        self._position_embd = weights.load_matrix("v.position_embd.weight", patches_per_side**2, config.hidden_size)
        self._layers = load_vision_layers(config, weights, weights.load_layer_norm)
        self._post_ln = weights.load_layer_norm("v.post_ln", config.hidden_size, config.norm_epsilon)

    def __call__(self, patches: T.Array) -> T.Array:
        """Return [token_count, merge_size², hidden_size]."""
        hidden_states = self._patch_embd(patches) + T.lookup(self._position_embd, T.arange(len(patches)))
        for layer in self._layers:
            hidden_states = layer(hidden_states, partial(T.attention, causal=False))
        side_shape = (self._tokens_per_side, self.merge_size)
        grid = self._post_ln(hidden_states).reshape(*side_shape, *side_shape, -1)
        return T.swapaxes(grid, 1, 2).reshape(self.token_count, self.merge_size**2, -1)


def translate_siglip_config(vision: JsonConfig, hidden_size: int, head_count: int, patch_size: int) -> Metadata:
    """Translate a `vision_config`. The other arguments are the defaults of the model's transformers class."""
    return {
        "block_count": vision.get_integer("num_hidden_layers", 12),
        "embedding_length": vision.get_integer("hidden_size", hidden_size),
        "attention.head_count": vision.get_integer("num_attention_heads", head_count),
        "attention.layer_norm_epsilon": vision.get_float("layer_norm_eps", 1e-6, allow_zero=True),
        "image_size": vision.get_integer("image_size", 224),
        "patch_size": vision.get_integer("patch_size", patch_size),
    }
