"""Records the tiny retrieval models' tensor shapes from transformers, and their outputs from sentence-transformers.

Run it after changing tests/support/tiny_retrieval.py. It needs the `reference` extra.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tiny_retrieval import CASES, QUERY, REFERENCES, RERANKERS, TEXTS, RetrievalCase, write_model


def get_tensor_shapes(case: RetrievalCase, directory: Path) -> dict[str, list[int]]:
    config = transformers.AutoConfig.for_model(**case.config)
    getattr(transformers, case.class_name)(config).save_pretrained(directory)
    return {name: list(values.shape) for name, values in load_file(directory / "model.safetensors").items()}


def main() -> None:
    recorded = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, case in CASES.items():
            shapes = get_tensor_shapes(case, Path(temporary_directory, f"{name}-shapes"))
            recorded[f"{name}/shapes"] = np.array(json.dumps(shapes).encode())
            path = str(write_model(name, Path(temporary_directory, name), shapes))
            if name in RERANKERS:
                reranker = CrossEncoder(path, device="cpu", activation_fn=torch.nn.Identity())
                recorded[name] = reranker.predict([(QUERY, text) for text in TEXTS], batch_size=1)
                continue
            model = SentenceTransformer(path, device="cpu")
            recorded[name] = model.encode(TEXTS, batch_size=1, normalize_embeddings=True)
            recorded[f"{name}/query"] = model.encode_query(TEXTS[1::2], batch_size=1, normalize_embeddings=True)
    np.savez_compressed(REFERENCES, **recorded)
    print(f"Recorded {len(CASES)} models in {REFERENCES}")


if __name__ == "__main__":
    main()
