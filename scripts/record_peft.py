"""Records PEFT's gradients and loss curves for two tiny models, so that the default tests need no PyTorch.

Run it after changing tests/support/finetuning.py or a model in tests/support/tiny_models.py.
It needs the `reference` extra.
"""

import math
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import finetuning, tiny_models


def build_padded_batch(directory: Path) -> dict[str, torch.Tensor]:
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    chats = [[tokenizer.encode(text).ids for text in finetuning.render_record(chat)] for chat in finetuning.CHATS]

    def pad_rows(rows: list[list[int]], padding_value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(
            list(map(torch.tensor, rows)), batch_first=True, padding_value=padding_value
        )

    return {
        "input_ids": pad_rows([prompt + completion for prompt, completion in chats], 0),
        "labels": pad_rows([[-100] * len(prompt) + completion for prompt, completion in chats], -100),
    }


def build_lora_model(name: str, directory: Path) -> tuple[torch.nn.Module, dict]:
    """Return the model with the tests' initial adapter, and its (A, B, row order) by GGUF tensor name."""
    config = tiny_models.CONFIGS[name]
    architecture = tiny_models.get_architecture(name)
    pairs = finetuning.make_initial_lora_pairs(name)
    base = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    model = get_peft_model(
        base, LoraConfig(r=finetuning.RANK, lora_alpha=finetuning.ALPHA, target_modules="all-linear")
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    layers = {}
    for path, module in base.named_modules():
        if hasattr(module, "lora_A"):
            key = names.get_name(path) + ".weight"
            a, b = module.lora_A.default.weight, module.lora_B.default.weight
            rows = np.arange(len(b))  # for each of GGUF's rows, its index in transformers
            if architecture == "llama" and path.endswith(("q_proj", "k_proj")):
                rows = rows.reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2).ravel()
            a.data[:], b.data[rows] = map(torch.tensor, pairs[key])
            layers[key] = a, b, rows
    return model, layers


def collect_gradients(layers: dict, prefix: str) -> dict[str, np.ndarray]:
    gradients = {}
    for key, (a, b, rows) in layers.items():
        gradients |= {f"{prefix}/{key}/a": a.grad.numpy().copy(), f"{prefix}/{key}/b": b.grad.numpy()[rows]}
    return gradients


def record_model(name: str, directory: Path) -> dict[str, np.ndarray]:
    model, layers = build_lora_model(name, directory)
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable_parameters, weight_decay=0)
    batch = build_padded_batch(directory)
    losses = []
    gradients = {}
    for step in range(finetuning.STEPS):  # one step of warm-up, then cosine decay to a tenth of the learning rate
        cosine_factor = (1 + math.cos(math.pi * max(step - 1, 0) / (finetuning.STEPS - 1))) / 2
        optimizer.param_groups[0]["lr"] = finetuning.LEARNING_RATE * (0.1 + 0.9 * cosine_factor)
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        losses.append(loss.item())
        gradients = gradients or collect_gradients(layers, name)
        torch.nn.utils.clip_grad_norm_(trainable_parameters, 1.0)
        optimizer.step()
    return gradients | {f"{name}/losses": np.array(losses)}


def main() -> None:
    arrays = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in finetuning.PEFT_MODELS:
            arrays |= record_model(name, tiny_models.write_hf_model(name, Path(temporary_directory, name)))
    np.savez_compressed(finetuning.PEFT_REFERENCE_PATH, **arrays)
    print(f"Recorded {len(arrays)} arrays in {finetuning.PEFT_REFERENCE_PATH}")


if __name__ == "__main__":
    main()
