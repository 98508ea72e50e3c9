"""Measures the KL divergence of ropewalk's default mode and of llama.cpp from float32 (`exact=True`).

Every engine sees the same token ids, from the passages in texts/, which a language model wrote for this purpose.
"""

import argparse
from pathlib import Path

import numpy as np
from llama_cpp_runner import open_llama_cpp
from numpy.typing import NDArray
from tables import print_header, print_row

import ropewalk
from ropewalk.backends.cpu.host import get_usable_core_count

TEXTS_DIRECTORY = Path(__file__).parent / "texts"


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def compare_logits(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> list[tuple[float, bool]]:
    """Return, for each token, KL(reference ‖ logits) in nats and whether the top-1 tokens agree."""
    pairs = zip(map(log_softmax, reference), map(log_softmax, logits), strict=True)
    return [((np.exp(p) * (p - q)).sum(), p.argmax() == q.argmax()) for p, q in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE", type=Path, help="a GGUF model with real weights")
    model_path = parser.parse_args().file

    results_by_engine: dict[str, list[tuple[float, bool]]] = {"ropewalk": [], "llama.cpp": []}
    with ropewalk.load(model_path, exact=True) as exact_model, ropewalk.load(model_path) as default_model:
        passages = [exact_model.tokenize(path.read_text("utf-8")) for path in sorted(TEXTS_DIRECTORY.glob("*.txt"))]
        with open_llama_cpp(model_path, get_usable_core_count(), max(map(len, passages))) as llama_cpp_runner:
            for token_ids in passages:  # one at a time: a large vocabulary's logits take a megabyte a token
                reference = exact_model.logits(token_ids)
                results_by_engine["ropewalk"] += compare_logits(reference, default_model.logits(token_ids))
                results_by_engine["llama.cpp"] += compare_logits(reference, llama_cpp_runner.compute_logits(token_ids))

    print(f"{model_path.stem}, {sum(map(len, passages))} tokens")
    print_header(["Engine"], ["Mean KL", "99th percentile", "Same top token"])
    for engine, rows in results_by_engine.items():
        divergences, agreements = np.array(rows).T
        print_row(
            engine, f"{divergences.mean():.5f}", f"{np.percentile(divergences, 99):.4f}", f"{agreements.mean():.1%}"
        )


if __name__ == "__main__":
    main()
