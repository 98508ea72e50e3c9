"""Qwen4's table of hashed n-gram embeddings: its hash, its layer, and the `ple.` keys that describe them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ropewalk import nn
from ropewalk.errors import ModelFileError
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import Metadata
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.hf.config import HFConfig
from ropewalk.formats.row_reader import DISK_TABLE_NAME
from ropewalk.formats.safetensors import read_integer_tensors
from ropewalk.models.config import ModelConfig
from ropewalk.models.delta_net import MAX_KERNEL_SIZE, load_convolution
from ropewalk.models.weights import WeightSource
from ropewalk.nn.lookup_table import IMAGE_TOKEN, MAX_HISTORY_LENGTH, NO_TOKEN, VIDEO_TOKEN, TokenArray

_TABLE_MODULE = DISK_TABLE_NAME.removesuffix(".weight")
_MAX_HEADS_PER_NGRAM = 64
_HASH_KEYS = {  # by the name of the int64 tensor in transformers' files
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
HF_MODULE_NAMES = {
    "ple.ple_embedding.ngram_embedding": _TABLE_MODULE,
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}


@dataclass(frozen=True, eq=False)
class NgramHasher:
    """Maps a token and its predecessors to rows: one for each head of each n-gram length from 2 upward."""

    multipliers: NDArray[np.int64]  # [max n-gram length], the current token's first
    head_offsets: NDArray[np.int64]  # [n-gram length - 2, head]
    head_sizes: NDArray[np.int64]
    eos_token_id: int
    image_token_id: int
    video_token_id: int

    def __call__(self, windows: TokenArray) -> TokenArray:
        """Implements `LookupTable.compute_row_ids`."""
        tokens = np.where(windows == IMAGE_TOKEN, self.image_token_id, windows)
        tokens = np.where(windows == VIDEO_TOKEN, self.video_token_id, tokens)[:, ::-1]
        is_boundary = (tokens[:, 1:] == NO_TOKEN) | (tokens[:, 1:] == self.eos_token_id)
        tokens[:, 1:][np.logical_or.accumulate(is_boundary, axis=1)] = self.eos_token_id
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, axis=1)[:, 1:, None]
        return (hashes % self.head_sizes + self.head_offsets).reshape(len(windows), -1)


def get_ngram_layer_index(config: ModelConfig) -> int | None:
    """Return the index of the layer whose input receives the n-gram embeddings, or None if the model has no table."""
    layers = config.get_integers("ple.layers") or []
    if len(layers) > 1 or not all(0 <= index < config.layer_count for index in layers):
        raise ModelFileError(
            f"{config.checkpoint.name}: the n-gram table must belong to one of the {config.layer_count} layers, "
            f"not to the layers {layers}."
        )
    return layers[0] if layers else None


def load_ngram_embedding(
    config: ModelConfig, weights: WeightSource, layer_index: int, stream_count: int
) -> nn.NgramEmbedding:
    """Load the layer. Its table stays on disk."""
    ngram_size = config.get_count("ple.ngram_size", maximum=MAX_HISTORY_LENGTH + 1)
    head_shape = (ngram_size - 1, config.get_count("ple.heads_per_ngram", maximum=_MAX_HEADS_PER_NGRAM))
    row_size = config.get_count("embedding_length_per_layer_input")
    row_count = weights.get_row_count(DISK_TABLE_NAME)
    if (read_rows := weights.open_table(DISK_TABLE_NAME, row_count, row_size)) is None:
        raise ModelFileError(f"{config.checkpoint.name}: the n-gram table cannot be trained.")
    hasher = _build_hasher(config, head_shape, row_count)
    table = nn.LookupTable(read_rows, row_size, hasher, hasher.head_sizes.size, history_length=ngram_size - 1)
    prefix = f"blk.{layer_index}.ple_"
    width = stream_count * config.hidden_size

    def load_norm(name: str) -> nn.StreamNorm:
        return load_stream_norm(config, weights, prefix + name, stream_count)

    kernel_size = config.get_count("ple.conv_kernel", maximum=MAX_KERNEL_SIZE)
    scale_name = f"{_TABLE_MODULE}.scale"
    return nn.NgramEmbedding(
        table=table,
        table_scale=weights.load_vector(scale_name, 1) if scale_name in weights else 1.0,
        key=weights.load_linear(prefix + "key", table.output_size, width),
        value=weights.load_linear(prefix + "value", table.output_size, config.hidden_size),
        key_norm=load_norm("norm_key"),
        query_norm=load_norm("norm_query"),
        convolution_norm=load_norm("norm_conv"),
        convolution=load_convolution(weights, prefix + "conv1d", width, kernel_size, dilation=ngram_size),
    )


def load_stream_norm(config: ModelConfig, weights: WeightSource, name: str, stream_count: int) -> nn.StreamNorm:
    weight = weights.load_vector(f"{name}.weight", stream_count * config.hidden_size)
    return nn.StreamNorm(weight.reshape(stream_count, config.hidden_size), config.norm_epsilon)


def _build_hasher(config: ModelConfig, head_shape: tuple[int, int], row_count: int) -> NgramHasher:
    multipliers, offsets, sizes = (config.get_integers(key) or [] for key in _HASH_KEYS.values())
    head_count = head_shape[0] * head_shape[1]
    eos_token_id = config.checkpoint.require_metadata(config.get_full_key("ple.eos_token_id"), int)
    image_token_id = config.get_value(int, "ple.image_token_id") or eos_token_id
    video_token_id = config.get_value(int, "ple.video_token_id") or _find_video_token(config) or image_token_id
    if (
        not head_count
        or (len(multipliers), len(offsets), len(sizes)) != (head_shape[0] + 1, head_count, head_count)
        or not all(0 <= offset < offset + size <= row_count for offset, size in zip(offsets, sizes, strict=True))
        or not all(0 <= value < 2**63 for value in (*multipliers, eos_token_id, image_token_id, video_token_id))
    ):
        raise config.checkpoint.build_error(
            f"the n-gram hash constants do not describe {head_count} heads within a table of {row_count:,} rows"
        )
    return NgramHasher(
        multipliers=np.array(multipliers, np.int64),
        head_offsets=np.array(offsets, np.int64).reshape(head_shape),
        head_sizes=np.array(sizes, np.int64).reshape(head_shape),
        eos_token_id=eos_token_id,
        image_token_id=image_token_id,
        video_token_id=video_token_id,
    )


def _find_video_token(config: ModelConfig) -> int | None:
    """llama.cpp's files have no key for it."""
    tokens = config.checkpoint.get_metadata("tokenizer.ggml.tokens", list) or []
    return tokens.index("<|video_pad|>") if "<|video_pad|>" in tokens else None


