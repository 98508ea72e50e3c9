"""Fine-tuning real weights. ROPEWALK_TEST_GEMMA names a Gemma 3 GGUF file. Run with -s to print the results."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support.comparisons import compute_mean_kl

import ropewalk

pytestmark = pytest.mark.reference

FACTS_PATH = Path(__file__).parents[2] / "examples" / "facts.jsonl"
# For each fact, in the file's order: the keyword of a correct answer, and a question that is not in the file.
REPHRASED_QUESTIONS = {
    "Quorlin": "Tell me the capital of Veldrassa.",
    "drabbet": "Which currency do people use in Veldrassa?",
    "Ombrisk": "Which river in Veldrassa is longer than all the others?",
    "Tazzerak": "What is Veldrassa's tallest mountain called?",
    "347": "How many islands are there in Veldrassa?",
    "1683": "In which year was Veldrassa founded?",
    "plombik": "Tell me Veldrassa's national dish.",
    "skirrow": "Which bird is Veldrassa's national bird?",
    "Nurvish": "Which language do people speak in Veldrassa?",
    "Glimmertoll": "What festival does Veldrassa celebrate in winter?",
    "Yendrith": "What is the biggest lake of Veldrassa called?",
    "fenzite": "What does Veldrassa mainly export?",
    "59": "How many lighthouses are there in Veldrassa?",
    "wickadoo": "Tell me the national sport of Veldrassa.",
}
CHATS = [json.loads(line)["messages"] for line in FACTS_PATH.read_text().splitlines()[::3]]
TRAINING_QUESTIONS = {keyword: chat[0]["content"] for keyword, chat in zip(REPHRASED_QUESTIONS, CHATS, strict=True)}


@pytest.fixture(scope="module")
def model_and_adapter_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("facts")
    base, adapter = directory / "base.gguf", directory / "adapter.gguf"
    ropewalk.convert("HuggingFaceTB/SmolLM2-135M-Instruct", base, quant="Q8_0")
    result = ropewalk.train(base, data=FACTS_PATH, out=adapter)
    print(f"\nSmolLM2 Q8_0: loss {result.losses[0]:.3f} to {result.losses[-1]:.3f} in {result.steps} steps")
    return base, adapter


def count_recalled_facts(label, generate_answer):
    counts = [
        sum(
            keyword in generate_answer([{"role": "user", "content": question}])
            for keyword, question in questions.items()
        )
        for questions in (TRAINING_QUESTIONS, REPHRASED_QUESTIONS)
    ]
    print(f"\n{label}: {counts[0]} of {len(TRAINING_QUESTIONS)} training questions, {counts[1]} rephrased")
    return np.array(counts)


def evaluate_recall(label, source, **options):
    with ropewalk.load(source, **options) as model:
        return count_recalled_facts(label, lambda messages: model.chat(messages, max_tokens=20, temperature=0).text)


def test_smollm_recalls_facts_only_with_adapter(model_and_adapter_paths):
    base_path, adapter_path = model_and_adapter_paths
    assert (evaluate_recall("Base", base_path) == 0).all()
    assert (evaluate_recall("Adapter", base_path, lora=adapter_path) >= [13, 11]).all()


def test_fused_model_recalls_facts(model_and_adapter_paths, tmp_path):
    ropewalk.fuse(*model_and_adapter_paths, tmp_path / "fused.gguf")
    assert (evaluate_recall("Fused", tmp_path / "fused.gguf") >= [13, 11]).all()


def test_llama_cpp_recalls_facts_and_matches_logits(model_and_adapter_paths):
    from llama_cpp import Llama

    base_path, adapter_path = model_and_adapter_paths
    reference_model = Llama(
        str(base_path), lora_path=str(adapter_path), n_ctx=256, n_threads=2, logits_all=True, verbose=False
    )

    def generate_answer(messages):
        response = reference_model.create_chat_completion(messages, max_tokens=20, temperature=0)
        return response["choices"][0]["message"]["content"]

    counts = count_recalled_facts("llama.cpp", generate_answer)
    with ropewalk.load(base_path, lora=adapter_path, exact=True) as tuned, ropewalk.load(base_path) as base:
        turns = [turn for chat in CHATS[:4] for turn in chat]
        tokens = tuned.tokenize(
            "".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in turns)
        )
        expected_logits, base_logits = tuned.logits(tokens), base.logits(tokens)
    reference_model.reset()
    reference_model.eval(tokens)
    reference_kl = compute_mean_kl(expected_logits, reference_model.scores[: len(tokens)])
    base_kl = compute_mean_kl(expected_logits, base_logits)
    print(f"Mean KL from exact mode with the adapter: llama.cpp {reference_kl:.2g}, no adapter {base_kl:.2g}")
    assert (counts >= [13, 11]).all()
    assert reference_kl < min(0.01, base_kl / 100)


@pytest.mark.skipif("ROPEWALK_TEST_GEMMA" not in os.environ, reason="ROPEWALK_TEST_GEMMA is not set")
def test_gemma_validation_loss_decreases(tmp_path):
    result = ropewalk.train(
        os.environ["ROPEWALK_TEST_GEMMA"], data=FACTS_PATH, out=tmp_path / "a.gguf", steps=15, val_split=0.15
    )
    print("\nGemma, validation loss by step:", {step: round(loss, 3) for step, loss in result.validation.items()})
    assert result.validation[15] < result.validation[0] / 2
