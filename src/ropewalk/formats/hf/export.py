"""Maps tensors from GGUF's names and row order back to those of transformers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import InputError
from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.formats.hf.checkpoint import NON_TEXT_TENSOR_PATTERN, translate_tensor_name
from ropewalk.formats.qkv_layout import ROTARY_HEAD_COUNT_KEYS
from ropewalk.formats.rearrangement import Rearrangement, get_module_name
from ropewalk.formats.safetensors import read_weights


class HFLayout:
    """The inverse of opening a transformers directory, for the tensors of `checkpoint` that have one counterpart."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._rearrangements: Mapping[str, Rearrangement] = checkpoint.spec.build_hf_rearrangements(checkpoint)

    def get_module_path(self, gguf_name: str) -> str:
        """Return the path of the module that holds a tensor. Raise InputError if there is no such single module."""
        checkpoint = self._checkpoint
        *layer, module, _ = gguf_name.split(".")
        candidates = [hf_name for hf_name, name in checkpoint.spec.hf_module_names.items() if name == module]
        is_merged = any(module in entry.rows and len(entry.rows) > 1 for entry in self._rearrangements.values())
        if not candidates or is_merged or module.endswith("_exps") or layer[:1] not in ([], ["blk"]):
            raise InputError(f"{gguf_name} has no module of its own in transformers, so it cannot be exported.")
        stored_name = self._stored_names.get(gguf_name, "")
        hf_module = next((name for name in candidates if f".{name}." in stored_name), candidates[0])
        if module == "output":
            return hf_module
        if checkpoint.spec.uses_wordpiece:
            return f"encoder.layer.{layer[1]}.{hf_module}" if layer else hf_module
        text_model = next((f"{name}." for name in ("language_model", "text_model") if name in stored_name), "")
        return f"model.{text_model}layers.{layer[1]}.{hf_module}" if layer else f"model.{text_model}{hf_module}"

    def restore_rows(self, gguf_name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Return `values`, which has a row for each row of the tensor `gguf_name`, in the order of transformers."""
        checkpoint = self._checkpoint
        module = get_module_name(gguf_name)
        if checkpoint.spec.interleaves_qk and module in ROTARY_HEAD_COUNT_KEYS:
            head_count = checkpoint.get_metadata(f"{checkpoint.architecture}.{ROTARY_HEAD_COUNT_KEYS[module]}", int)
            head_count = head_count or checkpoint.require_metadata(
                f"{checkpoint.architecture}.attention.head_count", int
            )
            values = values.reshape(head_count, -1, 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        rows = self._rearrangements.get(module, Rearrangement()).rows.get(module)
        return values if rows is None else values[np.argsort(rows)]

    def restore_columns(self, gguf_name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Like `restore_rows`, for the columns of a matrix."""
        columns = self._rearrangements.get(get_module_name(gguf_name), Rearrangement()).columns
        return values if columns is None else values[:, np.argsort(columns)]

    @cached_property
    def _stored_names(self) -> dict[str | None, str]:
        """The names in a transformers directory show whether the text model is a part of a multimodal one."""
        checkpoint = self._checkpoint
        if not checkpoint.path.is_dir():
            return {}
        names = read_weights(checkpoint.path, lambda name: not NON_TEXT_TENSOR_PATTERN.match(name), quantized=True)
        return {translate_tensor_name(checkpoint.spec, name): name for name in names}
