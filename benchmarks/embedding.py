"""Times `model.embed` and sentence-transformers in alternating runs, from strings to vectors, on texts of mixed length.

Texts are runs of words from the passages in texts/, with lengths distributed log-uniformly: from a query of 4
words to a passage of 200. sentence-transformers runs with its defaults: float32, sorted by length, 32 to a batch.
"""

import argparse
import random
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from tables import print_header, print_row
from timing import measure_alternating

import ropewalk
from ropewalk.backends.cpu.host import get_usable_core_count

TEXTS_DIRECTORY = Path(__file__).parent / "texts"


def make_mixed_texts(count: int) -> list[str]:
    words = " ".join(path.read_text("utf-8") for path in sorted(TEXTS_DIRECTORY.glob("*.txt"))).split()
    rng = random.Random(0)
    lengths = [round(4 * 50 ** rng.random()) for _ in range(count)]
    return [" ".join(words[(start := rng.randrange(len(words) - length)) : start + length]) for length in lengths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--quants", nargs="+", default=["stored", "Q8_0", "Q4_0"])
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    texts = make_mixed_texts(args.texts)
    torch.set_num_threads(get_usable_core_count())
    baseline_model = SentenceTransformer(args.model, device="cpu")

    with ExitStack() as stack:
        quants = [None if quant == "stored" else quant for quant in args.quants]
        models = [stack.enter_context(ropewalk.load(args.model, quant=quant)) for quant in quants]
        calls = [partial(baseline_model.encode, texts, normalize_embeddings=True)]
        calls += [partial(model.embed, texts, truncate=True) for model in models]
        reference, *embeddings_by_quant = (call() for call in calls)
        baseline_rates, *ropewalk_rates = len(texts) / measure_alternating(calls, args.turns)
        token_counts = [min(len(models[0].tokenize(text)), models[0].info.context) for text in texts]

    length_range = f"{min(token_counts)} to {max(token_counts)} tokens"
    print(f"{len(texts)} texts of {length_range}, {np.mean(token_counts):.0f} on average")
    print_header(["Engine"], ["Texts/s", "Ratio", "Mean cosine", "Least cosine"])
    print_row("sentence-transformers", f"{np.median(baseline_rates):.1f}", "", "", "")
    for quant, rates, embeddings in zip(args.quants, ropewalk_rates, embeddings_by_quant, strict=True):
        cosines = (embeddings.astype(np.float64) * reference).sum(axis=1)
        speed = f"{np.median(rates):.1f}", f"{np.median(rates / baseline_rates):.2f}x"
        print_row(f"ropewalk, {quant}", *speed, f"{cosines.mean():.6f}", f"{cosines.min():.6f}")


if __name__ == "__main__":
    main()
