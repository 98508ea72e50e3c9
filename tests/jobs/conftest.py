import pytest
from support import finetuning, tiny_models


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "tiny.gguf"
    return tiny_models.write_gguf("llama", path, "Q8_0", {"tokenizer.chat_template": finetuning.TEMPLATE})
