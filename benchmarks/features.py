"""Times each feature through Python, HTTP and the command line, at a typical size and at ten times that.

Texts are slices of Python's manual, at a new offset for each call, so the prefix cache helps only a chat's next
turn. Python and HTTP have the model loaded; the command line's time is that of the entire process.
"""

import argparse
import base64
import io
import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from PIL import Image
from serving import start_server
from tables import print_header, print_row

import ropewalk

_WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
_RNG = random.Random(0)
_MODELS = {  # (source, load options)
    "text": ("HuggingFaceTB/SmolLM2-135M-Instruct", {"quant": "Q8_0"}),
    "vision": ("HuggingFaceTB/SmolVLM-256M-Instruct", {"quant": "Q8_0", "image_max_tokens": 320}),
    "embedding": ("sentence-transformers/all-MiniLM-L6-v2", {}),
}


def sample_words(count: int) -> str:
    start = _RNG.randrange(len(_WORDS) - count)
    return " ".join(_WORDS[start : start + count])


def make_chat_turns(count: int) -> list[dict[str, str]]:
    return [{"role": role, "content": sample_words(9)} for _ in range(count) for role in ("user", "assistant")]


def make_photograph() -> bytes:
    file = io.BytesIO()
    Image.frombytes("RGB", (40, 30), _RNG.randbytes(3600)).resize((4000, 3000)).save(file, "JPEG")
    return file.getvalue()


