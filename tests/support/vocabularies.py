"""Small vocabularies, as GGUF metadata."""

from pathlib import Path

import numpy as np
import sentencepiece
from tokenizers.pre_tokenizers import ByteLevel

from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.models import ARCHITECTURES
from ropewalk.text import load_tokenizer

SPM_CONTROL = ["<s>", "<eos>", "<start_of_turn>", "<end_of_turn>"]
SPM_USER_DEFINED = ["\n", "\n\n", "  ", "</s>", "<think>", "<|user|>", "[TURN]"]
SPM_NORMAL = ["ab", "▁a", "ba", "aa", "abc", "▁ab", "bc", "aaaa", "éé", "aaaaaaaa", "aaaaaaaab", *"▁abcé"]  # by score
SPM_TOKENS = ["<unk>", *SPM_CONTROL, *SPM_USER_DEFINED, *SPM_NORMAL, *(f"<0x{byte:02X}>" for byte in range(256))]
SPM_TOKEN_TYPES = [2] + [3] * len(SPM_CONTROL) + [4] * len(SPM_USER_DEFINED) + [1] * len(SPM_NORMAL) + [6] * 256

MERGES = ["a b", "Ġ a", "ab c", "1 2", "12 3", "123 4", "Ġ Ġ", "Ã ©", "' s", "a B", "b 's"]
BPE_NORMAL = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES), "cab"]


def make_checkpoint(metadata, path=Path("tiny.gguf"), architecture="llama"):
    entries = {f"tokenizer.ggml.{key}": value for key, value in metadata.items() if value is not None}
    return Checkpoint(
        "tiny", path, entries | {"general.architecture": architecture}, {}, spec=ARCHITECTURES[architecture]
    )


def make_sentencepiece_tokenizer(architecture="llama", **overrides):
    metadata = {
        "model": "llama",
        "tokens": SPM_TOKENS,
        "token_type": np.array(SPM_TOKEN_TYPES),
        "scores": -np.arange(len(SPM_TOKENS), dtype=np.float32),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return load_tokenizer(make_checkpoint(metadata | overrides, architecture=architecture))


def make_bpe_tokenizer(control=("<|begin|>", "<|im_start|>", "<|im_end|>"), **overrides):
    metadata = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*control, *BPE_NORMAL],
        "token_type": np.array([3] * len(control) + [1] * len(BPE_NORMAL)),
        "merges": MERGES,
        "bos_token_id": 0,
        "eos_token_id": len(control) - 1,
    }
    return load_tokenizer(make_checkpoint(metadata | overrides))


def get_token_texts(tokenizer, ids):
    return [tokenizer.vocabulary.tokens[token_id] for token_id in ids]


def write_sentencepiece(directory):
    """Train a tokenizer.model in `directory`, and return the library's processor for it."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the rope walks and the ropes walked a cab"]),
        model_prefix=str(directory / "tokenizer"),
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(str(directory / "tokenizer.model"))
