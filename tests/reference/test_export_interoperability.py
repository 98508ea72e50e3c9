"""PEFT and transformers load what `export` writes, and ropewalk loads PEFT's DoRA and embedding adapters."""

import numpy as np
import pytest
from support import finetuning, tiny_models

import ropewalk
from ropewalk.formats.lora import write_adapter
from ropewalk.models import open_checkpoint

pytestmark = pytest.mark.reference

TOKEN_IDS = tiny_models.REFERENCE_TOKENS[:12]


def load_peer_model(directory):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype="float32", attn_implementation="eager")


def assert_same_logits(peer_model, source, **options):
    import torch

    expected = peer_model.eval()(torch.tensor([TOKEN_IDS])).logits[0].detach().numpy()
    with ropewalk.load(source, exact=True, **options) as model:
        np.testing.assert_allclose(model.logits(TOKEN_IDS), expected, atol=2e-4)


@pytest.mark.parametrize("name", finetuning.PEFT_MODELS)
def test_peft_loads_exported_adapter_on_exported_model(name, tmp_path):
    import peft
    import transformers

    source = tiny_models.write_gguf(name, tmp_path / "model.gguf")
    checkpoint = open_checkpoint(source)
    vocab_size, hidden_size = checkpoint.tensors["token_embd.weight"].shape
    pairs = finetuning.make_initial_lora_pairs(name) | {
        key: (
            tiny_models.generate_uniform(key, 2, hidden_size) / 9,
            tiny_models.generate_uniform(key, vocab_size, 2) / 9,
        )
        for key in ("token_embd.weight", "output.weight")
    }
    write_adapter(tmp_path / "a.gguf", checkpoint, pairs, finetuning.ALPHA)
    model_directory = ropewalk.export(source, out=tmp_path / "hf")
    adapter_directory = ropewalk.export(source, tmp_path / "a.gguf", out=tmp_path / "peft")
    peer_model = peft.PeftModel.from_pretrained(load_peer_model(model_directory), adapter_directory)
    assert_same_logits(peer_model, source, lora=tmp_path / "a.gguf")
    text = "<|im_start|>Who lays  the rope? é12"
    with ropewalk.load(source) as model:
        assert transformers.AutoTokenizer.from_pretrained(model_directory).encode(text) == model.tokenize(text)


@pytest.mark.parametrize(
    "options",
    [{"target_modules": "all-linear", "use_dora": True, "use_rslora": True}, {"target_modules": ["embed_tokens"]}],
)
def test_peft_adapter_variant_gives_same_logits(options, tmp_path):
    import peft
    import torch

    source = tiny_models.write_hf_model("llama", tmp_path / "hf")
    torch.manual_seed(0)
    peer_model = peft.get_peft_model(load_peer_model(source), peft.LoraConfig(r=2, **options))
    for parameter in (parameter for parameter in peer_model.parameters() if parameter.requires_grad):
        parameter.data += 0.02 * torch.randn_like(parameter)
    peer_model.save_pretrained(tmp_path / "peft")
    assert_same_logits(peer_model, source, lora=tmp_path / "peft")
