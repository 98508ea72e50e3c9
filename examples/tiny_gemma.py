"""Trains a tiny Gemma 3 from scratch until it memorizes a short text, and writes it as GGUF for `ropewalk run`.

Tokens are bytes.
"""

import argparse
import shlex

import gguf
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ropewalk import models, optim

TEXT = (
    "A ropewalk is a long, narrow shed where rope is made. The spinner wraps a bundle of hemp around the waist, hooks "
    "a few fibres to a turning wheel, and walks backwards, feeding them out as yarn. Yarns are twisted into strands, "
    "and strands are laid the other way into rope, so that each twist holds the last one shut. No rope can be longer "
    "than the walk that made it, which is why the sheds by the harbour run on for a quarter of a mile. "
)
PROMPT = "A ropewalk is"
CONTEXT = 64
BATCH_SIZE = 8
METADATA = {
    "general.architecture": "gemma3",
    "gemma3.block_count": 2,
    "gemma3.context_length": CONTEXT,
    "gemma3.embedding_length": 64,
    "gemma3.feed_forward_length": 192,
    "gemma3.attention.head_count": 2,
    "gemma3.attention.head_count_kv": 1,
    "gemma3.attention.key_length": 32,
    "gemma3.attention.value_length": 32,
    "gemma3.attention.sliding_window": 16,
    "gemma3.attention.sliding_window_pattern": 2,  # a local layer, then a global one
}


def train_model(epochs: int) -> models.LanguageModel:
    windows = sliding_window_view(np.frombuffer(TEXT.encode(), np.uint8), CONTEXT + 1)
    model = models.LanguageModel(METADATA, vocabulary=256)
    optimizer = optim.AdamW(lr=optim.warmup(20, optim.cosine(5e-3, epochs * len(windows) // BATCH_SIZE)), clip_norm=1)
    dataset = optim.Dataset(windows[:, :-1], windows[:, 1:])  # each byte's label is the next one
    history = optim.fit(model, dataset, "cross_entropy", optimizer, epochs=epochs, batch_size=BATCH_SIZE)
    print(f"Last epoch: {history[-1].training}")
    return model


def generate_text(model: models.LanguageModel, prompt: str) -> str:
    """Return the greedy continuation of `prompt`, up to the context length."""
    tokens = np.zeros((1, CONTEXT), np.uint8)
    start = len(prompt.encode())
    tokens[0, :start] = list(prompt.encode())
    for index in range(start, CONTEXT):  # attention is causal, so one input shape serves every length
        tokens[0, index] = model(tokens).numpy()[0, index - 1].argmax()
    return tokens[0, start:].tobytes().decode(errors="replace")


def write_gguf(model: models.LanguageModel, path: str) -> None:
    writer = gguf.GGUFWriter(path, METADATA["general.architecture"])
    for key, value in METADATA.items():
        if isinstance(value, int):
            writer.add_uint32(key, value)

    # SentencePiece's byte tokens. It replaces a space with ▁ before the lookup, so that byte is a normal token.
    tokens = ["▁" if byte == ord(" ") else f"<0x{byte:02X}>" for byte in range(256)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL if token == "▁" else gguf.TokenType.BYTE for token in tokens])
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)

    for name, weight in model.weights.items():
        writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", default="tiny-gemma.gguf")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    model = train_model(args.epochs)
    write_gguf(model, args.out)
    print(f"It says: {PROMPT}{generate_text(model, PROMPT)}")
    print(f"Try: {shlex.join(['ropewalk', 'run', args.out, '--raw', PROMPT, '--temperature', '0'])}")


if __name__ == "__main__":
    main()
