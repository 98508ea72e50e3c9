"""Real servers on free ports of the loopback interface, with the official clients."""

import re
import subprocess
import sys
from contextlib import closing, contextmanager

import anthropic
import httpx
import ollama
import openai

from ropewalk.server.config import ServerConfig
from ropewalk.server.launcher import serve_in_background
from ropewalk.server.model_registry import ModelRegistry
from support.polling import wait_until


class ServerClients:
    """An httpx, an OpenAI, an Anthropic and an Ollama client for the server at `url`."""

    def __init__(self, url, api_key="none"):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)
        http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)  # certificates are slow to load
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=http_client)
        http_client = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=api_key, max_retries=0, http_client=http_client)
        self.ollama = ollama.Client(url, trust_env=False, verify=False)

    def get_metric(self, name):
        """Return the Prometheus sample `name`, which includes its labels, or 0 if there is none."""
        match = re.search(rf"^{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        return float(match[1]) if match else 0

    def close(self):
        for client in (self.http, self.openai, self.anthropic, self.ollama._client):
            client.close()


def serve_in_thread(*models, adapters=(), load_options=None, **config_fields):
    """Return a context manager that serves `models` and `adapters` in this process."""
    registry = ModelRegistry(load_options=load_options or {})
    for model in models:
        registry.add_model(str(model))
    for adapter in adapters:
        registry.add_adapter(str(adapter))
    return serve_registry(registry, **config_fields)


@contextmanager
def serve_registry(registry, **config_fields):
    """Serve `registry` on a thread. Yield `ServerClients`, with the server's `manager` as an attribute."""
    with serve_in_background(registry, ServerConfig(**{"port": 0} | config_fields)) as server:
        clients = ServerClients(server.url, config_fields.get("api_key", "none"))
        clients.manager = server.service.manager
        with closing(clients):
            yield clients


@contextmanager
def serve_in_subprocess(log_path, *arguments, env=None, prefix=()):
    """Run `ropewalk serve`, logging to `log_path`. Yield `ServerClients`, with the `process` as an attribute."""
    command = [*prefix, sys.executable, "-m", "ropewalk", "serve", "--port", "0", *map(str, arguments)]
    with log_path.open("w") as file, subprocess.Popen(command, stderr=file, env=env) as process:
        try:
            wait_until(lambda: "Listening on" in log_path.read_text() or process.poll() is not None)
            assert process.poll() is None, log_path.read_text()
            clients = ServerClients(re.search(r"Listening on (\S+)", log_path.read_text())[1])
            clients.process = process
            yield clients
            clients.close()
        finally:
            process.terminate()
