"""The validated hyperparameters of a training run, and the defaults that depend on the model and the data."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from ropewalk import optim
from ropewalk.errors import InputError
from ropewalk.integer_math import ceil_div
from ropewalk.optim.dataset import compute_validation_size
from ropewalk.validation import validate_integer, validate_number

PROJECTIONS = {  # target name: GGUF name
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_output",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
VOCABULARY_TARGETS = {"embed_tokens": "token_embd.weight", "lm_head": "output.weight"}
VISION_TARGET_PATTERNS = {
    "projector": r"(mm|v\.deepstack)\.(?!.*norm).+\.weight",
    "tower": r"v\.blk\.\d+\.(attn|ffn)_(?!.*norm)\w+\.weight",
}
METHODS = ("lora", "full")
_MAX_RANK = 1024
# The default epoch count gives about _TARGET_STEP_COUNT steps, so a small dataset gets more epochs.
_TARGET_STEP_COUNT = 100
_MIN_DEFAULT_EPOCHS = 2
_MAX_DEFAULT_EPOCHS = 20
_DEFAULT_VAL_SPLIT = 0.05
_MIN_EXAMPLES_FOR_VALIDATION = 200  # by default, a smaller dataset is used entirely for training
_DEFAULT_VALIDATION_COUNT = 5  # per run, in addition to the validation before the first step
_WARMUP_FRACTION = 0.05  # of the steps
_FINAL_LEARNING_RATE_FRACTION = 0.1
_FULL_LEARNING_RATE_FACTOR = 0.05  # relative to LoRA


class _ObjectiveDefaults(NamedTuple):
    batch_size: int
    learning_rate_factor: float
    options: dict[str, float]  # those that only this objective has


_OBJECTIVES = {
    "sft": _ObjectiveDefaults(8, 1.0, {}),
    "dpo": _ObjectiveDefaults(8, 0.1, {"beta": 0.1}),
    "grpo": _ObjectiveDefaults(4, 0.3, {"beta": 0.0, "group_size": 8, "max_tokens": 256}),
    "contrastive": _ObjectiveDefaults(32, 1.0, {"temperature": 0.05}),
}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The options of `train`. None selects a default; an invalid value raises `InputError`.

    The field names are stored in checkpoints.
    """

    objective: str = "sft"
    method: str = "lora"
    rank: int = 8
    alpha: float | None = None
    targets: str | Sequence[str] = tuple(PROJECTIONS)
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    max_length: int | None = None
    val_split: float | None = None
    seed: int = 0
    val_every: int | None = None
    early_stopping: int | None = None
    keep_best: bool | None = None
    beta: float | None = None
    group_size: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        for name, choices in {
            "objective": (*_OBJECTIVES,),
            "method": METHODS,
            "keep_best": (True, False, None),
        }.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {getattr(self, name)!r}.")
        for objective, defaults in _OBJECTIVES.items():
            for name in defaults.options.keys() - _OBJECTIVES[self.objective].options.keys():
                if getattr(self, name) is not None:
                    raise InputError(
                        f"{name} is an option of objective {objective}, but objective is {self.objective}."
                    )
        if self.group_size is not None:
            object.__setattr__(self, "group_size", validate_integer("group_size", self.group_size, 2, 1024))
        for name in (
            "rank",
            "epochs",
            "steps",
            "batch_size",
            "max_length",
            "val_every",
            "early_stopping",
            "max_tokens",
        ):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, validate_integer(name, getattr(self, name), maximum=2**31 - 1))
        intervals = dict.fromkeys(("alpha", "learning_rate"), "(0, 1e6]") | {"val_split": "[0, 1)"}
        intervals |= {"beta": "(0, 1e3]" if self.objective == "dpo" else "[0, 1e3]", "temperature": "[1e-3, 1e3]"}
        for name, interval in intervals.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, validate_number(name, getattr(self, name), interval))
        object.__setattr__(self, "seed", validate_integer("seed", self.seed, minimum=0))
        object.__setattr__(self, "targets", _parse_targets(self.targets))
        validate_integer("rank", self.rank, maximum=_MAX_RANK)

    def get_validation_size(self, example_count: int) -> int:
        """Return how many examples to hold out. Raises `InputError` if that is all of them."""
        val_split = self.val_split
        if val_split is None:
            val_split = _DEFAULT_VAL_SPLIT if example_count >= _MIN_EXAMPLES_FOR_VALIDATION else 0.0
        return compute_validation_size(val_split, example_count, "examples")

    def get_validation_interval(self, example_count: int) -> int:
        """Return the steps between validations. With early stopping, there is at least one in each epoch."""
        assert self.steps and self.batch_size
        interval = ceil_div(self.steps, _DEFAULT_VALIDATION_COUNT)
        return self.val_every or min(
            interval, ceil_div(example_count, self.batch_size) if self.early_stopping else interval
        )

    def to_fingerprint(self) -> dict[str, Any]:
        """Return the options that a checkpoint must match. An option that an older checkpoint lacks matches None."""
        implied = {"objective": "sft", "method": "lora", "keep_best": False}
        return {name: None if value == implied.get(name) else value for name, value in asdict(self).items()}

    def resolve_defaults(self, example_count: int, hidden_size: int) -> Self:
        """Return a copy with the defaults filled in, for `example_count` training examples."""
        defaults = _OBJECTIVES[self.objective]
        batch_size = self.batch_size or defaults.batch_size
        steps_per_epoch = ceil_div(example_count, batch_size)
        default_epochs = min(
            max(ceil_div(_TARGET_STEP_COUNT, steps_per_epoch), _MIN_DEFAULT_EPOCHS), _MAX_DEFAULT_EPOCHS
        )
        steps = (self.epochs or default_epochs) * steps_per_epoch
        if self.objective == "grpo" and not self.epochs:  # every step samples new completions
            steps = _TARGET_STEP_COUNT
        if self.steps:
            steps = min(self.steps, steps) if self.epochs else self.steps
        # The same update changes the outputs more when hidden_size is larger.
        learning_rate = min(1e-3, 0.64 / hidden_size) * defaults.learning_rate_factor
        learning_rate *= _FULL_LEARNING_RATE_FACTOR if self.method == "full" else 1
        options: dict[str, Any] = {
            name: value for name, value in defaults.options.items() if getattr(self, name) is None
        }
        return replace(
            self,
            alpha=self.alpha or 2 * self.rank,
            steps=steps,
            batch_size=batch_size,
            learning_rate=self.learning_rate or learning_rate,
            **options,
        )

    def build_optimizer(self) -> optim.AdamW:
        """Return AdamW with linear warmup, cosine decay and gradient clipping. Call `resolve_defaults` first."""
        assert self.steps and self.learning_rate
        warmup_steps = math.ceil(_WARMUP_FRACTION * self.steps)
        final_learning_rate = _FINAL_LEARNING_RATE_FRACTION * self.learning_rate
        decay = optim.cosine(self.learning_rate, max(1, self.steps - warmup_steps), final_learning_rate)
        return optim.AdamW(lr=optim.warmup(warmup_steps, decay), clip_norm=1.0)


def _parse_targets(targets: str | Sequence[str]) -> tuple[str, ...]:
    """Return the canonical target names in a fixed order. PEFT's and GGUF's names are accepted too."""
    names = targets.split(",") if isinstance(targets, str) else targets if isinstance(targets, Sequence) else [targets]
    aliases = {
        alias: [target] for target, gguf_name in PROJECTIONS.items() for alias in (target, gguf_name, f"{target}_proj")
    }
    other_targets = ("experts", *VOCABULARY_TARGETS, *VISION_TARGET_PATTERNS)
    aliases |= {"text": [*PROJECTIONS], "all-linear": [*PROJECTIONS]} | {target: [target] for target in other_targets}
    keys = {str(name).strip().lower() for name in names} - {""}
    if not keys or not keys <= aliases.keys():
        raise InputError(
            f"targets must be some of {', '.join(PROJECTIONS)} (together, text or all-linear), "
            f"{', '.join(other_targets)}; not {targets!r}."
        )
    selected = {target for key in keys for target in aliases[key]}
    return tuple(target for target in (*PROJECTIONS, *other_targets) if target in selected)
