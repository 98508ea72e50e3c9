"""Records PyTorch's losses over ten AdamW steps of the tiny test models, so that the default tests need no PyTorch.

Run it after changing one of those models in tests/support/tiny_models.py. It needs the `reference` extra.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny_models

# GGUF stores Gemma's norm weights plus 1, so decay would pull them towards another value than in transformers.
HYPERPARAMETERS = {
    "gemma3": {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "clip_norm": 1e9},
    "llama": {"lr": 2e-3, "beta1": 0.8, "beta2": 0.95, "eps": 1e-4, "weight_decay": 0.5, "clip_norm": 1.0},
}
STEP_COUNT = 10
SEQUENCE_COUNT = 6


def train_reference_model(directory: Path, lr, beta1, beta2, eps, weight_decay, clip_norm) -> dict[str, list[float]]:
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    model.get_input_embeddings().padding_idx = None  # or token 0 would get no gradient
    optimizer = torch.optim.AdamW(model.parameters(), lr, (beta1, beta2), eps, weight_decay)
    tokens = torch.tensor(tiny_models.REFERENCE_TOKENS).reshape(SEQUENCE_COUNT, -1)
    losses = []
    norms = []
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm).item())
        optimizer.step()
    return {"losses": losses, "gradient_norms": norms}


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        runs = {
            name: {"sequences": SEQUENCE_COUNT, "optimizer": hyperparameters}
            | train_reference_model(
                tiny_models.write_hf_model(name, Path(temporary_directory, name)), **hyperparameters
            )
            for name, hyperparameters in HYPERPARAMETERS.items()
        }
    path = tiny_models.REFERENCES.with_name("training.json")
    path.write_text(json.dumps(runs, indent=1) + "\n")
    print(f"Recorded {len(runs)} models in {path}")


if __name__ == "__main__":
    main()
