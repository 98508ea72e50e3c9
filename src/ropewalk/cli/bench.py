"""`ropewalk bench`: measure a model's throughput, and optionally profile its kernels."""

from __future__ import annotations

import json
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ropewalk.cli.options import MODEL_HELP, POSITIVE_INT, LoadOptions, load_options
from ropewalk.cli.terminal import write_stdout

if TYPE_CHECKING:
    from ropewalk.tasks.bench import Timing


@click.command(epilog=MODEL_HELP)
@load_options
@click.option("--depth", type=POSITIVE_INT, metavar="N", help="Also time a prompt of N tokens, and decoding after it.")
@click.option("--turns", "run_count", type=POSITIVE_INT, default=3, metavar="N", help="Report the median of N runs.")
@click.option("--profile", is_flag=True, help="Show the time, bytes and operations of each kernel.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of tables.")
def bench(load_config: LoadOptions, depth: int | None, run_count: int, profile: bool, as_json: bool) -> None:
    """Time prefill, decoding, and eight concurrent streams.

    \b
    Examples:
      ropewalk bench model.gguf
      ropewalk bench model.gguf --depth 4096 --profile
    """
    from ropewalk.tasks.bench import BenchmarkRunner, build_workloads, get_peak_memory

    write_table = (lambda _: None) if as_json else write_stdout
    results = {}
    start_time = time.perf_counter()
    with load_config.load_model() as model:
        load_seconds = time.perf_counter() - start_time
        write_table(f"{model.info.name} ({model.info.device}), loaded in {load_seconds:.2f} s\n\n")
        runner = BenchmarkRunner(model, profile)
        for workload in build_workloads(model.info.context, depth):
            for name, timing in runner.measure_median(workload, run_count).items():
                write_table(f"{name:<16} {timing.tokens_per_second:>9.1f} tokens/s  {timing.description}\n")
                write_table(_format_kernel_table(timing) if profile else "")
                results[name] = asdict(timing) | {"tokens_per_second": timing.tokens_per_second}
    peak_memory_bytes = get_peak_memory()
    write_table(f"{'peak memory':<16} {peak_memory_bytes / 1e6:>9.0f} MB\n")
    if as_json:
        report = {
            "model": asdict(model.info),
            "load_seconds": load_seconds,
            "peak_memory_bytes": peak_memory_bytes,
            "turns": run_count,
            "workloads": results,
        }
        write_stdout(json.dumps(report, indent=2) + "\n")


def _format_kernel_table(timing: Timing) -> str:
    unit, unit_count = ("step", timing.steps) if timing.steps else ("token", timing.tokens)
    name_width = max(map(len, timing.kernels))
    lines = [f"{'':<{name_width}} {'share':>7} {f'ms/{unit}':>9} {'GB/s':>8} {'GOP/s':>8}"]
    for name, kernel in sorted(timing.kernels.items(), key=lambda item: -item[1].seconds):
        fraction = kernel.seconds / timing.seconds
        milliseconds = 1000 * kernel.seconds / unit_count
        byte_rate, operation_rate = (
            f"{count / kernel.seconds / 1e9:.1f}" if count and kernel.seconds else ""
            for count in (kernel.bytes, kernel.operations)
        )
        lines.append(f"{name:<{name_width}} {fraction:>7.1%} {milliseconds:>9.4f} {byte_rate:>8} {operation_rate:>8}")
    return "".join(f"  {line.rstrip()}\n" for line in lines) + "\n"
