"""Merges a LoRA adapter into a model's weights, and measures the error that rounding them adds."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ropewalk.backends import Backend, open_backend
from ropewalk.engine.loader import load
from ropewalk.engine.logprobs import RowReducer, compute_kl_divergence
from ropewalk.errors import Error
from ropewalk.formats import Checkpoint, StoredTensor
from ropewalk.formats.atomic_write import StrPath
from ropewalk.formats.expert_layout import ROUTER_PATTERN
from ropewalk.formats.lora import (
    EMBEDDING_NAME,
    LoRAMatrices,
    compute_adapter_digest,
    open_adapter,
    read_adapter_template,
    validate_lora_scale,
)
from ropewalk.formats.provenance import FUSED_ADAPTERS_KEY, get_fused_adapters
from ropewalk.formats.quant_recipes import WeightOverflowError, get_recipe
from ropewalk.formats.quant_types import DEQUANTIZED, F8_E4M3, F16, F32, Q8_0, ElementType
from ropewalk.tasks.convert import ProgressCallback, open_for_export, reserve_model_output, write_model

_SAMPLED_ROW_COUNT = 64
_MAX_RELATIVE_ERROR = 0.25  # the norm of a float type's rounding error, relative to that of the adapter's delta
_PROBE_PROMPT = "Who are you, and what can you do? Then tell me about something that you have learned."
_PROBE_MAX_TOKENS = 48


class Distance(NamedTuple):
    """The difference between two models' predictions."""

    kl: float  # the mean KL divergence, in nats per token
    agreement: float  # the fraction of positions with the same top-1 token
    tokens: int


@dataclass(frozen=True)
class FuseResult:
    """Both distances are from the base with the adapter. The fine-tune is preserved if `fused` is much the smaller."""

    path: Path
    fused: Distance
    base: Distance


