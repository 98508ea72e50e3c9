"""`ropewalk.evaluate`: how well a model, and a model with an adapter, reproduce the replies of a data set."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from ropewalk.cluster.connection import validate_cluster_options
from ropewalk.engine.params import SamplingParams
from ropewalk.errors import InputError
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.sources import Row
from ropewalk.formats.atomic_write import StrPath
from ropewalk.formats.lora import open_adapter, read_held_out_rows
from ropewalk.formats.output_file import reserve_output
from ropewalk.formats.stores.resolver import resolve_model
from ropewalk.jobs.batch import rename_clashing_columns, validate_row_options
from ropewalk.jobs.evaluation_tasks import EvaluationTask, Measurement, build_task, format_reply, measure_task
from ropewalk.jobs.executor import ModelSource, derive_row_seed, open_executor, pop_load_options
from ropewalk.jobs.metrics import ClassMetrics, Estimate, compute_class_metrics, estimate_proportion, estimate_ratio
from ropewalk.jobs.row_source import RowSource
from ropewalk.jobs.table_writer import SUFFIXES, validate_table_path, write_table
from ropewalk.models import ARCHITECTURES, ModelConfig, get_pooling_type, open_checkpoint, open_projector
from ropewalk.validation import validate_path

_LOGGER = logging.getLogger("ropewalk")
_MAX_CLASS_COUNT = 200
_MAX_CLASS_LENGTH = 64


@dataclass(frozen=True)
class Scores:
    """One model's metrics. A metric that no row supports is None."""

    loss: Estimate | None  # nats per token of the expected replies
    exact_match: Estimate | None
    choice_accuracy: Estimate | None
    schema_validity: Estimate | None
    classes: dict[str, ClassMetrics]  # empty unless the expected replies are a few repeated labels
    confusion: dict[str, dict[str, int]]  # by expected class, then by predicted class
    error_count: int  # rows that failed, which the metrics leave out
    first_error: str | None


@dataclass(frozen=True)
class ChangedRow:
    """A row to which the base and the adapter reply differently."""

    location: str
    expected: str | None
    base: str | None
    adapter: str | None


@dataclass(frozen=True)
class Evaluation:
    row_count: int
    base: Scores
    adapter: Scores | None = None
    accuracy_change: Estimate | None = None  # the adapter's minus the base's, paired by row
    changed_rows: list[ChangedRow] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Target:
    location: str
    expected: str | None
    has_choices: bool


