"""Measures the time from process start to first token, and the peak memory, in fresh processes."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

_PROMPT = "The capital of France is"
_ROPEWALK_SCRIPT = """
import sys, ropewalk
model = ropewalk.load(sys.argv[1], threads=int(sys.argv[2]))
print(model.generate(sys.argv[3], max_tokens=1).text, flush=True)
"""
_LLAMA_CPP_SCRIPT = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_threads=int(sys.argv[2]), n_threads_batch=int(sys.argv[2]), verbose=False)
print(model(sys.argv[3], max_tokens=1)["choices"][0]["text"], flush=True)
"""


def measure_startups(file: Path, thread_count: int, round_count: int) -> dict[str, dict[str, float]]:
    """Return each program's medians. Call this before loading a model: a child inherits its parent's peak memory."""
    arguments = [str(file), str(thread_count), _PROMPT]
    commands = {
        "ropewalk (Python)": ["-c", _ROPEWALK_SCRIPT, *arguments],
        "ropewalk run": [
            "-m",
            "ropewalk",
            "run",
            str(file),
            _PROMPT,
            "--raw",
            "--max-tokens=1",
            f"--threads={thread_count}",
        ],
        "llama-cpp-python": ["-c", _LLAMA_CPP_SCRIPT, *arguments],
    }
    # Each timed start follows one of the same program, which warms the file cache and the kernel cache. In a virtual
    # machine it also warms the memory: pages that the host has reclaimed are several times slower to touch.
    runs = [
        {name: [_measure_launch(command), _measure_launch(command)][1] for name, command in commands.items()}
        for _ in range(round_count)
    ]
    return {name: {key: median(run[name][key] for run in runs) for key in runs[0][name]} for name in commands}


def _measure_launch(arguments: list[str]) -> dict[str, float]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start_time
        errors = process.stderr.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed:\n{errors}")
    return {"seconds": seconds, "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
