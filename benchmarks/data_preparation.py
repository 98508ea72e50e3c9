"""Measures the rate and the peak memory of reading and tokenizing training data: chats, a text file and a huge chat."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from tables import print_header, print_row

from ropewalk.engine.load_config import LoadConfig
from ropewalk.finetune.data.dataset import DatasetLoader
from ropewalk.tasks.bench import get_peak_memory

_TEXTS = Path(__file__).parent / "texts"
_WORDS = " ".join((_TEXTS / name).read_text("utf-8") for name in ("prose.txt", "science.txt")).split()


def write_files(directory: Path, chat_count: int, text_megabytes: int) -> list[Path]:
    generator = random.Random(0)

    def make_text(word_count: int) -> str:
        return " ".join([*generator.choices(_WORDS, k=word_count), f"id{generator.getrandbits(30)}"])  # one new word

    def make_line(reply_word_count: int) -> str:
        contents = {"user": make_text(30), "assistant": make_text(reply_word_count)}
        return json.dumps({"messages": [{"role": role, "content": text} for role, text in contents.items()]}) + "\n"

    lines = {
        "chats.jsonl": (make_line(50) for _ in range(chat_count)),
        "document.txt": (make_text(180) + "\n" for _ in range(1000 * text_megabytes)),
        "huge-chat.jsonl": (make_line(word_count) for word_count in (50, 900_000)),
    }
    for name, file_lines in lines.items():
        with (directory / name).open("w", encoding="utf-8") as file:
            file.writelines(file_lines)
    return [directory / name for name in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=200_000)
    parser.add_argument("--text-megabytes", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        loader = DatasetLoader(LoadConfig(source=args.model).create_loader(), directory=Path(directory))
        loader.load_samples([{"prompt": "Q", "completion": "A"}] * 2, lambda _: None)  # indexes the vocabulary
        print_header(["File"], ["MB", "CPU seconds", "Examples/s", "Peak MiB so far"])
        for path in write_files(Path(directory), args.chats, args.text_megabytes):
            start_time = time.process_time()
            example_count = len(loader.load_samples(path, lambda _: None))
            seconds = time.process_time() - start_time
            values = path.stat().st_size / 1e6, seconds, example_count / seconds, get_peak_memory() / 2**20
            print_row(path.name, *(f"{value:,.1f}" for value in values))


if __name__ == "__main__":
    main()
