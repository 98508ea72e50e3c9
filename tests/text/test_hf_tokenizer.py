import base64
import json
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from support.vocabularies import (
    BPE_NORMAL,
    MERGES,
    SPM_TOKEN_TYPES,
    SPM_TOKENS,
    make_checkpoint,
    make_sentencepiece_tokenizer,
    write_sentencepiece,
)
from tokenizers import normalizers, pre_tokenizers, processors

from ropewalk.errors import ModelFileError
from ropewalk.text import load_tokenizer
from ropewalk.text.tokenizer.gguf_export import export_gguf_tokenizer

TEXTS = ["abc a 1234 cab's", " é  😀\n", "the rope<tag> walks", "e\u0301"]


def load_with_config(directory, **config):
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(make_checkpoint({"eos_token_ids": np.array([7])}, directory))


def write_tokenizer_json(directory, spm_style=False):
    if spm_style:
        tokens = ["<unk>", *"▁abc", "ab", "▁ab", *(f"<0x{byte:02X}>" for byte in range(256))]
        merges = ["a b", "▁ ab"]
    else:
        tokens = BPE_NORMAL
        merges = MERGES
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    pairs = [tuple(merge.split()) for merge in merges]
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, byte_fallback=spm_style))
    if spm_style:
        reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        reference.normalizer = normalizers.NFC()
        reference.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]
        )
    reference.add_special_tokens(["<s>", "<stop>"])
    reference.add_tokens([tokenizers.AddedToken("<tag>", normalized=False)])
    reference.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(tokens))])
    reference.save(str(directory / "tokenizer.json"))
    return reference


@pytest.mark.parametrize("spm_style", [False, True])
@pytest.mark.parametrize("text", TEXTS)
def test_tokenizer_json_ids_match_tokenizers_library(tmp_path, text, spm_style):
    reference = write_tokenizer_json(tmp_path, spm_style)
    tokenizer = load_with_config(tmp_path, eos_token={"content": "<stop>"})
    assert tokenizer.encode(text) == tokenizer.encode(text) == reference.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == (text if spm_style else reference.normalizer.normalize_str(text))
    assert tokenizer.end_ids == {7, reference.token_to_id("<stop>")}


def test_tokenizer_model_ids_match_sentencepiece_library(tmp_path):
    reference = write_sentencepiece(tmp_path)
    tokenizer = load_with_config(tmp_path, added_tokens_decoder={"292": {"content": "<|im_end|>", "special": True}})
    for text in TEXTS:
        assert tokenizer.encode(text + "<|im_end|>") == [1, *reference.encode(text), 292]
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.end_ids == {2, 7, 292}


