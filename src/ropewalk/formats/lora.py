"""LoRA adapters: GGUF files in llama.cpp's format, and PEFT directories. Whatever cannot be applied is rejected."""

import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ropewalk.errors import Error, ModelFileError, ModelNotFoundError
from ropewalk.formats.adapter_variants import transpose_matrix
from ropewalk.formats.atomic_write import StrPath
from ropewalk.formats.checkpoint import CHAT_TEMPLATE_KEY, Checkpoint, StoredTensor
from ropewalk.formats.expert_layout import split_gate_up
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.gguf_writer import OutputTensor, write_gguf
from ropewalk.formats.mmproj import VISION_TENSOR_PREFIXES
from ropewalk.formats.model_names import compare_model_names
from ropewalk.formats.peft import PEFT_CONFIG, StoredPair, read_base_name, read_peft
from ropewalk.formats.provenance import FUSED_ADAPTERS_KEY, get_fused_adapters
from ropewalk.formats.quant_types import F32
from ropewalk.formats.stores.resolver import open_model_files, resolve_model
from ropewalk.validation import validate_number, validate_path

HELD_OUT_KEY = "ropewalk.held_out_rows"  # the record count, then the indices
EMBEDDING_NAME = "token_embd.weight"  # its A is [rank, hidden_size] and its B [vocab_size, rank], as for any matrix

_FINGERPRINT_KEY = "ropewalk.base_fingerprint"
_FINGERPRINT_TENSOR_PATTERN = re.compile(r"(blk\.\d+\.(hc_)?attn|output)_norm\.weight")
_FINGERPRINT_SAMPLE_COUNT = 32  # for each norm
_FINGERPRINT_TOLERANCE = 2**-8  # the rounding error of bfloat16, the coarsest type that norms are stored in
_PROJECTION_KEY = "ropewalk.base_projection"  # the component of the base's weights along the adapter's delta
_PROJECTED_TENSOR_PATTERN = re.compile(r"blk\.\d+\.(ffn_(gate|up|down)|attn_(v|output))\.weight")  # never permuted
_PROJECTED_ROW_COUNT = 16  # of each matrix
_MIN_SIGNIFICANT_SHIFT = 2  # times the weights' RMS: five standard deviations of the noise of 2-bit quantization
_SHIFT_TOLERANCE = 0.3
_DORA_CHUNK_ROWS = 1024
_MAX_MAGNITUDE = 1e12  # its square, times any lora_scale, is finite in float32
_LORA_TENSOR_PATTERN = re.compile(
    r"(?P<base>(blk\.\d+\.(indexer\.)?\w+(?<!_norm)|output|token_embd|(v|mm)\.[\w.]+)\.weight)\.lora_[ab]"
)


class LoRAMatrices(NamedTuple):
    """The adapter of one linear layer, which adds `scale * b @ a @ x` to its output.

    The adapter of stacked experts has the expert as another, first axis of both matrices.
    """

    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank], with rows in GGUF's order
    scale: float
    # DoRA also adds `scale * row_gains[:, None] * base`, where `base` is the adapted matrix.
    row_gains: NDArray[np.float32] | None = None
    base: StoredTensor | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def compute_weight_delta(self, rows: slice) -> NDArray[np.float32]:
        """Return `rows` of the matrix that the adapter adds to the weights. For experts, return all of their rows."""
        if self.a.ndim == 3:
            return (self.scale * self.b[rows] @ self.a[rows]).reshape(-1, self.a.shape[-1])
        delta = self.scale * self.b[rows] @ self.a
        if self.row_gains is None or self.base is None:
            return delta
        start, stop, step = rows.indices(len(self.b))
        return delta + self.scale * self.row_gains[rows, None] * self.base.decode(start, stop)[::step]


def validate_lora_scale(scale: object) -> float:
    return validate_number("lora_scale", scale, "[-1e6, 1e6]")


