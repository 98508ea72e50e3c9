"""`ropewalk launch`, with a stand-in for each agent that calls the server as it was configured to."""

import json
import os
import subprocess
import sys

import pytest
from support import tiny_models

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The stand-in is a script with a shebang")

AGENT_SCRIPT = """
import json, os, signal, sys, urllib.request
arguments, name = sys.argv[1:], os.path.basename(sys.argv[0])
if name == "claude":
    settings = json.load(open(arguments[1]))["env"]
    assert settings.items() <= os.environ.items()
    url, key, model = (settings["ANTHROPIC_" + suffix] for suffix in ("BASE_URL", "AUTH_TOKEN", "MODEL"))
    url += "/v1"
elif name == "codex":
    config = {word.split("=")[1]: json.loads(word.split("=")[2]) for word in arguments if word.startswith("--config=")}
    url, model = config["model_providers.ropewalk.base_url"], config["model"]
    key = os.environ[config["model_providers.ropewalk.env_key"]]
else:
    provider = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])["provider"]["ropewalk"]
    url, key, (model,) = provider["options"]["baseURL"], provider["options"]["apiKey"], provider["models"]
os.kill(os.getppid(), signal.SIGINT)  # Ctrl-C reaches both processes
body = json.dumps({"model": model, "prompt": "a", "max_tokens": 1}).encode()
headers = {"Authorization": "Bearer " + key}
response = urllib.request.urlopen(urllib.request.Request(url + "/completions", body, headers))
assert key not in " ".join(arguments) and "127.0.0.1" in os.environ["no_proxy"]
print(json.dumps([json.load(response)["model"], arguments[-2:]]))
sys.exit(7)
"""


def run_launch(directory, *arguments):
    command = [sys.executable, "-m", "ropewalk", "launch", *map(str, arguments)]
    environment = os.environ | {"PATH": str(directory)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_launch_serves_the_agent_and_returns_its_status(agent, tmp_path):
    (tmp_path / agent).write_text(f"#!{sys.executable}\n{AGENT_SCRIPT}")
    (tmp_path / agent).chmod(0o755)
    model_path = tiny_models.write_gguf("qwen3", tmp_path / "tiny.gguf")
    result = run_launch(tmp_path, agent, model_path, "--log-file", tmp_path / "log", "--", "--quant", "two words")
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == ["tiny", ["--quant", "two words"]]
    assert "context of 1,024 tokens" in result.stderr and "POST" not in result.stderr
    assert "POST /v1/completions 200" in (tmp_path / "log").read_text()


def test_launch_names_the_package_of_a_missing_agent(tmp_path):
    result = run_launch(tmp_path, "codex", "absent.gguf")
    assert result.returncode == 1 and "npm install -g @openai/codex" in result.stderr
