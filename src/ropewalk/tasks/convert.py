"""Writes any loadable model as one GGUF file, which llama.cpp also loads."""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends import Backend, open_backend
from ropewalk.engine.params import SamplingParams
from ropewalk.engine.retrieval import RERANK_TEMPLATE_KEY, RetrievalProcessor
from ropewalk.formats import Checkpoint, StoredTensor
from ropewalk.formats.atomic_write import StrPath, write_atomically
from ropewalk.formats.checkpoint import CHAT_TEMPLATE_KEY
from ropewalk.formats.gguf_filenames import get_projector_filename
from ropewalk.formats.gguf_writer import OutputTensor, write_gguf, write_gguf_in_place
from ropewalk.formats.lora import LoRAMatrices
from ropewalk.formats.mmproj import (
    FLOAT_ONLY_TENSORS,
    export_mmproj_metadata,
    export_mmproj_tensors,
    remove_vision_encoder,
)
from ropewalk.formats.output_file import check_writable, reserve_output
from ropewalk.formats.provenance import ORIGIN_KEY, compute_origin, has_origin
from ropewalk.formats.quant_recipes import (
    RECIPES,
    QuantRecipe,
    WeightOverflowError,
    annotate_overflow_errors,
    get_recipe,
    select_tensor_type,
)
from ropewalk.formats.quant_types import F32, ElementType
from ropewalk.formats.stores.resolver import resolve_model
from ropewalk.formats.stores.stored_model import Preset, StoredModel
from ropewalk.models import ARCHITECTURES, ModelConfig, get_architecture, open_checkpoint, open_projector
from ropewalk.models.pooled_head import is_reranker
from ropewalk.models.registry import get_projector_spec
from ropewalk.models.validation import validate_checkpoint, validate_vision_encoder
from ropewalk.text import load_tokenizer
from ropewalk.text.tokenizer.gguf_export import export_gguf_tokenizer

type ProgressCallback = Callable[[int, int], None]

_CHUNK_ELEMENT_COUNT = 2 << 20