def open_adapter(source: StrPath, base: Checkpoint, projector: Checkpoint | None = None) -> dict[str, LoRAMatrices]:
    """Read a GGUF adapter or a PEFT directory, keyed by the names of the matrices in `base` or `projector`.

    A key may be "output.weight" even if `base` ties that matrix. Raise ModelNotFoundError if `source` does not
    exist, and ModelFileError if the adapter is invalid, unsupported or made for another model.
    """
    path = validate_path("lora", source).absolute()
    if not path.exists():
        raise ModelNotFoundError(
            f"No such file or directory: {str(source)!r}. An adapter is a GGUF file or a PEFT directory."
        )
    if path.is_file() and path.with_name(PEFT_CONFIG).exists() and path.suffix in (".safetensors", ".json"):
        raise ModelFileError(f"{path.name} is a part of an adapter. Name its directory instead: {path.parent}")
    file = None if path.is_dir() else open_gguf(path)
    pairs = _read_gguf_adapter(file, base) if file else read_peft(path, base)
    if not pairs:
        raise ModelFileError(f"{path.name} holds no LoRA matrices.")
    vision_names = [name for name in pairs if name.startswith(VISION_TENSOR_PREFIXES)]
    if vision_names and projector is None:
        raise ModelFileError(
            f"{path.name} adapts a vision encoder, but {base.name} has none. Pass mmproj (--mmproj FILE)."
        )
    owners = dict.fromkeys(vision_names, projector)
    adapter = {name: _decode_pair(path.name, owners.get(name) or base, name, pair) for name, pair in pairs.items()}
    if not file:
        _check_peft_base(path, base)
    if _is_fused(base, adapter, file.get_metadata(_PROJECTION_KEY, float) if file else None):
        raise ModelFileError(
            f"{path.name} is already fused into {base.name}, and would be applied twice. "
            "Use the fused model alone, or the adapter with its base model."
        )
    return adapter


def _is_fused(base: Checkpoint, adapter: Mapping[str, LoRAMatrices], original_projection: float | None) -> bool:
    """`fuse` records the adapter. Another tool's merge shows as a move of the weights by the adapter's delta."""
    if (fused_adapters := get_fused_adapters(base)) and compute_adapter_digest(adapter) in fused_adapters:
        return True
    if original_projection is None:
        return False
    projection, weight_rms, delta_norm = _project_weights(base, adapter)
    shift = projection - original_projection
    return shift > _MIN_SIGNIFICANT_SHIFT * weight_rms and abs(shift - delta_norm) < _SHIFT_TOLERANCE * delta_norm


@np.errstate(all="ignore")
def _project_weights(base: Checkpoint, adapter: Mapping[str, LoRAMatrices]) -> tuple[float, float, float]:
    """For a sample of rows, return the weights' component along the delta, the weights' RMS and the delta's norm."""
    sums = np.zeros(4)
    for name in sorted(filter(_PROJECTED_TENSOR_PATTERN.fullmatch, adapter.keys() & base.tensors.keys())):
        weights = base.tensors[name].decode(0, _PROJECTED_ROW_COUNT).astype(np.float64)
        delta = adapter[name].compute_weight_delta(slice(_PROJECTED_ROW_COUNT)).astype(np.float64)
        if weights.shape == delta.shape:
            sums += (weights * delta).sum(), np.square(weights).sum(), np.square(delta).sum(), weights.size
    inner_product, weight_squares, delta_squares, element_count = sums
    delta_norm = float(np.sqrt(delta_squares))
    return float(inner_product / (delta_norm or 1)), float(np.sqrt(weight_squares / (element_count or 1))), delta_norm


def compute_adapter_digest(adapter: Mapping[str, LoRAMatrices]) -> str:
    """Return a digest of the `a` matrices, which does not depend on the scale or on the adapter's file format."""
    digest = hashlib.sha256()
    for name in sorted(name for name, matrices in adapter.items() if matrices.b.any()):
        digest.update(name.encode() + adapter[name].a.tobytes())
    return digest.hexdigest()


def is_adapter_of(base: Checkpoint, path: Path) -> bool:
    """Return whether `path` is an adapter that ropewalk trained on `base`. It may raise ModelFileError if it is not."""
    file = open_gguf(path)
    is_same_base = _FINGERPRINT_KEY in file.metadata and get_fused_adapters(file) == get_fused_adapters(base)
    return is_same_base and bool(_read_gguf_adapter(file, base))


def read_adapter_template(source: StrPath) -> str | None:
    """Return the chat template that an adapter was trained with, or None if it was the base model's."""
    path = Path(source).expanduser()
    return open_gguf(path).get_metadata(CHAT_TEMPLATE_KEY, str) if path.is_file() else None


class HeldOutRows(NamedTuple):
    record_count: int  # of the training data
    indices: list[int]


