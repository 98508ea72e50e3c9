"""Measures the speedup from speculative decoding and prefix caching, and the memory of a long context.

It needs real weights, since random ones never copy the prompt. Each task is a text continuation, so a base model works
too. Runs with and without speculation alternate, and the prompt is cached for both, so only decoding is timed.
"""

import argparse
import random
import time
from pathlib import Path
from statistics import median

import psutil
from tables import print_header, print_row

import ropewalk

_TEXTS_DIRECTORY = Path(__file__).parent / "texts"


def build_tasks():
    prose, code = ((_TEXTS_DIRECTORY / name).read_text("utf-8")[:1200] for name in ("science.txt", "code.txt"))
    misspelled = prose.replace(" the ", " teh ", 6)
    yield "Copy prose", f"Text:\n{prose}\n\nThe same text again:\n{prose[:80]}", 0
    yield "Copy code", f"# The file:\n{code}\n\n# The same file again:\n{code[:80]}", 0
    yield "Edit prose", f"Draft:\n{misspelled}\n\nThe draft with its spelling corrected:\n{prose[:200]}", 0
    yield "Free prose", "The old lighthouse keeper had never seen a winter like it.", 0.8
    yield "Free prose, after a text", (_TEXTS_DIRECTORY / "prose.txt").read_text("utf-8") + "\n\nAnd so", 0.8


def time_generation(model, prompt, **options):
    start_time = time.perf_counter()
    output = model.generate(prompt, ignore_eos=True, **options)
    return output, time.perf_counter() - start_time


def report_speculation(model, round_count):
    for name, prompt, temperature in build_tasks():
        model.generate(prompt, max_tokens=1)
        seconds = []
        for seed in range(round_count):
            options = {"max_tokens": 160, "temperature": temperature, "seed": seed}
            (baseline_output, baseline_seconds), (speculative_output, speculative_seconds) = (
                time_generation(model, prompt, speculate=speculate, **options) for speculate in (False, True)
            )
            assert baseline_output == speculative_output
            seconds.append((baseline_seconds, speculative_seconds))
        rates = (f"{160 / median(samples):.0f}" for samples in zip(*seconds, strict=True))
        speedup = median(baseline / speculative for baseline, speculative in seconds)
        print_row(model.info.name, name, *rates, f"{speedup:.2f}x")


def make_random_tokens(model, length):
    return random.Random(length).choices(range(1000, model.info.vocabulary), k=length)


def report_prefix_caching(model):
    (_, cold_seconds), (output, warm_seconds) = (
        time_generation(model, make_random_tokens(model, 1300), max_tokens=1) for _ in range(2)
    )
    latencies = f"{warm_seconds * 1e3:.0f} ms, not {cold_seconds * 1e3:.0f}"
    print(f"\n{output.usage.cached_tokens} of 1300 tokens reused: first token in {latencies}")


def report_context_memory(model, length):
    initial_rss = psutil.Process().memory_info().rss
    stream = model.generate(make_random_tokens(model, length - 300), stream=True, ignore_eos=True)
    next(stream)
    print(f"A context of {length} tokens takes {(psutil.Process().memory_info().rss - initial_rss) / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--context", type=int, help="also fill a context of this many tokens, and report the memory")
    args = parser.parse_args()
    with ropewalk.load(args.model) as model:
        print_header(["Model", "Task"], ["Plain, tokens/s", "Speculating", "Ratio"])
        report_speculation(model, args.turns)
        report_prefix_caching(model)
        if args.context:
            report_context_memory(model, args.context)


if __name__ == "__main__":
    main()
