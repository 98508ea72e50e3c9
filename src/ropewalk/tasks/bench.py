"""Benchmarks a model through `generate`, with its default sampling, as a caller would use it."""

import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ropewalk.backends.interface import KernelProfile
from ropewalk.engine.model import Model
from ropewalk.errors import InputError

PROMPT_TOKEN_COUNT = 512
DECODE_STEP_COUNT = 48
STREAM_COUNT = 8
_SHORT_PROMPT_TOKEN_COUNT = 2
_WARM_UP_STEP_COUNT = 8
_MIN_CONTEXT_LENGTH = 8

type KernelProfiles = dict[str, KernelProfile]


@dataclass(frozen=True)
class Timing:
    """The measurement of one phase. The field names are keys of `ropewalk bench --json`."""

    description: str
    tokens: int  # summed over the streams
    steps: int  # of decoding; 0 for prefill
    seconds: float
    kernels: KernelProfiles = field(default_factory=dict)  # if profiled; their times sum to `seconds`

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    def attach_profiles(self, kernels: KernelProfiles) -> Self:
        """Return a copy with `kernels`, and the remaining time attributed to Python."""
        kernel_seconds = sum(kernel.seconds for kernel in kernels.values())
        return replace(self, kernels=kernels | {"Python": KernelProfile(self.seconds - kernel_seconds)})


@dataclass(frozen=True)
class Workload:
    """Each stream prefills a prompt, which gives its first token, and then decodes `step_count` more.

    `phase_names` are the names that prefill and decode are reported under. A phase named None is not reported.
    """

    phase_names: tuple[str | None, str | None]
    prompt_token_count: int
    step_count: int
    stream_count: int = 1

    def fit_context(self, context_length: int) -> Self:
        """Return a copy that is shortened to fit in `context_length` tokens."""
        step_count = min(self.step_count, context_length // 2)
        prompt_token_count = min(self.prompt_token_count, context_length - step_count - 1)
        return replace(self, prompt_token_count=prompt_token_count, step_count=step_count)

    def build_warm_up(self) -> Self:
        """Return a shorter workload that uses the same code and working memory."""
        return replace(
            self,
            prompt_token_count=min(self.prompt_token_count, PROMPT_TOKEN_COUNT),
            step_count=min(self.step_count, _WARM_UP_STEP_COUNT),
        )

    def build_timings(self, start_time: float, first_token_time: float, end_time: float) -> dict[str, Timing]:
        """Return the timing of each named phase."""
        suffix = f", in each of {self.stream_count} streams" if self.stream_count > 1 else ""
        prefill = Timing(
            description=f"{self.prompt_token_count} tokens{suffix}",
            tokens=self.stream_count * self.prompt_token_count,
            steps=0,
            seconds=first_token_time - start_time,
        )
        decode = Timing(
            description=f"{self.step_count} tokens after {self.prompt_token_count}{suffix}",
            tokens=self.stream_count * self.step_count,
            steps=self.step_count,
            seconds=end_time - first_token_time,
        )
        return {name: timing for name, timing in zip(self.phase_names, (prefill, decode), strict=True) if name}


def build_workloads(context_length: int, depth: int | None = None) -> list[Workload]:
    """Return the standard workloads, and one with a prompt of `depth` tokens, shortened to fit `context_length`.

    Raise InputError if the context is too short for any benchmark.
    """
    if context_length < _MIN_CONTEXT_LENGTH:
        raise InputError(f"A benchmark needs a context of at least {_MIN_CONTEXT_LENGTH} tokens, not {context_length}.")
    workloads = [
        Workload(("prompt", None), PROMPT_TOKEN_COUNT, step_count=0),
        Workload((None, "generation"), _SHORT_PROMPT_TOKEN_COUNT, DECODE_STEP_COUNT),
        Workload((None, "streams"), _SHORT_PROMPT_TOKEN_COUNT, DECODE_STEP_COUNT, STREAM_COUNT),
    ]
    if depth:
        workloads.append(Workload(("deep-prompt", "deep-generation"), depth, DECODE_STEP_COUNT))
    return [workload.fit_context(context_length) for workload in workloads]


class BenchmarkRunner:
    """Times workloads on `model`. With `profile`, each Timing also has the time of each kernel."""

    def __init__(self, model: Model, profile: bool = False) -> None:
        self._model = model
        self._profile = profile
        self._random = random.Random(0)  # never reseeded, so no prompt repeats and the prefix cache never hits

    def measure_median(self, workload: Workload, run_count: int) -> dict[str, Timing]:
        """Warm up, then return each phase's median of `run_count` runs; for an even count, the slower middle run."""
        self.measure_workload(workload.build_warm_up())
        runs = [self.measure_workload(workload) for _ in range(run_count)]
        return {
            name: sorted((run[name] for run in runs), key=lambda timing: timing.seconds)[run_count // 2]
            for name in runs[0]
        }

    def measure_workload(self, workload: Workload) -> dict[str, Timing]:
        """Run `workload` once on random prompts, and return the timing of each named phase."""
        token_ids = range(self._model.info.vocabulary)
        prompts = [self._random.choices(token_ids, k=workload.prompt_token_count) for _ in range(workload.stream_count)]
        start_barrier = threading.Barrier(workload.stream_count)
        first_token_lock = threading.Lock()
        cancelled = threading.Event()
        first_token_time = 0.0
        prefill_kernels: KernelProfiles = {}
        no_kernels: KernelProfiles = {}

        def run_stream(prompt: list[int]) -> tuple[float, float]:
            nonlocal first_token_time
            start_barrier.wait()
            start_time = time.perf_counter()
            max_tokens = workload.step_count + 1
            chunks = self._model.generate(prompt, stream=True, max_tokens=max_tokens, ignore_eos=True, speculate=False)
            with closing(chunks):
                for _ in chunks:
                    if first_token_lock.acquire(blocking=False):  # the first token of any stream ends the prefill phase
                        first_token_time = time.perf_counter()
                        prefill_kernels.update(kernels)
                        kernels.clear()
                    if cancelled.is_set():
                        break
            return start_time, time.perf_counter()

        profiler = self._model.profile() if self._profile else nullcontext(no_kernels)
        with profiler as kernels, ThreadPoolExecutor(workload.stream_count) as executor:
            try:
                other_intervals = executor.map(run_stream, prompts[1:])
                first_interval = run_stream(prompts[0])  # on this thread, where Ctrl-C can cancel a long prefill
                start_times, end_times = zip(first_interval, *other_intervals, strict=True)
            finally:
                cancelled.set()
                start_barrier.abort()
        timings = workload.build_timings(min(start_times), first_token_time, max(end_times))
        if not self._profile:
            return timings
        return {
            name: timing.attach_profiles(kernels if timing.steps else prefill_kernels)
            for name, timing in timings.items()
        }


def get_peak_memory() -> int:
    """Return the peak resident set size of this process, in bytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # where getrusage would count the parent's memory from before the exec
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