def fuse(
    source: StrPath,
    adapter: StrPath,
    out: StrPath,
    *,
    mmproj: StrPath | None = None,
    quant: str | None = None,
    lora_scale: float = 1.0,
    overwrite: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> FuseResult:
    """Merge an adapter into a model's weights, and write them as one GGUF file.

    Args:
        source: The base model, as in `convert`.
        adapter: A GGUF adapter or a PEFT directory.
        out: The output file. A vision encoder is written as in `convert`.
        mmproj: As in `convert`.
        quant: As in `convert`. By default, tensors that are not adapted keep their bytes, and the others get a type
            that preserves the fine-tune.
        lora_scale: Multiplies the adapter's delta.
        overwrite: Allows replacing a file that was not fused from `source` and an adapter of this name.
        threads: As in `load`.
        progress: Called with the bytes of weights written so far, and their total.

    Returns:
        The output's path, and how far it and the base model are from the base with the adapter.

    Raises:
        ropewalk.Error: If an input or an option is invalid, or `out` cannot be written or loaded.
    """
    recipe = get_recipe(quant)
    lora_scale = validate_lora_scale(lora_scale)
    backend = open_backend(threads)
    model, projector = open_for_export(backend, source, out, mmproj, adapter)
    scaled_adapter = {
        name: _divide_by_output_scale(model, name, lora._replace(scale=lora.scale * lora_scale))
        for name, lora in open_adapter(adapter, model, projector).items()
        if lora_scale and (lora.b.any() or lora.row_gains is not None)
    }
    tensors = dict(model.tensors)
    metadata = dict(model.metadata)
    if scaled_adapter.keys() & {"output.weight", EMBEDDING_NAME}:
        tensors["output.weight"] = tensors[
            model.output_tensor_name
        ]  # unties the two, since an adapter changes each alone
    if scaled_adapter:
        metadata[FUSED_ADAPTERS_KEY] = [*get_fused_adapters(model), compute_adapter_digest(scaled_adapter)]
    operation = f"fuse {Path(adapter).absolute().name}"  # by name, so that a retrained adapter is the same source
    with reserve_model_output(out, model, projector, operation, adapter, overwrite=overwrite) as origin:
        path = write_model(
            backend,
            out,
            replace(model, tensors=tensors, metadata=metadata),
            projector,
            recipe,
            origin=origin,
            adapter=scaled_adapter,
            progress=progress,
            select_merged_type=None if recipe else partial(_select_merged_type, backend),
            chat_template=read_adapter_template(adapter),
        )

    try:
        projector_path = projector.path if projector and projector.path.is_file() else None
        probe = DivergenceProbe(model, adapter, lora_scale, projector_path, threads)
        return FuseResult(path=path, fused=probe.measure_distance(path), base=probe.measure_distance(model.path))
    except Error as error:
        raise type(error)(f"{path} was written, but could not be checked. {error}") from error


def _divide_by_output_scale(model: Checkpoint, name: str, lora: LoRAMatrices) -> LoRAMatrices:
    """Compensate for a `.scale` tensor, which will multiply the merged matrix `name`."""
    scale = model.tensors.get(name.removesuffix("weight") + "scale")
    if scale is None or ROUTER_PATTERN.fullmatch(name):
        return lora
    values = scale.decode()
    return lora._replace(b=(lora.b.T / np.where(values == 0, 1, values).T).T)


class DivergenceProbe:
    """Records the adapted model's logits for a fixed prompt and its greedy completion, to compare other models with.

    Only one model is loaded at a time. All run in exact mode, because quantized activations would add divergence.
    """

    def __init__(
        self, base: Checkpoint, adapter: StrPath, lora_scale: float, mmproj: StrPath | None, threads: int | None
    ) -> None:
        self._load_model = partial(load, threads=threads, exact=True)
        self._kl_reducer = RowReducer(open_backend(threads), compute_kl_divergence)
        with self._load_model(base.path, mmproj=mmproj, lora=adapter, lora_scale=lora_scale) as model:
            prompt = model.template.encode_messages([{"role": "user", "content": _PROBE_PROMPT}])[-model.info.context :]
            self._token_ids = [*prompt, *model.generate(prompt, max_tokens=_PROBE_MAX_TOKENS, temperature=0).tokens]
            self._reference_logits = model.logits(self._token_ids)

    def measure_distance(self, source: StrPath) -> Distance:
        with self._load_model(source) as model:
            logits = model.logits(self._token_ids)
        kl = self._kl_reducer(self._reference_logits, logits)[0].mean()
        agreement = np.mean(self._reference_logits.argmax(axis=1) == logits.argmax(axis=1))
        return Distance(kl=max(0.0, float(kl)), agreement=float(agreement), tokens=len(self._token_ids))


@np.errstate(all="ignore")  # values that overflow are rejected when they are written
def _select_merged_type(backend: Backend, lora: LoRAMatrices, tensor: StoredTensor) -> ElementType:
    """Return a type that preserves the delta, which is often below the resolution of 4 bits or even of bfloat16."""
    if tensor.type.block_size > 1 or tensor.type in (F8_E4M3, DEQUANTIZED):
        return F16 if tensor.shape[-1] % Q8_0.block_size else Q8_0
    if len(tensor.shape) == 3:  # sample the expert with the largest update
        expert = int(abs(lora.b).max(axis=(1, 2)).argmax())
        rows = slice(expert, expert + 1)
    else:
        rows = slice(None, None, tensor.shape[0] // _SAMPLED_ROW_COUNT + 1)
    delta = lora.compute_weight_delta(rows)
    weights = np.concatenate([tensor.decode(row, row + 1) for row in range(tensor.shape[0])[rows]])
    merged = weights.reshape(delta.shape) + delta
    for float_type in (tensor.type, F16):
        with suppress(WeightOverflowError):
            rounding_error = float_type.decode(backend.encode_rows(float_type, merged)) - merged
            if np.linalg.norm(rounding_error) <= _MAX_RELATIVE_ERROR * np.linalg.norm(delta):
                return float_type
    return F32
