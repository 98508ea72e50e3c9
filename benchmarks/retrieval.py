"""Times `embed` or `rerank` against sentence-transformers and ONNX Runtime, on short and on 512-token texts.

Runs alternate, and each goes from strings to results. sentence-transformers runs in float32 with its defaults. ONNX
Runtime gets batches of 32 texts sorted by length, from each of the `--onnx` files, which must hold the same encoder.
"""

import argparse
import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from tables import print_header, print_row
from timing import measure_alternating
from tokenizers import Tokenizer

import ropewalk
from ropewalk.backends.cpu.host import get_usable_core_count

MAX_LENGTH = 512
BATCH_SIZE = 32
QUERY = "How is a rope made?"


def make_texts(count: int, min_words: int, max_words: int) -> list[str]:
    words = 4 * (Path(__file__).parent / "texts" / "prose.txt").read_text("utf-8").split()
    rng = random.Random(0)
    lengths = [rng.randint(min_words, max_words) for _ in range(count)]
    return [" ".join(words[(start := rng.randrange(len(words) - length)) : start + length]) for length in lengths]


def build_onnx_embedder(path: str, tokenizer_json: str) -> Callable[[list[str]], None]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_usable_core_count()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_LENGTH)
    attributes = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def embed_texts(texts: list[str]) -> None:
        texts = sorted(texts, key=len)
        for start in range(0, len(texts), BATCH_SIZE):
            encodings = tokenizer.encode_batch(texts[start : start + BATCH_SIZE])
            names = (entry.name for entry in session.get_inputs())
            inputs = {name: np.array([getattr(item, attributes[name]) for item in encodings]) for name in names}
            np.einsum("bth,bt->bh", session.run(None, inputs)[0], inputs["attention_mask"].astype(np.float32))

    return embed_texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--quants", nargs="+", default=["stored", "Q8_0"])
    parser.add_argument("--onnx", nargs="+", default=[], metavar="FILE")
    parser.add_argument("--texts", type=int, default=128, help="short ones; there are a sixteenth as many long ones")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(get_usable_core_count())

    with ExitStack() as stack:
        engines: dict[str, Callable[[list[str]], object]] = {}
        for quant in args.quants:
            model = ropewalk.load(args.model, quant=None if quant == "stored" else quant, ctx_size=MAX_LENGTH)
            stack.enter_context(model)
            method = partial(model.rerank, QUERY) if model.info.reranks else model.embed
            engines[f"ropewalk, {quant}"] = partial(method, truncate=True)
        baseline = (CrossEncoder if model.info.reranks else SentenceTransformer)(args.model, device="cpu")
        baseline.max_seq_length = MAX_LENGTH
        for path in args.onnx:
            tokenizer_json = baseline.tokenizer.backend_tokenizer.to_str()
            engines[f"ONNX Runtime, {Path(path).name}"] = build_onnx_embedder(path, tokenizer_json)

        def run_baseline(texts: list[str]) -> object:
            return baseline.predict([(QUERY, text) for text in texts]) if model.info.reranks else baseline.encode(texts)

        engines = {"sentence-transformers": run_baseline} | engines
        print_header(["Texts", "Engine"], ["Texts/s", "Ratio"])
        workloads = {"short": make_texts(args.texts, 5, 20), "512 tokens": make_texts(args.texts // 16, 500, 520)}
        for label, texts in workloads.items():
            for run in engines.values():
                run(texts[:2])
            rates = len(texts) / measure_alternating([partial(run, texts) for run in engines.values()], args.turns)
            for name, row in zip(engines, rates, strict=True):
                print_row(label, name, f"{np.median(row):.1f}", f"{np.median(row / rates[0]):.2f}x")


if __name__ == "__main__":
    main()
