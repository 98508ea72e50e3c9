"""No command loses a file that it did not write, or applies an adapter to the wrong weights."""

import logging
import os
import shutil
import time
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import tiny_models, tiny_vision
from support.adapters import make_random_lora_pairs, write_merged_checkpoint, write_peft
from support.finetuning import TEMPLATE, make_addition_records
from support.ollama_store import write_random_adapter

import ropewalk
from ropewalk import InputError, ModelFileError
from ropewalk.formats.atomic_write import write_atomically
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.gguf_writer import OutputTensor, write_gguf
from ropewalk.formats.lora import open_adapter, write_adapter
from ropewalk.formats.model_names import compare_model_names
from ropewalk.formats.output_file import reserve_output
from ropewalk.models import open_checkpoint


@pytest.fixture
def base(tmp_path):
    return tiny_models.write_gguf("llama", tmp_path / "base.gguf")


@pytest.fixture
def adapter(base, tmp_path):
    return write_random_adapter(base, tmp_path / "lora.gguf")


def train_adapter(source, out, **options):
    options = {"steps": 1, "rank": 2, "targets": "down", "chat_template": TEMPLATE} | options
    return ropewalk.train(source, data=make_addition_records(2), out=out, **options)


@pytest.fixture(params=["convert", "fuse", "train"])
def write_output(request, adapter):
    return {
        "convert": ropewalk.convert,
        "fuse": lambda source, out, **options: ropewalk.fuse(source, adapter, out, **options),
        "train": train_adapter,
    }[request.param]


def test_only_earlier_output_is_replaced_without_overwrite(write_output, base, tmp_path):
    notes = tmp_path / "notes"
    notes.write_text("Keep this.")
    for out in (notes, shutil.copy(base, tmp_path / "copy.gguf")):
        content = out.read_bytes()
        with pytest.raises(InputError, match="--overwrite"):
            write_output(base, out)
        assert out.read_bytes() == content
    write_output(base, notes, overwrite=True)
    write_output(base, notes)
    assert notes.read_bytes().startswith(b"GGUF")


def test_overwrite_spares_inputs_and_other_formats(write_output, base, tmp_path):
    with pytest.raises(InputError, match="overwrite the input"):
        write_output(base, base, overwrite=True)
    with pytest.raises(InputError, match=r"\.safetensors is the extension of another format"):
        write_output(base, tmp_path / "out.safetensors", overwrite=True)


@pytest.mark.parametrize("write", [ropewalk.convert, train_adapter])
def test_output_from_another_source_is_not_replaced(write, base, tmp_path):
    write(tiny_models.write_gguf("qwen3", tmp_path / "other.gguf"), tmp_path / "out.gguf")
    with pytest.raises(InputError, match="--overwrite"):
        write(base, tmp_path / "out.gguf")


def test_second_run_is_refused_while_first_holds_output(write_output, base, tmp_path):
    (checkpoint := tmp_path / "out.gguf.checkpoint").write_text("The first run's.")
    with reserve_output(tmp_path / "out.gguf", overwrite=False), pytest.raises(InputError, match="another run"):
        write_output(base, tmp_path / "out.gguf", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["base.gguf", "lora.gguf", checkpoint.name]


def test_stale_partial_files_are_removed(base, tmp_path):
    names = ["out.gguf.0123abcd.partial", "other.gguf.0123abcd.partial", "state.0123abcd.partial"]
    for name in names:
        (tmp_path / name).touch()
    ropewalk.convert(base, tmp_path / "out.gguf")
    for age_seconds, expected_names in ((0, names[1:]), (3600, names[1:2])):  # a recent one may have a running writer
        os.utime(tmp_path / names[2], (time.time() - age_seconds,) * 2)
        with write_atomically(tmp_path / "state"):
            pass
        assert sorted(path.name for path in tmp_path.glob("*.partial")) == expected_names


@pytest.mark.parametrize("type_name", ["F32", "F16", "Q8_0", "Q4_1"])
def test_convert_does_not_copy_nan_over_working_model(base, tmp_path, type_name):
    data = gguf.quantize(np.ones((160, 96), np.float32), gguf.GGMLQuantizationType[type_name]).view(np.uint8)
    data[-1, 2 if type_name == "Q4_1" else 0 : 4] = 0xFF  # for Q4_1, only the minimum
    tensor = (type_name, data)
    source = tiny_models.write_gguf("llama", tmp_path / "nan.gguf", tensors={"blk.1.ffn_up.weight": tensor})
    content = base.read_bytes()
    with pytest.raises(ModelFileError, match=r"blk\.1\.ffn_up\.weight .* NaN"):
        ropewalk.convert(source, base, overwrite=True)
    assert base.read_bytes() == content


def test_text_model_does_not_adopt_projector_of_replaced_model(tmp_path):
    out = ropewalk.convert(tiny_vision.write_hf_model("gemma3", tmp_path / "vision"), tmp_path / "out.gguf")
    (tmp_path / "text").mkdir()
    text_model = shutil.copy(out, tmp_path / "text" / "model.gguf")
    out.unlink()
    with pytest.raises(InputError, match=r"mmproj-out\.gguf: it exists"):
        ropewalk.convert(text_model, out)
    ropewalk.convert(text_model, out, overwrite=True)
    assert not (tmp_path / "mmproj-out.gguf").exists()


def test_convert_renames_ollama_architecture_without_projector(tmp_path):
    file = open_gguf(tiny_vision.write_ollama("qwen2.5-vl", tmp_path / "ollama"))
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(("v.", "mm."))}
    write_gguf(
        tmp_path / "text.gguf",
        {**file.metadata, **file.typed_numbers},
        {name: OutputTensor(tensor.type, tensor.shape, [tensor.read()]) for name, tensor in tensors.items()},
    )
    out = ropewalk.convert(tmp_path / "text.gguf", tmp_path / "out.gguf")
    assert (file.architecture, open_checkpoint(out).architecture) == ("qwen25vl", "qwen2vl")


