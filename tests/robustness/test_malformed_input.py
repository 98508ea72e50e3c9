"""Invalid and oversized options and texts."""

import math

import numpy as np
import pytest
from support import finetuning, tiny_models

import ropewalk
from ropewalk import ContextLengthError, InputError
from ropewalk.engine.params import ChatOptions
from ropewalk.text.tokenizer.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "Hello"}]
INVALID_VALUES = [math.nan, math.inf, -1e300, -(10**400), "\ud800", [math.nan], ["\ud800"], object()]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    metadata = {"tokenizer.chat_template": finetuning.TEMPLATE}
    return tiny_models.write_gguf("llama", tmp_path_factory.mktemp("model") / "model.gguf", metadata=metadata)


@pytest.fixture(scope="module")
def model(path):
    with ropewalk.load(path) as loaded:
        yield loaded


def assert_all_rejected(call, names, values=INVALID_VALUES):
    for name in names:
        for value in values:
            with pytest.raises(ropewalk.Error) as error_info:
                call(**{name: value})
            assert str(error_info.value).isprintable()


def test_chat_validates_every_option(model):
    assert_all_rejected(lambda **option: model.chat(CHAT, **option), ChatOptions.__annotations__)


def test_load_validates_every_option(path):
    names = ["mmproj", "lora", "lora_scale", "quant", "ctx_size", "threads", "exact", "image_max_tokens", "cache_size"]
    assert_all_rejected(lambda **option: ropewalk.load(path, **option), names, [*INVALID_VALUES, "a" * 10**6, "a\0"])


def test_train_validates_every_option(path, tmp_path):
    def run_training(**option):
        ropewalk.train(path, **{"data": finetuning.CHATS, "out": tmp_path / "adapter.gguf"} | option)

    names = ["out", "rank", "alpha", "targets", "epochs", "steps", "batch_size", "learning_rate", "val_split"]
    assert_all_rejected(run_training, names, [*INVALID_VALUES, 10**400])


@pytest.mark.parametrize("unit", ["a", " ", "7", "🦙", "<|im_end|>", "<|im_"])
def test_long_repeated_text_round_trips(unit, model):
    text = unit * (10_000 // len(unit))
    assert model.detokenize(model.tokenize(text, special=False)) == text
    assert text in model.detokenize(model.template.encode_messages([{"role": "user", "content": text}]))


def test_oversized_prompt_is_rejected_before_tokenization(model, monkeypatch):
    monkeypatch.delattr(Tokenizer, "encode_parts")
    for call in (model.generate, model.score, lambda text: model.chat([{"role": "user", "content": text}])):
        with pytest.raises(ContextLengthError, match="characters, but the context holds 1024"):
            call("a" * 20_000_000)


def test_megabyte_stop_string_does_not_change_output(model):
    options = {"max_tokens": 40, "logit_bias": {tiny_models.TOKENS.index("a"): 100}}
    assert model.chat(CHAT, stop="a" * 2**20, **options).text == "a" * 40


@pytest.mark.parametrize("option", ["regex", "grammar", "json_schema"])
def test_megabyte_constraint_is_rejected(option, model):
    with pytest.raises(InputError, match="the limit is"):
        model.chat(CHAT, **{option: {"const": "a" * 2**20} if option == "json_schema" else "a" * 2**20})


def test_boolean_option_rejects_array(model):
    with pytest.raises(InputError, match="True or False"):
        model.chat(CHAT, speculate=np.ones(2))