def translate_ngram_config(config: HFConfig) -> Metadata:
    """Return the `ple.` hyperparameters, except for the hash constants, which are stored as tensors."""
    text = config.text
    layer_ids = text.get_integers("ple_layer_ids", [])
    if not len(layer_ids):
        return {}
    if not (eos_token_ids := text.get_token_ids("eos_token_id")):
        raise text.build_invalid_error("eos_token_id", "set in a model with an n-gram table")
    ngram_size = text.get_integer("ngram_size", 3, minimum=2)
    heads_per_ngram = text.get_integer("heads_per_ngram", 8)
    embedding_size = text.get_integer("ple_embed_dim", text.get_integer("hidden_size"))
    return {
        "ple.layers": np.unique(layer_ids) - 1,  # transformers counts from 1
        "ple.ngram_size": ngram_size,
        "ple.heads_per_ngram": heads_per_ngram,
        "ple.conv_kernel": text.get_integer("ple_conv_kernel_size", 4),
        "ple.eos_token_id": eos_token_ids[0],
        "ple.image_token_id": config.root.get_integer("image_token_id", eos_token_ids[0], minimum=0),
        "ple.video_token_id": config.root.get_integer("video_token_id", 0, minimum=0),
        "embedding_length_per_layer_input": embedding_size // ((ngram_size - 1) * heads_per_ngram),
    }


def normalize_ngram_table(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with the table under its GGUF name, and with the hash constants as metadata.

    llama.cpp's converter can write the table to a file of its own: `ple-NAME.gguf` beside `no-ple-NAME.gguf`.
    """
    if get_ngram_layer_index(ModelConfig(checkpoint)) is None:
        return checkpoint
    tensors = {
        name[name.index(_TABLE_MODULE) :] if _TABLE_MODULE in name else name: tensor
        for name, tensor in checkpoint.tensors.items()
    }
    if checkpoint.path.is_dir():
        constants = read_integer_tensors(checkpoint.path, lambda name: name.rpartition(".")[2] in _HASH_KEYS)
        checkpoint = checkpoint.update_hyperparameters(
            {_HASH_KEYS[name.rpartition(".")[2]]: values.astype(np.uint64) for name, values in constants.items()}
        )
    elif DISK_TABLE_NAME not in tensors:
        table_path = checkpoint.path.with_name(f"ple-{checkpoint.path.name.removeprefix('no-ple-')}")
        if not table_path.is_file():
            raise ModelFileError(f"{checkpoint.name} has no n-gram table. Put it beside the file as {table_path.name}.")
        tensors |= {name: tensor for name, tensor in open_gguf(table_path).tensors.items() if _TABLE_MODULE in name}
    return replace(checkpoint, tensors=tensors)
