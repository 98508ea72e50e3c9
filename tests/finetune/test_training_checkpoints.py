"""Interrupted and failed runs keep their last valid checkpoint and resume to the same adapter bytes."""

import errno
import json
import os
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
from support import finetuning, tiny_models

import ropewalk
from ropewalk.finetune.lora import LoRAModel
from ropewalk.finetune.objectives.interface import Objective

OPTIONS = {
    "data": finetuning.make_addition_records(12),
    "chat_template": finetuning.TEMPLATE,
    "steps": 10,
    "batch_size": 4,
    "val_split": 0.2,
}
SELF_SIGNALING_SCRIPT = """
import json, os, sys, ropewalk
model, out, options, signal_number = sys.argv[1:]
send_signal = lambda result: len(result.losses) == 5 and os.kill(os.getpid(), int(signal_number))
ropewalk.train(model, out=out, save_every=2, on_step=send_signal, **json.loads(options))
"""


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return tiny_models.write_gguf("llama", tmp_path_factory.mktemp("runs") / "tiny.gguf", "Q8_0")


@pytest.fixture(scope="module")
def uninterrupted_result(model_path):
    return ropewalk.train(model_path, out=model_path.with_name("uninterrupted.gguf"), **OPTIONS)


class TrainingHarness:
    def __init__(self, model_path, output_directory):
        self.model_path = model_path
        self.adapter_path = output_directory / "a.gguf"
        self.checkpoint_path = output_directory / "a.gguf.checkpoint"
        self.notes = []

    def run_training(self, **options):
        defaults = OPTIONS | {"out": self.adapter_path, "on_note": self.notes.append}
        return ropewalk.train(self.model_path, **defaults | options)

    def interrupt_after_step(self, step):
        with pytest.raises(KeyboardInterrupt):
            self.run_training(on_step=lambda result: len(result.losses) == step and signal.raise_signal(signal.SIGINT))

    def assert_resumes(self, step, expected):
        result = self.run_training(resume=True)
        assert self.notes[-1] == f"Resuming from step {step} of 10."
        assert (result.losses, result.validation) == (expected.losses, expected.validation)
        assert self.adapter_path.read_bytes() == expected.out.read_bytes()
        assert list(self.adapter_path.parent.iterdir()) == [self.adapter_path]

    def assert_rejects(self, match, **options):
        with pytest.raises(ropewalk.Error, match=match):
            self.run_training(on_step=lambda _: pytest.fail("training started"), **options)


@pytest.fixture
def harness(model_path, tmp_path):
    return TrainingHarness(model_path, tmp_path)


@pytest.mark.parametrize(("stop_signal", "step"), [(signal.SIGKILL, 4), (signal.SIGINT, 5)], ids=["SIGKILL", "Ctrl-C"])
def test_resume_after_signal_writes_identical_adapter(stop_signal, step, harness, uninterrupted_result):
    arguments = [harness.model_path, harness.adapter_path, json.dumps(OPTIONS), str(int(stop_signal))]
    process = subprocess.run(
        [sys.executable, "-c", SELF_SIGNALING_SCRIPT, *arguments], capture_output=True, timeout=120
    )
    assert process.returncode == -stop_signal
    assert not harness.adapter_path.exists()
    harness.assert_resumes(step, uninterrupted_result)


@pytest.mark.parametrize("step", [4, 10])
def test_interrupt_during_validation_saves_completed_step(step, harness, uninterrupted_result, monkeypatch):
    compute_metrics = Objective.compute_validation_metrics
    validation_steps = iter(uninterrupted_result.validation)

    def interrupt_validation(*arguments):
        if next(validation_steps) == step:
            raise KeyboardInterrupt
        return compute_metrics(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Objective, "compute_validation_metrics", interrupt_validation)
        harness.run_training()
    harness.assert_resumes(step, uninterrupted_result)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_adapter_bytes_are_independent_of_thread_count(thread_count, harness, uninterrupted_result):
    assert harness.run_training(threads=thread_count).out.read_bytes() == uninterrupted_result.out.read_bytes()


def test_resume_without_checkpoint_starts_new_run_but_rejects_finished_run(harness):
    harness.run_training(resume=True)
    assert "starts from step 0" in harness.notes[-1]
    harness.assert_rejects("is finished", resume=True)


def test_mismatched_checkpoint_is_rejected_and_preserved(harness, uninterrupted_result):
    harness.interrupt_after_step(3)
    harness.assert_rejects("unfinished run")
    changes = {"rank": 4, "seed": 1, "steps": 11, "exact": True, "data": finetuning.make_addition_records(13)}
    for name, value in changes.items():
        harness.assert_rejects(f"another {name}", resume=True, **{name: value})
    other_model_path = tiny_models.write_gguf("llama", harness.model_path.with_name("other.gguf"), "Q4_0")
    TrainingHarness(other_model_path, harness.adapter_path.parent).assert_rejects("another model", resume=True)
    harness.assert_resumes(3, uninterrupted_result)


