"""Texts on which to compare tokenizers."""

import random

EDGE_CASE_TEXTS = [
    *("", " ", "Hello, world!", " leading and trailing ", "▁literal ▁▁ marks▁", "a\0b\0", "\ufffd\ufeff\xa0\u2028"),
    *(" " * 33, "\n" * 65, "\t \t\t\r\n \n", "<table><tr><td>1</td></tr></table>", "</s><s><b", "<0x41>", "<unk>"),
    *("👩‍👩‍👧 🇫🇷 🦙", "naïve cafe\u0301", "日本語のテキスト", "مرحبا بالعالم", "नमस्ते दुनिया", "\U0010ffff", "ﬁ①²"),
    *("3.14159 1234567890", "I'll DON'T it's", "def f(x):\n    return x  # ok\n", "a" * 999, "internationalization"),
    *("<start_of_turn>user\nhi<end_of_turn>\n", "<unused12><unused1", "[multimodal]", "<|im_start|>x<|im_end|>"),
]


def generate_test_texts(tokenizer):
    """Return the edge cases, and random concatenations of edge cases, vocabulary tokens and code points."""
    rng = random.Random(0)
    fragments = [
        lambda: rng.choice(EDGE_CASE_TEXTS)[: rng.randrange(40)],
        lambda: tokenizer.get_token_bytes(rng.randrange(len(tokenizer))).decode(errors="ignore"),
        lambda: chr(rng.randrange(rng.choice([0x80, 0x800, 0xD800]))),
    ]
    return EDGE_CASE_TEXTS + ["".join(rng.choice(fragments)() for _ in range(rng.randrange(30))) for _ in range(2000)]
