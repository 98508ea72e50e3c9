"""Writes an adapter as a PEFT directory, or a GGUF model as a transformers directory."""

import json
import logging
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from ropewalk import tensor as T
from ropewalk.backends import Backend, open_backend
from ropewalk.errors import InputError
from ropewalk.formats import Checkpoint, StoredTensor
from ropewalk.formats.atomic_write import StrPath, build_write_error
from ropewalk.formats.hf.export import HFLayout
from ropewalk.formats.lora import EMBEDDING_NAME, open_adapter, read_adapter_template
from ropewalk.formats.mmproj import VISION_TENSOR_PREFIXES
from ropewalk.formats.peft import PEFT_CONFIG, PEFT_WEIGHTS
from ropewalk.formats.quant_types import BF16, F16, F32
from ropewalk.formats.safetensors import WEIGHTS_FILENAME
from ropewalk.formats.safetensors_writer import write_safetensors
from ropewalk.models import Decoder, ModelConfig, get_decoder_builder, open_checkpoint, open_projector
from ropewalk.models.trainable import CONSTANT_TENSORS
from ropewalk.models.validation import ShapeOnlyWeights, validate_checkpoint
from ropewalk.tasks.export_config import build_hf_config, validate_exportable
from ropewalk.text import load_tokenizer
from ropewalk.text.tokenizer.gguf_export import build_verification_text
from ropewalk.text.tokenizer.hf_export import export_hf_tokenizer
from ropewalk.validation import validate_path

_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def export(source: StrPath, adapter: StrPath | None = None, *, out: StrPath, overwrite: bool = False) -> Path:
    """Write a directory that PEFT or transformers loads, and return its path.

    Args:
        source: A model, as in `load`. Without `adapter`, it must be GGUF; quantized weights are written as F16.
        adapter: A GGUF adapter of `source`, to write instead of the model.
        out: A new or empty directory.
        overwrite: Allows any directory that is not an input. Only files of the same names are replaced.

    Raises:
        ropewalk.Error: If an input is invalid or has no equivalent in the other format, or `out` cannot be written.
    """
    backend = open_backend(None)
    model = validate_checkpoint(open_checkpoint(source), backend)
    if (exported_path := model.path if adapter is None else validate_path("adapter", adapter)).is_dir():
        raise InputError(f"{exported_path} is already a directory in that format. Export takes a GGUF file.")
    with _write_directory(out, model, overwrite) as directory:
        if adapter is None:
            _write_model(directory, model, backend)
        else:
            _write_adapter(directory, model, adapter)
    return Path(out).expanduser()


