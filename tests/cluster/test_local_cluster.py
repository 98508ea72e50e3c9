"""Each command on a private Ray cluster gives the bytes of one process, also when a worker is killed."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import httpx
import psutil
import pytest
from support import finetuning, tiny_models

import ropewalk

pytestmark = pytest.mark.cluster

CLUSTER = {"cluster": "local", "workers": 2}
ROWS = finetuning.make_addition_records(300)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "tiny.gguf"
    return tiny_models.write_gguf("llama", path, "Q8_0", {"tokenizer.chat_template": finetuning.TEMPLATE})


def find_workers(process, title):
    children = process.children(recursive=True)
    return [child for child in children if child.status() != "zombie" and title in " ".join(child.cmdline())]


def kill_worker():
    find_workers(psutil.Process(), "ray::_WorkerActor")[0].kill()


def test_batch_matches_one_process_after_worker_is_killed(model_path, tmp_path):
    options = {"data": ROWS, "max_tokens": 8}
    expected = ropewalk.batch(model_path, out=tmp_path / "a.jsonl", **options).out.read_bytes()
    listening_addresses = set()

    def inspect_cluster(result):
        if result.completed_row_count == 40:
            for child in psutil.Process().children(recursive=True):
                connections = child.net_connections() if child.status() != "zombie" else []
                listening_addresses.update(entry.laddr.ip for entry in connections if entry.status == "LISTEN")
            kill_worker()

    result = ropewalk.batch(model_path, out=tmp_path / "b.jsonl", on_progress=inspect_cluster, **options, **CLUSTER)
    assert result.out.read_bytes() == expected
    assert listening_addresses and all(ip_address(address).is_loopback for address in listening_addresses)


def test_evaluate_matches_one_process(model_path):
    assert ropewalk.evaluate(model_path, data=ROWS[:70], **CLUSTER) == ropewalk.evaluate(model_path, data=ROWS[:70])


def test_train_matches_one_process_after_worker_is_killed(model_path, tmp_path):
    options = {"data": ROWS, "steps": 4, "batch_size": 48}  # several packs in a step
    expected = ropewalk.train(model_path, out=tmp_path / "a.gguf", **options).out.read_bytes()
    on_step = lambda result: len(result.losses) == 2 and kill_worker()  # noqa: E731
    assert (
        ropewalk.train(model_path, out=tmp_path / "b.gguf", on_step=on_step, **options, **CLUSTER).out.read_bytes()
        == expected
    )


def test_worker_load_error_reaches_caller(model_path, tmp_path):
    with pytest.raises(ropewalk.InputError, match="Q9"):
        ropewalk.batch(model_path, data=ROWS, out=tmp_path / "a.jsonl", quant="Q9", cluster="local")


def test_replicas_keep_guards_affinity_and_requests(model_path):
    command = [sys.executable, "-m", "ropewalk", "serve", model_path, "--port", "0", "--api-key", "k"]
    with subprocess.Popen(
        [*command, "--cluster", "local", "--workers", "2"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(url for line in server.stderr for url in re.findall(r"Listening on (\S+)", line))
            with httpx.Client(base_url=url, headers={"Authorization": "Bearer k"}, timeout=120) as client:
                check_replicas(client, model_path, psutil.Process(server.pid))
        finally:
            server.terminate()
        assert "POST /v1/chat/completions 200" in server.stderr.read()
    assert server.returncode == 0


def check_replicas(client, model_path, server_process):
    def send_chat(text, **fields):
        body = {"model": "tiny", "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 8}
        return client.post("/v1/chat/completions", json=body | fields)

    assert client.get("/v1/models", headers={"Authorization": "Bearer x"}).status_code == 401
    assert client.get("/v1/models", headers={"Origin": "https://a.invalid"}).status_code == 403
    assert send_chat("Hi", model="absent").status_code == 404
    texts = [f"Question {index}" for index in range(8)]
    with ropewalk.load(model_path) as model:
        expected = [model.chat([{"role": "user", "content": text}], temperature=0, max_tokens=8).text for text in texts]
    for text, reply in zip(texts, expected, strict=True):
        events = [json.loads(event) for event in re.findall(r"^data: (\{.*)", send_chat(text, stream=True).text, re.M)]
        assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == reply
        usage = send_chat(text).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
        body = {"model": "tiny", "input": text, "max_output_tokens": 16}
        response_id = client.post("/v1/responses", json=body).json()["id"]
        assert client.post(
            "/v1/responses", json=body | {"input": "More", "previous_response_id": response_id}
        ).is_success

    replica = find_workers(server_process, ":_Replica")[0]
    replica.suspend()  # so that requests are in flight when it dies
    with ThreadPoolExecutor(len(texts)) as threads:
        responses = threads.map(send_chat, texts)
        time.sleep(1)
        replica.kill()
        assert [response.json()["choices"][0]["message"]["content"] for response in responses] == expected
