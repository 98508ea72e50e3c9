import numpy as np
import pytest
from support import tiny_models
from support.cli import ECHO_TEMPLATE

import ropewalk


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    return tiny_models.write_gguf("qwen3", tmp_path_factory.mktemp("cli") / "tiny.gguf")


@pytest.fixture(scope="session")
def model(model_path):
    with ropewalk.load(model_path) as model:
        yield model


@pytest.fixture
def echo_template_arguments(tmp_path):
    (tmp_path / "echo.jinja").write_text(ECHO_TEMPLATE)
    return ["--chat-template", tmp_path / "echo.jinja"]


@pytest.fixture
def write_constant_model(tmp_path):
    """A function that writes a model which always generates one token, given as byte-level BPE text."""

    def write_model(token_text):
        tensors = tiny_models.build_gguf_tensors("qwen3")
        embedding = tensors["token_embd.weight"].copy()
        output = np.zeros_like(tensors["output.weight"])
        embedding[:, 0] = 1000
        output[-1, 0] = 100
        metadata = {"tokenizer.ggml.tokens": [*tiny_models.TOKENS[:-1], token_text]}
        metadata["tokenizer.ggml.merges"] = [" ".join(merge) for merge in tiny_models.MERGES[:-1]]
        overrides = {"token_embd.weight": embedding, "output.weight": output}
        return tiny_models.write_gguf("qwen3", tmp_path / "constant.gguf", metadata=metadata, tensors=overrides)

    return write_model
