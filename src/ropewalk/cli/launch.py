"""`ropewalk launch`: serves a model, and runs a coding agent against it."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import click

from ropewalk.cli.agents import AGENTS, Endpoint
from ropewalk.cli.options import MODEL_HELP, LoadOptions, load_options
from ropewalk.cli.serve import configure_logging
from ropewalk.cli.shell_completion import FILE_NAME
from ropewalk.cli.signals import exit_immediately
from ropewalk.cli.terminal import print_stderr
from ropewalk.errors import Error, InputError
from ropewalk.server.config import ServerConfig

_MIN_CONTEXT_LENGTH = 32768  # an agent's instructions and tools alone take 10,000 to 25,000 tokens


@click.command(epilog=MODEL_HELP)
@click.argument("agent", type=click.Choice(list(AGENTS)))
@load_options
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS...]")
@click.option("--log-file", type=FILE_NAME, metavar="FILE", help="Append the server's log to this file.")
def launch(agent: str, arguments: tuple[str, ...], log_file: str | None, load_config: LoadOptions) -> None:
    """Serve MODEL, and run an installed coding agent against it. The agent's configuration files are not changed.

    \b
    Examples:
      ropewalk launch claude model.gguf
      ropewalk launch codex model.gguf -- exec "Explain this repository"
    """
    if not (executable := shutil.which(agent)):
        raise Error(f"{agent} is not on PATH. Install it with: npm install -g {AGENTS[agent].npm_package}")
    if load_config.lora_scale != 1 and not load_config.lora:
        raise click.UsageError("--lora-scale needs --lora.")

    from ropewalk.server.launcher import serve_in_background
    from ropewalk.server.model_registry import ModelRegistry

    registry = ModelRegistry(load_options=load_config.to_shared_keywords())
    registry.add_model(load_config.model)
    if load_config.lora:
        registry.add_adapter(load_config.lora, load_config.lora_scale)
    entry = registry.pinned_entries[-1]
    description = registry.get_description(entry)
    if description.is_embedding_model:
        raise InputError(f"{entry.name} is an embedding model, but an agent needs a generative model.")
    if description.context_length < _MIN_CONTEXT_LENGTH:
        print_stderr(
            f"warning: {entry.name} has a context of {description.context_length:,} tokens, but agents need about "
            f"{_MIN_CONTEXT_LENGTH:,}. Use another model, or a larger --ctx-size."
        )

    configure_logging(log_file or os.devnull)  # the terminal belongs to the agent
    print_stderr(f"Loading {entry.name} for {agent}")
    api_key = secrets.token_urlsafe()
    config = ServerConfig(port=0, api_key=api_key)
    with serve_in_background(registry, config) as server, tempfile.TemporaryDirectory() as directory:
        endpoint = Endpoint(server.url, api_key, entry.name, description.context_length, description.has_vision_encoder)
        invocation = AGENTS[agent].configure(endpoint, list(arguments), Path(directory))
        environment = os.environ | invocation.environment | _exempt_from_proxy(config.host)
        status = _run_agent([executable, *invocation.arguments], environment)
    exit_immediately(status)


def _exempt_from_proxy(host: str) -> dict[str, str]:
    """Return the variables that keep requests to `host`, and so the user's code, away from a configured proxy."""
    hosts = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _run_agent(command: list[str], environment: dict[str, str]) -> int:
    """Return the agent's exit status. Ctrl-C is left to the agent, and another exit signal terminates it."""
    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited
    with subprocess.Popen(command, env=environment) as process:
        try:
            status = process.wait()
        finally:
            process.terminate()
    return status if status >= 0 else 128 - status
