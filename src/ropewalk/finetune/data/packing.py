"""Sequence packing: concatenates examples into the input arrays of one forward pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.engine.kv_cache.page_pool import count_pages
from ropewalk.engine.multimodal import ImageInput, Prompt, compute_slot_indices
from ropewalk.finetune.data.example import Example, Sample, count_common_tokens

MAX_PACK_TOKENS = 512  # a longer example gets its own pack


class ImageLayout(NamedTuple):
    """The additional per-token inputs of a pack that contains images."""

    slot_indices: NDArray[np.int32]  # [token_count]: the token's row in the image embeddings, or -1 for text
    last_visible_indices: NDArray[np.int32]  # [token_count]: the last token that it attends to
    rotary_positions: NDArray[np.int32]  # [3, token_count]


class KeyLayout(NamedTuple):
    """The keys of a pack in which examples omit a shared prefix. There is a key for every token of every example."""

    key_sources: NDArray[np.int32]  # [key_count]: the token of the pack that computes the key
    key_positions: NDArray[np.int32]  # [key_count], from 0 in each example
    key_first_pages: NDArray[np.int32]  # [key_count]: where the example starts in a KV cache; padding has page 0
    key_indices: NDArray[np.int32]  # [token_count]: the token's own key


class Pack(NamedTuple):
    """Concatenated examples.

    `token_count` and `target_count` are rounded up, so that few programs are compiled. A padding token attends only to
    itself, and a padding target belongs to no example.
    """

    token_ids: NDArray[np.int32]  # [token_count]
    positions: NDArray[np.int32]  # [token_count], from 0 in each example
    logits_indices: NDArray[np.int32]  # [target_count]: the token whose logits predict each target
    labels: NDArray[np.int32]  # [target_count]
    sequence_indices: NDArray[np.int32]  # [target_count]: each target's example, or -1 for padding
    images: Sequence[ImageInput] = ()
    image_layout: ImageLayout | None = None
    key_layout: KeyLayout | None = None

    def get_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the inputs of the forward pass by field name."""
        fields = self._asdict()
        for layout in (self.image_layout, self.key_layout):
            fields |= layout._asdict() if layout else {}
        return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}


def pack_samples(
    samples: Sequence[Sample],
    max_sequence_count: float = math.inf,
    share_prefixes: bool = False,
    with_key_layout: bool = False,
) -> list[Pack]:
    """Pack `samples` in order, starting a new pack whenever the next one does not fit.

    With `share_prefixes`, the context that all examples of a sample start with is packed once.
    """
    share_prefixes &= not any(example.placeholders for sample in samples for example in sample)
    groups: list[tuple[list[Example], list[int]]] = []
    token_budget = 0
    for sample in samples:
        omitted_counts = [0] + [_count_shared_tokens(sample) if share_prefixes else 0] * (len(sample) - 1)
        input_length = sum(len(example.token_ids) - 1 for example in sample)  # the last token is only a target
        input_length -= sum(omitted_counts)
        if input_length > token_budget or len(groups[-1][0]) + len(sample) > max_sequence_count:
            groups.append(([], []))
            token_budget = MAX_PACK_TOKENS
        groups[-1][0].extend(sample)
        groups[-1][1].extend(omitted_counts)
        token_budget -= input_length
    return [_build_pack(*group, share_prefixes or with_key_layout) for group in groups]


def _count_shared_tokens(sample: Sample) -> int:
    """A token that predicts a target is not shared, so that each target has its own row."""
    return count_common_tokens([example.token_ids[: example.loss_mask.argmax() - 1] for example in sample])


def _pad_to_bucket(values: NDArray[Any], dtype: type, fill_value: int = 0) -> NDArray[Any]:
    multiple = 64 if len(values) <= MAX_PACK_TOKENS else 256
    return np.pad(values, (0, -len(values) % multiple), constant_values=fill_value).astype(dtype)


def _build_pack(examples: Sequence[Example], omitted_counts: Sequence[int], with_key_layout: bool) -> Pack:
    pairs = list(zip(examples, omitted_counts, strict=True))
    token_ids = np.concatenate([example.token_ids[start:-1] for example, start in pairs])
    positions = np.concatenate([np.arange(start, len(example.token_ids) - 1) for example, start in pairs])
    logits_indices = np.concatenate([example.loss_mask[start + 1 :] for example, start in pairs]).nonzero()[0]
    labels = np.concatenate([example.token_ids[start + 1 :] for example, start in pairs])[logits_indices]
    target_counts = [example.loss_mask.sum() for example in examples]
    images = [placeholder.image for example in examples for placeholder in example.placeholders]
    return Pack(
        token_ids=_pad_to_bucket(token_ids.clip(0), np.int32),
        positions=_pad_to_bucket(positions, np.int32),
        logits_indices=_pad_to_bucket(logits_indices, np.int32, int(logits_indices[-1])),
        labels=_pad_to_bucket(labels, np.int32),
        sequence_indices=_pad_to_bucket(np.repeat(np.arange(len(examples)), target_counts), np.int32, -1),
        images=images,
        image_layout=_build_image_layout(examples, _pad_to_bucket(token_ids, np.int32)) if images else None,
        key_layout=_build_key_layout(examples, omitted_counts) if with_key_layout else None,
    )


def _build_key_layout(examples: Sequence[Example], omitted_counts: Sequence[int]) -> KeyLayout:
    lengths = [len(example.token_ids) - 1 for example in examples]
    sources: list[int] = []
    key_indices: list[int] = []
    prefix_start = 0
    for length, omitted_count in zip(lengths, omitted_counts, strict=True):
        prefix_start = prefix_start if omitted_count else len(key_indices)
        first_key = len(sources)
        sources += range(prefix_start, prefix_start + omitted_count)
        sources += range(len(key_indices), len(key_indices) + length - omitted_count)
        key_indices += range(first_key + omitted_count, first_key + length)
    token_count = len(_pad_to_bucket(np.array(key_indices), np.int32))
    key_indices += range(len(sources), len(sources) + token_count - len(key_indices))  # padding attends to itself
    key_count = 2 * token_count  # few distinct sizes, so that few programs are compiled
    while key_count <= key_indices[-1]:
        key_count *= 4
    padding = (0, key_count - len(sources))
    first_pages = 1 + np.cumsum([0, *map(count_pages, lengths[:-1])])
    return KeyLayout(
        key_sources=np.pad(sources, padding, constant_values=token_count - 1).astype(np.int32),
        key_positions=np.pad(np.concatenate([np.arange(length) for length in lengths]), padding).astype(np.int32),
        key_first_pages=np.pad(np.repeat(first_pages, lengths), padding).astype(np.int32),
        key_indices=np.array(key_indices, np.int32),
    )


def _build_image_layout(examples: Sequence[Example], token_ids: NDArray[np.int32]) -> ImageLayout:
    last_visible_indices = np.arange(len(token_ids), dtype=np.int32)
    rotary_positions = np.zeros((3, len(token_ids)), np.int32)
    start = 0
    for example in examples:
        prompt = Prompt(
            example.token_ids.tolist(), placeholders=example.placeholders, bidirectional=example.bidirectional
        )
        length = len(example.token_ids) - 1
        last_visible_indices[start : start + length] = start + prompt.get_attention_ends(0, length) - 1
        rotary_positions[:, start : start + length] = prompt.get_rotary_positions(0, length)
        start += length
    return ImageLayout(
        slot_indices=compute_slot_indices(token_ids < 0),
        last_visible_indices=last_visible_indices,
        rotary_positions=rotary_positions,
    )