def convert(
    source: StrPath,
    out: StrPath,
    *,
    mmproj: StrPath | None = None,
    quant: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Path:
    """Write a model as one GGUF file.

    Args:
        source: A GGUF file, a transformers directory, a hub name or a model in Ollama's store.
        out: The output file. A vision encoder is written beside it, with the prefix `mmproj-`.
        mmproj: The model's vision projector, if it is not found automatically.
        quant: "F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M" or "Q4_0". By default, weights keep their type.
        overwrite: Allows replacing a file that is not an earlier conversion of `source`.
        threads: As in `load`.
        progress: Called with the bytes of weights written so far, and their total.

    Returns:
        The path of the output file.

    Raises:
        ropewalk.Error: If the model cannot be loaded, an option is invalid, or `out` cannot be written.
    """
    recipe = get_recipe(quant)
    backend = open_backend(threads)
    model, projector = open_for_export(backend, source, out, mmproj)
    with reserve_model_output(out, model, projector, "convert", overwrite=overwrite) as origin:
        return write_model(backend, out, model, projector, recipe, origin=origin, adapter={}, progress=progress)


def get_projector_path(out: StrPath) -> Path:
    """Return the path of the mmproj file that is written beside the model `out`."""
    path = Path(out).expanduser()
    return path.with_name(get_projector_filename(path.name))


def open_for_export(
    backend: Backend, source: StrPath, out: StrPath, mmproj: StrPath | None, *other_inputs: StrPath
) -> tuple[Checkpoint, Checkpoint | None]:
    """Return the validated model and projector, after checking that `out` is writable and overwrites no input."""
    check_writable(out, source, *other_inputs)  # before any download
    resolved = resolve_model(source, ARCHITECTURES)
    if isinstance(resolved, StoredModel) and replace(resolved.preset, adapters=()) != Preset():
        logging.getLogger("ropewalk").warning(
            f"The template, system prompt, messages and parameters in the Modelfile of {resolved.name} are not written."
        )
    checkpoint = open_checkpoint(resolved)
    SamplingParams.from_checkpoint(checkpoint)  # validates the sampling metadata
    model = validate_checkpoint(checkpoint, backend)
    projector = open_projector(checkpoint, mmproj)
    if projector:
        validate_vision_encoder(projector, ModelConfig(model), backend)
    return model, projector


@contextmanager
def reserve_model_output(
    out: StrPath, model: Checkpoint, projector: Checkpoint | None, operation: str, *inputs: StrPath, overwrite: bool
) -> Iterator[str]:
    """Reserve `out` and the projector's path beside it, and yield the origin that `write_model` records in both.

    The second path is reserved for a text model too if a file is there, because loading would adopt that file.
    """
    origin = compute_origin(operation, *filter(None, (model, projector)))
    projector_path = get_projector_path(out)
    with ExitStack() as exit_stack:
        for path in (out, projector_path) if projector or os.path.exists(projector_path) else (out,):
            exit_stack.enter_context(
                reserve_output(
                    path,
                    *filter(None, (model, projector, *inputs)),
                    overwrite=overwrite,
                    is_earlier_output=partial(has_origin, origin),
                )
            )
        yield origin


def write_model(
    backend: Backend,
    out: StrPath,
    model: Checkpoint,
    projector: Checkpoint | None,
    recipe: QuantRecipe | None,
    *,
    origin: str,
    adapter: Mapping[str, LoRAMatrices],
    progress: ProgressCallback | None,
    select_merged_type: Callable[[LoRAMatrices, StoredTensor], ElementType] | None = None,
    chat_template: str | None = None,
) -> Path:
    """Write `model` and `projector` with `adapter` merged into their weights, and return the model's path.

    `select_merged_type` overrides `recipe` for the adapted tensors, and `chat_template` replaces the model's template.
    """
    is_hf_model = model.path.is_dir()
    if projector:
        model = remove_vision_encoder(model)
    if prepare_export := get_architecture(model).prepare_export:
        model = prepare_export(model)

    mmproj_tensors: dict[str, StoredTensor] = {}
    if projector:
        mmproj_tensors, adapter = _export_projector_tensors(projector, adapter)

    def build_output_tensor(name: str, tensor: StoredTensor) -> OutputTensor:
        if name in FLOAT_ONLY_TENSORS:  # small, and already merged. llama.cpp does not accept every float type for them
            return encode_tensor(backend, name, tensor, F32)
        if (lora := adapter.get(name)) and select_merged_type:
            return encode_tensor(backend, name, tensor, select_merged_type(lora, tensor), lora)
        return encode_tensor(backend, name, tensor, select_tensor_type(name, tensor, model, recipe), lora)

    metadata = _export_hf_metadata(model) if is_hf_model else {**model.metadata, **model.typed_numbers}
    metadata[ORIGIN_KEY] = origin
    if chat_template:
        metadata[CHAT_TEMPLATE_KEY] = chat_template
    text_tensors = {name: build_output_tensor(name, tensor) for name, tensor in model.tensors.items()}
    vision_tensors = {name: build_output_tensor(name, tensor) for name, tensor in mmproj_tensors.items()}
    vision_bytes = sum(tensor.nbytes for tensor in vision_tensors.values())
    total_bytes = vision_bytes + sum(tensor.nbytes for tensor in text_tensors.values())

    def offset_progress(offset: int) -> ProgressCallback | None:
        return progress and (lambda written_bytes, _: progress(offset + written_bytes, total_bytes))

    with ExitStack() as stack:  # if writing either file fails, neither existing file is replaced
        if projector:
            temporary_path = stack.enter_context(write_atomically(get_projector_path(out)))
            vision_metadata = export_mmproj_metadata(projector, get_projector_spec(projector))
            vision_metadata |= _build_file_type_metadata(vision_tensors) | {ORIGIN_KEY: origin}
            write_gguf_in_place(temporary_path, vision_metadata, vision_tensors, offset_progress(0))
        metadata |= _build_file_type_metadata(text_tensors, recipe)
        write_gguf(out, metadata, text_tensors, offset_progress(vision_bytes))
    if not projector and os.path.exists(stale_projector_path := get_projector_path(out)):
        stale_projector_path.unlink()
    return Path(out).expanduser()


def encode_tensor(
    backend: Backend, name: str, tensor: StoredTensor, target_type: ElementType, lora: LoRAMatrices | None = None
) -> OutputTensor:
    """Return `tensor` plus `lora`, encoded lazily in chunks of rows. An unchanged tensor keeps its bytes."""

    def iter_chunks() -> Iterator[NDArray[Any]]:
        row_count, *row_shape = tensor.shape
        rows_per_chunk = max(1, _CHUNK_ELEMENT_COUNT // math.prod(row_shape)) if row_shape else row_count
        for start in range(0, row_count, rows_per_chunk):
            stop = start + rows_per_chunk
            chunk = tensor.read(start, stop).reshape(-1, tensor.type.get_row_bytes(tensor.shape[-1]))
            with annotate_overflow_errors(name), np.errstate(all="ignore"):  # encoding rejects non-finite values
                if lora:
                    merged = tensor.type.decode(chunk) + lora.compute_weight_delta(slice(start, stop))
                    chunk = backend.encode_rows(target_type, merged)
                elif target_type is not tensor.type:
                    chunk = backend.encode_rows(target_type, chunk, tensor.type)
                elif not tensor.type.is_finite(chunk):
                    raise WeightOverflowError(target_type, math.nan)
            yield chunk

    return OutputTensor(target_type, tensor.shape, iter_chunks())


def _export_projector_tensors(
    projector: Checkpoint, adapter: Mapping[str, LoRAMatrices]
) -> tuple[dict[str, StoredTensor], dict[str, LoRAMatrices]]:
    """Return the tensors of an mmproj file, and the part of `adapter` that is not yet merged into them.

    A tensor is merged here if the file has it under another name or in another layout than the adapter does.
    """

    def merge_tensor(tensor: StoredTensor, lora: LoRAMatrices) -> StoredTensor:
        return StoredTensor.from_float32_factory(
            tensor.shape, lambda: tensor.decode() + lora.compute_weight_delta(slice(None))
        )

    spec = get_projector_spec(projector)
    exported = export_mmproj_tensors(projector, spec)
    merged = {
        name: merge_tensor(tensor, adapter[name])
        for name, tensor in projector.tensors.items()
        if name in adapter and (name in FLOAT_ONLY_TENSORS or exported.get(name) is not tensor)
    }
    remaining = {name: lora for name, lora in adapter.items() if name not in merged}
    return export_mmproj_tensors(replace(projector, tensors={**projector.tensors, **merged}), spec), remaining


def _build_file_type_metadata(tensors: Mapping[str, OutputTensor], recipe: QuantRecipe | None = None) -> dict[str, int]:
    """Without `recipe`, the file type is that of the recipe named after the layers' most common type, if any."""
    parameter_counts: Counter[ElementType] = Counter()
    for name, tensor in tensors.items():
        parameter_counts[tensor.type] += math.prod(tensor.shape) if "blk." in name else 0
    recipe = recipe or RECIPES.get(parameter_counts.most_common(1)[0][0].name)
    metadata = {"general.file_type": recipe.file_type} if recipe else {}
    return metadata | {"general.quantization_version": 2}


def _export_hf_metadata(model: Checkpoint) -> dict[str, Any]:
    """Return the metadata of a transformers directory, with its name and its tokenizer."""
    vocab_size = model.tensors["token_embd.weight"].shape[0]
    metadata = {**model.metadata, "general.type": "model", "general.name": model.name}
    metadata |= export_gguf_tokenizer(model, vocab_size)
    if is_reranker(config := ModelConfig(model)):
        processor = RetrievalProcessor(config, load_tokenizer(model), config.context_length, vocab_size)
        if processor.pair_template:
            metadata[RERANK_TEMPLATE_KEY] = processor.pair_template
            labels = (
                ["yes", "no"][: model.tensors["cls.output.weight"].shape[0]]
                if "cls.output.weight" in model.tensors
                else []
            )
            metadata |= {config.get_full_key("classifier.output_labels"): labels} if labels else {}
    if (key := "general.sampling.top_k") in metadata:
        metadata[key] = np.int32(metadata[key])
    return metadata
