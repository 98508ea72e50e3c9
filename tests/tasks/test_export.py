"""Exported directories have the tensors of transformers and PEFT, and adapters of other layouts load."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import finetuning, tiny_models
from support.cli import run_cli

import ropewalk
from ropewalk.formats.lora import open_adapter, write_adapter
from ropewalk.models import open_checkpoint

TOKEN_IDS = tiny_models.REFERENCE_TOKENS[:12]
Q_MODULE = "model.layers.0.self_attn.q_proj"


def compute_logits(source, **options):
    with ropewalk.load(source, exact=True, **options) as model:
        return model.logits(TOKEN_IDS)


def write_modified_model(directory, weights):
    tiny_models.write_hf_model("llama", directory)
    save_file(load_file(directory / "model.safetensors") | weights, directory / "model.safetensors")
    return directory


@pytest.mark.parametrize("name", tiny_models.MODELS[:-1])
def test_exported_model_has_original_weights(name, tmp_path):
    directory = ropewalk.export(tiny_models.write_gguf(name, tmp_path / "model.gguf"), out=tmp_path / "hf")
    original = tiny_models.write_hf_model(name, tmp_path / "original")
    actual, expected = (load_file(path / "model.safetensors") for path in (directory, original))
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(actual[key], values, atol=1e-6, err_msg=key)
    if name in ("llama3", "gemma3-yarn"):
        np.testing.assert_allclose(compute_logits(directory), compute_logits(original), atol=1e-4)


def test_trained_vocabulary_targets_survive_export_and_fuse(tmp_path):
    source = tiny_models.write_gguf("gemma3", tmp_path / "model.gguf")  # it ties the two matrices
    options = {"data": finetuning.CHATS[:1] * 2, "val_split": 0.5, "chat_template": finetuning.TEMPLATE, "steps": 3}
    result = ropewalk.train(source, out=tmp_path / "a.gguf", targets="embed_tokens,lm_head,q", exact=True, **options)
    assert all(pair.b.any() for pair in open_adapter(result.out, open_checkpoint(source)).values())
    prompt, completion = finetuning.render_record(finetuning.CHATS[0])
    with ropewalk.load(source, lora=result.out, exact=True) as model:
        loss = -model.score(prompt + completion, len(model.tokenize(prompt))).mean()
        expected = model.logits(TOKEN_IDS)
    assert loss == pytest.approx(result.validation[3], rel=1e-4)
    directory = ropewalk.export(source, result.out, out=tmp_path / "peft")
    np.testing.assert_allclose(compute_logits(source, lora=directory), expected, atol=1e-5)
    fused = ropewalk.fuse(source, directory, tmp_path / "fused.gguf")
    np.testing.assert_allclose(compute_logits(fused.path), expected, atol=1e-3)


def test_export_command_replaces_files_only_with_overwrite(tmp_path):
    source = tiny_models.write_gguf("llama", tmp_path / "model.gguf")
    pairs = finetuning.make_initial_lora_pairs("llama")
    write_adapter(tmp_path / "a.gguf", open_checkpoint(source), pairs, finetuning.ALPHA)
    (tmp_path / "peft").mkdir()
    (tmp_path / "peft/notes.txt").write_text("mine")
    with pytest.raises(ropewalk.InputError, match="--overwrite"):
        ropewalk.export(source, tmp_path / "a.gguf", out=tmp_path / "peft")
    run_cli("export", source, tmp_path / "a.gguf", "--out", tmp_path / "peft", "--overwrite")
    names = sorted(path.name for path in (tmp_path / "peft").iterdir())
    assert names == ["adapter_config.json", "adapter_model.safetensors", "notes.txt"]
    for name, matrices in open_adapter(tmp_path / "peft", open_checkpoint(source)).items():
        np.testing.assert_array_equal(matrices.b, pairs[name][1])
        assert matrices.scale == pytest.approx(finetuning.ALPHA / finetuning.RANK)


def test_model_that_config_cannot_express_is_not_exported(tmp_path):
    source = tiny_models.write_gguf("llama", tmp_path / "model.gguf", metadata={"llama.attention.scale": 0.5})
    with pytest.raises(ropewalk.InputError, match="cannot express"):
        ropewalk.export(source, out=tmp_path / "hf")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("layout", ["peft-dora", "mlx-lora", "mlx-dora"])
def test_adapter_variant_matches_merged_weights(layout, tmp_path):
    base = tiny_models.write_hf_model("llama", tmp_path / "base")
    weight = load_file(base / "model.safetensors")[f"{Q_MODULE}.weight"]
    a, b, magnitude = (
        tiny_models.generate_uniform(seed, *shape).astype("f4") / 8
        for seed, shape in {"a": (2, weight.shape[1]), "b": (len(weight), 2), "m": (len(weight),)}.items()
    )
    merged = weight + 3 * b @ a
    if layout.endswith("dora"):
        magnitude += 1
        merged *= (magnitude / np.linalg.norm(merged, axis=1))[:, None]
    if layout == "peft-dora":
        config = {"peft_type": "LORA", "lora_alpha": 6, "use_dora": True}
        filename, tensors = (
            "adapter_model",
            {"lora_A.weight": a, "lora_B.weight": b, "lora_magnitude_vector": magnitude},
        )
    else:
        config = {"fine_tune_type": layout[4:], "lora_parameters": {"rank": 2, "scale": 3.0}}
        filename, tensors = "adapters", {"lora_a": a.T.copy(), "lora_b": b.T.copy()}
        tensors |= {"m": magnitude} if layout.endswith("dora") else {}
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    save_file({f"{Q_MODULE}.{key}": values for key, values in tensors.items()}, adapter / f"{filename}.safetensors")

    expected = compute_logits(write_modified_model(tmp_path / "merged", {f"{Q_MODULE}.weight": merged}))
    np.testing.assert_allclose(compute_logits(base, lora=adapter), expected, atol=1e-4)
    if layout == "peft-dora":
        fused = ropewalk.fuse(base, adapter, tmp_path / "fused.gguf")
        np.testing.assert_allclose(compute_logits(fused.path), expected, atol=1e-4)
