"""Writes a run's metrics to a directory: as JSON lines, as TensorBoard events, and as a plot."""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

from ropewalk.errors import InputError
from ropewalk.finetune.trainer import TrainingResult
from ropewalk.formats.atomic_write import StrPath, write_atomically
from ropewalk.formats.output_file import reserve_output
from ropewalk.validation import validate_path

METRICS_FILENAME = "metrics.jsonl"
EVENTS_FILENAME = "events.out.tfevents.ropewalk"
PLOT_FILENAME = "loss.svg"

_PLOT_INTERVAL_SECONDS = 30.0
_PLOT_WIDTH, _PLOT_HEIGHT, _PLOT_MARGIN = 720, 400, 64
_MAX_PLOT_POINTS = 2000
_TICK_COUNT = 5


class MetricsLog:
    """A context manager that reserves `directory`. A resumed run rewrites the files from its checkpoint's metrics.

    Existing metrics are replaced only with `overwrite`.
    """

    def __init__(self, directory: StrPath, overwrite: bool, plotted_metric: str = "loss") -> None:
        self._directory = validate_path("log_dir", directory)
        self._overwrite = overwrite
        self._plotted_metric = plotted_metric
        self._exit_stack = ExitStack()
        self._files: tuple[Any, Any] | None = None
        self._latest: TrainingResult | None = None
        self._next_plot_time = time.monotonic() + _PLOT_INTERVAL_SECONDS

    def __enter__(self) -> Self:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create log_dir {self._directory}: {error.strerror}.") from None
        metrics_path = self._directory / METRICS_FILENAME
        self._exit_stack.enter_context(reserve_output(metrics_path, overwrite=self._overwrite, suffixes=(".jsonl",)))
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            self._write_plot()

    def record_result(self, result: TrainingResult) -> None:
        """Append the metrics that `result` adds to the previous one."""
        previous = self._latest
        rows = [
            (step, "train", result.metrics[step - 1])
            for step in range(len(previous.metrics) + 1 if previous else 1, len(result.metrics) + 1)
        ]
        logged_steps = previous.validation_metrics if previous else {}
        rows += [
            (step, "validation", row) for step, row in result.validation_metrics.items() if step not in logged_steps
        ]
        try:
            for row in sorted(rows, key=lambda row: row[:2]):
                self._write_row(*row)
        except OSError as error:
            raise InputError(f"Cannot write the metrics in {self._directory}: {error.strerror}.") from None
        self._latest = result
        if time.monotonic() >= self._next_plot_time:
            self._write_plot()

    def _write_row(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        if self._files is None:
            lines = self._exit_stack.enter_context((self._directory / METRICS_FILENAME).open("w", buffering=1))
            self._files = lines, RecordWriter(str((self._directory / EVENTS_FILENAME).absolute()))
            self._exit_stack.callback(self._files[1].close)
            self._files[1].write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        lines, events = self._files
        lines.write(json.dumps({"step": step, "split": split, **metrics}) + "\n")
        values = [{"tag": f"{split}/{name}", "simple_value": value} for name, value in metrics.items()]
        events.write(Event(wall_time=time.time(), step=step, summary={"value": values}).SerializeToString())
        events.flush()

    def _write_plot(self) -> None:
        self._next_plot_time = time.monotonic() + _PLOT_INTERVAL_SECONDS
        if self._latest and self._latest.metrics:
            with write_atomically(self._directory / PLOT_FILENAME) as path:
                path.write_text(_render_plot(self._latest, self._plotted_metric), "utf-8")


def _render_plot(result: TrainingResult, metric: str) -> str:
    """Return an SVG image of `metric` by step."""
    stride = len(result.metrics) // _MAX_PLOT_POINTS + 1
    series = {
        ("training", "#2f6fb2"): [(step, row[metric]) for step, row in enumerate(result.metrics, 1)][::stride],
        ("validation", "#d0641c"): [(step, row[metric]) for step, row in result.validation_metrics.items()],
    }
    values = [value for points in series.values() for _, value in points]
    low = min(values)
    span = max(values) - low or 1
    step_count = len(result.metrics)

    def get_x(step: float) -> str:
        return f"{_PLOT_MARGIN + step / step_count * (_PLOT_WIDTH - 2 * _PLOT_MARGIN):.1f}"

    def get_y(value: float) -> str:
        return f"{_PLOT_HEIGHT - _PLOT_MARGIN - (value - low) / span * (_PLOT_HEIGHT - 2 * _PLOT_MARGIN):.1f}"

    elements = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{get_x(step_count / 2)}" y="{_PLOT_HEIGHT - 18}">step</text>',
    ]
    for tick in range(_TICK_COUNT):
        value = low + span * tick / (_TICK_COUNT - 1)
        step = round(step_count * tick / (_TICK_COUNT - 1))
        elements += [
            f'<path d="M{get_x(0)} {get_y(value)}H{get_x(step_count)}" stroke="#ddd"/>',
            f'<text x="{get_x(0)}" y="{get_y(value)}" dx="-8" dy="4" text-anchor="end">{value:.3g}</text>',
            f'<text x="{get_x(step)}" y="{get_y(low)}" dy="20" text-anchor="middle">{step}</text>',
        ]
    for index, ((split, color), points) in enumerate(series.items()):
        if points:
            coordinates = " ".join(f"{get_x(step)},{get_y(value)}" for step, value in points)
            elements += [
                f'<polyline points="{coordinates}" fill="none" stroke="{color}" stroke-width="{1 + index}"/>',
                f'<text x="{_PLOT_MARGIN + 160 * index}" y="36" fill="{color}">{split} {metric}</text>',
            ]
    attributes = f'viewBox="0 0 {_PLOT_WIDTH} {_PLOT_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *elements, "</svg>\n"])