def build_user_message(text: str, images: list[bytes]) -> dict[str, Any]:
    urls = [f"data:image/jpeg;base64,{base64.b64encode(image).decode()}" for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def make_schema(key_count: int) -> dict[str, Any]:
    value_schemas = [{"type": "string", "maxLength": 20}, {"type": "integer"}, {"enum": sample_words(5).split()}]
    properties = {f"{sample_words(1)}_{index}": value_schemas[index % 3] for index in range(key_count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def make_tools(count: int) -> list[dict[str, Any]]:
    functions = [
        {"name": f"tool_{index}", "description": sample_words(8), "parameters": make_schema(3)}
        for index in range(count)
    ]
    return [{"type": "function", "function": function} for function in functions]


@dataclass
class ChatRequest:
    prompt: str = field(default_factory=lambda: sample_words(20))
    options: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)  # sent once before timing, to fill the prefix cache
    images: list[bytes] = field(default_factory=list)

    def to_arguments(self) -> dict[str, Any]:
        return {
            "messages": [*self.history, build_user_message(self.prompt, self.images)],
            "max_tokens": 50,
            "seed": 1,
        } | self.options


@dataclass
class EmbeddingJob:
    texts: list[str]


@dataclass
class TrainingJob:
    chats: list[dict[str, Any]]


Job = list[ChatRequest] | EmbeddingJob | TrainingJob
CASES: dict[str, tuple[str, int, Callable[[int], Job]]] = {  # (model type, typical size, job builder)
    "Prompt, words": ("text", 600, lambda size: [ChatRequest(sample_words(size), {"max_tokens": 1})]),
    "Reply, tokens": ("text", 150, lambda size: [ChatRequest(options={"max_tokens": size, "ignore_eos": True})]),
    "Streams of 50 tokens": ("text", 6, lambda size: [ChatRequest(options={"ignore_eos": True}) for _ in range(size)]),
    "Next turn of a chat, turns before": (
        "text",
        20,
        lambda size: [ChatRequest(options={"max_tokens": 1}, history=make_chat_turns(size))],
    ),
    "Stop strings, 50 tokens": (
        "text",
        6,
        lambda size: [ChatRequest(options={"stop": [sample_words(4) + "#" for _ in range(size)], "ignore_eos": True})],
    ),
    "Logprobs, 50 tokens": ("text", 2, lambda size: [ChatRequest(options={"logprobs": size, "ignore_eos": True})]),
    "Schema keys, 50 tokens": ("text", 20, lambda size: [ChatRequest(options={"json_schema": make_schema(size)})]),
    "Tools, 10 tokens": (
        "text",
        4,
        lambda size: [ChatRequest(options={"tools": make_tools(size), "tool_choice": "required", "max_tokens": 10})],
    ),
    "Photographs of 12 megapixels": (
        "vision",
        1,
        lambda size: [ChatRequest(options={"max_tokens": 1}, images=[make_photograph() for _ in range(size)])],
    ),
    "Next turn of a chat, photographs before": (
        "vision",
        1,
        lambda size: [
            ChatRequest(
                options={"max_tokens": 1},
                history=[
                    build_user_message(sample_words(9), [make_photograph() for _ in range(size)]),
                    *make_chat_turns(1)[1:],
                ],
            )
        ],
    ),
    "Texts to embed": (
        "embedding",
        100,
        lambda size: EmbeddingJob([sample_words(_RNG.randrange(5, 90)) for _ in range(size)]),
    ),
    "Training chats, read and one step": (
        "text",
        1000,
        lambda size: TrainingJob([{"messages": make_chat_turns(3)} for _ in range(size)]),
    ),
}


class InterfaceRunner:
    """Each public method returns a function that runs `job`, or None if its interface lacks the feature."""

    def __init__(self, model_type: str, stack: ExitStack) -> None:
        self._source, self._load_options = _MODELS[model_type]
        self._flags = [f"--{name.replace('_', '-')}={value}" for name, value in self._load_options.items()]
        self._model = stack.enter_context(ropewalk.load(self._source, **self._load_options))
        self._url, _ = stack.enter_context(start_server(f"model={self._source}", *self._flags))
        self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def build_python_call(self, job: Job) -> Callable[[], object] | None:
        if isinstance(job, EmbeddingJob):
            return lambda: self._model.embed(job.texts)
        if isinstance(job, TrainingJob):
            output_path = self._directory / "adapter.gguf"
            return lambda: ropewalk.train(
                self._source, data=job.chats, out=output_path, steps=1, val_split=0, **self._load_options
            )
        return _build_concurrent_call(lambda request: list(self._model.chat(stream=True, **request)), job)

    def build_http_call(self, job: Job) -> Callable[[], object] | None:
        if isinstance(job, EmbeddingJob):
            return lambda: self._post_json("embeddings", {"input": job.texts})
        return None if isinstance(job, TrainingJob) else _build_concurrent_call(self._stream_chat, job)

    def build_cli_call(self, job: Job) -> Callable[[], object] | None:
        if isinstance(job, EmbeddingJob):
            return None
        if isinstance(job, TrainingJob):
            data = self._write_file("data.jsonl", "\n".join(map(json.dumps, job.chats)).encode())
            subcommand = "train"
            arguments = ["--data", data, "--out", f"{data}.gguf", "--steps=1", "--val-split=0"]
        elif len(job) > 1 or job[0].history or {"tools", "logprobs"} & job[0].options.keys():
            return None
        else:
            subcommand = "run"
            arguments = list(self._build_run_arguments(job[0]))
        command = [sys.executable, "-m", "ropewalk", subcommand, self._source, *self._flags, *arguments]
        return lambda: subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    def _build_run_arguments(self, chat: ChatRequest) -> Iterator[str]:
        request = chat.to_arguments()
        yield from (chat.prompt, f"--max-tokens={request['max_tokens']}", "--seed=1")
        yield from (f"--stop={text}" for text in request.get("stop", []))
        yield from (f"--image={self._write_file(f'{index}.jpg', image)}" for index, image in enumerate(chat.images))
        if "json_schema" in request:
            yield f"--json-schema={json.dumps(request['json_schema'])}"
        if "ignore_eos" in request:
            yield "--ignore-eos"

    def _stream_chat(self, request: dict[str, Any]) -> None:
        if "json_schema" in request:
            json_schema = {"name": "reply", "schema": request.pop("json_schema")}
            request["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if "logprobs" in request:
            request |= {"logprobs": True, "top_logprobs": request["logprobs"]}
        assert self._post_json("chat/completions", request | {"stream": True}).rstrip().endswith(b"[DONE]")

    def _post_json(self, route: str, body: dict[str, Any]) -> bytes:
        with urllib.request.urlopen(
            f"{self._url}/v1/{route}", json.dumps(body | {"model": "model"}).encode()
        ) as response:
            return response.read()

    def _write_file(self, name: str, data: bytes) -> str:
        (self._directory / name).write_bytes(data)
        return str(self._directory / name)


def _build_concurrent_call(send: Callable[[dict[str, Any]], object], chats: list[ChatRequest]) -> Callable[[], object]:
    for chat in chats:
        if chat.history:
            send(ChatRequest(options={"max_tokens": 1}, history=chat.history).to_arguments())
    requests = [chat.to_arguments() for chat in chats]

    def run_job() -> object:
        with ThreadPoolExecutor(len(requests)) as executor:
            return list(executor.map(send, requests))

    return run_job


def _measure_seconds(run_job: Callable[[], object] | None) -> float:
    if run_job is None:
        return 0
    start_time = time.perf_counter()
    run_job()
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="run the cases whose name contains one of these texts")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    print_header(["Feature"], ["Sizes", "Python, s", "HTTP, s", "Command line, s"])
    with ExitStack() as stack:
        runners: dict[str, InterfaceRunner] = {}
        for name, (model_type, typical_size, build_job) in CASES.items():
            if not any(text in name for text in arguments.only):
                continue
            runner = runners[model_type] = runners.get(model_type) or InterfaceRunner(model_type, stack)
            cells = []
            for build_call in (runner.build_python_call, runner.build_http_call, runner.build_cli_call):
                _measure_seconds(build_call(build_job(typical_size)))  # compiles the kernels
                seconds = [
                    median(_measure_seconds(build_call(build_job(n))) for _ in range(arguments.turns))
                    for n in (typical_size, 10 * typical_size)
                ]
                cells.append("{:.3f} → {:.3f}".format(*seconds) if seconds[0] else "")
            print_row(name, f"{typical_size:,} → {10 * typical_size:,}", *cells)


if __name__ == "__main__":
    main()