@contextmanager
def _write_directory(out: StrPath, model: Checkpoint, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary directory, whose files are moved to `out` if the `with` body succeeds."""
    path = validate_path("out", out).resolve()
    try:
        if path == model.path.resolve() or (path.exists() and not path.is_dir()):
            raise build_write_error(out, "it is a file or the model's own directory. Choose another path")
        if not overwrite and path.exists() and any(path.iterdir()):
            raise build_write_error(out, "it is not empty. Choose another path, or pass overwrite=True (--overwrite)")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=path if path.exists() else path.parent) as temporary_path:
            (directory := Path(temporary_path, path.name or "export")).mkdir()
            yield directory
            if not path.exists():
                directory.rename(path)
                return
            for file in directory.iterdir():
                file.replace(path / file.name)
    except OSError as error:
        raise build_write_error(out, error.strerror or str(error)) from error


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, ensure_ascii=False, indent=None if "model" in values else 2) + "\n", "utf-8")


def _write_adapter(directory: Path, model: Checkpoint, adapter: StrPath) -> None:
    layout = HFLayout(model)
    pairs = open_adapter(adapter, model, open_projector(model))
    arrays: dict[str, Any] = {}
    ranks = {}
    alphas = {}
    for name, pair in pairs.items():
        module = layout.get_module_path(name)
        a, b = layout.restore_columns(name, pair.a), layout.restore_rows(name, pair.b)
        if name == EMBEDDING_NAME:
            arrays |= {f"{module}.lora_embedding_A": b.T, f"{module}.lora_embedding_B": a.T}
        else:
            arrays |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        ranks[module] = pair.rank
        alphas[module] = round(pair.scale * pair.rank, 9)
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    base_name = model.name if re.fullmatch(r"[\w.-]+/[\w.-]+", model.name) else os.fspath(model.path)
    config = {
        "peft_type": "LORA",
        "task_type": "FEATURE_EXTRACTION" if model.spec.uses_wordpiece else "CAUSAL_LM",
        "base_model_name_or_path": base_name if model.path.is_dir() else None,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(ranks),
        "rank_pattern": {module: value for module, value in ranks.items() if value != rank},
        "alpha_pattern": {module: value for module, value in alphas.items() if value != alpha},
    }
    _write_json(directory / PEFT_CONFIG, config)
    tensors = {
        f"base_model.model.{name}": StoredTensor.from_float32_factory(values.shape, values.copy)
        for name, values in arrays.items()
    }
    write_safetensors(directory / PEFT_WEIGHTS, tensors)
    if template := read_adapter_template(adapter):
        (directory / "chat_template.jinja").write_text(template, "utf-8")


def _write_model(directory: Path, model: Checkpoint, backend: Backend) -> None:
    validate_exportable(ModelConfig(model))
    if open_projector(model):
        logging.getLogger("ropewalk").warning(
            f"Only the text model of {model.name} is exported, not its vision encoder."
        )
    decoder = _build_decoder(model, backend)
    tokenizer = load_tokenizer(model)
    token_ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": sorted(tokenizer.end_ids) or None}
    sampling = {
        name: model.metadata[f"general.sampling.{key}"]
        for key, name in _SAMPLING_KEYS.items()
        if f"general.sampling.{key}" in model.metadata
    }
    sampling = {"do_sample": True, **sampling} if sampling and sampling.get("temperature") != 0 else {}
    tokenizer_json, tokenizer_config = export_hf_tokenizer(tokenizer)
    _write_json(directory / "config.json", build_hf_config(ModelConfig(model), decoder) | token_ids)
    _write_json(directory / "generation_config.json", token_ids | sampling)
    _write_json(directory / "tokenizer.json", tokenizer_json)
    _write_json(directory / "tokenizer_config.json", tokenizer_config)
    layout = HFLayout(model)
    tensors = {
        f"{layout.get_module_path(name)}.{name.rpartition('.')[2]}": _convert_tensor(model, layout, name, backend)
        for name in model.tensors
        if name not in CONSTANT_TENSORS and not name.startswith(VISION_TENSOR_PREFIXES)
    }
    write_safetensors(directory / WEIGHTS_FILENAME, tensors)

    exported = open_checkpoint(directory)
    text = build_verification_text(tokenizer.vocabulary)
    if load_tokenizer(exported).encode(text) != tokenizer.encode(text):
        raise InputError(f"{model.name} cannot be exported: the closest tokenizer.json gives other token ids.")
    if not _has_same_structure(_build_decoder(exported, backend), decoder):
        raise InputError(f"{model.name} cannot be exported: config.json cannot express its attention or RoPE settings.")


def _convert_tensor(model: Checkpoint, layout: HFLayout, name: str, backend: Backend) -> StoredTensor:
    tensor = model.tensors[name]
    if len(tensor.shape) == 1:
        offset = model.spec.norm_weight_offset if re.search(model.spec.offset_norm_pattern, name.split(".")[-2]) else 0
        return StoredTensor.from_float32_factory(
            tensor.shape, lambda: layout.restore_rows(name, tensor.decode() - offset)
        )
    is_float = tensor.type in (F32, F16, BF16)
    return StoredTensor.from_bytes_factory(
        tensor.type if is_float else F16,
        tensor.shape,
        lambda: layout.restore_rows(name, tensor.read() if is_float else backend.encode_rows(F16, tensor.decode())),
    )


def _build_decoder(model: Checkpoint, backend: Backend) -> Decoder:
    return get_decoder_builder(model)(ModelConfig(model), ShapeOnlyWeights(model, backend))


def _has_same_structure(first: Decoder, second: Decoder) -> bool:
    """Compare the settings that are not weights. Numbers may differ by the rounding of float32."""

    def list_rope_settings(rope: T.Rope) -> tuple[Any, ...]:
        return astuple(replace(rope, scaling="none") if rope.factor == 1 else rope)

    def list_settings(decoder: Decoder) -> list[Any]:
        layers = [
            (layer.rope and list_rope_settings(layer.rope), layer.scale, astuple(layer.cache_spec))
            for layer in decoder.attention_layers
        ]
        return [layers, decoder.softcap, decoder.embedding_scale]

    def is_close(a: Any, b: Any) -> bool:
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            return len(a) == len(b) and all(map(is_close, a, b))
        return a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-4))

    return is_close(list_settings(first), list_settings(second))