def evaluate(
    source: StrPath,
    *,
    data: Any,
    out: StrPath | None = None,
    held_out: bool = False,
    prompt_template: str | None = None,
    completion_template: str | None = None,
    encoding: str | None = None,
    system: str | None = None,
    check_schema: Any = None,
    seed: int = 0,
    overwrite: bool = False,
    cluster: str | None = None,
    workers: int | None = None,
    on_note: Callable[[str], None] = _LOGGER.warning,
    on_progress: Callable[[int, int], None] = lambda *_: None,
    **options: Any,
) -> Evaluation:
    """Measure the model `source` on `data`, which is as in `train`. With `lora`, measure it with and without that.

    `options` are the keywords of `load` and `chat`; `temperature` defaults to 0. `held_out` selects the rows that
    `train` held out for `lora`. Replies are validated against `check_schema`, which does not constrain them, or else
    against `json_schema`. `out` receives each row with its outputs. `on_progress` receives the completed and the total
    number of measurements. Raises InputError for an invalid option or file, or if no row can be measured.
    """
    validate_cluster_options(cluster, workers)
    data_options = DataOptions(
        encoding=encoding, prompt_template=prompt_template, completion_template=completion_template
    )
    SamplingParams(seed=seed)
    load_options = pop_load_options(options)
    options = {"temperature": 0} | validate_row_options("chat", options)
    is_valid = _build_schema_check(options.get("json_schema") if check_schema is None else check_schema)
    source_rows = RowSource(data, data_options, prefers_held_out=not held_out)
    for line in source_rows.warnings.format_lines():
        on_note(line)
    selection = _select_held_out_rows(load_options.get("lora"), source_rows) if held_out else None

    def read_rows() -> Iterator[tuple[int, Row]]:
        return ((index, row) for index, row in enumerate(source_rows) if selection is None or index in selection)

    def build_tasks() -> Iterator[EvaluationTask]:
        for index, row in read_rows():
            yield build_task(row, data_options, system, options | {"seed": derive_row_seed(seed, index)})

    targets = _list_targets(read_rows(), build_tasks(), needs_reply=is_valid is None)
    models = _list_models(resolve_model(source, ARCHITECTURES), load_options)
    with ExitStack() as stack:
        if out is not None:
            validate_table_path(validate_path("out", out))
            out_path = stack.enter_context(
                reserve_output(out, *source_rows.files, overwrite=overwrite, suffixes=SUFFIXES)
            )
        runs: dict[str, list[Measurement]] = {name: [] for name in models}
        for name, model in models.items():
            with open_executor(model, cluster, workers) as execute_items:
                for measurement in execute_items(measure_task, build_tasks()):
                    runs[name].append(measurement)
                    on_progress(sum(map(len, runs.values())), len(targets) * len(models))
        scores = {name: _compute_scores(targets, measurements, is_valid) for name, measurements in runs.items()}
        if scores["base"].error_count == len(targets):
            raise InputError(f"No row could be evaluated. {scores['base'].first_error}")
        if out is not None:
            names = dict.fromkeys(_build_result_columns(0, targets, runs))
            renamed = rename_clashing_columns(source_rows.column_names, names, on_note)

            def read_output_rows() -> Iterator[dict[str, Any]]:
                for position, (_, row) in enumerate(read_rows()):
                    columns = {renamed[name]: value for name, value in row.columns.items()}
                    yield columns | _build_result_columns(position, targets, runs)

            write_table(out_path, [*renamed.values(), *names], read_output_rows)
    evaluation = Evaluation(len(targets), scores["base"], scores.get("adapter"))
    return _compare_runs(evaluation, targets, runs["base"], runs["adapter"]) if "adapter" in runs else evaluation


def _list_models(source: StrPath, load_options: dict[str, Any]) -> dict[str, ModelSource]:
    checkpoint = open_checkpoint(source)
    if get_pooling_type(ModelConfig(checkpoint)):
        raise InputError(f"{checkpoint.name} is an embedding model, but evaluate needs a generative one.")
    base_options = {name: value for name, value in load_options.items() if name not in ("lora", "lora_scale")}
    if (lora := load_options.get("lora")) is None:
        return {"base": ModelSource(source, base_options)}
    open_adapter(lora, checkpoint, open_projector(checkpoint, load_options.get("mmproj")))  # fails before the base runs
    return {"base": ModelSource(source, base_options), "adapter": ModelSource(source, load_options)}


def _select_held_out_rows(lora: StrPath | None, rows: RowSource) -> set[int]:
    if lora is None or (held_out := read_held_out_rows(lora)) is None:
        raise InputError("held_out (--held-out) needs an adapter (--lora) whose training held out a part of its data.")
    row_count, indices = held_out
    if row_count != rows.row_count:
        raise InputError(f"{lora} was trained on {row_count:,} records, but this data has {rows.row_count:,}.")
    return set(indices)


def _list_targets(rows: Iterator[tuple[int, Row]], tasks: Iterator[EvaluationTask], needs_reply: bool) -> list[_Target]:
    targets = []
    first_error = None
    for (_, row), task in zip(rows, tasks, strict=True):
        reply = task.chat and task.chat.expected_reply
        targets.append(_Target(row.location, format_reply(reply) if reply else None, bool(task.choices)))
        first_error = first_error or (task.error and f"{row.location}: {task.error}")
    if needs_reply and all(target.expected is None for target in targets):
        raise InputError(
            first_error
            or "No record has an expected reply. Name its column with completion_template (--completion-template)."
        )
    return targets


