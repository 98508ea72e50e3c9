"""Times LoRA training in ropewalk, from a GGUF file, and in PyTorch with PEFT, on a float32 model of the same shape.

Rank 8 on all seven projections, with every token a target. The two libraries alternate, each in a separate
process. The first step is excluded, and peak memory is that of the entire process.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from tables import print_header, print_row

import ropewalk
from ropewalk.models import ModelConfig, open_checkpoint
from ropewalk.tasks.bench import get_peak_memory

STEP_COUNT = 3
_WORDS = [" the", " and", " of", " to", " in", " is", " for", " on", " it", " as"]  # one token each


def train_with_ropewalk(file: Path, batch_size: int, length: int) -> list[float]:
    step_end_times: list[float] = []
    words = np.random.default_rng(0).choice(_WORDS, (batch_size * STEP_COUNT, length - 1))  # an end token follows
    with tempfile.TemporaryDirectory() as output_directory:
        ropewalk.train(
            file,
            data=[{"text": "".join(row)} for row in words],
            out=Path(output_directory) / "adapter.gguf",
            batch_size=batch_size,
            steps=STEP_COUNT,
            max_length=length + 1,
            on_step=lambda _: step_end_times.append(time.perf_counter()),
        )
    return step_end_times


def train_with_peft(file: Path, batch_size: int, length: int) -> list[float]:
    import peft
    import torch
    import transformers

    checkpoint = open_checkpoint(file)
    model_config = ModelConfig(checkpoint)
    vocab_size = checkpoint.tensors["token_embd.weight"].shape[0]
    config = transformers.AutoConfig.for_model(
        checkpoint.architecture.replace("gemma3", "gemma3_text"),
        num_hidden_layers=model_config.layer_count,
        hidden_size=model_config.hidden_size,
        intermediate_size=model_config.intermediate_size,
        num_attention_heads=model_config.head_count,
        num_key_value_heads=model_config.kv_head_count,
        head_dim=model_config.get_head_size(model_config.hidden_size // model_config.head_count),
        vocab_size=vocab_size,
        tie_word_embeddings=True,
    )
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    step_end_times = [time.perf_counter()]
    for tokens in torch.randint(vocab_size, (STEP_COUNT, batch_size, length)):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step_end_times.append(time.perf_counter())
    return step_end_times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--side", choices=["ours", "theirs"], help="run this side alone, and print JSON")
    args = parser.parse_args()
    if args.side:
        step_end_times = (train_with_ropewalk if args.side == "ours" else train_with_peft)(
            args.files[0], args.batch, args.length
        )
        rate = (STEP_COUNT - 1) * args.batch * args.length / (step_end_times[-1] - step_end_times[1])
        print(json.dumps({"rate": rate, "gib": get_peak_memory() / 2**30}))
        return
    print_header(["Model"], ["ropewalk, tokens/s", "PEFT, tokens/s", "Ratio", "ropewalk, GiB", "PEFT, GiB", "Share"])
    for file in args.files:
        command = [sys.executable, __file__, str(file), f"--batch={args.batch}", f"--length={args.length}", "--side"]
        rounds = [
            [json.loads(subprocess.check_output([*command, side])) for side in ("ours", "theirs")]
            for _ in range(args.turns)
        ]
        cells = []
        for key, number_format in (("rate", ".1f"), ("gib", ".2f")):
            cells += [f"{median(results[side][key] for results in rounds):{number_format}}" for side in (0, 1)]
            cells.append(
                f"{median(ropewalk_result[key] / peft_result[key] for ropewalk_result, peft_result in rounds):.2f}"
            )
        print_row(file.stem, *cells)


if __name__ == "__main__":
    main()