def read_held_out_rows(source: StrPath) -> HeldOutRows | None:
    """Return the records that an adapter's training held out, or None if there were none."""
    path = Path(source).expanduser()
    values = open_gguf(path).get_metadata(HELD_OUT_KEY, np.ndarray) if path.is_file() else None
    return None if values is None or len(values) < 2 else HeldOutRows(int(values[0]), values[1:].tolist())


def write_adapter(
    path: StrPath,
    base: Checkpoint,
    pairs: Mapping[str, tuple[ArrayLike, ArrayLike]],
    alpha: float,
    chat_template: str | None = None,
    held_out: HeldOutRows | None = None,
) -> None:
    """Write a GGUF adapter atomically. Each (a, b) is laid out as in LoRAMatrices, and its scale is alpha / rank."""
    arrays = {name: [np.asarray(values, np.float32) for values in pairs[name]] for name in sorted(pairs)}
    adapter = {name: LoRAMatrices(a, b, alpha / a.shape[-2]) for name, (a, b) in arrays.items()}
    metadata = {
        "general.architecture": base.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
        _FINGERPRINT_KEY: compute_base_fingerprint(base),
        _PROJECTION_KEY: np.float64(_project_weights(base, adapter)[0]),
        **({FUSED_ADAPTERS_KEY: get_fused_adapters(base)} if get_fused_adapters(base) else {}),
        **({CHAT_TEMPLATE_KEY: chat_template} if chat_template else {}),
        **({HELD_OUT_KEY: np.array([held_out.record_count, *held_out.indices], np.int32)} if held_out else {}),
    }
    matrices = {
        f"{name}.lora_{suffix}": values
        for name, pair in arrays.items()
        for suffix, values in zip("ab", (pair[1], pair[0].T) if name == EMBEDDING_NAME else pair, strict=True)
    }
    write_gguf(path, metadata, {name: OutputTensor(F32, values.shape, [values]) for name, values in matrices.items()})