def _build_schema_check(schema: Any) -> Callable[[str], bool] | None:
    if schema is None:
        return None
    from jsonschema import SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        schema = (
            json.loads(schema) if isinstance(schema, str) else getattr(schema, "model_json_schema", lambda: schema)()
        )
        validator_class = validators.validator_for(schema)
        validator_class.check_schema(schema)
    except (ValueError, TypeError, SchemaError) as error:
        raise InputError(f"check_schema is not a valid JSON schema: {str(error).splitlines()[0]}") from None
    validator = validator_class(schema, registry=Registry())  # an empty registry never fetches a $ref

    def is_valid(text: str) -> bool:
        try:
            return validator.is_valid(json.loads(text))
        except (ValueError, RecursionError):
            return False
        except Unresolvable as error:
            raise InputError(f"check_schema has a $ref that cannot be resolved: {error}") from None

    return is_valid


def _compute_scores(
    targets: Sequence[_Target], measurements: Sequence[Measurement], is_valid: Callable[[str], bool] | None
) -> Scores:
    pairs = list(zip(targets, measurements, strict=True))
    errors = [f"{target.location}: {measurement.error}" for target, measurement in pairs if measurement.error]
    scored = [measurement for measurement in measurements if measurement.token_count]
    answers = [(target, measurement.output) for target, measurement in pairs if measurement.output is not None]
    replies = [(target.expected, text) for target, text in answers if not target.has_choices]
    pair_counts = Counter((expected, text) for expected, text in replies if expected is not None)
    labels = {expected for expected, _ in pair_counts}
    has_classes = 1 < len(labels) <= min(_MAX_CLASS_COUNT, pair_counts.total() // 2)
    has_classes = has_classes and max(map(len, labels)) <= _MAX_CLASS_LENGTH
    classes, confusion = compute_class_metrics(pair_counts) if has_classes else ({}, {})

    def estimate_rate(outcomes: list[bool]) -> Estimate | None:
        return estimate_proportion(sum(outcomes), len(outcomes))

    return Scores(
        loss=estimate_ratio([row.total_loss for row in scored], [row.token_count for row in scored]),
        exact_match=estimate_rate([expected == text for expected, text in pair_counts.elements()]),
        choice_accuracy=estimate_rate([t.expected == text for t, text in answers if t.has_choices and t.expected]),
        schema_validity=estimate_rate([is_valid(text) for _, text in replies]) if is_valid else None,
        classes=classes,
        confusion=confusion,
        error_count=len(errors),
        first_error=errors[0] if errors else None,
    )


def _compare_runs(
    evaluation: Evaluation, targets: Sequence[_Target], base: Sequence[Measurement], adapter: Sequence[Measurement]
) -> Evaluation:
    rows = [
        ChangedRow(target.location, target.expected, before.output, after.output)
        for target, before, after in zip(targets, base, adapter, strict=True)
        if not before.error and not after.error
    ]
    changes = [(row.adapter == row.expected) - (row.base == row.expected) for row in rows if row.expected is not None]
    changed_rows = [row for row in rows if row.base != row.adapter]
    return replace(evaluation, accuracy_change=estimate_ratio(changes, [1] * len(changes)), changed_rows=changed_rows)


def _build_result_columns(
    position: int, targets: Sequence[_Target], runs: dict[str, list[Measurement]]
) -> dict[str, Any]:
    expected = targets[position].expected
    columns: dict[str, Any] = {"expected": expected}
    for name, measurements in runs.items():
        output, total_loss, token_count, error = measurements[position]
        prefix = f"{name}_" if len(runs) > 1 else ""
        columns |= {
            f"{prefix}output": output,
            f"{prefix}correct": None if error or expected is None else output == expected,
            f"{prefix}loss": total_loss / token_count if token_count else None,
            f"{prefix}error": error,
        }
    return columns
