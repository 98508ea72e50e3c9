"""Teaches SmolLM2 a preference with DPO: asked for a sum, reply with the number rather than with a sentence."""

import random

import ropewalk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_pair(a: int, b: int) -> dict[str, str]:
    return {"prompt": f"What is {a} + {b}?", "chosen": f"{a + b}", "rejected": f"{a} + {b} = {a + b}"}


def measure_accuracy(pairs: list[dict[str, str]], lora: str | None) -> float:
    """Return the fraction of `pairs` in which the chosen reply is the more probable one."""
    with ropewalk.load(MODEL, quant="Q8_0", lora=lora) as model:

        def score_reply(pair: dict[str, str], key: str) -> float:
            prompt = model.template.encode_messages([{"role": "user", "content": pair["prompt"]}])
            return model.score([*prompt, *model.tokenize(pair[key]), model.tokenizer.eos_id], len(prompt)).sum()

        return sum(score_reply(pair, "chosen") > score_reply(pair, "rejected") for pair in pairs) / len(pairs)


def main() -> None:
    pairs = [make_pair(a, b) for a in range(1, 13) for b in range(1, 13)]
    random.Random(0).shuffle(pairs)
    held_out, training = pairs[:32], pairs[32:]
    ropewalk.train(MODEL, data=training, out="dpo.gguf", objective="dpo", quant="Q8_0", epochs=2)
    before, after = (measure_accuracy(held_out, lora) for lora in (None, "dpo.gguf"))
    print(f"Held-out preference accuracy: {before:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
