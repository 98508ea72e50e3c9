"""`ropewalk.batch` against single calls of the model, and its files against independent readers."""

import csv
import datetime
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import tiny_bert, tiny_vision

import ropewalk
from ropewalk.jobs.executor import derive_row_seed, pop_load_options
from ropewalk.jobs.table_writer import write_table

ROWS = [{"id": index, "topic": f"rope {index}"} for index in range(150)]
OPTIONS = {"prompt_template": "About {topic}", "max_tokens": 6, "seed": 5}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text("utf-8").split("\n")[:-1]]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def ask_model(model, content, **options):
    return model.chat([{"role": "user", "content": content}], **options)


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def reference_path(model_path, data_path):
    return ropewalk.batch(model_path, data=data_path, out=data_path.with_name("reference.jsonl"), **OPTIONS).out


def test_batch_rows_match_single_calls_in_input_order(model_path, reference_path):
    with ropewalk.load(model_path) as model:
        replies = [
            ask_model(model, f"About {row['topic']}", max_tokens=6, seed=derive_row_seed(5, index))
            for index, row in enumerate(ROWS)
        ]
    expected = [
        [*row.items(), ("output", reply.text), ("finish_reason", reply.finish_reason), ("error", None)]
        for row, reply in zip(ROWS, replies, strict=True)
    ]
    assert [list(row.items()) for row in read_jsonl(reference_path)] == expected
    assert len({reply.text for reply in replies}) > 100


def test_batch_reads_training_layouts_and_openai_requests(model_path, tmp_path):
    question = {"role": "user", "content": "Hi"}
    rows = [
        {"prompt": "Hi"},
        {"instruction": "Hi", "output": "kept"},
        {"messages": [question, {"role": "assistant", "content": "the reference"}]},
        {"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "x", "messages": [question]}},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 2}},
        {"custom_id": "c", "url": "/v1/chat/completions", "body": {"messages": [question], "temperature": "hot"}},
    ]
    result = ropewalk.batch(model_path, data=rows, out=tmp_path / "a.jsonl", max_tokens=5, temperature=0)
    outputs = read_jsonl(result.out)
    with ropewalk.load(model_path) as model:
        reply = ask_model(model, "Hi", max_tokens=5, temperature=0).text
        continuation = model.generate("Hi", max_tokens=2, temperature=0).text
    assert [row["output"] for row in outputs] == [*[reply] * 4, continuation, None]
    assert outputs[1]["input_output"] == "kept"
    assert outputs[5]["error"].startswith("temperature")


def test_openai_rows_keep_job_logprobs_and_return_prompt_logprobs(model_path, tmp_path):
    rows = [
        {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Hi"}]}},
        {"url": "/v1/completions", "body": {"prompt": [5, 6, 7], "prompt_logprobs": 0}},
    ]
    result = ropewalk.batch(model_path, data=rows, out=tmp_path / "a.jsonl", max_tokens=2, logprobs=0, ignore_eos=True)
    outputs = read_jsonl(result.out)
    assert [len(row["logprobs"]) for row in outputs] == [2, 2]
    assert [entry and entry["token"] for entry in outputs[1]["prompt_logprobs"]] == [None, 6, 7]


def test_openai_embedding_row_can_request_truncation(tmp_path):
    source = tiny_bert.write_hf_model("bert/mean", tmp_path / "bert")
    rows = [
        {"url": "/v1/embeddings", "body": {"input": "cat " * 2000, "truncation": mode}} for mode in ("auto", "disabled")
    ]
    result = ropewalk.batch(source, data=rows, out=tmp_path / "a.jsonl")
    assert [row["error"] is None for row in read_jsonl(result.out)] == [True, False]


def test_adapter_path_is_expanded_before_it_reaches_workers():
    assert pop_load_options({"lora": "~/a.gguf", "mmproj": None}) == {"lora": Path.home() / "a.gguf", "mmproj": None}


def test_batch_cli_continues_after_bad_rows_and_reports_status(model_path, tmp_path):
    (tmp_path / "in.csv").write_text(f"prompt,n\nHi,1\n,2\n{'word ' * 2000},3\nBye,4\n")
    command = [sys.executable, "-m", "ropewalk", "batch", model_path, tmp_path / "in.csv", "--out", tmp_path / "a.csv"]
    process = subprocess.run([*command, "--regex", "=A[12]"], capture_output=True, text=True)
    assert process.returncode == 3, process.stderr
    assert "2 of them failed" in process.stderr and "line 3" in process.stderr
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["n"], row["output"][:3], bool(row["error"])) for row in rows] == [
        ("1", "'=A", False),
        ("2", "", True),
        ("3", "", True),
        ("4", "'=A", False),
    ]


