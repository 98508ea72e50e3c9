"""Times `ropewalk.batch` against 64 threads that call the engine directly, and measures its memory by row count."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ropewalk

WORDS = (Path(__file__).parent / "texts" / "prose.txt").read_text("utf-8").split()
OPTIONS = {"max_tokens": 24, "ignore_eos": True}
MEASURE_MEMORY = """
import resource, sys, ropewalk
ropewalk.batch(sys.argv[1], data=sys.argv[2], out=sys.argv[3], raw=True, max_tokens=1, cache_size=0, overwrite=True)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""


def make_prompts(count, prefix_word_count):
    rng = random.Random(0)
    return [" ".join(WORDS[:prefix_word_count] + rng.choices(WORDS, k=8)) for _ in range(count)]


def time_engine(source, prompts, _directory):
    with ropewalk.load(source) as model, ThreadPoolExecutor(64) as threads:
        start_time = time.perf_counter()
        replies = threads.map(lambda prompt: model.generate(prompt, **OPTIONS), prompts)
        return sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - start_time)


def time_batch(source, prompts, directory):
    rows = [{"prompt": prompt} for prompt in prompts]
    result = ropewalk.batch(source, data=rows, out=directory / "out.jsonl", raw=True, overwrite=True, **OPTIONS)
    return result.tokens_per_second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="report the peak memory for 10,000 and 100,000 rows")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for row_count in (10_000, 100_000) if arguments.memory else ():
            lines = (json.dumps({"prompt": "a", "padding": f"{index:0200}"}) + "\n" for index in range(row_count))
            (directory / "in.jsonl").write_text("".join(lines))
            paths = arguments.model, directory / "in.jsonl", directory / "out.jsonl"
            peak_mib = int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, *paths]))
            print(f"{row_count:,} rows: {peak_mib} MiB")
        for name, prefix_word_count in {} if arguments.memory else {"unrelated": 0, "shared prefix": 200}.items():
            prompts = make_prompts(arguments.rows, prefix_word_count)
            rounds = [
                [measure(arguments.model, prompts, directory) for measure in (time_batch, time_engine)]
                for _ in range(arguments.rounds)
            ]
            ratio = statistics.median(batch_rate / engine_rate for batch_rate, engine_rate in rounds)
            print(f"{name}: {statistics.median(rate for rate, _ in rounds):.0f} tokens/s, {ratio:.2f}x the engine's")


if __name__ == "__main__":
    main()
