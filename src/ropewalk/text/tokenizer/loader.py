"""Selects the tokenizer reader for a checkpoint."""

from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.text.tokenizer.gguf import load_gguf_tokenizer, read_end_ids
from ropewalk.text.tokenizer.hf import load_hf_tokenizer
from ropewalk.text.tokenizer.tokenizer import Tokenizer


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """Load the tokenizer from `checkpoint`'s GGUF metadata, or from the files in its Hugging Face directory.

    Raises ModelFileError if the tokenizer is missing, malformed or unsupported.
    """
    end_ids = read_end_ids(checkpoint)
    load = load_hf_tokenizer if checkpoint.path.is_dir() else load_gguf_tokenizer
    tokenizer = load(checkpoint, end_ids)
    embedding = checkpoint.tensors.get("token_embd.weight")
    vocab_size = max(len(tokenizer), embedding.shape[0] if embedding else 0)
    if invalid_ids := [token_id for token_id in end_ids if not 0 <= token_id < vocab_size]:
        raise checkpoint.build_error(
            f"one of its end tokens has the id {invalid_ids[0]}, but there are {vocab_size} tokens"
        )
    return tokenizer
