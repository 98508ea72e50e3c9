"""A model's hyperparameters, read from the metadata keys that start with its architecture's name."""

from typing import Any, NamedTuple

import numpy as np

from ropewalk import tensor as T
from ropewalk.errors import InputError, ModelFileError
from ropewalk.formats import Checkpoint
from ropewalk.formats.checkpoint import MAX_HEAD_SIZE

MAX_LAYERS = 512  # each layer takes time to trace, however small it is
MAX_EXPERTS = 4096
_UNSUPPORTED_KEY_PREFIX = "prism.hadamard."
_MAX_FLOAT = 1e30


class MetadataReader:
    """Validated access to the metadata keys that start with `prefix`. Invalid values raise ModelFileError.

    A getter that takes several `names` reads the first that is present.
    """

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self.checkpoint = checkpoint
        self._prefix = prefix

    def get_full_key(self, name: str) -> str:
        return self._prefix + name

    def get_value[Value](self, value_type: type[Value], *names: str) -> Value | None:
        values = (self.checkpoint.get_metadata(self.get_full_key(name), value_type) for name in names)
        return next((value for value in values if value is not None), None)

    def get_count(self, name: str, default: int | None = None, maximum: int = 2**31 - 1) -> int:
        """Return an integer from 1 to `maximum`. The key is required if there is no `default`."""
        key = self.get_full_key(name)
        value = self.checkpoint.require_metadata(key, int) if default is None else self.get_value(int, name)
        if value is not None and not 0 < value <= maximum:
            raise self.checkpoint.build_error(f"metadata key {key} cannot be {value}: it must be 1 to {maximum:,}")
        return value or default or 0

    def get_float(self, *names: str, default: float) -> float:
        """Return a finite, non-negative number."""
        value = self.get_value(float, *names)
        if value is not None and not 0 <= value < _MAX_FLOAT:
            raise self.checkpoint.build_error(f"metadata key {self.get_full_key(names[0])} cannot be {value}")
        return default if value is None else value

    def get_integers(self, *names: str) -> list[int] | None:
        values = self.get_value(np.ndarray, *names)
        if values is not None and values.dtype.kind not in "iu":
            raise self.checkpoint.build_error(f"metadata key {self.get_full_key(names[0])} must hold integers")
        return None if values is None else values.tolist()

    def build_rope(self, **fields: Any) -> T.Rope:
        """Return `T.Rope(**fields)`, reporting an invalid field as an error in the file."""
        try:
            return T.Rope(**fields)
        except InputError as error:
            raise ModelFileError(f"{self.checkpoint.name}: {error}") from error


class LayerConfig(NamedTuple):
    """The sizes that may differ between layers. A size is 0 in a layer without that sublayer."""

    intermediate_size: int
    head_count: int
    kv_head_count: int


