"""Times ropewalk and llama.cpp in alternating runs, on the same files and threads, and prints Markdown tables.

Each result is the median over rounds; so is the ratio, which is taken within a round. "Of limit" is ropewalk's
fraction of this machine's measured multiply throughput (prefill) or memory bandwidth (decode). It counts only the
weights, so at depth it omits the cost of attention.
"""

import argparse
import json
import time
from collections.abc import Iterator
from math import prod
from pathlib import Path
from statistics import median
from typing import Any

import llama_cpp
from hardware_limits import measure_multiply_throughput, measure_read_bandwidth
from llama_cpp_runner import open_llama_cpp
from startup import measure_startups
from tables import print_header, print_row
from timing import SETTLE_SECONDS

import ropewalk
from ropewalk.backends.cpu.host import get_usable_core_count
from ropewalk.models import ModelConfig, open_checkpoint
from ropewalk.models.moe import get_active_fraction
from ropewalk.tasks.bench import BenchmarkRunner, Timing, Workload, build_workloads

DEPTH = 4096
DEFAULT_PHASES = ["prompt", "generation", "streams", "startup"]
DEEP_PHASES = ["deep-prompt", "deep-generation"]


def compute_model_costs(file: Path) -> tuple[int, int]:
    """Return the bytes read to decode one stream's token, and the operations per prefill token."""
    config = ModelConfig(open_checkpoint(file))
    tensors = dict(config.checkpoint.tensors)
    if "output.weight" in tensors:  # then the embedding table is used only for gathers
        del tensors["token_embd.weight"]
    counts = {name: round(prod(tensor.shape) * get_active_fraction(config, name)) for name, tensor in tensors.items()}
    step_bytes = sum(tensor.type.get_row_bytes(counts[name]) for name, tensor in tensors.items())
    matrix_names = [name for name, tensor in tensors.items() if name.startswith("blk.") and len(tensor.shape) > 1]
    return step_bytes, 2 * sum(counts[name] for name in matrix_names)


class RooflineEstimator:
    """The hardware limit, measured in every round like an engine, since memory bandwidth varies with host load."""

    def __init__(self, file: Path, thread_count: int) -> None:
        self._thread_count = thread_count
        self._step_bytes, self._token_operations = compute_model_costs(file)

    def measure_workload(self, workload: Workload) -> dict[str, Timing]:
        prefill_seconds = (
            workload.prompt_token_count
            * workload.stream_count
            * self._token_operations
            / measure_multiply_throughput(self._thread_count)
        )
        return workload.build_timings(
            0,
            prefill_seconds,
            prefill_seconds + workload.step_count * self._step_bytes / measure_read_bandwidth(self._thread_count),
        )


def run_alternating_rounds(engines: list[Any], workload: Workload, round_count: int) -> list[list[dict[str, Timing]]]:
    """Return timings as [engine][round]. The order is reversed each round, so that no engine always runs first."""
    timings: dict[Any, list[dict[str, Timing]]] = {engine: [] for engine in engines}
    for engine in engines:
        engine.measure_workload(workload.build_warm_up())
    for round_index in range(round_count):
        for engine in reversed(engines) if round_index % 2 else engines:
            time.sleep(SETTLE_SECONDS)
            timings[engine].append(engine.measure_workload(workload))
    return list(timings.values())


def compare_throughput(
    file: Path, selected_phases: set[str], thread_count: int, round_count: int
) -> Iterator[dict[str, Any]]:
    with ropewalk.load(file, threads=thread_count) as model:
        ropewalk_runner = BenchmarkRunner(model)
        for workload in build_workloads(model.info.context, DEPTH):
            if not (phase_names := [name for name in workload.phase_names if name in selected_phases]):
                continue
            with open_llama_cpp(
                file, thread_count, workload.prompt_token_count + workload.step_count, workload.stream_count
            ) as llama_cpp_runner:
                timings_by_engine = run_alternating_rounds(
                    [RooflineEstimator(file, thread_count), ropewalk_runner, llama_cpp_runner], workload, round_count
                )
            for name in phase_names:
                limit_rates, ropewalk_rates, llama_cpp_rates = (
                    [timings[name].tokens_per_second for timings in engine_timings]
                    for engine_timings in timings_by_engine
                )
                yield {
                    "model": file.stem,
                    "workload": name,
                    "ropewalk": median(ropewalk_rates),
                    "llama.cpp": median(llama_cpp_rates),
                    "ratio": median(
                        rate / baseline_rate
                        for rate, baseline_rate in zip(ropewalk_rates, llama_cpp_rates, strict=True)
                    ),
                    "share_of_limit": median(
                        rate / limit for rate, limit in zip(ropewalk_rates, limit_rates, strict=True)
                    ),
                    "turns": {"ropewalk": ropewalk_rates, "llama.cpp": llama_cpp_rates},
                }


def report_startups(files: list[Path], thread_count: int, round_count: int) -> list[dict[str, Any]]:
    rows = []
    print_header(["Model", "Program"], ["Start to first token", "Peak memory", "Times the file"])
    for file in files:
        for program, measurements in measure_startups(file, thread_count, round_count).items():
            seconds = measurements["seconds"]
            peak_bytes = measurements["peak_bytes"]
            print_row(
                file.stem,
                program,
                f"{seconds:.2f} s",
                f"{peak_bytes / 1e6:.0f} MB",
                f"{peak_bytes / file.stat().st_size:.2f}",
            )
            rows.append({"model": file.stem, "program": program, **measurements})
    return rows


def report_rates(
    files: list[Path], selected_phases: set[str], thread_count: int, round_count: int
) -> list[dict[str, Any]]:
    rows = []
    print_header(["Model", "Workload"], ["ropewalk, tokens/s", "llama.cpp, tokens/s", "Ratio", "Of limit"])
    for file in files:
        for row in compare_throughput(file, selected_phases, thread_count, round_count):
            rates = (f"{row[engine]:.1f}" for engine in ("ropewalk", "llama.cpp"))
            print_row(row["model"], row["workload"], *rates, f"{row['ratio']:.2f}x", f"{row['share_of_limit']:.0%}")
            rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="GGUF models")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=get_usable_core_count())
    parser.add_argument("--deep", action="store_true", help=f"add a prompt of {DEPTH} tokens, and generation after it")
    parser.add_argument("--only", nargs="+", choices=DEFAULT_PHASES + DEEP_PHASES, default=DEFAULT_PHASES)
    parser.add_argument("--json", metavar="OUT", type=Path, help="save the results, for chart.py")
    args = parser.parse_args()
    if min(args.turns, args.threads) < 1:
        parser.error("--turns and --threads must be at least 1")
    for file in args.files:
        if not file.is_file():
            parser.error(f"no such file: {file}")

    selected_phases = {*args.only, *(DEEP_PHASES if args.deep else [])}
    print(f"llama-cpp-python {llama_cpp.__version__}; threads: {args.threads}; turns: {args.turns}")
    report = {"peer": llama_cpp.__version__, "threads": args.threads, "startup": [], "rates": []}
    if "startup" in selected_phases:
        report["startup"] = report_startups(args.files, args.threads, args.turns)
    if selected_phases - {"startup"}:
        report["rates"] = report_rates(args.files, selected_phases, args.threads, args.turns)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
