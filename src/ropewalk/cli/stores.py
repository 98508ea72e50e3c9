"""`ropewalk pull`, `list`, `show` and `rm`: manage the locally stored models."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress

import click

from ropewalk.cli.options import model_argument, quant_option
from ropewalk.cli.shell_completion import complete_stored_models
from ropewalk.cli.terminal import print_stderr, write_stdout
from ropewalk.errors import Error

_SHORT_CONTEXT_LENGTH = 4096  # `show` reports the memory for this length and for the full context


@click.command(short_help="Download or update a hub model.")
@click.argument("names", nargs=-1, required=True, metavar="NAME...", shell_complete=complete_stored_models)
def pull(names: tuple[str, ...]) -> None:
    """Download or update a hub model: owner/repo, or owner/repo:Q4_K_M.

    \b
    Example:
      ropewalk pull HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from ropewalk.tasks.stores import pull_model

    for name in names:
        model = pull_model(name)
        print_stderr(f"{model.name} is ready ({_format_bytes(model.size)}).")


@click.command("list", short_help="List the models on this machine.")
def list_models() -> None:
    """List the models in the Hugging Face cache and in Ollama's store.

    \b
    Example:
      ropewalk list
    """
    from ropewalk.formats.stores.resolver import list_stored_models

    rows = []
    for model in sorted(list_stored_models(), key=lambda model: -model.modified):
        modified_date = time.strftime("%F", time.localtime(model.modified))
        with suppress(OSError):  # another process has just removed the model
            rows.append((model.name, _format_bytes(model.size), modified_date, model.store))
    if not rows:
        print_stderr("No models are stored here. Try `ropewalk pull HuggingFaceTB/SmolLM2-135M-Instruct`.")
        return
    _write_table([("NAME", "SIZE", "MODIFIED", "STORE"), *rows])


@click.command(
    short_help="Describe a model and its memory requirements.",
    epilog="MODEL is a GGUF file, a safetensors directory, or a name that `ropewalk list` shows.",
)
@model_argument
@quant_option(help="Report the memory for weights quantized to this type.")
@click.option("--template", is_flag=True, help="Print only the chat template.")
def show(model: str, quant: str | None, template: bool) -> None:
    """Describe a model and its memory requirements, without loading or downloading it.

    \b
    Examples:
      ropewalk show model.gguf
      ropewalk show HuggingFaceTB/SmolLM2-135M-Instruct --quant Q4_K_M
    """
    from ropewalk.formats.stores.resolver import resolve_model
    from ropewalk.models import ARCHITECTURES
    from ropewalk.tasks.describe import describe_model, format_parameter_count, get_available_memory

    description = describe_model(resolve_model(model, ARCHITECTURES, download=False), quant=quant)
    if template and not description.template:
        raise Error(f"{model} has no chat template of its own.")
    if template:
        write_stdout(f"{description.template}\n")
        return
    type_fractions = ", ".join(
        f"{name} {count / description.parameter_count:.1%}"
        for name, count in description.parameter_counts_by_type.items()
    )
    weight_bytes = description.weight_bytes
    context_length = description.context_length
    memory_totals = "; ".join(
        f"{_format_bytes(weight_bytes + description.compute_cache_bytes(length))} with {length:,} tokens"
        for length in sorted({min(_SHORT_CONTEXT_LENGTH, context_length), context_length})
    )
    available_memory = _format_bytes(get_available_memory())
    preset = description.preset
    active_size = format_parameter_count(description.active_parameter_count)
    experts = (
        f"{description.used_expert_count} of {description.expert_count} per token; {active_size} active parameters"
    )
    rows = {
        "Architecture": description.architecture,
        "Parameters": description.parameter_size,
        "Experts": experts if description.expert_count else "",
        "Size": f"{_format_bytes(description.file_bytes)} of {description.format}",
        "Context": f"{context_length:,} tokens",
        "Quantization": description.quantization,
        "Stored types": type_fractions,
        "Capabilities": ", ".join(description.capabilities),
        "Memory": f"{_format_bytes(weight_bytes)} for weights; {memory_totals} ({available_memory} is free)",
        "Adapter": ", ".join(map(str, preset.adapters)),
        "System": " ".join((preset.system or "").split()),
        "Options": ", ".join(f"{name} {json.dumps(value)}" for name, value in preset.options.items()),
        "Template": "" if description.is_embedding_model else _summarize_template(description.template),
    }
    _write_table([(label, value) for label, value in rows.items() if value])


@click.command(short_help="Remove a model from the Hugging Face cache.")
@click.argument("names", nargs=-1, required=True, metavar="NAME...", shell_complete=complete_stored_models)
@click.option("--all", "remove_all", is_flag=True, help="Remove every cached file of the repository.")
def rm(names: tuple[str, ...], remove_all: bool) -> None:
    """Remove a model that `ropewalk list` shows from the Hugging Face cache. Ollama's store is never changed.

    \b
    Example:
      ropewalk rm HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from ropewalk.tasks.stores import remove_model

    for name in names:
        freed_bytes = remove_model(name, remove_all)
        print_stderr(f"Removed {name}, which freed {_format_bytes(freed_bytes)}.")


def _summarize_template(template: str | None) -> str:
    if not template:
        return "the architecture's built-in default"
    text = " ".join(template.split())
    return text if len(text) <= 80 else f"{text[:60]}… (--template prints it in full)"


def _format_bytes(byte_count: int) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:.1f} GB"
    return f"{byte_count / 1e6:.{int(byte_count < 1e7)}f} MB"


def _write_table(rows: Sequence[Sequence[str]]) -> None:
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    write_stdout("".join("   ".join(map(str.ljust, row, column_widths)).rstrip() + "\n" for row in rows))
