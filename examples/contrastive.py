"""Teaches MiniLM a company's code names, so that a query with a code name retrieves the page about its subject."""

import random

import numpy as np

import ropewalk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CODE_NAMES = {
    "Heron": "payroll",
    "Basalt": "the customer database",
    "Juniper": "the mobile app",
    "Comet": "the email service",
    "Walnut": "the warehouse scanner",
    "Topaz": "video conferencing",
    "Otter": "the billing system",
    "Fjord": "the office printer",
}
TOPICS = {
    "Who looks after {}?": "The owner of {} is listed in the team directory.",
    "{} is down": "What to do in an outage of {}.",
    "I cannot sign in to {}": "Resetting your password for {}.",
    "What does {} cost us?": "The yearly budget of {}.",
    "How do I learn {}?": "A beginner's course on {}.",
    "Is {} backed up?": "The backup schedule of {}.",
    "When is the next version of {} due?": "The release calendar of {}.",
    "{} is slow today": "Diagnosing poor performance of {}.",
}


def measure_recall(pairs: list[dict[str, str]], documents: list[str], lora: str | None) -> float:
    """Return the fraction of the queries in `pairs` whose own document ranks first among `documents`."""
    with ropewalk.load(MODEL, lora=lora) as model:
        similarities = model.embed([pair["query"] for pair in pairs]) @ model.embed(documents).T
    return float(np.mean(similarities.argmax(axis=1) == [documents.index(pair["document"]) for pair in pairs]))


def main() -> None:
    pairs = [
        {"query": query.format(name), "document": document.format(subject)}
        for name, subject in CODE_NAMES.items()
        for query, document in TOPICS.items()
    ]
    random.Random(0).shuffle(pairs)
    held_out, training = pairs[:16], pairs[16:]
    ropewalk.train(MODEL, data=training, out="contrastive.gguf")
    documents = [pair["document"] for pair in pairs]
    before, after = (measure_recall(held_out, documents, lora) for lora in (None, "contrastive.gguf"))
    print(f"Held-out recall@1: {before:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
