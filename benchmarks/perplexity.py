"""Times `ropewalk perplexity` and llama.cpp in alternating runs.

Windows have 512 tokens, with logits for their second half.
ropewalk's time is the complete task. llama.cpp's is its decode calls alone, without tokenizing or the softmax.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from llama_cpp_runner import LlamaCppRunner, open_llama_cpp
from tables import print_header, print_row
from timing import measure_alternating

import ropewalk
from ropewalk.backends.cpu.host import get_usable_core_count
from ropewalk.tasks.perplexity import DEFAULT_WINDOW, perplexity

TEXTS_DIRECTORY = Path(__file__).parent / "texts"


def decode_windows(llama_cpp_runner: LlamaCppRunner, token_ids: list[int]) -> None:
    for start in range(0, len(token_ids), DEFAULT_WINDOW):
        llama_cpp_runner.decode_window(token_ids[start : start + DEFAULT_WINDOW])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="GGUF models")
    parser.add_argument("--chunks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    text = "".join(path.read_text("utf-8") for path in sorted(TEXTS_DIRECTORY.glob("*.txt")))

    print_header(["Model"], ["ropewalk, tokens/s", "llama.cpp, tokens/s", "Ratio"])
    for file in args.files:
        with (
            ropewalk.load(file) as model,
            open_llama_cpp(file, get_usable_core_count(), DEFAULT_WINDOW) as llama_cpp_runner,
        ):
            token_ids = model.tokenize(text)[: DEFAULT_WINDOW * perplexity(model, text, chunks=args.chunks).windows]
            llama_cpp_runner.decode_window(token_ids[:DEFAULT_WINDOW])
            calls = [
                partial(perplexity, model, text, chunks=args.chunks),
                partial(decode_windows, llama_cpp_runner, token_ids),
            ]
            ropewalk_rates, llama_cpp_rates = len(token_ids) / measure_alternating(calls, args.turns)
        print_row(
            file.stem,
            f"{np.median(ropewalk_rates):.0f}",
            f"{np.median(llama_cpp_rates):.0f}",
            f"{np.median(ropewalk_rates / llama_cpp_rates):.2f}x",
        )


if __name__ == "__main__":
    main()
