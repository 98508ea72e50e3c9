"""`ropewalk.batch`: one output for each row of a data set, streamed to a file and resumable."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ropewalk.cluster.connection import validate_cluster_options
from ropewalk.engine.params import ChatOptions, GenerateOptions, SamplingParams, validate_options
from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import annotate_errors
from ropewalk.finetune.data.options import DataOptions
from ropewalk.formats.atomic_write import StrPath
from ropewalk.formats.lora import compute_adapter_digest, open_adapter
from ropewalk.formats.output_file import check_writable, reserve_output
from ropewalk.formats.provenance import compute_weight_digest
from ropewalk.formats.stores.resolver import resolve_model
from ropewalk.jobs.batch_requests import RowRequest, build_request, execute_request, is_openai_request
from ropewalk.jobs.executor import ModelSource, derive_row_seed, open_executor, pop_load_options
from ropewalk.jobs.journal import Journal, open_journal
from ropewalk.jobs.row_source import RowSource
from ropewalk.jobs.rows import find_prompt_key
from ropewalk.jobs.table_writer import SUFFIXES, format_json, validate_table_path, write_table
from ropewalk.models import ARCHITECTURES, ModelConfig, get_pooling_type, open_checkpoint, open_projector
from ropewalk.text.chat.messages import find_media_parts
from ropewalk.text.structured.params import StructuredOutputParams
from ropewalk.validation import validate_path

_LOGGER = logging.getLogger("ropewalk")
_RESULT_COLUMNS = ("output", "finish_reason", "error")
_NEUTRAL_OPTIONS = ("threads", "cache_size", "progress", "speculate", "lora", "mmproj")  # or covered by a digest


@dataclass(frozen=True)
class BatchResult:
    """The progress or the outcome of a batch job."""

    out: Path
    row_count: int
    completed_row_count: int = 0
    error_count: int = 0
    first_error: str | None = None  # with its location in the data, once the job has finished
    tokens_per_second: float = 0.0  # generated in this run


def batch(
    source: StrPath,
    *,
    data: Any,
    out: StrPath,
    prompt_template: str | None = None,
    encoding: str | None = None,
    system: str | None = None,
    raw: bool = False,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    cluster: str | None = None,
    workers: int | None = None,
    on_note: Callable[[str], None] = _LOGGER.warning,
    on_progress: Callable[[BatchResult], None] = lambda _: None,
    **options: Any,
) -> BatchResult:
    """Generate a reply, or an embedding, for each row of `data`, and write the rows with their outputs to `out`.

    `data` is as in `train`, or OpenAI's batch JSONL. `out` ends in .jsonl, .csv or .parquet. `options` are the
    keywords of `load`, and of `chat`, of `generate` (with `raw`) or of `embed`. Each row's seed derives from `seed` and
    its index. `resume` continues an interrupted job, to the same bytes.

    A row that fails gets its `error`, and the job continues. Raises InputError for an invalid option or file.
    """
    validate_cluster_options(cluster, workers)
    validate_table_path(validate_path("out", out))
    data_options = DataOptions(encoding=encoding, prompt_template=prompt_template)
    SamplingParams(seed=seed)
    rows = RowSource(data, data_options)
    first_row = next(iter(rows))
    if prompt_template is None and not is_openai_request(first_row.columns):
        with annotate_errors(first_row.location):
            find_prompt_key(dict.fromkeys(rows.column_names))
    for line in rows.warnings.format_lines():
        on_note(line)

    model = ModelSource(resolve_model(source, ARCHITECTURES), pop_load_options(options))
    checkpoint = open_checkpoint(model.source)
    method = "embed" if get_pooling_type(ModelConfig(checkpoint)) else "generate" if raw else "chat"
    options = validate_row_options(method, options)
    if system is not None and method != "chat":
        raise InputError("system (--system) needs a chat, so it excludes raw (--raw) and embedding models.")

    def build_requests(start: int) -> Iterator[RowRequest]:
        for index, row in islice(enumerate(rows), start, None):
            yield build_request(row, data_options, method, system, options | {"seed": derive_row_seed(seed, index)})

    inputs: list[Any] = [checkpoint, *rows.files, *filter(None, map(model.load_options.get, ("lora", "mmproj")))]
    checkpoint_path = Path(f"{validate_path('out', out)}.checkpoint")
    replaces_output = overwrite or (resume and checkpoint_path.exists())  # a kill may have come between the two
    with reserve_output(out, *inputs, overwrite=replaces_output, suffixes=SUFFIXES) as out_path:
        check_writable(checkpoint_path, *inputs)
        named_options = {"prompt_template": prompt_template, "system": system, "raw": raw, "seed": seed}
        fingerprint = _build_fingerprint(model, named_options | options, rows, build_requests(0))
        with open_journal(checkpoint_path, fingerprint, resume) as journal:
            result = BatchResult(out_path, rows.row_count, journal.row_count)
            if resume:
                on_note(f"Resuming from row {journal.row_count:,} of {rows.row_count:,}.")
            with open_executor(model, cluster, workers) as execute_items:
                on_progress(result)
                start_time = time.perf_counter()
                token_count = 0
                for row_result in execute_items(execute_request, build_requests(journal.row_count)):
                    journal.append_result(row_result.columns)
                    token_count += row_result.token_count
                    tokens_per_second = token_count / (time.perf_counter() - start_time)
                    result = replace(result, completed_row_count=journal.row_count, tokens_per_second=tokens_per_second)
                    on_progress(result)
            if _compute_data_digest(rows) != fingerprint["data"]:
                raise InputError("The data changed during the job. Restore it, and pass resume=True (--resume).")
            return _write_output(result, rows, journal, on_note)


def validate_row_options(method: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the specified keywords of `method`. Raise InputError now, rather than once for every row."""
    options = {name: value for name, value in options.items() if value is not None}
    if method == "embed":
        if unknown := options.keys() - {"truncate", "dimensions", "prompt_name"}:
            raise InputError(f"An embedding model takes truncate, dimensions and prompt_name, but not {min(unknown)}.")
        return options
    options = validate_options(options, GenerateOptions if method == "generate" else ChatOptions)
    SamplingParams(**{field.name: options[field.name] for field in fields(SamplingParams) if field.name in options})
    StructuredOutputParams(options)
    return options