@pytest.mark.parametrize("size", [0.001, 0.3])
def test_fused_model_refuses_its_adapter_and_accepts_another(base, tmp_path, size):
    adapter = write_random_adapter(base, tmp_path / "lora.gguf", size)
    fused = open_checkpoint(ropewalk.convert(ropewalk.fuse(base, adapter, tmp_path / "a").path, tmp_path / "b"))
    with pytest.raises(ModelFileError, match="applied twice"):
        open_adapter(adapter, fused)
    assert open_adapter(write_peft(tmp_path / "other", make_random_lora_pairs("llama")), fused)
    with pytest.raises(ModelFileError, match="another adapter fused"):
        open_adapter(train_adapter(fused.path, tmp_path / "second.gguf").out, open_checkpoint(base))


def test_adapter_merged_by_another_tool_is_detected(base, tmp_path):
    pairs = make_random_lora_pairs("llama")
    matrices = open_adapter(write_peft(tmp_path / "peft", pairs), open_checkpoint(base))
    write_adapter(tmp_path / "lora", open_checkpoint(base), {name: pair[:2] for name, pair in matrices.items()}, 8)
    with pytest.raises(ModelFileError, match="applied twice"):
        open_adapter(tmp_path / "lora", open_checkpoint(write_merged_checkpoint("llama", tmp_path / "merged", pairs)))
    assert open_adapter(tmp_path / "lora", open_checkpoint(tiny_models.write_gguf("llama", tmp_path / "q4", "Q4_0")))


def test_checkpoint_does_not_resume_on_fused_weights(base, adapter, tmp_path):
    def interrupt(result):
        if result.losses:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_adapter(base, tmp_path / "out.gguf", steps=2, on_step=interrupt)
    fused = ropewalk.fuse(base, adapter, tmp_path / "fused.gguf", quant="F32").path
    with pytest.raises(InputError, match="another model"):
        train_adapter(fused, tmp_path / "out.gguf", steps=2, resume=True)


def test_peft_adapter_is_checked_against_its_base(base, tmp_path, caplog):
    def write_adapter_for(base_name):
        path = tmp_path / f"peft{len(os.listdir(tmp_path))}"
        return write_peft(path, make_random_lora_pairs("llama"), base_model_name_or_path=str(base_name))

    model = replace(open_checkpoint(base), name="Tiny-1B-Q8_0.gguf")
    other = tiny_models.write_gguf("llama", tmp_path / "other.gguf", tensors={"output_norm.weight": np.full(96, 3.0)})
    for base_name in (other, "owner/Tiny-1B-Instruct"):
        with pytest.raises(ModelFileError, match="made for another model"):
            open_adapter(write_adapter_for(base_name), model)
    with caplog.at_level(logging.WARNING):
        for base_name in (tiny_models.write_hf_model("llama", tmp_path / "renamed"), "owner/tiny-1b", "/missing/model"):
            assert open_adapter(write_adapter_for(base_name), model)
    assert len(caplog.messages) == 1 and "/missing/model" in caplog.text


@pytest.mark.parametrize(
    ("expected_name", "name", "verdict"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "Llama-3.1-8B-Instruct-Q4_K_M.gguf", True),
        ("google/gemma-3-4b-pt", "Gemma 3 4b", True),
        ("google/gemma-3-4b-it", "gemma-3-4b-pt-UD-Q4_K_XL.gguf", False),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen2.5-Coder-7B-Instruct", False),
        ("meta-llama/Llama-3.1-8B", "Meta-Llama-3-8B", False),
        ("meta-llama/Llama-3.1-8B-Instruct", "llama3.1:8b-instruct-q4_K_M", True),
        ("meta-llama/Llama-3.1-8B-Instruct", "llama3.1:8b", None),
        ("owner/Model-8B", "model.gguf", None),
    ],
)
def test_model_name_comparison(expected_name, name, verdict):
    assert compare_model_names(expected_name, [name]) is verdict
