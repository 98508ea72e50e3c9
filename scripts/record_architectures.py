"""Records transformers' results for the cases in tests/support/architectures/, so the default tests need no PyTorch.

    python scripts/record_architectures.py [NAME ...]

Run it after adding or changing a case. It needs the `reference` extra.
"""

import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.architectures import GRADIENT_SEQUENCES, LOGIT_ROWS, TOKENS, ArchitectureCase, get_cases


def record_layout(case: ArchitectureCase, model_class: type, directory: Path) -> tuple[dict, dict]:
    """Return the shapes of the tensors that transformers saves and of the adapted layers, and the integer tensors."""
    model = model_class(transformers.AutoConfig.for_model(**json.loads(json.dumps(case.config)))).float()
    model.save_pretrained(directory)
    tensors = load_file(directory / "model.safetensors")
    shapes = {
        "tensor_shapes": {name: tensor.shape for name, tensor in tensors.items()},
        "lora_shapes": {
            name: tuple(module.weight.shape)
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and re.search(case.lora_modules, name)
        },
    }
    return shapes, {name: tensor for name, tensor in tensors.items() if tensor.dtype.kind != "f"}


def record_gradients(model: torch.nn.Module, pairs: dict) -> dict[str, np.ndarray]:
    """Return the summed loss under the adapter `pairs`, and its derivative by a multiplier on each layer's delta.

    These derivatives do not depend on the order of a matrix's rows and columns, which GGUF conversion may change.
    """
    multipliers = torch.ones(len(pairs), requires_grad=True)

    def add_delta(index, a, b, module, inputs, output):
        return output + multipliers[index] * (inputs[0] @ torch.tensor(a).T @ torch.tensor(b).T)

    for index, (name, pair) in enumerate(pairs.items()):
        model.get_submodule(name).register_forward_hook(partial(add_delta, index, *pair))
    loss = 0
    for tokens in map(torch.tensor, GRADIENT_SEQUENCES):
        logits = model(input_ids=tokens[None]).logits[0]
        loss += torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="sum")
    loss.backward()
    return {"loss": loss.detach().numpy(), "gradient": multipliers.grad.numpy()}


def record_case(case: ArchitectureCase, directory: Path) -> None:
    model_class = getattr(transformers, case.config["architectures"][0])
    shapes, integer_tensors = record_layout(case, model_class, directory / "initial")
    case.write_hf_model(directory / "model", case.build_weights(shapes | integer_tensors))
    model, loading_info = model_class.from_pretrained(
        directory / "model", dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading_info.values()), f"the weights do not fit the model: {loading_info}"
    model.requires_grad_(False)
    logits = model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()[LOGIT_ROWS]
    np.savez_compressed(
        case.reference_path,
        shapes=np.frombuffer(json.dumps(shapes).encode(), np.uint8),
        logits=logits,
        **record_gradients(model, case.build_lora_pairs(shapes)),
        **integer_tensors,
    )
    print(f"Recorded {case.reference_path.name}: the logits have a standard deviation of {logits.std():.2f}")


def main() -> None:
    for name in sys.argv[1:] or get_cases():
        with tempfile.TemporaryDirectory() as temporary_directory:
            record_case(get_cases()[name], Path(temporary_directory))


if __name__ == "__main__":
    main()