KILLED_JOB = """
import json, os, sys, ropewalk
model, data, out, options, signal = sys.argv[1:]
stop_job = lambda result: result.completed_row_count == 40 and os.kill(os.getpid(), int(signal))
ropewalk.batch(model, data=data, out=out, on_progress=stop_job, **json.loads(options))
"""


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_batch_resumes_to_same_bytes(model_path, data_path, reference_path, tmp_path, stop_signal):
    out = tmp_path / "a.jsonl"
    arguments = [model_path, data_path, out, json.dumps(OPTIONS), str(int(stop_signal))]
    assert (
        subprocess.run([sys.executable, "-c", KILLED_JOB, *arguments], capture_output=True).returncode == -stop_signal
    )
    with (tmp_path / "a.jsonl.checkpoint").open("ab") as file:
        file.write(b'{"output": "torn')

    options = OPTIONS | {"data": data_path, "out": out, "resume": True}
    for change, message in [
        ({"resume": False}, "unfinished job"),
        ({"seed": 6}, "other values of: seed"),
        ({"top_k": 3}, "other values of: top_k"),
        ({"data": ROWS[::-1]}, "other values of: data"),
    ]:
        with pytest.raises(ropewalk.InputError, match=message):
            ropewalk.batch(model_path, **options | change)
    notes = []
    ropewalk.batch(model_path, **options, threads=1, on_note=notes.append)
    assert notes == ["Resuming from row 40 of 150."]
    assert out.read_bytes() == reference_path.read_bytes()
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": "a.txt"}, "must end in"),
        ({"out": "existing.csv"}, "it exists"),
        ({"prompt_template": "{absent}"}, "names the column 'absent'"),
        ({"prompt_template": None}, "no messages, prompt or text"),
        ({"temperature": -1}, "temperature"),
        ({"workers": 2}, "needs cluster"),
    ],
)
def test_batch_rejects_invalid_job_before_writing(model_path, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "existing.csv").write_text("mine")
    with pytest.raises(ropewalk.InputError, match=message):
        ropewalk.batch(model_path, **OPTIONS | {"data": ROWS, "out": "a.jsonl"} | change)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_batch_prompts_with_text_and_ignores_other_columns(model_path, tmp_path):
    rows = [{"user": "ann", "text": "A rope", "label": datetime.date(2026, 1, 2)}]
    result = ropewalk.batch(model_path, data=rows, out=tmp_path / "a.jsonl", max_tokens=6, temperature=0, logprobs=0)
    with ropewalk.load(model_path) as model:
        expected = ask_model(model, "A rope", max_tokens=6, temperature=0, logprobs=0)
    (row,) = read_jsonl(result.out)
    assert (row["error"], row["label"]) == (None, "2026-01-02")
    assert [entry["logprob"] for entry in row["logprobs"]] == [entry.logprob for entry in expected.logprobs]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["cut \ud83d"], ["cut \\ud83d"]),
        ([2**60 + 1] * 2048 + [0.5], [str(2**60 + 1)] * 2048 + ["0.5"]),
        ([1] * 2048 + [0.5], [1.0] * 2048 + [0.5]),
    ],
    ids=["lone surrogate", "integer beyond float64", "integer within float64"],
)
def test_parquet_stores_unrepresentable_values_as_text(tmp_path, values, expected):
    from pyarrow import parquet

    write_table(tmp_path / "a.parquet", ["value"], lambda: ({"value": value} for value in values))
    assert parquet.read_table(tmp_path / "a.parquet")["value"].to_pylist() == expected


def test_batch_embeds_into_parquet(tmp_path):
    from pyarrow import parquet

    source = tiny_bert.write_hf_model("bert/mean", tmp_path / "bert")
    texts = ["the cat", "play 12"]
    result = ropewalk.batch(source, data=[{"sentence": text} for text in texts], out=tmp_path / "a.parquet")
    with ropewalk.load(source) as model:
        np.testing.assert_array_equal(
            np.float32(parquet.read_table(result.out)["output"].to_pylist()), model.embed(texts)
        )


def test_batch_resolves_images_against_data_file(tmp_path):
    source = tiny_vision.write_hf_model("qwen2-vl", tmp_path / "model")
    tiny_vision.make_image(60, 40).save(tmp_path / "a.png")
    data = write_jsonl(tmp_path / "in.jsonl", [{"image": name, "prompt": "Who?"} for name in ("a.png", "absent.png")])
    result = ropewalk.batch(source, data=data, out=tmp_path / "a.jsonl", max_tokens=4, temperature=0)
    with ropewalk.load(source) as model:
        parts = [{"type": "image", "image": tmp_path / "a.png"}, {"type": "text", "text": "Who?"}]
        expected = ask_model(model, parts, max_tokens=4, temperature=0).text
    assert [row["output"] for row in read_jsonl(result.out)] == [expected, None]
    assert "absent.png" in result.first_error


def test_table_writer_keeps_numbers_and_mixed_columns(tmp_path):
    from pyarrow import parquet

    rows = [{"a": "-1.5", "b": 1, "c": None}] * 3000 + [{"a": " @SUM(A1)", "b": "x", "c": [1.5]}]
    for name in ("a.csv", "a.parquet"):
        write_table(tmp_path / name, ["a", "b", "c"], lambda: rows)
    assert (tmp_path / "a.csv").read_text("utf-8").splitlines()[-2:] == ["-1.5,1,", "' @SUM(A1),x,[1.5]"]
    assert parquet.read_table(tmp_path / "a.parquet").to_pylist()[-2:] == [rows[0] | {"b": "1"}, rows[-1]]
