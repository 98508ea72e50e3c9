"""A registered ArchitectureSpec is all that an architecture needs."""

from dataclasses import replace

import pytest
from support import tiny_models
from support.adapters import make_random_lora_pairs, write_peft
from support.comparisons import assert_bitwise_equal

import ropewalk
from ropewalk.models import ARCHITECTURES, open_checkpoint

MESSAGES = [{"role": "user", "content": "Hello"}]


def compute_logits(source, **options):
    with ropewalk.load(source, **options) as model:
        return model.logits(MESSAGES)


@pytest.mark.parametrize(("name", "model_type"), [("gemma3", "gemma3_text"), ("llama", "llama")])
def test_renamed_spec_loads_adapts_and_converts_like_original(name, model_type, tmp_path, monkeypatch):
    """Fails if a module outside `models` selects tensor names, layouts or templates by the architecture's name."""
    spec = ARCHITECTURES[name]
    renamed_spec = replace(spec, name="renamed", hf_model_types={"renamed_hf": spec.hf_model_types[model_type]})
    monkeypatch.setitem(ARCHITECTURES, "renamed", renamed_spec)
    original = tiny_models.write_hf_model(name, tmp_path / "original")
    renamed = tiny_models.write_hf_model(name, tmp_path / "renamed")
    config_path = renamed / "config.json"
    config_path.write_text(config_path.read_text().replace(f'"{model_type}"', '"renamed_hf"'))
    adapter = write_peft(tmp_path / "peft", make_random_lora_pairs(name))

    expected = compute_logits(original, lora=adapter)
    for source in (renamed, ropewalk.convert(renamed, tmp_path / "renamed.gguf")):
        assert open_checkpoint(source).spec is renamed_spec
        assert_bitwise_equal(compute_logits(source, lora=adapter), expected)


def test_hf_model_types_are_unique():
    model_types = [model_type for spec in ARCHITECTURES.values() for model_type in spec.hf_model_types]
    model_types.remove("granitemoehybrid")  # two architectures share it, and `matches` selects one
    assert len(model_types) == len(set(model_types))
