"""Mutates files and reads them in a child process, which is monitored for crashes, hangs and excessive memory use.

The default tests run a few mutations. As a script, with `tests` on PYTHONPATH, it runs `--count` per seed.
"""

import argparse
import io
import multiprocessing
import os
import re
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from random import Random

import psutil
from mutations import generate_mutations
from seed_files import SEED_WRITERS

import ropewalk

# Limits for one input, including any kernels that it must compile.
MAX_CPU_SECONDS = 20
TIMEOUT_SECONDS = 120
MAX_RSS_BYTES = 1 << 30
MAX_MESSAGE_LENGTH = 600


def fuzz_files(seed_names, count, seed, matching=""):
    """Yield (label, outcome) for `count` mutations per seed. An outcome is "accepted", "rejected", or a failure."""
    context = multiprocessing.get_context("spawn")
    completed_count = 0
    while True:
        receiver, sender = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as root_directory:
            child = context.Process(
                target=_run_worker,
                args=(sender, Path(root_directory), seed_names, count, seed, matching, completed_count),
            )
            child.start()
            sender.close()
            try:
                while label := receiver.recv():
                    outcome = _wait_for_outcome(child, receiver)
                    completed_count += 1
                    yield label, outcome
                    if outcome.startswith("fatal"):
                        break
                else:
                    return
            finally:
                child.kill()
                child.join()


def _wait_for_outcome(child, pipe):
    with suppress(EOFError, psutil.NoSuchProcess):
        process = psutil.Process(child.pid)
        start_time = time.monotonic()
        start_cpu_time = sum(process.cpu_times()[:2])
        while not pipe.poll(0.02):
            if process.memory_info().rss > MAX_RSS_BYTES:
                return "fatal: memory limit exceeded"
            cpu_seconds = sum(process.cpu_times()[:2]) - start_cpu_time
            if cpu_seconds > MAX_CPU_SECONDS or time.monotonic() - start_time > TIMEOUT_SECONDS:
                return "fatal: timeout"
        return pipe.recv()
    child.join()
    return f"fatal: exit status {child.exitcode}"


def _run_worker(pipe, root_directory, seed_names, count, seed, matching, skip_count):
    for seed_name in seed_names:
        directory = root_directory / seed_name / "mutated"
        scratch_directory = root_directory / seed_name / "scratch"
        directory.mkdir(parents=True)
        scratch_directory.mkdir()
        operations = SEED_WRITERS[seed_name](directory, scratch_directory)
        rng = Random(f"{seed_name} {seed}")
        originals = {path: path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()}
        mutations = [
            (f"{seed_name}: {path.name}: {description}", path, mutate)
            for path, data in originals.items()
            for description, mutate in generate_mutations(path, data, rng)
        ]
        rng.shuffle(mutations)
        selected = [mutation for mutation in mutations if re.search(matching, mutation[0])][:count]
        for operation in operations if skip_count < len(selected) else ():  # the unmodified seed must be accepted
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                operation()
        for label, path, mutate in selected[skip_count:]:
            path.unlink()
            if (data := mutate()) is not None:
                path.write_bytes(data)
            pipe.send(label)
            pipe.send(max(map(_run_operation, operations), key=_get_severity))
            path.write_bytes(originals[path])
        skip_count = max(0, skip_count - len(selected))
    pipe.send(None)


def _get_severity(outcome):
    return {"rejected": 0, "accepted": 1}.get(outcome, 2)


def _run_operation(operation):
    with warnings.catch_warnings(record=True) as caught_warnings, redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        try:
            operation()
            outcome = "accepted"
        except ropewalk.Error as error:
            if 0 < len(str(error)) <= MAX_MESSAGE_LENGTH and str(error).isprintable():
                outcome = "rejected"
            else:
                outcome = f"unreadable error at {_get_error_location(error)}: {ascii(str(error))[:120]}"
        except BaseException as error:  # a panic in a library is not an Exception
            outcome = f"{type(error).__name__} at {_get_error_location(error)}: {ascii(str(error))[:120]}"
    if caught_warnings:
        warning = caught_warnings[0]
        return f"warning at {Path(warning.filename).name}:{warning.lineno}: {warning.message}"
    return outcome


def _get_error_location(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = [frames[-1], *(candidate for candidate in frames if f"{os.sep}ropewalk{os.sep}" in candidate.filename)][-1]
    return f"{Path(frame.filename).name}:{frame.lineno}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed_names", nargs="*", default=list(SEED_WRITERS), help=", ".join(SEED_WRITERS))
    parser.add_argument("--count", type=int, default=100, help="mutations per seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--matching", default="", help="a regular expression that mutation labels must match")
    outcomes = Counter()
    for label, outcome in fuzz_files(**vars(parser.parse_args())):
        outcomes[outcome if outcome in ("accepted", "rejected") else "failures"] += 1
        if outcome not in ("accepted", "rejected"):
            print(f"{outcome} <- {label}", flush=True)
    print(dict(outcomes))
    return bool(outcomes["failures"])


if __name__ == "__main__":
    raise SystemExit(main())