class ModelConfig(MetadataReader):
    """The sizes that every text model has. The attributes named as in LayerConfig are maxima over the layers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, f"{checkpoint.architecture}.")
        if key := next((key for key in checkpoint.metadata if key.startswith(_UNSUPPORTED_KEY_PREFIX)), None):
            raise ModelFileError(
                f"{checkpoint.name}: metadata key {key} is not supported. Its weights need a Hadamard transform."
            )
        has_experts = self.get_value(int, "expert_count")
        self.expert_count = self.get_count("expert_count", maximum=MAX_EXPERTS) if has_experts else 0
        self.layer_count = self.get_count("block_count", maximum=MAX_LAYERS)
        self.context_length = self.get_count("context_length")
        self.max_sequence_length = self.context_length  # the loader replaces it by `ctx_size`
        self.hidden_size = self.get_count("embedding_length")
        head_counts = self.get_layer_counts("attention.head_count")
        kv_head_counts = self.get_layer_counts("attention.head_count_kv", default=head_counts)
        has_dense_size = not has_experts or np.any(checkpoint.metadata.get(self.get_full_key("feed_forward_length"), 0))
        intermediate_sizes = self.get_layer_counts("feed_forward_length") if has_dense_size else [0] * self.layer_count
        self._layer_configs = list(map(LayerConfig, intermediate_sizes, head_counts, kv_head_counts))
        self.intermediate_size = max(intermediate_sizes)
        self.head_count = max(head_counts)
        self.kv_head_count = max(kv_head_counts)
        for head_count, kv_head_count in zip(head_counts, kv_head_counts, strict=True):
            if kv_head_count and (head_count % kv_head_count or not head_count):
                raise checkpoint.build_error(
                    f"{head_count} attention heads cannot share {kv_head_count} KV heads evenly"
                )
        self.norm_epsilon = self.get_float("attention.layer_norm_rms_epsilon", default=1e-6)

    def get_layer_config(self, layer_index: int) -> LayerConfig:
        return self._layer_configs[layer_index]

    def get_layer_counts(self, name: str, default: list[int] | None = None) -> list[int]:
        """Return each layer's value of the key `name`: one positive integer for all, or an array that may have 0s."""
        value = self.get_value(object, name)
        if value is None and default is not None:
            return default
        if not isinstance(value, np.ndarray):
            return [self.get_count(name)] * self.layer_count
        counts = self.get_integers(name) or []
        if len(counts) != self.layer_count or min(counts) < 0 or not 0 < max(counts) < 2**31:
            raise self.checkpoint.build_error(
                f"metadata key {self.get_full_key(name)} must hold a count for each of {self.layer_count} layers"
            )
        return counts

    def get_head_size(self, default: int, key_suffix: str = "") -> int:
        """Return the head size. `key_suffix` is "_swa" for sliding-window layers that have their own."""
        key_size = self.get_count(f"attention.key_length{key_suffix}", default)
        value_size = self.get_count(f"attention.value_length{key_suffix}", key_size)
        if key_size != value_size or not 0 < key_size <= MAX_HEAD_SIZE:
            raise self.checkpoint.build_error(
                f"keys and values must have one head size from 1 to {MAX_HEAD_SIZE}, not {key_size} and {value_size}"
            )
        return key_size

    def get_rope_scaling(self, default_factor: float = 1.0, default_truncate: bool = True) -> dict[str, Any]:
        """Return the scaling fields of a `T.Rope`. A key's second name is Ollama's or a legacy one."""
        truncate = self.get_value(bool, "rope.scaling.yarn_truncate")
        return {
            "truncate": default_truncate if truncate is None else truncate,
            "scaling": self.get_value(str, "rope.scaling.type") or "linear",
            "factor": self.get_float("rope.scaling.factor", "rope.scale_linear", default=default_factor) or 1.0,
            "original_context": self.get_value(int, "rope.scaling.original_context_length") or self.context_length,
            "beta_fast": self.get_float("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", default=32.0),
            "beta_slow": self.get_float("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", default=1.0),
            "extrapolation": self.get_float(
                "rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor", default=1.0
            ),
            "attention_factor": self.get_float("rope.scaling.attn_factor", default=1.0),
        }

    def get_sliding_windows(self, default_period: int) -> list[int | None]:
        """Return each layer's window, or None for full attention: by default, the last layer of each period."""
        if not self.get_value(int, "attention.sliding_window"):
            return [None] * self.layer_count
        window = self.get_count("attention.sliding_window")
        name = "attention.sliding_window_pattern"
        sliding_mask = self.get_value(object, name)
        if not isinstance(sliding_mask, np.ndarray | list) or any(isinstance(flag, str) for flag in sliding_mask):
            sliding_mask = np.arange(1, self.layer_count + 1) % self.get_count(name, default_period) != 0
        if len(sliding_mask) != self.layer_count:
            key = self.get_full_key(name)
            raise self.checkpoint.build_error(f"{key} has {len(sliding_mask)} entries for {self.layer_count} layers")
        return [window if is_sliding else None for is_sliding in sliding_mask]

    def get_deepstack_layer_count(self) -> int:
        """Return the number of leading layers after which further embeddings are added to image tokens."""
        has_deepstack = self.get_value(int, "n_deepstack_layers")
        return self.get_count("n_deepstack_layers", maximum=self.layer_count) if has_deepstack else 0

    def get_rotary_dims(self, head_size: int, key_suffix: str = "") -> int:
        """Return how many dimensions of each head RoPE rotates. `key_suffix` is as in `get_head_size`."""
        rotary_dims = self.get_count(f"rope.dimension_count{key_suffix}", head_size)
        if rotary_dims > head_size:
            key = self.get_full_key(f"rope.dimension_count{key_suffix}")
            raise self.checkpoint.build_error(f"{key} is {rotary_dims}, but the head size is {head_size}")
        return rotary_dims