def compute_base_fingerprint(base: Checkpoint) -> NDArray[np.float32]:
    """Return a sample of the norm weights. Training changes them, but quantization and conversion do not."""
    names = sorted(filter(_FINGERPRINT_TENSOR_PATTERN.fullmatch, base.tensors))
    norms = (base.tensors[name].decode().ravel() for name in names)
    steps = np.arange(_FINGERPRINT_SAMPLE_COUNT)
    return np.array([norm[steps * len(norm) // _FINGERPRINT_SAMPLE_COUNT] for norm in norms], np.float32).ravel()


def _read_gguf_adapter(file: Checkpoint, base: Checkpoint) -> dict[str, StoredPair]:
    if file.get_metadata("general.type", str) != "adapter":
        raise ModelFileError(f"{file.name} is a model, not a LoRA adapter.")
    if (adapter_type := file.require_metadata("adapter.type", str)) != "lora":
        raise ModelFileError(f"{file.name} is an adapter of type {adapter_type!r}, but only lora is supported.")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise ModelFileError(f"{file.name} is an activated LoRA (aLoRA), which is not supported.")
    if file.architecture != base.architecture:
        reason = f"its architecture is {file.architecture}, not {base.architecture}"
        raise _build_mismatch_error(file.name, base, reason)
    fingerprint = file.get_metadata(_FINGERPRINT_KEY, np.ndarray)
    if fingerprint is not None and not _matches_fingerprint(base, fingerprint):
        raise _build_mismatch_error(file.name, base, "it was trained on other weights")
    if not set(get_fused_adapters(file)) <= set(get_fused_adapters(base)):
        raise _build_mismatch_error(file.name, base, "it was trained on a model with another adapter fused into it")

    alpha = file.get_metadata("adapter.lora.alpha", float)
    pairs = {}
    for name in file.tensors:
        if not (match := _LORA_TENSOR_PATTERN.fullmatch(name)):
            raise ModelFileError(
                f"{file.name}: tensor {name} is not supported. Only linear layers and embeddings can be adapted."
            )
        a, b = (file.tensors.get(f"{match['base']}.lora_{suffix}") for suffix in "ab")
        if a is None or b is None:
            raise file.build_error(f"tensor {name} lacks the other half of its pair")
        if match["base"] == EMBEDDING_NAME:  # llama.cpp looks up the rows of lora_a
            a, b = transpose_matrix(b), a
        scale = alpha / a.shape[-2:][0] if alpha else 1.0
        for base_name, b_part in split_gate_up(match["base"], b, file.build_error).items():
            pairs[base_name] = StoredPair(a=a, b=b_part, scale=scale)
    return pairs


def _check_peft_base(directory: Path, base: Checkpoint) -> None:
    """PEFT records only its base's name. Compare the weights if that model is on this machine, and else the names."""
    if not (base_name := read_base_name(directory)):
        return
    architectures = {base.architecture: base.spec}
    try:
        named_base = open_model_files(resolve_model(base_name, architectures, download=False), architectures)
        is_same_model: bool | None = _matches_fingerprint(base, compute_base_fingerprint(named_base))
    except Error:
        names = base.name, base.get_metadata("general.name", str) or ""
        is_same_model = compare_model_names(base_name, names)
    if is_same_model is False:
        reason = f"its base is {base_name}. To apply it anyway, remove base_model_name_or_path from {PEFT_CONFIG}"
        raise _build_mismatch_error(directory.name, base, reason)
    if is_same_model is None:
        logging.getLogger("ropewalk").warning(
            f"{directory.name} was trained on {base_name!r}, which is not stored here to compare with {base.name}."
        )


def _matches_fingerprint(base: Checkpoint, fingerprint: NDArray[np.generic]) -> bool:
    expected = compute_base_fingerprint(base)
    # Norm weights are rounded before the offset is added, so the error is not relative to the sum.
    absolute_tolerance = _FINGERPRINT_TOLERANCE * base.spec.norm_weight_offset + 1e-7
    with np.errstate(all="ignore"):
        return fingerprint.shape == expected.shape and np.allclose(
            fingerprint, expected, rtol=_FINGERPRINT_TOLERANCE, atol=absolute_tolerance
        )


def _decode_pair(adapter_name: str, base: Checkpoint, name: str, pair: StoredPair) -> LoRAMatrices:
    """Decode `pair`, validating its shapes against matrix `name` of `base`, and its magnitudes."""
    matrix = base.tensors.get(base.output_tensor_name if name == "output.weight" else name)
    if matrix is None or len(matrix.shape) != 2 + name.endswith("_exps.weight"):
        raise _build_mismatch_error(adapter_name, base, f"it adapts a matrix {name}, which the model does not have")
    *experts, output_size, input_size = matrix.shape
    rank = pair.a.shape[-2:][0]
    if (pair.a.shape, pair.b.shape) != (
        (*experts, rank, input_size),
        (*experts, output_size, rank + pair.has_magnitude),
    ):
        reason = f"its matrices for {name} are {pair.b.shape} and {pair.a.shape}, but must multiply to {matrix.shape}"
        raise _build_mismatch_error(adapter_name, base, reason)
    matrices = LoRAMatrices(a=pair.a.decode(), b=pair.b.decode(), scale=pair.scale)
    if not all(np.abs(values).max() < _MAX_MAGNITUDE for values in (matrices.a, matrices.b, np.float64(pair.scale))):
        raise ModelFileError(
            f"{adapter_name}: its matrices for {name} have values that are huge, infinite or NaN. Train it again."
        )
    if not pair.has_magnitude:
        return matrices
    if name.removesuffix("weight") + "scale" in base.tensors:
        raise ModelFileError(f"{adapter_name} is a DoRA adapter, which needs a model without separate weight scales.")
    return _convert_dora(matrices._replace(b=matrices.b[:, :-1]), matrices.b[:, -1], matrix)


def _convert_dora(lora: LoRAMatrices, magnitudes: NDArray[np.float32], base: StoredTensor) -> LoRAMatrices:
    """DoRA rescales each row of the adapted matrix to its magnitude. That is a constant factor per row."""
    chunks = (slice(start, start + _DORA_CHUNK_ROWS) for start in range(0, len(magnitudes), _DORA_CHUNK_ROWS))
    adapted_chunks = (base.decode(rows.start, rows.stop) + lora.compute_weight_delta(rows) for rows in chunks)
    norms = np.concatenate([np.linalg.norm(chunk, axis=1) for chunk in adapted_chunks])
    factors = magnitudes / np.where(norms == 0, 1, norms)
    return LoRAMatrices(lora.a, lora.b * (lora.scale * factors[:, None]), 1.0, row_gains=factors - 1, base=base)


def _build_mismatch_error(adapter_name: str, base: Checkpoint, reason: str) -> ModelFileError:
    return ModelFileError(f"{adapter_name} was made for another model than {base.name}: {reason}.")
