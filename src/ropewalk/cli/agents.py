"""The arguments and environment variables that point each coding agent at a server, for one run."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_REQUEST_TIMEOUT_MS = 3_600_000  # an agent's first prompt has tens of thousands of tokens, and a CPU needs minutes
_MAX_OUTPUT_TOKENS = 32_000
_KEY_VARIABLE = "ROPEWALK_API_KEY"  # the key is never an argument, which other users could read


@dataclass(frozen=True)
class Endpoint:
    """A running server and its model."""

    url: str
    api_key: str
    model_name: str
    context_length: int
    accepts_images: bool

    @property
    def max_output_tokens(self) -> int:
        """Agents reserve this much of the context for a reply, and their defaults can exceed all of it."""
        return min(_MAX_OUTPUT_TOKENS, self.context_length // 4)


@dataclass(frozen=True)
class Invocation:
    """An agent's complete argument list, and the variables to add to its environment."""

    arguments: list[str]
    environment: dict[str, str]


def _configure_claude(endpoint: Endpoint, arguments: list[str], temporary_directory: Path) -> Invocation:
    tiers = ("FABLE", "OPUS", "SONNET", "HAIKU")
    environment = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_MODEL": endpoint.model_name,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": endpoint.model_name for tier in tiers},
        **{f"CLAUDE_CODE_USE_{provider}": "" for provider in ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS")},
        "CLAUDE_CODE_SUBAGENT_MODEL": endpoint.model_name,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context_length),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_output_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_REQUEST_TIMEOUT_MS),
    }
    # The `env` of the user's settings would override the environment, and could select another provider.
    settings_path = temporary_directory / "settings.json"
    settings_path.write_text(json.dumps({"env": environment}), "utf-8")
    return Invocation(["--settings", str(settings_path), *arguments], environment)


def _configure_codex(endpoint: Endpoint, arguments: list[str], _: Path) -> Invocation:
    settings = {
        "model": endpoint.model_name,
        "model_provider": "ropewalk",
        "model_context_window": endpoint.context_length,
        "model_providers.ropewalk.name": "ropewalk",
        "model_providers.ropewalk.base_url": f"{endpoint.url}/v1",
        "model_providers.ropewalk.env_key": _KEY_VARIABLE,
        "web_search": "disabled",
        "analytics.enabled": False,
    }
    overrides = [f"--config={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return Invocation([*overrides, *arguments], {_KEY_VARIABLE: endpoint.api_key})


def _configure_opencode(endpoint: Endpoint, arguments: list[str], _: Path) -> Invocation:
    model = {
        "limit": {"context": endpoint.context_length, "output": endpoint.max_output_tokens},
        "modalities": {"input": ["text", "image"] if endpoint.accepts_images else ["text"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": endpoint.api_key, "timeout": _REQUEST_TIMEOUT_MS},
        "models": {endpoint.model_name: model},
    }
    config = {
        "provider": {"ropewalk": provider},
        "enabled_providers": ["ropewalk"],
        **dict.fromkeys(("model", "small_model"), f"ropewalk/{endpoint.model_name}"),
    }
    return Invocation(arguments, {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"})


@dataclass(frozen=True)
class Agent:
    """`configure` takes the endpoint, the user's arguments, and a private directory that lasts for the run."""

    npm_package: str
    configure: Callable[[Endpoint, list[str], Path], Invocation]


AGENTS = {  # by executable name
    "claude": Agent("@anthropic-ai/claude-code", _configure_claude),
    "codex": Agent("@openai/codex", _configure_codex),
    "opencode": Agent("opencode-ai", _configure_opencode),
}
