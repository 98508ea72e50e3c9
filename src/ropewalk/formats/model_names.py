"""Compares the name that a PEFT adapter records for its base with the names of a model."""

import re
from collections.abc import Sequence

from ropewalk.formats.gguf_filenames import remove_file_tags

# Words for the publisher or the storage format, which say nothing about the weights.
_NEUTRAL_WORDS = {"meta", "google", "unsloth", "hf", "gguf", "bnb", "4bit", "8bit", "awq", "gptq", "mlx", "base", "pt"}
_VARIANT_WORDS = {"it": "instruct", "chat": "instruct"}
_DISTINGUISHING_WORDS = {"instruct", "coder", "math", "thinking"}


def compare_model_names(expected_name: str, names: Sequence[str]) -> bool | None:
    """Return True if one of `names` is `expected_name`, False if one is another variant of it, and otherwise None.

    A variant differs only in words such as "Instruct", or only in its version. Any other name may be a renamed file.
    """
    expected = _split_words(expected_name)
    if expected and any("".join(_split_words(name)) == "".join(expected) for name in names):
        return True
    # An Ollama tag such as "llama3.1:8b" omits the variant.
    complete_names = [_split_words(name) for name in names if ":" not in name]
    return False if any(_is_other_variant(expected, words) for words in complete_names) else None


def _is_other_variant(first: list[str], second: list[str]) -> bool:
    stems = [
        re.sub(r"[\d.]", "", "".join(word for word in words if word not in _DISTINGUISHING_WORDS))
        for words in (first, second)
    ]
    # Published names state the size. Without it, a name such as "model" or "llama" identifies nothing.
    have_sizes = all(any(re.fullmatch(r"[\d.]+[bm]", word) for word in words) for words in (first, second))
    return have_sizes and stems[0] == stems[1]


def _split_words(name: str) -> list[str]:
    words = re.findall(r"[a-z\d.]+", remove_file_tags(re.split(r"[/\\]", name.rstrip("/\\"))[-1]).lower())
    return [_VARIANT_WORDS.get(word, word) for word in words if word.strip(".") and word not in _NEUTRAL_WORDS]
