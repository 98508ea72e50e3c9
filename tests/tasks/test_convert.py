import json
import os

import gguf
import numpy as np
import pytest
import tokenizers
from support import tiny_models
from support.comparisons import assert_bitwise_equal
from support.vocabularies import write_sentencepiece
from tokenizers import normalizers, pre_tokenizers

import ropewalk
from ropewalk.models import open_checkpoint
from ropewalk.tasks import convert
from ropewalk.text import load_tokenizer
from ropewalk.text.tokenizer.bpe import PRE_TOKENIZERS

TEXT = "the rope  walks, and it's 1234 é\n😀<|im_end|>"


@pytest.fixture
def directory(tmp_path):
    return tiny_models.write_hf_model("llama", tmp_path / "model")


def compute_logits(source, **options):
    with ropewalk.load(source, **options) as model:
        return model.logits(TEXT)


def override_tokenizer_stages(directory, **stages):
    tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    for stage, value in stages.items():
        setattr(tokenizer, stage, value)
    tokenizer.save(str(directory / "tokenizer.json"))


@pytest.mark.parametrize(
    ("name", "quant"), [("llama3", None), ("gemma3-yarn", None), ("gemma3", "Q4_0"), ("qwen2", "q8_0")]
)
def test_convert_preserves_hf_logits(tmp_path, name, quant):
    directory = tiny_models.write_hf_model(name, tmp_path / "model")
    out = ropewalk.convert(directory, tmp_path / "out.gguf", quant=quant)
    if name == "gemma3-yarn":  # its magnitude is rounded to float32
        np.testing.assert_allclose(compute_logits(out, exact=True), compute_logits(directory, exact=True), atol=1e-3)
    else:
        assert_bitwise_equal(compute_logits(out), compute_logits(directory, quant=quant))


@pytest.mark.parametrize("quant", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
def test_convert_quantizes_like_gguf_library(tmp_path, directory, quant, monkeypatch):
    monkeypatch.setattr(convert, "_CHUNK_ELEMENT_COUNT", 5000)
    reader = gguf.GGUFReader(ropewalk.convert(directory, tmp_path / "out.gguf", quant=quant))
    written = {tensor.name: tensor for tensor in reader.tensors}
    for key, values in tiny_models.build_gguf_tensors("llama").items():
        expected_type = "F32" if values.ndim == 1 else "Q8_0" if quant == "Q4_0" and key == "output.weight" else quant
        assert written[key].tensor_type.name == expected_type
        assert written[key].data.tobytes() == gguf.quantize(values, written[key].tensor_type).tobytes()
    assert gguf.LlamaFileType(reader.fields["general.file_type"].contents()).name.endswith(f"_{quant}")


def test_convert_joins_shards_and_preserves_metadata_types(tmp_path):
    source = tiny_models.write_gguf("gemma3", tmp_path / "in.gguf", "Q5_1", {"some.signed": -1}, split_max_tensors=20)
    out = ropewalk.convert(source, tmp_path / "out.gguf")
    before = gguf.GGUFReader(source).fields
    after = gguf.GGUFReader(out).fields
    for key in [*tiny_models.build_gguf_metadata("gemma3"), "some.signed"]:
        assert (after[key].types, after[key].contents()) == (before[key].types, before[key].contents())
    assert_bitwise_equal(compute_logits(out), compute_logits(source))


def test_convert_preserves_template_eos_tokens_and_sampling(tmp_path, directory):
    (directory / "chat_template.jinja").write_text("{{ messages }}")
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 77], "top_k": 7, "top_p": 0.5}))
    out = ropewalk.convert(directory, tmp_path / "out.gguf")
    before, after = (load_tokenizer(open_checkpoint(source)) for source in (directory, out))
    assert (after.chat_template, after.end_ids) == ("{{ messages }}", before.end_ids)
    assert open_checkpoint(out).metadata["tokenizer.ggml.eot_token_id"] == 77  # the key that llama.cpp reads
    with ropewalk.load(out) as model:
        assert (model.defaults.top_k, model.defaults.top_p) == (7, 0.5)


def test_convert_identifies_pre_tokenizer_by_behavior(tmp_path, directory):
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    override_tokenizer_stages(directory, pre_tokenizer=pre_tokenizers.Sequence(steps), normalizer=normalizers.NFC())
    assert open_checkpoint(ropewalk.convert(directory, tmp_path / "out")).metadata["tokenizer.ggml.pre"] == "smollm"


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "qwen35", "gpt-2", "gpt-4o", "tekken"])
def test_convert_distinguishes_pre_tokenizers(tmp_path, directory, name):
    file = json.loads((directory / "tokenizer.json").read_bytes())
    pipeline = PRE_TOKENIZERS[name].build_pipeline()
    (directory / "tokenizer.json").write_text(
        json.dumps(file | pipeline | {"model": file["model"] | pipeline["model"]})
    )
    assert open_checkpoint(ropewalk.convert(directory, tmp_path / "out")).metadata["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize(
    "stages",
    [
        {"normalizer": normalizers.Lowercase()},
        {"normalizer": normalizers.NFKC()},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {
            "model": tokenizers.models.BPE(
                {token: token_id for token_id, token in enumerate(tiny_models.TOKENS)}, [], ignore_merges=True
            )
        },
    ],
)
def test_convert_rejects_inexpressible_tokenizer(tmp_path, directory, stages):
    override_tokenizer_stages(directory, **stages)
    with pytest.raises(ropewalk.ModelFileError, match="GGUF cannot hold its tokenizer"):
        ropewalk.convert(directory, tmp_path / "out.gguf")


def test_convert_pads_sentencepiece_vocabulary(tmp_path, directory):
    (directory / "tokenizer.json").unlink()
    (directory / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    reference = write_sentencepiece(directory)
    tokenizer = load_tokenizer(open_checkpoint(ropewalk.convert(directory, tmp_path / "out.gguf")))
    assert tokenizer.encode(TEXT) == [1, *reference.encode(TEXT)]
    assert len(tokenizer) == tiny_models.VOCAB_SIZE


def test_convert_translates_sentencepiece_merges_to_scores(tmp_path, directory):
    tokens = ["<|endoftext|>", "<s>", *"▁abc", "ab", "bc", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [("b", "c"), ("▁", "a"), ("a", "b")]
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    reference.normalizer = normalizers.Replace(" ", "▁")
    reference.add_special_tokens(tokens[:2])
    reference.save(str(directory / "tokenizer.json"))
    tokenizer = load_tokenizer(open_checkpoint(ropewalk.convert(directory, tmp_path / "out.gguf")))
    assert tokenizer.encode("abc ab cab é") == reference.encode("abc ab cab é").ids


@pytest.mark.parametrize(
    ("values", "quant", "message"),
    [
        (np.full((160, 96), 7e4), "F16", "overflows F16"),
        (np.full((160, 96), 6e5), "Q4_0", "overflows Q4_0"),
        (np.full((160, 96), np.nan), "Q8_0", "NaN"),
        (np.zeros((160, 64)), None, "shape"),
        (None, None, "missing"),
    ],
)
def test_convert_rejects_invalid_weights_and_leaves_no_file(tmp_path, values, quant, message):
    source = tiny_models.write_gguf("llama", tmp_path / "in.gguf", tensors={"blk.1.ffn_up.weight": values})
    with pytest.raises(ropewalk.Error, match=f"blk.1.ffn_up.weight.*{message}"):
        ropewalk.convert(source, tmp_path / "out.gguf", quant=quant)
    assert os.listdir(tmp_path) == ["in.gguf"]