def test_chat_template_sources_follow_precedence(tmp_path):
    write_tokenizer_json(tmp_path)
    assert load_with_config(tmp_path).chat_template is None
    assert load_with_config(tmp_path, chat_template=[{"name": "default", "template": "named"}]).chat_template == "named"
    for file_name in ("processor_config.json", "chat_template.json"):
        (tmp_path / file_name).write_text(json.dumps({"chat_template": file_name}))
        assert load_with_config(tmp_path, chat_template="config").chat_template == file_name
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert load_with_config(tmp_path, chat_template="config").chat_template == "jinja"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("other.txt", ""),
        ("tokenizer.json", "{"),
        ("tokenizer.json", "[]"),
        ("tokenizer.json", '{"model": {"type": "WordPiece"}}'),
        ("tokenizer.json", '{"model": {"vocab": {"a": 99999999999}, "merges": []}}'),
        ("tokenizer.json", '{"model": {"vocab": {"a": 0}, "merges": []}, "normalizer": {"type": "Novel"}}'),
        ("tokenizer.model", "\n\x7fcut off"),
        ("tokenizer.model", ""),
    ],
)
def test_malformed_tokenizer_files_raise_model_file_error(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(ModelFileError, match="tokenizer"):
        load_with_config(tmp_path)


@pytest.mark.parametrize("uses_metaspace", [False, True])
@pytest.mark.parametrize("text", ["ab<stop>ab", "<stop> ab<stop>ab", " ab"])
def test_non_legacy_tokenizer_prefixes_only_first_segment(tmp_path, text, uses_metaspace):
    reference = write_tokenizer_json(tmp_path, spm_style=True)
    reference.normalizer = None
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if uses_metaspace:
        reference.save(str(tmp_path / "tokenizer.json"))
    assert load_with_config(tmp_path, legacy=False).encode(text) == reference.encode(text).ids


def test_non_legacy_sentencepiece_model_survives_conversion(tmp_path):
    reference = write_sentencepiece(tmp_path)
    tokenizer = load_with_config(tmp_path, legacy=False)
    expected = [1, *reference.encode("the"), 2, *reference.encode(" rope")[1:]]
    metadata = export_gguf_tokenizer(make_checkpoint({}, tmp_path), len(tokenizer))
    converted = load_tokenizer(replace(make_checkpoint({}), metadata=metadata))
    assert tokenizer.encode("the</s> rope") == converted.encode("the</s> rope") == expected
    assert tokenizer.decode(expected) == "the rope"


def test_known_markers_typed_normal_are_promoted():
    token_types = np.array(SPM_TOKEN_TYPES)
    start_id, end_id, html_id = map(SPM_TOKENS.index, ("<start_of_turn>", "<end_of_turn>", "</s>"))
    token_types[[start_id, end_id, html_id]] = 1
    tokenizer = make_sentencepiece_tokenizer(token_type=token_types)
    assert tokenizer.encode("<start_of_turn><end_of_turn>") == [1, start_id, end_id]
    assert end_id in tokenizer.end_ids and html_id not in tokenizer.end_ids


def test_tool_use_template_is_read_and_exported(tmp_path):
    write_tokenizer_json(tmp_path)
    assert load_with_config(tmp_path, chat_template="one").tool_chat_template is None
    templates = [{"name": "default", "template": "one"}, {"name": "tool_use", "template": "two"}]
    tokenizer = load_with_config(tmp_path, chat_template=templates)
    checkpoint = make_checkpoint({}, tmp_path)
    metadata = export_gguf_tokenizer(checkpoint, len(tokenizer))
    exported = load_tokenizer(replace(checkpoint, path=tmp_path / "model.gguf", metadata=metadata))
    assert (exported.chat_template, exported.tool_chat_template) == ("one", "two")


def test_tiktoken_model_merges_by_rank_and_exports_as_qwen4(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b" a", "é".encode(), b"xyz"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added_tokens = {str(len(tokens)): {"content": "<|im_end|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added_tokens}))
    checkpoint = make_checkpoint({}, tmp_path)
    with pytest.raises(ModelFileError, match="split pattern"):
        load_tokenizer(checkpoint)
    checkpoint = replace(checkpoint, metadata={"general.architecture": "qwen4exp"})
    tokenizer = load_tokenizer(checkpoint)
    token_ids = tokenizer.encode("abcab abé<|im_end|>xyz\nxyzx")
    expected = [b"abc", b"ab", b" ", b"ab", "é".encode(), b"", b"xyz", b"\n", b"x", b"y", b"z", b"x"]
    assert list(map(tokenizer.get_token_bytes, token_ids)) == expected
    assert export_gguf_tokenizer(checkpoint, len(tokenizer))["tokenizer.ggml.pre"] == "qwen4"


@pytest.mark.parametrize("labels", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma4_vocabulary_merges_by_rank_instead_of_score(labels):
    tokenizer = make_sentencepiece_tokenizer(**labels, merges=["b a", "a b", "▁ ab"], add_bos_token=False)
    token_texts = [tokenizer.vocabulary.tokens[token_id] for token_id in tokenizer.encode("aba ab!")]
    assert token_texts == ["<s>", "a", "ba", "▁ab", "<0x21>"]