def test_resume_rejects_corrupt_checkpoint(harness):
    harness.interrupt_after_step(1)
    valid = harness.checkpoint_path.read_bytes()
    header_length_offset = valid.rindex(b"\x93NUMPY") + 8
    compression_method_offset = valid.rindex(b"PK\x01\x02") + 10
    bit_flips = [
        valid[:offset] + bytes([valid[offset] ^ 4]) + valid[offset + 1 :]
        for offset in (header_length_offset, compression_method_offset, len(valid) // 2)
    ]
    for corrupt in (b"", b"text", valid[:-30], *bit_flips):
        harness.checkpoint_path.write_bytes(corrupt)
        harness.assert_rejects("is damaged", resume=True)


@pytest.mark.parametrize(
    ("header", "message"),
    [(np.array(b'{"version": 2}'), "format version 2"), (np.array({"version": 1}), "(no|not a) checkpoint")],
    ids=["newer", "pickled"],
)
def test_resume_rejects_unsupported_checkpoint_format(header, message, harness):
    with harness.checkpoint_path.open("wb") as file:
        np.savez(file, header=header)
    harness.assert_rejects(message, resume=True)


@pytest.mark.parametrize(("in_training", "message"), [(True, "step 4 the loss"), (False, "step 4 the validation loss")])
def test_non_finite_loss_preserves_last_checkpoint(in_training, message, harness, uninterrupted_result, monkeypatch):
    def inject_nan(result):
        nan = np.full(1, np.nan, np.float32)
        if len(result.losses) == 3 and in_training:
            patch.setattr(LoRAModel, "compute_gradient", lambda _, parameters, task: (nan, parameters))
        elif len(result.losses) == 3:
            patch.setattr(LoRAModel, "compute_metrics", lambda *_: nan)

    with monkeypatch.context() as patch, pytest.raises(ropewalk.NonFiniteError, match=message):
        harness.run_training(save_every=1, on_step=inject_nan)
    harness.assert_resumes(3, uninterrupted_result)


def test_overflowing_model_writes_no_adapter(tmp_path):
    tensors = {"output_norm.weight": np.full(96, 3e38)}
    model_path = tiny_models.write_gguf("llama", tmp_path / "m.gguf", "Q8_0", tensors=tensors)
    with pytest.raises(ropewalk.NonFiniteError, match="step 1"):
        TrainingHarness(model_path, tmp_path).run_training(val_split=0, save_every=1)
    assert list(tmp_path.iterdir()) == [model_path]


@pytest.mark.parametrize(("failure_step", "saved_step"), [(4, 3), (9, 9)], ids=["checkpoint write", "adapter write"])
def test_full_disk_preserves_last_checkpoint(failure_step, saved_step, harness, uninterrupted_result, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def inject_failure(result):
        if len(result.losses) == failure_step:
            patch.setattr(os, "fsync", raise_disk_full)

    with monkeypatch.context() as patch, pytest.raises(ropewalk.Error, match="No space left"):
        harness.run_training(save_every=3, on_step=inject_failure)
    harness.assert_resumes(saved_step, uninterrupted_result)


def test_train_rejects_unwritable_or_input_path_as_output(harness, tmp_path):
    data_path = tmp_path / "data.jsonl"
    data_path.write_text(json.dumps(finetuning.CHATS[0]))
    link_path = tmp_path / "link.gguf"
    link_path.symlink_to(harness.model_path)
    for out in (harness.model_path, link_path, data_path, tmp_path, tmp_path / "no" / "a.gguf", f"{tmp_path}/new/"):
        harness.assert_rejects("Cannot write", out=out, data=data_path)
    harness.assert_rejects("out cannot be .* too long", out=tmp_path / ("a" * 250), data=data_path)


INVALID_OPTIONS = {
    "rank": [0, 1.5, 2000],
    "alpha": [0, np.nan],
    "targets": ["", "q,z", 3],
    "epochs": [0],
    "steps": [-1, "3"],
    "batch_size": [0],
    "learning_rate": [0, np.inf, 1e39],
    "max_length": [1, 5000],
    "val_split": [-0.1, 1, 0.99],
    "seed": [-1],
    "save_every": [0],
    "out": [None],
    "lr": [1e-3],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in INVALID_OPTIONS.items() for value in values]
)
def test_train_error_names_invalid_option(name, value, harness):
    harness.assert_rejects(name, **{name: value})


def test_adapter_contains_only_target_projections(harness):
    result = harness.run_training(targets="V, q_proj", steps=1)
    assert {tensor.name for tensor in gguf.GGUFReader(result.out).tensors} == {
        f"blk.{layer}.attn_{projection}.weight.lora_{matrix}"
        for layer in (0, 1)
        for projection in "qv"
        for matrix in "ab"
    }


def test_train_reports_overlong_examples_and_keeps_loss_finite(harness):
    data = [*finetuning.make_addition_records(5), {"prompt": "x" * 99, "completion": "y"}]
    result = harness.run_training(data=data, max_length=64, steps=2)
    assert np.isfinite(result.losses).all()
    assert any("Skipped" in note for note in harness.notes)


def test_validation_split_keeps_examples_of_one_chat_together(harness, monkeypatch):
    validation_sets = []
    chats = [
        {"messages": [{"role": role, "content": letter * 3} for role in ("user", "assistant") * 3]} for letter in "QXYZ"
    ]
    # This template rewrites earlier turns, so each turn becomes a separate example.
    template = finetuning.TEMPLATE.replace("{{ each.content }}", "{{ each.content if loop.revindex < 3 else '' }}")
    monkeypatch.setattr(
        Objective, "compute_validation_metrics", lambda *args: validation_sets.append(list(args[2])) or {"loss": 0}
    )
    harness.run_training(data=chats, chat_template=template, val_split=0.5, steps=1)
    letters = [tiny_models.TOKENS[example.token_ids[-2]] for (example,) in validation_sets[0]]
    assert sorted(map(letters.count, set(letters))) == [3, 3]
