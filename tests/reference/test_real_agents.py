"""Claude Code, Codex and opencode, which must be on PATH, against the real server with scripted replies.

Run them in a network namespace with only loopback, as docs/integrations.md shows. With -s, they print cache hit rates.
"""

import os
import shutil
import subprocess

import pytest
from support.isolated_network import require_loopback_only
from support.scripted_replies import format_tool_call, script_replies, write_long_context_model
from support.servers import serve_in_thread

from ropewalk.cli.agents import AGENTS, Endpoint

pytestmark = pytest.mark.reference

CONTEXT_LENGTH = 400_000  # the tiny vocabulary needs about one token per character
TASK = "What does note.txt say?"
ARGUMENTS = {
    "claude": ["--print", TASK],
    "codex": ["exec", "--skip-git-repo-check", "--config", "model_reasoning_effort=low", TASK],
    "opencode": ["run", TASK],
}


def format_read_call(agent, path):
    return {
        "claude": format_tool_call("Read", file_path=str(path)),
        "codex": format_tool_call("exec_command", cmd=f"cat {path}"),
        "opencode": format_tool_call("read", filePath=str(path)),
    }[agent]


@pytest.mark.parametrize("agent", AGENTS)
def test_agent_calls_tools_and_reuses_the_prefix_cache(agent, tmp_path):
    require_loopback_only()
    executable = shutil.which(agent)
    assert executable, f"This test needs {agent} on PATH."
    (project := tmp_path / "project").mkdir()
    (home := tmp_path / "home").mkdir()
    (project / "note.txt").write_text("See knot.txt for the bowline.")
    (project / "knot.txt").write_text("It makes a fixed loop.")

    def write_reply(messages, options):
        result_count = sum(message["role"] == "tool" for message in messages)
        if not options.get("tools") or result_count == 2:
            return "The note is about a knot."
        return format_read_call(agent, project / ("note.txt", "knot.txt")[result_count])

    model_path = write_long_context_model(tmp_path / "model.gguf", CONTEXT_LENGTH)
    with serve_in_thread(model_path, api_key="sesame") as server, script_replies(write_reply) as calls:
        endpoint = Endpoint(server.url, "sesame", "model", CONTEXT_LENGTH, accepts_images=False)
        invocation = AGENTS[agent].configure(endpoint, ARGUMENTS[agent], tmp_path)
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1"} | invocation.environment
        result = subprocess.run(
            [executable, *invocation.arguments],
            cwd=project,
            env=environment,
            input="",
            capture_output=True,
            text=True,
            timeout=500,
        )
    assert result.returncode == 0 and "The note is about a knot." in result.stdout, result.stdout + result.stderr
    turns = [call for call in calls if call.options.get("tools")]
    assert len(turns) == 3 and "the bowline" in turns[1].text and "a fixed loop" in turns[2].text
    hit_rates = [turn.request.cached_token_count / len(turn.request.prompt.tokens) for turn in turns]
    print(f"\n{agent}: {len(turns[0].options['tools'])} tools, {len(turns[0].text):,} characters, cached {hit_rates}")
    assert min(hit_rates[1:]) >= 0.9
