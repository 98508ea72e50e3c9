"""Times training steps of each objective in ropewalk and in TRL, on the same model and data.

LoRA has rank 8 on all projections, and runs on Q8_0 weights in ropewalk. The libraries alternate, each in a separate
process. The first step is excluded, and peak memory is that of the entire process. TRL runs without gradient
checkpointing, which is its faster setting.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
from tables import print_header, print_row

import ropewalk
from ropewalk.models import open_checkpoint
from ropewalk.tasks.bench import get_peak_memory

CASES = ("sft", "dpo", "grpo", "full")
BATCH_SIZES = {"sft": 4, "dpo": 2, "grpo": 1, "full": 4}
GROUP_SIZE = 8
MAX_TOKENS = 24
_WORDS = (Path(__file__).parent / "texts" / "prose.txt").read_text("utf-8").split()


def make_records(case: str) -> list[dict]:
    """Return one batch, which every step repeats: prompts of 25 words and replies of 40."""
    generator = np.random.default_rng(0)

    def make_message(role: str, word_count: int) -> list[dict[str, str]]:
        start = generator.integers(len(_WORDS) - word_count)
        return [{"role": role, "content": " ".join(_WORDS[start : start + word_count])}]

    keys = {"dpo": ("chosen", "rejected"), "grpo": ()}.get(case, ("completion",))
    return [
        {"prompt": make_message("user", 25)} | {key: make_message("assistant", 40) for key in keys}
        for _ in range(BATCH_SIZES[case])
    ]


def train_with_ropewalk(model: str, case: str, step_count: int, directory: str) -> list[float]:
    options = {"method": "full"} if case == "full" else {"objective": case, "quant": "Q8_0"}
    if case == "grpo":
        options |= {"reward": lambda _, text, record: len(text), "group_size": GROUP_SIZE, "max_tokens": MAX_TOKENS}
    times = []
    ropewalk.train(
        model,
        data=make_records(case),
        out=Path(directory, "out.gguf"),
        steps=step_count,
        on_note=lambda _: None,
        on_step=lambda _: times.append(time.perf_counter()),
        **options,
    )
    return times[1:]


def train_with_trl(model: str, case: str, step_count: int, directory: str, dtype: str) -> list[float]:
    import peft
    import transformers
    import trl
    from datasets import Dataset

    times = []

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__) -> None:
            times.append(time.perf_counter())

    trainer_type, config_type = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
    }.get(case, (trl.SFTTrainer, trl.SFTConfig))
    options = {"per_device_train_batch_size": BATCH_SIZES[case] * (GROUP_SIZE if case == "grpo" else 1)}
    options |= {"num_generations": GROUP_SIZE, "max_completion_length": MAX_TOKENS} if case == "grpo" else {}
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    path = str(open_checkpoint(model).path)
    trainer_type(
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype),
        args=config_type(directory, max_steps=step_count, report_to=[], disable_tqdm=True, **options),
        train_dataset=Dataset.from_list(make_records(case)),
        processing_class=transformers.AutoTokenizer.from_pretrained(path),
        peft_config=None if case == "full" else peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[StepTimer()],
        **({"reward_funcs": score_lengths} if case == "grpo" else {}),
    ).train()
    return times


def score_lengths(completions: list[list[dict[str, str]]], **_) -> list[float]:
    return [float(len(messages[0]["content"])) for messages in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a transformers model")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="TRL's fastest one is reported")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--side", help="ropewalk, or a dtype for TRL: run this side alone, and print JSON")
    args = parser.parse_args()
    if args.side:
        with tempfile.TemporaryDirectory() as directory:
            arguments = args.model, args.cases[0], args.steps, directory
            times = (
                train_with_ropewalk(*arguments) if args.side == "ropewalk" else train_with_trl(*arguments, args.side)
            )
        print(json.dumps([median(end - start for start, end in pairwise(times)), get_peak_memory() / 2**30]))
        return
    print_header(["Case"], ["ropewalk, s/step", "TRL, s/step", "Ratio", "ropewalk, GiB", "TRL, GiB", "Share"])
    for case in args.cases:
        command = [sys.executable, __file__, f"--model={args.model}", f"--cases={case}", f"--steps={args.steps}"]
        outputs = (subprocess.check_output([*command, f"--side={side}"]) for side in ("ropewalk", *args.dtypes))
        (seconds, gib), *peer_results = (json.loads(output.splitlines()[-1]) for output in outputs)
        peer_seconds, peer_gib = min(peer_results)
        values = seconds, peer_seconds, peer_seconds / seconds, gib, peer_gib, gib / peer_gib
        print_row(case, *(f"{value:.2f}" for value in values))


if __name__ == "__main__":
    main()
