"""Dataset summaries, validation data, early stopping, the best step and the metrics log."""

import json
import signal
import struct
from xml.etree import ElementTree

import pytest
from support import finetuning, tiny_models
from tensorboardX.proto.event_pb2 import Event

import ropewalk
from ropewalk.finetune.data import store

RECORDS = finetuning.make_addition_records(4)
# The same prompts with other replies, so the validation loss falls while the format is learned, and then rises.
CONFLICTING_RECORDS = [record | {"completion": "That is ZQXJ."} for record in RECORDS]
OVERFITTING_OPTIONS = {"val_data": CONFLICTING_RECORDS, "steps": 60, "val_every": 2, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return tiny_models.write_gguf("llama", tmp_path_factory.mktemp("workflow") / "tiny.gguf")


@pytest.fixture
def notes():
    return []


@pytest.fixture
def train_adapter(model_path, tmp_path, notes):
    defaults = {"data": RECORDS, "out": tmp_path / "a.gguf", "chat_template": finetuning.TEMPLATE, "exact": True}
    return lambda **options: ropewalk.train(model_path, **defaults | {"on_note": notes.append, "steps": 1} | options)


def read_events(path):
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def test_summary_has_counts_and_marked_example(train_adapter, notes):
    train_adapter(data=[{"prompt": "Q\x1b", "completion": "XZ"}] * 2 + [{"prompt": "Q", "completion": ""}])
    assert notes == [
        "Skipped records with an empty reply: 1 record, at data[2].",
        "data: 3 records, 2 examples, 1 skipped records, 6 target tokens.",
        "An example, with the learned tokens in [[ ]]:\n"
        r"<|im_start|>user\nQ\x1b<|endoftext|><|im_start|>assistant\n[[XZ<|endoftext|>]]",
    ]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"data": RECORDS * 4 + [{"prompt": "Q", "completion": ""}] * 2}, r"2 of the 18 .* empty reply.*data\[16\]"),
        ({"max_length": 4}, r"nothing to train on.*Raise max_length \(--max-length\)"),
        ({"data": []}, "nothing to train on"),
        ({"early_stopping": 1}, "early_stopping needs validation data"),
        ({"val_data": RECORDS, "val_split": 0.5}, "cannot be combined"),
        ({"val_data": [{"x": 1}]}, r"val_data\[0\]"),
        ({"beta": 0.1}, "beta is an option of objective dpo"),
    ],
)
def test_train_rejects_unusable_data_or_options(options, pattern, train_adapter):
    with pytest.raises(ropewalk.InputError, match=pattern):
        train_adapter(**options)


def test_samples_on_disk_train_like_samples_in_memory(train_adapter, monkeypatch):
    expected = train_adapter(steps=2).out.read_bytes()
    monkeypatch.setattr(store, "_MAX_MEMORY_BYTES", 1)
    assert train_adapter(steps=2).out.read_bytes() == expected


def test_early_stopping_writes_best_step_and_resumes(train_adapter, tmp_path, model_path):
    options = OVERFITTING_OPTIONS | {"early_stopping": 2}
    result = train_adapter(**options, log_dir=tmp_path / "first")
    best_loss = min(result.validation.values())
    assert result.validation[result.best_step] == best_loss
    assert len(result.losses) == result.best_step + 4 < result.steps
    continued = train_adapter(lora=result.out, out=tmp_path / "b.gguf", val_data=CONFLICTING_RECORDS)
    assert continued.validation[0] == pytest.approx(best_loss, rel=1e-5)

    def interrupt_after_best(progress):
        if len(progress.losses) == result.best_step + 1:
            signal.raise_signal(signal.SIGINT)

    options |= {"out": tmp_path / "resumed.gguf", "log_dir": tmp_path / "second"}
    with pytest.raises(KeyboardInterrupt):
        train_adapter(**options, on_step=interrupt_after_best)
    assert train_adapter(**options, resume=True).out.read_bytes() == result.out.read_bytes()
    assert (tmp_path / "second/metrics.jsonl").read_text() == (tmp_path / "first/metrics.jsonl").read_text()


def test_log_directory_has_metrics_events_and_plot(train_adapter, tmp_path):
    result = train_adapter(steps=3, val_split=0.25, val_every=2, log_dir=tmp_path / "log")
    assert result.best_step is None
    rows = [json.loads(line) for line in (tmp_path / "log/metrics.jsonl").read_text().splitlines()]
    assert [row["loss"] for row in rows if row["split"] == "train"] == result.losses
    assert {row["step"]: row["loss"] for row in rows if row["split"] == "validation"} == result.validation
    (events_path,) = (tmp_path / "log").glob("*tfevents*")
    events = [(event.step, value) for event in read_events(events_path) for value in event.summary.value]
    logged_losses = {step: value.simple_value for step, value in events if value.tag == "train/loss"}
    assert logged_losses == pytest.approx(dict(enumerate(result.losses, 1)))
    lines = ElementTree.parse(tmp_path / "log/loss.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [3, 3]
    with pytest.raises(ropewalk.InputError, match="--overwrite"):
        train_adapter(log_dir=tmp_path / "log")
