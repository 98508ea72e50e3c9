"""Teaches SmolLM2 with GRPO to answer a sum correctly within a few tokens. A function checks each completion."""

import random
import re

import ropewalk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def score_completion(prompt: str, completion: str, record: dict) -> float:
    """Return 1 if the last number in `completion` is the sum."""
    return float(re.findall(r"\d+", completion)[-1:] == [str(record["sum"])])


def main() -> None:
    problems = [{"prompt": f"What is {a} + {b}?", "sum": a + b} for a in range(1, 10) for b in range(1, 10)]
    random.Random(0).shuffle(problems)
    result = ropewalk.train(
        MODEL,
        data=problems[24:],
        val_data=problems[:24],
        out="grpo.gguf",
        objective="grpo",
        reward=score_completion,
        max_tokens=12,
        steps=20,
        quant="Q8_0",
    )
    before, after = (result.validation_metrics[step]["reward"] for step in (0, result.steps))
    difference = max(metrics["max_logprob_difference"] for metrics in result.metrics)
    print(f"Held-out reward: {before:.2f} before, {after:.2f} after")
    print(f"Largest difference between the sampler's and the trainer's log-probabilities: {difference:.1e}")


if __name__ == "__main__":
    main()
