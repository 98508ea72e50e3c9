"""`ropewalk.train`: validates the options, and assembles a model, data, an objective and a trainer."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from ropewalk.backends import with_cpu_fallback
from ropewalk.cluster.connection import validate_cluster_options
from ropewalk.engine.load_config import LoadConfig
from ropewalk.engine.loader import ModelLoader, get_preset_template
from ropewalk.engine.params import ChatDefaults
from ropewalk.errors import InputError
from ropewalk.finetune.checkpoint import compute_input_digests, get_checkpoint_path
from ropewalk.finetune.config import VISION_TARGET_PATTERNS, TrainingConfig
from ropewalk.finetune.data.dataset import DatasetLoader, split_samples
from ropewalk.finetune.data.example import Sample
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.sources import VALIDATION_SPLITS, resolve_data
from ropewalk.finetune.data.store import SampleStore, SampleView
from ropewalk.finetune.distributed import open_cluster_executor
from ropewalk.finetune.full import OPERATION_NAME, FullModel
from ropewalk.finetune.lora import LoRAModel, infer_adapter_options
from ropewalk.finetune.metrics_log import MetricsLog
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.objectives.contrastive import ContrastiveObjective
from ropewalk.finetune.objectives.dpo import PreferenceObjective
from ropewalk.finetune.objectives.grpo import PolicyObjective
from ropewalk.finetune.objectives.interface import Objective
from ropewalk.finetune.objectives.sft import SupervisedObjective
from ropewalk.finetune.rewards import Reward, RewardFunction, resolve_reward
from ropewalk.finetune.trainer import Trainer, TrainingResult
from ropewalk.formats import Checkpoint
from ropewalk.formats.atomic_write import StrPath, remove_partial_files
from ropewalk.formats.hf.pooling import DEFAULT_DIMENSIONS_KEY, DEFAULT_PROMPT_KEY, TEMPLATE_VARIABLES_KEY
from ropewalk.formats.lora import HeldOutRows, LoRAMatrices, is_adapter_of, open_adapter, read_adapter_template
from ropewalk.formats.output_file import check_writable, reserve_output
from ropewalk.formats.stores.resolver import resolve_model
from ropewalk.formats.stores.stored_model import StoredModel
from ropewalk.models import ARCHITECTURES
from ropewalk.models.pooled_head import is_reranker, load_pooled_head
from ropewalk.tasks.convert import reserve_model_output
from ropewalk.text import load_tokenizer
from ropewalk.validation import validate_integer

_LOGGER = logging.getLogger("ropewalk")
_VALIDATION_OPTIONS = ("early_stopping", "keep_best", "val_every")


@with_cpu_fallback
def train(
    source: str | os.PathLike[str],
    *,
    data: Any,
    out: str | os.PathLike[str],
    val_data: Any = None,
    reward: str | RewardFunction | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    lora: str | os.PathLike[str] | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    image_max_tokens: int | None = None,
    quant: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    exact: bool = False,
    chat_template: str | None = None,
    cluster: str | None = None,
    workers: int | None = None,
    on_note: Callable[[str], None] = _LOGGER.warning,
    on_step: Callable[[TrainingResult], None] = lambda _: None,
    **options: Any,
) -> TrainingResult:
    """Fine-tune the model `source` on `data` (paths or records), and write the adapter or the model to `out`.

    `options` are the fields of `TrainingConfig` and `DataOptions`.
    `val_data` replaces the held-out part of `data`, and `log_dir` receives the metrics. `reward` scores the
    completions of objective grpo. `lora` is an initial
    adapter, which also supplies the defaults of rank, alpha, targets and chat_template. `mmproj`, `image_max_tokens`,
    `quant`, `device`, `threads` and `exact` are as in `load`. With `cluster`, the packs of a step run on `workers`
    Ray actors.

    An existing `out` is replaced only if it is an adapter trained on this model, or with `overwrite`.

    A checkpoint is written next to `out` every `save_every` steps (default: every two minutes) and on Ctrl-C;
    `resume=True` continues from it. `on_note` receives warnings and status messages, such as about examples that are
    too long. `on_step` receives the result so far, at the start and after each step.

    Returns the losses and the throughput. Raises `InputError` for an invalid option, record or output path,
    `ModelFileError` for an unusable model or checkpoint, and `NonFiniteError` for an infinite or NaN loss or gradient.
    """
    validate_cluster_options(cluster, workers)
    data_options = DataOptions(**{field.name: options.pop(field.name, None) for field in fields(DataOptions)})
    if unknown_options := options.keys() - {field.name for field in fields(TrainingConfig)}:
        raise InputError(f"train has no option {min(unknown_options)!r}.")
    options = _drop_none_values(options)
    options.setdefault("keep_best", val_data is not None or "early_stopping" in options)
    if "temperature" in options:
        options.setdefault("objective", "contrastive")
    config = TrainingConfig(**options)
    lora_options = (
        options.keys() & {"rank", "alpha", "targets"} | _drop_none_values({"lora": lora, "quant": quant}).keys()
    )
    if config.method == "full" and lora_options:
        raise InputError(f"{min(lora_options)} is an option of method lora, but method is full.")
    if reward is not None and config.objective != "grpo":
        raise InputError(f"reward is an option of objective grpo, but objective is {config.objective}.")
    resolved_reward = resolve_reward(reward) if config.objective == "grpo" else None
    if val_data is not None and config.val_split is not None:
        raise InputError("val_split holds out a part of data, so it cannot be combined with val_data.")
    save_every = None if save_every is None else validate_integer("save_every", save_every)
    image_max_tokens = None if image_max_tokens is None else validate_integer("image_max_tokens", image_max_tokens)

    resolved = resolve_model(source, ARCHITECTURES)
    preset = resolved.preset if isinstance(resolved, StoredModel) else None
    load_config = LoadConfig(source=resolved, quant=quant, device=device, threads=threads, exact=exact, mmproj=mmproj)
    loader = load_config.create_loader()
    options.setdefault("objective", "contrastive" if loader.pooling else "sft")
    initial_adapter = {} if lora is None else open_adapter(lora, loader.checkpoint, loader.projector)
    if lora is not None:
        options = _drop_none_values(infer_adapter_options(initial_adapter)) | options
        chat_template = chat_template or read_adapter_template(lora)
    if isinstance(resolved, StoredModel) and resolved.preset.template and not (chat_template or loader.pooling):
        chat_template = get_preset_template(resolved, load_tokenizer(loader.checkpoint))
    config = TrainingConfig(**options)
    _validate_objective(config, loader)
    data = resolve_data(data)
    val_data = None if val_data is None else resolve_data(val_data, "val_data", VALIDATION_SPLITS)
    data_files = [path for paths in (data, val_data) if isinstance(paths, list) for path in paths]
    inputs = lora, resolved_reward and resolved_reward.path, *data_files
    input_files = [value for value in inputs if isinstance(value, str | os.PathLike)]

    with ExitStack() as stack:
        out_path = stack.enter_context(
            _reserve_output_paths(out, loader, config.method, input_files, resume, overwrite)
        )
        plotted_metric = "reward" if resolved_reward else "loss"
        log = None if log_dir is None else stack.enter_context(MetricsLog(log_dir, overwrite or resume, plotted_metric))
        dataset_loader = DatasetLoader(
            loader,
            config.objective,
            data_options,
            chat_template=chat_template,
            max_length=config.max_length,
            image_max_tokens=image_max_tokens,
            chat_defaults=ChatDefaults(preset.system, preset.messages) if preset else None,
            directory=out_path.parent,
        )
        samples = dataset_loader.load_samples(data, on_note)
        held_out = None if val_data is None else dataset_loader.load_samples(val_data, on_note, "val_data")
        training_samples, validation_samples = _select_splits(samples, held_out, config)
        if resolved_reward and resolved_reward.needs_reference:
            _require_references([*training_samples, *validation_samples])
        on_note(dataset_loader.format_sample(training_samples[0]))
        config = config.resolve_defaults(len(training_samples), loader.config.hidden_size)

        model = build_trainable_model(loader, config, out_path.parent, initial_adapter)
        objective = stack.enter_context(closing(_create_objective(model, config, resolved_reward, dataset_loader)))
        fingerprint = {
            **config.to_fingerprint(),
            "reward": resolved_reward and resolved_reward.name,
            "exact": exact,
            "quant": quant and quant.upper(),
            **compute_input_digests(loader, samples, held_out, initial_adapter),
        }
        if isinstance(model, LoRAModel) and validation_samples and held_out is None:
            model.held_out_rows = HeldOutRows(samples.record_count, validation_samples.list_record_indices())
        execute_tasks = None
        if cluster is not None:
            build_model = partial(build_trainable_model, config=config)
            execute_tasks = stack.enter_context(
                open_cluster_executor(cluster, workers, load_config, build_model, model)
            )
        trainer = Trainer(
            objective, training_samples, validation_samples, out_path, fingerprint, on_note, execute_tasks
        )
        if resume:
            trainer.restore_checkpoint()

        def report_result(result: TrainingResult) -> None:
            if log:
                log.record_result(result)
            on_step(result)

        result = trainer.run_training(report_result, save_every, chat_template)
        if log:
            log.record_result(result)  # a resumed run may have had only a validation left
        return result


def _validate_objective(config: TrainingConfig, loader: ModelLoader) -> None:
    name = loader.checkpoint.name
    if is_reranker(loader.config):
        raise InputError(f"{name} is a reranker. Only generative and embedding models can be trained.")
    if loader.pooling and (
        load_pooled_head(loader.config).layers
        or loader.config.get_value(object, DEFAULT_DIMENSIONS_KEY, DEFAULT_PROMPT_KEY, TEMPLATE_VARIABLES_KEY)
    ):
        raise InputError(
            f"{name} has Dense modules, truncate_dim, a default prompt or a chat template, which training cannot apply."
        )
    if bool(loader.pooling) != (config.objective == "contrastive"):
        kind = "an embedding" if loader.pooling else "a generative"
        raise InputError(f"{name} is {kind} model, which objective {config.objective} cannot train.")
    if config.objective == "contrastive" and config.batch_size == 1:
        raise InputError("objective contrastive compares the pairs of a batch, so batch_size must be at least 2.")
    if config.objective == "grpo" and config.method == "full":
        raise InputError("objective grpo samples from the stored weights and an adapter, so it needs method lora.")


def _require_references(samples: Sequence[Sample]) -> None:
    prompts = (example.rollout_prompt for (example,) in samples)
    if prompt := next((prompt for prompt in prompts if prompt and not prompt.reference.strip()), None):
        raise InputError(
            f"reward exact needs an answer in every record, but the prompt {prompt.text[:60]!r} has none. "
            "Name its column answer, or pass completion_template (--completion-template)."
        )


def _create_objective(
    model: TrainableModel, config: TrainingConfig, reward: Reward | None, dataset_loader: DatasetLoader
) -> Objective:
    if reward:
        return PolicyObjective(model, config, reward, dataset_loader.tokenizer, dataset_loader.max_length)
    objectives: dict[str, Callable[[TrainableModel, TrainingConfig], Objective]] = {
        "sft": SupervisedObjective,
        "dpo": PreferenceObjective,
        "contrastive": ContrastiveObjective,
    }
    return objectives[config.objective](model, config)


def _select_splits(
    samples: SampleStore, held_out: SampleStore | None, config: TrainingConfig
) -> tuple[SampleView, SampleView]:
    """Return the training and validation samples. Raise InputError if they do not suit `config`."""
    training, validation = (SampleView(samples), SampleView(held_out)) if held_out else split_samples(samples, config)
    if not validation and (name := next(filter(vars(config).get, _VALIDATION_OPTIONS), None)):
        raise InputError(f"{name} needs validation data. Pass val_data (--val-data) or val_split (--val-split).")
    vision_targets = [target for target in VISION_TARGET_PATTERNS if target in config.targets]
    if vision_targets and not any(example.placeholders for sample in training for example in sample):
        raise InputError(f"targets has {' and '.join(vision_targets)}, but no training example has an image.")
    return training, validation


def build_trainable_model(
    loader: ModelLoader,
    config: TrainingConfig,
    cache_directory: Path | None = None,
    initial_adapter: Mapping[str, LoRAMatrices] | None = None,
) -> TrainableModel:
    """Load the model that `config`, with its defaults resolved, trains."""
    if config.method == "full":
        return FullModel(loader, cache_directory)
    assert config.alpha
    return LoRAModel(loader, config.targets, config.rank, config.alpha, cache_directory, initial_adapter)


def _drop_none_values(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def _reserve_output_paths(
    out: StrPath, loader: ModelLoader, method: str, inputs: Sequence[StrPath], resume: bool, overwrite: bool
) -> Iterator[Path]:
    """Yield `out` as a path, unless writing it or its checkpoint would fail or would destroy a file or a run."""
    base = loader.checkpoint
    all_inputs: list[Checkpoint | StrPath] = [*filter(None, (base, loader.projector)), *inputs]
    reservation: AbstractContextManager[object]
    if method == "full":
        reservation = reserve_model_output(out, base, loader.projector, OPERATION_NAME, *inputs, overwrite=overwrite)
    else:
        reservation = reserve_output(
            out, *all_inputs, overwrite=overwrite, is_earlier_output=partial(is_adapter_of, base)
        )
    with reservation:
        out_path = Path(out).expanduser()
        checkpoint_path = get_checkpoint_path(out_path)
        check_writable(checkpoint_path, *all_inputs)
        remove_partial_files(checkpoint_path, min_age_seconds=0)
        if checkpoint_path.exists() and not resume:
            raise InputError(
                f"{checkpoint_path} is the checkpoint of an unfinished run. "
                "Pass resume=True (--resume) to continue it, or delete it to start again."
            )
        if resume and out_path.exists() and not checkpoint_path.exists():
            raise InputError(
                f"{out_path} is finished: it has no checkpoint to resume from. Omit resume (--resume) to replace it."
            )
        yield out_path
