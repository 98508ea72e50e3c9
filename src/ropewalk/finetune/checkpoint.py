"""Training checkpoints: the state of a run, its file format, and the fingerprint that ties it to one run."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.interface import Buffer
from ropewalk.engine.loader import ModelLoader
from ropewalk.errors import InputError, ModelFileError
from ropewalk.finetune.data.store import SampleStore
from ropewalk.formats import Checkpoint
from ropewalk.formats.lora import LoRAMatrices, compute_base_fingerprint
from ropewalk.formats.npz_archive import read_archive, validate_count, validate_finite, write_archive
from ropewalk.formats.provenance import compute_weight_digest

FORMAT_VERSION = 1

# Fingerprint keys are part of the file format. Error messages use these names for them.
_DISPLAY_NAMES = {
    "weights": "model",
    "data set": "dataset",
    "adapter to start from": "lora adapter",
    "set of pictures": "set of images",
}


@dataclass(frozen=True)
class TrainingState:
    """Everything needed to resume a run. The order of the examples is determined by the seed and the step count."""

    arrays: tuple[Buffer, ...]  # the parameters, then the optimizer's moments
    metrics: tuple[Mapping[str, float], ...] = ()  # one per completed step; each has "loss"
    validation_metrics: Mapping[int, Mapping[str, float]] = field(default_factory=dict)  # by completed steps
    best_parameters: NDArray[np.float32] | None = None  # those of `best_step`, if the run keeps them

    @property
    def parameters(self) -> NDArray[np.float32]:
        return np.asarray(self.arrays[0])

    @property
    def step_count(self) -> int:
        return len(self.metrics)

    @property
    def best_step(self) -> int | None:
        """The earliest step with the lowest validation loss. The untrained model at step 0 is not a candidate."""
        steps = filter(None, self.validation_metrics)
        return min(steps, key=lambda step: self.validation_metrics[step]["loss"], default=None)


def get_checkpoint_path(adapter_path: Path) -> Path:
    return adapter_path.with_name(adapter_path.name + ".checkpoint")


def save_checkpoint(path: Path, state: TrainingState, fingerprint: Mapping[str, Any]) -> None:
    """Write `state` atomically. `fingerprint` has the options and digests that a resuming run must match."""
    header = {
        "version": FORMAT_VERSION,
        "run": fingerprint,
        "losses": [metrics["loss"] for metrics in state.metrics],
        "validation": [(step, metrics["loss"]) for step, metrics in state.validation_metrics.items()],
        "metrics": state.metrics,
        "validation_metrics": list(state.validation_metrics.values()),
    }
    best = {} if state.best_parameters is None else {"best": state.best_parameters}
    write_archive(path, header, {"arrays": np.stack(list(map(np.asarray, state.arrays))), **best})


def load_checkpoint(path: Path, fingerprint: Mapping[str, Any], initial_state: TrainingState) -> TrainingState:
    """Return the state in `path`, whose arrays must have the shapes of those in `initial_state`.

    Raises `InputError` if the file has another `fingerprint`, and `ModelFileError` if it is damaged or has another
    format version.
    """
    with read_archive(path, ModelFileError, " Delete it to start again.") as (header, stored_arrays):
        if header["version"] != FORMAT_VERSION:
            raise ModelFileError(
                f"{path} has format version {header['version']}, not {FORMAT_VERSION}. "
                "Resume with the version of ropewalk that wrote it, or delete it to start again."
            )
        expected = json.loads(json.dumps(fingerprint))  # converts tuples to lists, as in the header
        stored = {"weights": expected["weights"]} | header["run"]  # 0.1.0 did not write this key
        if changed_keys := [key for key, value in expected.items() if stored.get(key) != value]:
            names = ", ".join(dict.fromkeys(_DISPLAY_NAMES.get(key, key) for key in changed_keys))
            raise InputError(
                f"{path} is from a run with another {names}. Use the original values, or delete it to start again."
            )
        arrays = validate_finite(stored_arrays["arrays"])
        expected_shape = (len(initial_state.arrays), len(initial_state.parameters))
        if arrays.shape != expected_shape or arrays.dtype != np.float32:
            raise ValueError(f"its arrays are {arrays.dtype}{list(arrays.shape)}, not float32{list(expected_shape)}")
        best = stored_arrays.get("best")
        if best is not None and (validate_finite(best).shape != expected_shape[1:] or best.dtype != np.float32):
            raise ValueError(f"its best parameters are {best.dtype}{list(best.shape)}")
        validation_steps = [validate_count(step) for step, _ in header["validation"]]
        validation_losses = [loss for _, loss in header["validation"]]
        validation_metrics = _parse_metrics(validation_losses, header.get("validation_metrics"))
        return TrainingState(
            arrays=tuple(arrays),
            metrics=tuple(_parse_metrics(header["losses"], header.get("metrics"))),
            validation_metrics=dict(zip(validation_steps, validation_metrics, strict=True)),
            best_parameters=best,
        )


def _parse_metrics(losses: Sequence[Any], rows: Sequence[Any] | None) -> list[dict[str, float]]:
    """Return the metrics of each step. A checkpoint of release 0.1.0 has only `losses`."""
    pairs = zip(losses, [{}] * len(losses) if rows is None else rows, strict=True)
    metrics = [{name: float(value) for name, value in (row | {"loss": loss}).items()} for loss, row in pairs]
    validate_finite(np.array([value for row in metrics for value in row.values()]))
    return metrics


def compute_input_digests(
    model_loader: ModelLoader,
    samples: SampleStore,
    validation_samples: SampleStore | None,
    initial_adapter: Mapping[str, LoRAMatrices],
) -> dict[str, str | None]:
    """Return the fingerprint entries that identify the model, the data and the initial adapter."""
    adapter_arrays = (array for pair in initial_adapter.values() for array in (pair.a, pair.b * pair.scale))
    digests = {
        "model": _hash_model(model_loader.checkpoint),
        "weights": compute_weight_digest(model_loader.checkpoint),
        "data set": samples.digest,
        "val_data": validation_samples.digest if validation_samples else None,
        "adapter to start from": _hash_arrays(adapter_arrays) if initial_adapter else None,
    }
    # An image's content hash covers every pixel and the size to which it is resized.
    image_hashes = samples.image_hashes + (validation_samples.image_hashes if validation_samples else [])
    if model_loader.projector and image_hashes:
        digests["set of pictures"] = _hash_arrays(np.frombuffer(digest, np.uint8) for digest in image_hashes)
        digests["projector"] = _hash_projector(model_loader.projector)
    return digests


def _hash_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()


def _hash_model(checkpoint: Checkpoint) -> str:
    type_ids = np.array([tensor.type.ggml_id for tensor in checkpoint.tensors.values()], np.int64)
    return _hash_arrays([compute_base_fingerprint(checkpoint), type_ids])


def _hash_projector(projector: Checkpoint) -> str:
    """Hashes each tensor's type and first row."""
    tensors = (projector.tensors[name] for name in sorted(projector.tensors))
    first_rows = (tensor.slice_rows(0, 1) if len(tensor.shape) > 1 else tensor for tensor in tensors)
    return _hash_arrays(array for row in first_rows for array in (np.int64(row.type.ggml_id), row.decode()))
