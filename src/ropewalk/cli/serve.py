"""`ropewalk serve`: the OpenAI, Anthropic and Ollama HTTP APIs, and a chat page."""

from dataclasses import replace
from typing import Any

import click

from ropewalk.cli.cluster_options import cluster_options
from ropewalk.cli.options import MODEL_HELP, POSITIVE_INT, LoadOptions, create_option_group, shared_load_options
from ropewalk.cli.shell_completion import FILE_NAME, complete_models
from ropewalk.cli.signals import exit_immediately
from ropewalk.server.config import ServerConfig, is_loopback

_DEFAULTS = ServerConfig()
_server_options = create_option_group(
    "config",
    ServerConfig,
    host=click.option("--host", default=_DEFAULTS.host, show_default=True, metavar="ADDRESS", help="Address to bind."),
    port=click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=_DEFAULTS.port,
        show_default=True,
        help="0 selects a free port.",
    ),
    api_key=click.option(
        "--api-key",
        envvar="ROPEWALK_API_KEY",
        metavar="KEY",
        help="Required client key. Or set ROPEWALK_API_KEY.",
    ),
    allowed_hosts=click.option(
        "--allow-host", "allowed_hosts", multiple=True, metavar="NAME", help="An additional Host header value, or *."
    ),
    allowed_origins=click.option(
        "--allow-origin", "allowed_origins", multiple=True, metavar="URL", help="An allowed CORS origin, or *."
    ),
    parallel=click.option(
        "--parallel", type=POSITIVE_INT, default=_DEFAULTS.parallel, metavar="N", help="Maximum concurrent requests."
    ),
    queue=click.option(
        "--queue", type=click.IntRange(min=0), default=_DEFAULTS.queue, metavar="N", help="Maximum queued requests."
    ),
    keep_alive=click.option(
        "--keep-alive",
        default=float(_DEFAULTS.keep_alive),
        metavar="SECONDS",
        help="Idle time before unloading; -1: never.",
    ),
    truncate_embeddings=click.option(
        "--truncate-embeddings", is_flag=True, help="Truncate long texts to embed, instead of rejecting them."
    ),
)


def configure_logging(file_name: str | None = None) -> None:
    """Write the server's log to `file_name`, or else to stderr."""
    import logging

    logging.basicConfig(filename=file_name, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("ropewalk").setLevel(logging.INFO)


@click.command(epilog=MODEL_HELP)
@click.argument("models", nargs=-1, metavar="[[NAME=]MODEL]...", shell_complete=complete_models)
@_server_options
@click.option("--no-api-key", is_flag=True, help="Allow a non-loopback --host without authentication.")
@click.option(
    "--lora", "adapters", type=FILE_NAME, multiple=True, metavar="[NAME=]ADAPTER[@MODEL]", help="Also serve an adapter."
)
@shared_load_options
@cluster_options
def serve(
    models: tuple[str, ...],
    config: ServerConfig,
    no_api_key: bool,
    adapters: tuple[str, ...],
    load_config: LoadOptions,
    cluster_keywords: dict[str, Any],
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs, and a chat page. Without MODEL, stored models load on demand.

    \b
    Examples:
      ropewalk serve
      ropewalk serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
      ropewalk serve base=model.gguf --lora support=adapter.gguf
    """
    key = config.api_key
    if key is not None and (no_api_key or not key or not key.isascii() or not key.isprintable() or key != key.strip()):
        raise click.UsageError("--api-key must be non-empty printable ASCII, and cannot be combined with --no-api-key.")
    if not (is_loopback(config.host) or key or no_api_key):
        raise click.UsageError(
            f"--host {config.host!r} is reachable from other machines. "
            "Pass --api-key KEY, or --no-api-key to disable authentication."
        )
    if adapters and not models:
        raise click.UsageError("--lora needs a MODEL as its base.")
    if load_config.mmproj and len(models) != 1:
        raise click.UsageError("--mmproj needs exactly one MODEL.")
    if load_config.lora_scale != 1 and not adapters:
        raise click.UsageError("--lora-scale needs --lora.")

    cluster, workers = cluster_keywords["cluster"], cluster_keywords["workers"]
    if cluster is not None and not models:
        raise click.UsageError("--cluster needs a MODEL to serve.")

    from ropewalk.cluster.connection import connect_cluster, validate_cluster_options
    from ropewalk.server.launcher import run_server
    from ropewalk.server.model_registry import ModelRegistry

    validate_cluster_options(cluster, workers)
    configure_logging()
    registry = ModelRegistry(load_options=load_config.to_shared_keywords())
    for model in models:
        registry.add_model(model)
    for adapter in adapters:
        registry.add_adapter(adapter, load_config.lora_scale)
    config = config if config.keep_alive >= 0 else replace(config, keep_alive=float("inf"))
    if cluster is None:
        run_server(registry, config)
    else:
        with connect_cluster(cluster, workers) as connection:
            from ropewalk.server.replicas import start_replicas

            with start_replicas(registry, config, connection) as forwarding_middleware:
                run_server(ModelRegistry(), config, forwarding_middleware)
    exit_immediately(0)
