"""Prepares the samples of a training run: reads, tokenizes, checks, summarizes and splits them."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ropewalk.engine.loader import ModelLoader
from ropewalk.engine.params import ChatDefaults
from ropewalk.errors import InputError
from ropewalk.finetune.config import TrainingConfig
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.example import Example, Sample
from ropewalk.finetune.data.image_loader import ImageLoader
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.paired_records import parse_preference_record, parse_prompt_record, parse_text_tuple
from ropewalk.finetune.data.records import RecordParser, parse_supervised_record, read_records
from ropewalk.finetune.data.sources import DataSource
from ropewalk.finetune.data.store import SampleStore, SampleView
from ropewalk.finetune.data.tokenization import RecordTokenizer
from ropewalk.formats.hf.pooling import MAX_EMBEDDING_LENGTH_KEY
from ropewalk.text import ChatTemplate, Tokenizer, load_tokenizer

_DEFAULT_MAX_LENGTH = 2048
_MAX_SKIPPED_FRACTION = 0.1
_MAX_PREVIEW_CHARACTERS = 400  # of each run of context or target tokens
_RECORD_PARSERS: dict[str, RecordParser[Any]] = {
    "sft": parse_supervised_record,
    "dpo": parse_preference_record,
    "grpo": parse_prompt_record,
    "contrastive": parse_text_tuple,
}


class DatasetLoader:
    """Loads datasets for one model and objective. Large ones are stored in a temporary file in `directory`."""

    def __init__(
        self,
        model_loader: ModelLoader,
        objective: str = "sft",
        options: DataOptions | None = None,
        *,
        chat_template: str | None = None,
        max_length: int | None = None,
        image_max_tokens: int | None = None,
        chat_defaults: ChatDefaults | None = None,
        directory: Path | None = None,
    ) -> None:
        config = model_loader.config
        if max_length is not None and not 2 <= max_length <= config.context_length:
            raise InputError(
                f"max_length must be from 2 to the model's context of {config.context_length}, not {max_length}."
            )
        embedding_length = config.get_count(MAX_EMBEDDING_LENGTH_KEY, _DEFAULT_MAX_LENGTH)
        self.max_length = max_length or min(config.context_length, embedding_length)
        self.tokenizer = load_tokenizer(model_loader.checkpoint)
        self._record_tokenizer = RecordTokenizer(
            self.tokenizer,
            ChatTemplate(self.tokenizer, model_loader.checkpoint.spec, chat_template),
            chat_template or self.tokenizer.chat_template or "",
            self.max_length,
            ImageLoader(model_loader, image_max_tokens),
            chat_defaults,
        )
        self._vocab_size = model_loader.weights.get_row_count("token_embd.weight")
        self._has_vision_encoder = model_loader.has_vision_encoder
        self._objective = objective
        self._options = options
        self._directory = directory

    def load_samples(self, data: DataSource, on_note: Callable[[str], None], name: str = "data") -> SampleStore:
        """Return the samples of `data`, and pass their warnings and counts to `on_note`.

        Raises `InputError` for a malformed record, or if more than one record and a tenth of all are skipped.
        """
        warnings = DataWarnings()
        store = SampleStore(self._directory)
        for record in read_records(data, warnings, self._options, _RECORD_PARSERS[self._objective], name):
            try:
                for index, sample in enumerate(self._record_tokenizer.tokenize_record(record, warnings)):
                    starts_group = not (index and hasattr(record, "messages"))
                    store.append_sample(sample, starts_group, record_index=warnings.record_count - 1)
            except InputError as error:
                raise InputError(f"{record.location}: {error}") from None
        store.record_count = warnings.record_count
        self._validate_counts(store, warnings, name)
        for line in warnings.format_lines():
            on_note(line)
        targets = f", {store.target_count:,} target tokens" if self._objective in ("sft", "dpo") else ""
        on_note(
            f"{name}: {warnings.record_count:,} records, {len(store):,} examples, "
            f"{warnings.skipped_count + warnings.excluded_count:,} skipped records{targets}."
        )
        return store

    def format_sample(self, sample: Sample) -> str:
        """Return a description of `sample` in which the target tokens are in double brackets."""
        if self._objective == "contrastive":
            texts = (_shorten_text(self.tokenizer.decode(example.token_ids[:-1].tolist())) for example in sample)
            return "\n".join(["An example (anchor, positive, negatives):", *texts])
        title = {"dpo": "An example (chosen, rejected)", "grpo": "An example prompt"}.get(self._objective, "An example")
        legend = "" if self._objective == "grpo" else ", with the learned tokens in [[ ]]"
        return "\n".join([f"{title}{legend}:", *(_mark_targets(self.tokenizer, example) for example in sample)])

    def _validate_counts(self, store: SampleStore, warnings: DataWarnings, name: str) -> None:
        details = " ".join(line for line in warnings.format_lines() if line.startswith(("Skipped", "Excluded")))
        if "max_length=" in details:
            details += " Raise max_length (--max-length)"
            details += ", or lower image_max_tokens (--image-max-tokens)." if self._has_vision_encoder else "."
        if not len(store):
            raise InputError(f"{name} contains nothing to train on. {details}".strip())
        if warnings.skipped_count > max(1, _MAX_SKIPPED_FRACTION * warnings.record_count):
            raise InputError(
                f"{warnings.skipped_count:,} of the {warnings.record_count:,} records in {name} would be skipped, "
                f"which is more than a tenth. Fix or remove them. {details}"
            )
        if store.max_token_id >= self._vocab_size:
            raise InputError(
                f"The data has token id {store.max_token_id}, but the model has weights for only {self._vocab_size} "
                "tokens."
            )


def split_samples(store: SampleStore, config: TrainingConfig) -> tuple[SampleView, SampleView]:
    """Return the training and validation samples. Those of one chat share turns, so they go to the same split."""
    group_ids = np.cumsum(np.frombuffer(store.starts_group, np.uint8), dtype=np.int64) - 1
    group_count = int(group_ids[-1]) + 1
    shuffled_groups = np.random.default_rng(config.seed).permutation(group_count)
    is_validation = np.isin(group_ids, shuffled_groups[: config.get_validation_size(group_count)])
    return SampleView(store, np.flatnonzero(~is_validation)), SampleView(store, np.flatnonzero(is_validation))


def _mark_targets(tokenizer: Tokenizer, example: Example) -> str:
    def get_bytes(token_id: int) -> bytes:
        return b"<image>" if token_id < 0 else tokenizer.get_token_bytes(token_id) or tokens[token_id].encode()

    tokens = tokenizer.vocabulary.tokens
    pairs = zip(example.token_ids.tolist(), example.loss_mask.tolist(), strict=True)
    parts = []
    for is_target, run in groupby(pairs, lambda pair: pair[1]):
        token_ids = [
            token_id
            for token_id, repeats in groupby(pair[0] for pair in run)
            for _ in ([0] if token_id < 0 else repeats)
        ]
        text = _shorten_text(b"".join(map(get_bytes, token_ids)).decode(errors="replace"))
        parts.append(f"[[{text}]]" if is_target else text)
    return _shorten_text("".join(parts), 4 * _MAX_PREVIEW_CHARACTERS)


def _shorten_text(text: str, max_characters: int = _MAX_PREVIEW_CHARACTERS) -> str:
    """Elide the middle of a long text, and escape control characters, so that it is one line in a terminal."""
    if len(text) > max_characters:
        text = f"{text[: max_characters // 2]} ... {text[-max_characters // 2 :]}"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
