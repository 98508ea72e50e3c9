"""The recipes of docs/integrations.md with the real Python clients, which that page says how to install and isolate."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from support import tiny_bert
from support.isolated_network import require_loopback_only
from support.scripted_replies import format_tool_call, script_replies, write_long_context_model
from support.servers import serve_in_thread

pytestmark = pytest.mark.reference

ROOT = Path(__file__).parents[2]
DOCUMENTED_URL = "http://127.0.0.1:11434"
PAGE = (ROOT / "docs/integrations.md").read_text("utf-8")
SHARED_CODE, *RECIPE_CODE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
RECIPES = dict(zip(re.findall(r"^### (.*)", PAGE, re.MULTILINE), RECIPE_CODE, strict=True))
ANSWER = "It is about knots."
SUMMARY = "topic='knots'"
NOTES = (ROOT / "benchmarks/texts/prose.txt").read_text("utf-8") * 12
EXPECTED_OUTPUTS = {
    "The anthropic SDK": [ANSWER, SUMMARY],
    "openai-agents": [SUMMARY],
    "pydantic-ai": [SUMMARY],
    "LiteLLM": ["read_file", '{"topic": "knots"}', "\n1\n"],
    "LangChain": ["'args': {'path': 'notes.txt'}", SUMMARY, "\n2\n"],
    "LlamaIndex": [NOTES[:40], SUMMARY, ANSWER],
}
# The substitutions that turn a recipe into one for another API of the server.
LANGCHAIN_OLLAMA = {
    "from langchain_openai import ChatOpenAI, OpenAIEmbeddings": "from langchain_ollama import *",
    '/v1", "api_key": "none"': '"',
    "ChatOpenAI": "ChatOllama",
    "OpenAIEmbeddings": "OllamaEmbeddings",
    "check_embedding_ctx_length=False, ": "",
}
VARIANTS = [
    ("LangChain", LANGCHAIN_OLLAMA),
    (
        "LangChain",
        {
            "llm = ChatOpenAI": "from langchain_anthropic import ChatAnthropic\nllm = ChatAnthropic",
            '"chat", **server': f'"chat", base_url="{DOCUMENTED_URL}", api_key="none"',
        },
    ),
    ("LangChain", {'model="chat", ': 'model="chat", use_responses_api=True, '}),
    ("pydantic-ai", {"OpenAIChatModel": "OpenAIResponsesModel"}),
    (
        "pydantic-ai",
        {
            "OpenAIChatModel": "AnthropicModel",
            "OpenAIProvider": "AnthropicProvider",
            ".openai": ".anthropic",
            "/v1": "",
        },
    ),
    ("LiteLLM", {'"openai/chat"': '"anthropic/chat"', "/v1": "", '"openai/embed"': '"ollama/embed"'}),
    ("LiteLLM", {'"openai/chat"': '"ollama_chat/chat"', "/v1": "", '"openai/embed"': '"ollama/embed"'}),
    (
        "LlamaIndex",
        {
            "openai_like": "ollama",
            "OpenAILike": "Ollama",
            '"api_base"': '"base_url"',
            '/v1", "api_key": "none"': '"',
            "is_chat_model=True, is_function_calling_model=True, context_window=32768, ": "",
        },
    ),
]


def write_reply(messages, options):
    tool_names = [tool.get("function", tool)["name"] for tool in options.get("tools") or ()]
    if "read_file" in tool_names and messages[-1]["role"] != "tool":
        return format_tool_call("read_file", path="notes.txt")
    if output_tools := [name for name in tool_names if name != "read_file"]:
        return format_tool_call(output_tools[0], topic="knots")
    return '{"topic": "knots"}' if options.get("json_schema") else ANSWER


def run_client(arguments, directory):
    require_loopback_only()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"DO_NOT_TRACK": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}
    command = [os.environ.get("ROPEWALK_TEST_CLIENT_PYTHON", sys.executable), *map(str, arguments)]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=500)


@pytest.fixture
def run_recipe(tmp_path):
    def run_code(code, substitutions, **config_fields):
        for old, new in substitutions.items():
            assert old in code
            code = code.replace(old, new)
        (tmp_path / "notes.txt").write_text(NOTES, "utf-8")
        chat_path = write_long_context_model(tmp_path / "chat.gguf", 100_000)
        embed_path = tiny_bert.write_gguf(tmp_path / "embed.gguf")
        with serve_in_thread(chat_path, embed_path, **config_fields) as server, script_replies(write_reply):
            return run_client(["-c", SHARED_CODE + code.replace(DOCUMENTED_URL, server.url)], tmp_path)

    return run_code


@pytest.mark.parametrize(("name", "substitutions"), [*((name, {}) for name in RECIPES), *VARIANTS])
def test_recipe_calls_tools_parses_outputs_and_indexes_documents(name, substitutions, run_recipe):
    result = run_recipe(RECIPES[name], substitutions, truncate_embeddings=True)
    assert result.returncode == 0, result.stderr
    assert not [text for text in EXPECTED_OUTPUTS[name] if text not in result.stdout], result.stdout


def test_langchain_default_embeddings_get_an_error_that_names_the_setting(run_recipe):
    # tiktoken cannot download OpenAI's vocabulary here, but LlamaIndex ships a copy.
    preamble = "import llama_index.core.utils; llama_index.core.utils.get_tokenizer()\n"
    result = run_recipe(preamble + RECIPES["LangChain"], {"check_embedding_ctx_length=False, ": ""})
    assert "BadRequestError" in result.stderr and "set check_embedding_ctx_length=False" in result.stderr


def test_long_chunks_get_an_error_that_names_the_option(run_recipe):
    assert "--truncate-embeddings" in run_recipe(RECIPES["LlamaIndex"], {}).stderr


def test_litellm_recognizes_a_context_length_error(run_recipe):
    result = run_recipe(RECIPES["LiteLLM"], {'"Summarize notes.txt"': '"~" * 200_000'})
    assert "ContextWindowExceededError" in result.stderr


def test_lm_eval_log_likelihoods_match_its_transformers_back_end(tmp_path):
    """The model must be in the Hugging Face cache already."""
    model_directory = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_files_only=True)
    questions = [
        ("Which knot makes a fixed loop?", ["The bowline.", "A clove hitch", "café", "1,024"]),
        ("What is the capital of France?", ["Paris", "Oslo.", "It is the city of Paris.<|im_end|>", "東京"]),
        ("What is 12 times 12?", ["144", "124", "One hundred and forty-four.\n", "?"]),
    ]
    records = [{"question": question, "choices": choices, "label": 0} for question, choices in questions]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    task = {
        "task": "local_questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}, "cache_dir": "datasets"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))

    def compute_log_likelihoods(back_end, model_arguments):
        arguments = ["--model", back_end, "--model_args", model_arguments, "--device", "cpu", "--log_samples"]
        arguments += ["--tasks", "local_questions", "--include_path", ".", "--output_path", back_end]
        result = run_client(["-m", "lm_eval", *arguments], tmp_path)
        assert result.returncode == 0, result.stderr
        (samples_path,) = (tmp_path / back_end).rglob("samples_*.jsonl")
        samples = map(json.loads, samples_path.read_text("utf-8").splitlines())
        return np.array([[float(response[0]) for response in sample["filtered_resps"]] for sample in samples])

    with serve_in_thread(f"chat={model_directory}", load_options={"exact": True}) as server:
        actual = compute_log_likelihoods("local-completions", f"model=chat,base_url={server.url}/v1/completions")
    expected = compute_log_likelihoods("hf", f"pretrained={model_directory},dtype=float32")
    print(f"\nMaximum difference: {np.abs(actual - expected).max():.2g}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01)
