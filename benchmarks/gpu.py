"""Times ropewalk on an NVIDIA GPU beside llama.cpp's CUDA build: `gpu.py models --llama-cpp build/bin`.

ropewalk is timed through `model.generate`, with sampling. llama.cpp is timed by llama-bench and llama-batched-bench,
which do not sample, with flash attention and its best micro-batch size. `gpu_training.py` times training.
"""

import argparse
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from gpu_models import GPU_SHAPES, ensure_model
from tables import print_header, print_row

import ropewalk
from ropewalk.backends.cuda.driver import open_device
from ropewalk.tasks.bench import BenchmarkRunner, Workload

STEP_COUNT = 128
STREAM_COUNT = 64
WORKLOADS = {
    "decode": Workload((None, "timed"), 2, STEP_COUNT),
    "decode after 4096": Workload((None, "timed"), 4096, STEP_COUNT),
    "prefill 512": Workload(("timed", None), 512, 0),
    "prefill 4096": Workload(("timed", None), 4096, 0),
}


def measure_copy_bandwidth() -> float:
    """Return the bytes per second, read plus written, of a large copy on the device."""
    device = open_device(0)
    source, target = (device.allocate_memory(1 << 30) for _ in range(2))
    durations = []
    for _ in range(5):
        start_time = time.perf_counter()
        for _ in range(4):
            device.copy_memory(target.address, source.address, source.nbytes)
        device.synchronize()
        durations.append(time.perf_counter() - start_time)
    return 8 * source.nbytes / median(durations)


def measure_streams(model: ropewalk.Model) -> float:
    """Return the tokens per second of concurrent calls, including their two-token prompts."""

    def generate_tokens(seed: int) -> None:
        prompt = np.random.default_rng(seed).integers(1, 1000, 2).tolist()
        model.generate(prompt, max_tokens=STEP_COUNT, ignore_eos=True, speculate=False)

    with ThreadPoolExecutor(STREAM_COUNT) as executor:
        start_time = time.perf_counter()
        list(executor.map(generate_tokens, range(STREAM_COUNT)))
        return STREAM_COUNT * STEP_COUNT / (time.perf_counter() - start_time)


def measure_ropewalk(model: ropewalk.Model, run_count: int) -> dict[str, float]:
    """The first run of each workload compiles kernels and captures graphs, and is discarded."""
    runner = BenchmarkRunner(model)
    rates = {
        name: [runner.measure_workload(workload)["timed"].tokens_per_second for _ in range(1 + run_count)]
        for name, workload in WORKLOADS.items()
    }
    rates[f"{STREAM_COUNT} streams"] = [measure_streams(model) for _ in range(2 + run_count)][1:]
    return {name: median(values[1:]) for name, values in rates.items()}


def measure_llama_cpp(directory: Path, file: Path, run_count: int) -> dict[str, float]:
    def run_tool(name: str, arguments: str) -> list[dict]:
        command = [directory / name, "-m", file, "-ngl", "99", "-fa", "on", *arguments.split()]
        output = subprocess.run(command, capture_output=True, text=True, check=True)
        return [json.loads(line) for line in (output.stdout + output.stderr).splitlines() if line.startswith('{"')]

    rates: dict[str, float] = {}
    for arguments in (f"-p 0 -n {STEP_COUNT} -d 0,4096", "-p 512,4096 -n 0 -b 4096 -ub 512,2048,4096"):
        for result in run_tool("llama-bench", f"{arguments} -r {run_count} -o jsonl"):
            name = (
                f"prefill {result['n_prompt']}"
                if result["n_prompt"]
                else "decode" + " after 4096" * bool(result["n_depth"])
            )
            rates[name] = max(rates.get(name, 0), median(result["samples_ts"]))
    stream_counts = ",".join([str(STREAM_COUNT)] * run_count)
    results = run_tool(
        "llama-batched-bench", f"-c 16384 -npp 2 -ntg {STEP_COUNT} -npl {stream_counts} --output-format jsonl"
    )
    return rates | {f"{STREAM_COUNT} streams": median(result["speed_tg"] for result in results)}


def print_kernels(model: ropewalk.Model, bandwidth: float) -> None:
    """Kernels are timed without overlap, and each time includes a few microseconds for the events."""
    for name in ("decode", "prefill 512"):
        timing = BenchmarkRunner(model, profile=True).measure_workload(WORKLOADS[name])["timed"]
        print_header([f"Kernel in {name}"], ["µs per step", "Share of the copy bandwidth", "TFLOP/s"])
        for label, kernel in sorted(timing.kernels.items(), key=lambda item: -item[1].seconds)[:15]:
            cells = 1e6 * kernel.seconds / max(1, timing.steps), kernel.bytes / kernel.seconds / bandwidth
            print_row(label, f"{cells[0]:.0f}", f"{cells[1]:.0%}", f"{kernel.operations / kernel.seconds / 1e12:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", type=Path, help="where the random-weight models are written")
    parser.add_argument("--shapes", nargs="+", choices=GPU_SHAPES, default=list(GPU_SHAPES))
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="the directory of llama-bench")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    args = parser.parse_args()
    bandwidth = measure_copy_bandwidth()
    print(f"{open_device(0).name}: {bandwidth / 1e12:.2f} TB/s copying")
    for name in args.shapes:
        file = ensure_model(name, args.model_directory)
        with ropewalk.load(file, device="cuda") as model:
            rates = measure_ropewalk(model, args.runs)
            if args.profile:
                print_kernels(model, bandwidth)
        peer_rates = measure_llama_cpp(args.llama_cpp, file, args.runs) if args.llama_cpp else {}
        print_header([name], ["ropewalk, tokens/s", "llama.cpp, tokens/s", "Ratio"])
        for workload, rate in rates.items():
            peer_rate = peer_rates.get(workload, float("nan"))
            print_row(workload, f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.2f}")


if __name__ == "__main__":
    main()
