"""Records transformers' logits for the tiny test models, so that the default tests need no PyTorch.

Run it after changing a model in tests/support/tiny_models.py. It needs the `reference` extra.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny_models


def compute_reference_logits(directory: Path) -> np.ndarray:
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading_info.values()), f"the weights do not fit the model: {loading_info}"
    with torch.no_grad():
        return model(torch.tensor([tiny_models.REFERENCE_TOKENS])).logits[0].numpy()[tiny_models.REFERENCE_ROWS]


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        logits = {
            name: compute_reference_logits(tiny_models.write_hf_model(name, Path(temporary_directory, name)))
            for name in tiny_models.MODELS
        }
    np.savez_compressed(
        tiny_models.REFERENCES, tokens=tiny_models.REFERENCE_TOKENS, rows=tiny_models.REFERENCE_ROWS, **logits
    )
    print(f"Recorded {len(logits)} models in {tiny_models.REFERENCES}")


if __name__ == "__main__":
    main()