def _compute_data_digest(rows: RowSource) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(format_json(row.columns).encode(errors="surrogatepass"))
    return digest.hexdigest()


def _build_fingerprint(
    model: ModelSource, options: Mapping[str, Any], rows: RowSource, requests: Iterator[RowRequest]
) -> dict[str, Any]:
    """Return everything that determines the output, by the names that an error shows."""
    checkpoint = open_checkpoint(model.source)
    projector = open_projector(checkpoint, model.load_options["mmproj"]) if model.load_options.get("mmproj") else None
    lora = model.load_options.get("lora")
    images_digest = hashlib.sha256()
    for request in requests:
        for _, part in find_media_parts(request.prompt) if request.method == "chat" else ():
            for path in part["video"] if isinstance(part.get("video"), list) else [part.get("image")]:
                if isinstance(path, Path) and path.is_file():
                    images_digest.update(f"{path.stat().st_size} {path.stat().st_mtime_ns}".encode())
    values = {name: value for name, value in {**model.load_options, **options}.items() if name not in _NEUTRAL_OPTIONS}
    return {name: format_json(value) for name, value in values.items() if value is not None} | {
        "model": compute_weight_digest(checkpoint),
        "mmproj": projector and compute_weight_digest(projector),
        "lora": lora
        and compute_adapter_digest(open_adapter(lora, checkpoint, projector or open_projector(checkpoint))),
        "data": _compute_data_digest(rows),
        "images": images_digest.hexdigest(),
    }


def _write_output(
    result: BatchResult, rows: RowSource, journal: Journal, on_note: Callable[[str], None]
) -> BatchResult:
    result_names = dict.fromkeys(_RESULT_COLUMNS)
    for row, columns in zip(rows, journal.read_results(), strict=True):
        result_names |= dict.fromkeys(columns)
        if columns["error"]:
            first_error = result.first_error or f"{row.location}: {columns['error']}"
            result = replace(result, error_count=result.error_count + 1, first_error=first_error)
    renamed = rename_clashing_columns(rows.column_names, result_names, on_note)

    def read_output_rows() -> Iterator[dict[str, Any]]:
        for row, columns in zip(rows, journal.read_results(), strict=True):
            yield {renamed[name]: value for name, value in row.columns.items()} | columns

    write_table(result.out, [*renamed.values(), *result_names], read_output_rows)
    return result


def rename_clashing_columns(
    input_names: list[str], result_names: Mapping[str, Any], on_note: Callable[[str], None]
) -> dict[str, str]:
    """Map each input column to its name in the output, so that a result column never replaces one."""
    renamed = {}
    for name in input_names:
        new_name = str(name)
        while new_name in result_names or (new_name != str(name) and new_name in input_names):
            new_name = f"input_{new_name}"
        if new_name != str(name):
            on_note(f"The data has its own column {name!r}, which is written as {new_name!r}.")
        renamed[name] = new_name
    return renamed
