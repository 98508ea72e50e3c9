"""Formats model descriptions for /api/tags, /api/ps and /api/show."""

import json
import math
from dataclasses import replace
from typing import Any

import numpy as np

from ropewalk.server.model_registry import ModelEntry
from ropewalk.server.serialization import JsonObject, format_timestamp
from ropewalk.tasks.describe import ModelDescription

_MAX_METADATA_ARRAY_LENGTH = 64  # a longer array is sent as [], unless `verbose` is set


def format_model_summary(entry: ModelEntry, description: ModelDescription) -> JsonObject:
    """Return the fields that /api/tags and /api/ps share for one model."""
    return {
        "name": entry.name,
        "model": entry.name,
        "size": description.file_bytes,
        "digest": entry.digest,
        "details": _format_details(entry, description),
        "capabilities": description.capabilities,
    }


def format_model_info(
    entry: ModelEntry, description: ModelDescription, verbose: bool, include_system: bool
) -> JsonObject:
    """Return the body of an /api/show response. This reads the model's metadata from disk."""
    preset = description.preset if include_system else replace(description.preset, system=None)
    parameters = [
        f"{name} {json.dumps(value)}"
        for name, values in preset.options.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    modelfile_lines = [f"FROM {entry.parent or entry.name}"]
    if preset.system:
        modelfile_lines.append(f'SYSTEM """{preset.system}"""')
    modelfile_lines += [f"PARAMETER {parameter}" for parameter in parameters]
    metadata = {key: _to_json_value(value, verbose) for key, value in description.read_metadata().items()}
    metadata["general.parameter_count"] = description.parameter_count
    metadata[f"{description.architecture}.context_length"] = description.context_length
    return {
        "modelfile": "\n".join(modelfile_lines),
        "parameters": "\n".join(parameters),
        "template": description.template or "",
        "system": preset.system or "",
        "details": _format_details(entry, description),
        "model_info": metadata,
        "capabilities": description.capabilities,
        "modified_at": format_timestamp(entry.modified_time),
    }


def _format_details(entry: ModelEntry, description: ModelDescription) -> JsonObject:
    return {
        "parent_model": entry.parent,
        "format": description.format,
        "family": description.architecture,
        "families": [description.architecture],
        "parameter_size": description.parameter_size,
        "quantization_level": description.quantization,
    }


def _to_json_value(value: Any, verbose: bool) -> Any:
    if isinstance(value, np.ndarray | list):
        items = value if verbose or len(value) <= _MAX_METADATA_ARRAY_LENGTH else value[:0]
        return [_to_json_value(item, verbose) for item in (items.tolist() if isinstance(items, np.ndarray) else items)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
