"""Times LoRA training on a GPU: ropewalk on a Q4_K_M file, and PyTorch with PEFT on a bfloat16 model of its shape.

Rank 8 on all seven projections, 8 x 512 tokens a step, every token a target. Each library runs in its own process.
Memory is what the process takes from the GPU, including the driver's context and the allocator's cache.
"""

import argparse
import json
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gpu_models import GPU_SHAPES, ensure_model
from tables import print_header, print_row

import ropewalk
from ropewalk.backends.cuda.driver import open_device

STEP_COUNT = 8
WARM_UP_STEP_COUNT = 2
BATCH_SIZE = 8
LENGTH = 512


def train_with_ropewalk(name: str, directory: Path, record_step: Callable[[], None]) -> None:
    letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), (BATCH_SIZE * STEP_COUNT, LENGTH - 1))
    with tempfile.TemporaryDirectory() as output_directory:
        ropewalk.train(
            ensure_model(name, directory),
            data=[{"text": "".join(row)} for row in letters],  # one token for each letter, and an end token
            out=Path(output_directory) / "adapter.gguf",
            device="cuda",
            batch_size=BATCH_SIZE,
            steps=STEP_COUNT,
            max_length=LENGTH + 1,
            on_step=lambda _: record_step(),
        )


def train_with_peft(name: str, _: Path, record_step: Callable[[], None]) -> None:
    import peft
    import torch
    import transformers

    shape = GPU_SHAPES[name]
    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layer_count,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_attention_heads=shape.head_count,
        num_key_value_heads=shape.kv_head_count,
        vocab_size=shape.vocab_size,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lora_config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base, lora_config, autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    record_step()
    for tokens in torch.randint(shape.vocab_size, (STEP_COUNT, BATCH_SIZE, LENGTH), device="cuda"):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        record_step()


def measure_library(library: str, name: str, directory: Path) -> dict[str, float]:
    def read_used_mib() -> int:
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query))

    initial_mib = read_used_mib()
    step_times: list[float] = []
    used_mib: list[int] = []

    def record_step() -> None:
        if len(step_times) == WARM_UP_STEP_COUNT:
            used_mib.append(read_used_mib() - initial_mib)
        step_times.append(time.perf_counter())

    {"ropewalk": train_with_ropewalk, "peft": train_with_peft}[library](name, directory, record_step)
    step_seconds = float(np.median(np.diff(step_times[WARM_UP_STEP_COUNT:])))
    return {"rate": BATCH_SIZE * LENGTH / step_seconds, "gib": used_mib[0] / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", type=Path, help="where the random-weight model is written")
    parser.add_argument("--shape", choices=["llama-1b", "llama-8b"], default="llama-1b")
    parser.add_argument("--library", choices=["ropewalk", "peft"], help="run this one alone, and print JSON")
    args = parser.parse_args()
    if args.library:
        print(json.dumps(measure_library(args.library, args.shape, args.model_directory)))
        return
    print_header([f"{args.shape} on {open_device(0).name}"], ["Tokens/s", "GiB"])
    for library in ("ropewalk", "peft"):
        result = json.loads(subprocess.check_output([sys.executable, *sys.argv, f"--library={library}"]))
        print_row(library, f"{result['rate']:,.0f}", f"{result['gib']:.1f}")


if __name__ == "__main__":
    main()
