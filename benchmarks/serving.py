"""Compares streaming throughput over HTTP with the Python API's, for one client and for eight.

python benchmarks/serving.py MODEL... [--turns N] [--tokens N]

The clients share the server's cores. `openai` is the official client; `plain` only parses each event's JSON.
"""

import argparse
import json
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

import openai
from tables import print_header, print_row

import ropewalk

_TOPICS = ("rivers", "bread", "trains", "chess", "bees", "glass", "comets", "maps")


@contextmanager
def start_server(*arguments: str) -> Iterator[tuple[str, int]]:
    """Run `ropewalk serve` on a free port, and yield its URL and process id."""
    command = [sys.executable, "-m", "ropewalk", "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as reader:
        try:
            for line in process.stderr:
                if match := re.search(r"Listening on (\S+)", line):
                    break
            else:
                sys.exit(line)
            reader.submit(all, process.stderr)  # drains the log, which would otherwise fill the pipe
            yield match[1], process.pid
        finally:
            process.terminate()


def _build_clients(
    model: ropewalk.Model, url: str, token_count: int
) -> dict[str, Callable[[list[dict[str, str]]], str]]:
    options = {"max_tokens": token_count, "seed": 1}
    openai_client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

    def stream_python_api(messages):
        return "".join(delta.text for delta in model.chat(messages, stream=True, ignore_eos=True, **options))

    def stream_plain_http(messages):
        body = {"model": "model", "messages": messages, "stream": True, "ignore_eos": True} | options
        with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
            events = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
            return "".join(event["choices"][0]["delta"].get("content", "") for event in events)

    def stream_openai_client(messages):
        chunks = openai_client.chat.completions.create(
            model="model", messages=messages, stream=True, extra_body={"ignore_eos": True}, **options
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    return {"Python API": stream_python_api, "HTTP, plain": stream_plain_http, "HTTP, openai": stream_openai_client}


def _time_concurrent_streams(
    client: Callable[[list[dict[str, str]]], str], stream_count: int
) -> tuple[float, list[str]]:
    """Return the seconds from the first request to the last token, and the generated texts."""
    conversations = [
        [{"role": "user", "content": f"Write a long essay about {topic}."}] for topic in _TOPICS[:stream_count]
    ]
    with ThreadPoolExecutor(stream_count) as executor:
        start_time = time.perf_counter()
        texts = list(executor.map(client, conversations))
        return time.perf_counter() - start_time, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument(
        "--turns", type=int, default=7, help="Rounds in which the clients alternate; medians are reported."
    )
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    print_header(["Model", "Streams"], [f"{name}, tokens/s" for name in ("Python API", "HTTP, plain", "HTTP, openai")])
    for source in arguments.models:
        with start_server(f"model={source}") as (url, _), ropewalk.load(source) as model:
            clients = _build_clients(model, url, arguments.tokens).values()
            for stream_count in (1, 8):
                warm_up, *rounds = [
                    [_time_concurrent_streams(client, stream_count) for client in clients]
                    for _ in range(1 + arguments.turns)
                ]
                assert all(texts == warm_up[0][1] for results in rounds for _, texts in results), (
                    "the clients' outputs differ"
                )
                seconds = list(zip(*([elapsed for elapsed, _ in results] for results in rounds), strict=True))
                rates = [f"{stream_count * arguments.tokens / median(samples):.1f}" for samples in seconds]
                relative_speeds = [
                    median(
                        python_seconds / client_seconds
                        for python_seconds, client_seconds in zip(seconds[0], samples, strict=True)
                    )
                    for samples in seconds
                ]
                cells = [
                    f"{rate} ({relative_speed:.1%})"
                    for rate, relative_speed in zip(rates, relative_speeds, strict=True)
                ]
                print_row(model.info.name, str(stream_count), rates[0], *cells[1:])


if __name__ == "__main__":
    main()
