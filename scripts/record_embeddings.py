"""Records the tiny embedding models' vectors from sentence-transformers, and Nomic's from llama.cpp.

Run it after changing tests/support/tiny_bert.py. It needs the `reference` extra.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from llama_cpp import Llama
from sentence_transformers import SentenceTransformer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny_bert


def main() -> None:
    recorded = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, case in enumerate(tiny_bert.CASES):
            model = SentenceTransformer(
                str(tiny_bert.write_hf_model(case, Path(temporary_directory, str(index)))), device="cpu"
            )
            recorded[case] = model.encode(tiny_bert.TEXTS, batch_size=1)
        model_path = tiny_bert.write_gguf(Path(temporary_directory, "nomic.gguf"), "nomic-bert")
        context_length = 768  # llama.cpp aborts unless this is a multiple of 256
        llama = Llama(
            str(model_path),
            embedding=True,
            n_ctx=context_length,
            n_batch=context_length,
            n_ubatch=context_length,
            verbose=False,
        )
        texts = tiny_bert.TEXTS[3:]  # llama.cpp tokenizes the others differently from BERT's own tokenizer
        recorded["nomic-bert"] = np.array([llama.embed(text, normalize=True) for text in texts], np.float32)
    np.savez_compressed(tiny_bert.REFERENCES, **recorded)
    print(f"Recorded {len(recorded)} models in {tiny_bert.REFERENCES}")


if __name__ == "__main__":
    main()
