"""The vision encoder in training: images to embeddings, and the embeddings' gradient to the adapter's gradient."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk import tensor as T
from ropewalk.backends.graph import Node, toposort
from ropewalk.engine.loader import ModelLoader
from ropewalk.engine.multimodal import ImageInput
from ropewalk.errors import InputError
from ropewalk.finetune.graph_runner import GraphRunner
from ropewalk.finetune.parameters import FloatArray, LoRAParameters, flatten_arrays
from ropewalk.models.vision.interface import EncoderInputs
from ropewalk.tensor.autodiff import substitute_nodes
from ropewalk.tensor.program import InputSpecs, get_input_specs


class _PartitionedEncoder:
    """The graph of one encoder pass, split into a frozen prefix and a suffix that depends on the adapter.

    The prefix's outputs, called features, are constant during a run. Unless `split_prefix` is true, the prefix is
    empty and the features are the encoder's inputs.
    """

    def __init__(
        self, model_loader: ModelLoader, lora: LoRAParameters, input_specs: InputSpecs, split_prefix: bool
    ) -> None:
        self._inputs = [T.placeholder(shape, dtype) for shape, dtype in input_specs]
        self._matrices = [T.placeholder(shape) for shape in lora.shapes]
        self._embeddings = model_loader.load_vision_encoder(lora.build_adapters(self._matrices))(*self._inputs)
        self._features = self._find_boundary_nodes() if split_prefix else self._inputs

    def _find_boundary_nodes(self) -> list[T.Array]:
        """Return the last nodes that depend on the inputs but not on the adapter."""
        adapter_dependents = set[Node](self._matrices)
        input_dependents = set[Node](self._inputs)
        nodes = toposort([self._embeddings])
        for node in nodes:
            for dependents in (adapter_dependents, input_dependents):
                if not dependents.isdisjoint(node.inputs):
                    dependents.add(node)
        used_by_suffix = {self._embeddings, *(operand for node in adapter_dependents for operand in node.inputs)}
        boundary = used_by_suffix & (input_dependents - adapter_dependents)
        return [node for node in nodes if node in boundary and isinstance(node, T.Array)]

    def compute_features(self, *inputs: T.Array) -> list[T.Array]:
        replacements = dict(zip(self._inputs, inputs, strict=True))
        return [substitute_nodes(feature, replacements) for feature in self._features]

    def compute_embeddings(self, matrices: Sequence[T.Array], features: Sequence[T.Array]) -> T.Array:
        replacements = dict(zip([*self._matrices, *self._features], [*matrices, *features], strict=True))
        return substitute_nodes(self._embeddings, replacements)


class _CacheEntry(NamedTuple):
    offset: int
    specs: InputSpecs


class _FeatureCache:
    """Stores arrays in an anonymous file in `directory`, which is deleted when the process exits.

    The directory is a parameter because /tmp is often backed by memory.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def write_arrays(self, arrays: Sequence[NDArray[np.generic]]) -> _CacheEntry:
        try:
            offset = self._file.seek(0, os.SEEK_END)
            for array in arrays:
                array.tofile(self._file)
        except OSError as error:
            raise InputError(f"Cannot write the image feature cache in {self._directory}: {error}.") from error
        return _CacheEntry(offset=offset, specs=get_input_specs(arrays))

    def read_arrays(self, entry: _CacheEntry) -> EncoderInputs:
        self._file.seek(entry.offset)
        return tuple(np.fromfile(self._file, dtype, int(np.prod(shape))).reshape(shape) for shape, dtype in entry.specs)


class VisionTrainer:
    """Runs the encoder one pass at a time, separately from the text model, so memory is independent of the image count.

    Unless the encoder's layers are LoRA targets, they run once per image, and their outputs are cached in a file in
    `cache_directory`.
    """

    def __init__(
        self, model_loader: ModelLoader, lora: LoRAParameters, graph_runner: GraphRunner, cache_directory: Path | None
    ) -> None:
        self._lora = lora
        self._graph_runner = graph_runner
        self._layers_are_frozen = not any(name.startswith("v.blk.") for name in lora.tensor_names)
        self._partition_encoder = partial(_PartitionedEncoder, model_loader, lora, split_prefix=self._layers_are_frozen)
        self._feature_cache = _FeatureCache(cache_directory)
        self._cached_passes: dict[bytes, list[tuple[InputSpecs, _CacheEntry]]] = {}  # by content hash

    def encode_images(self, parameters: FloatArray, images: Iterable[ImageInput]) -> list[FloatArray]:
        """Return the embeddings of each encoder pass of `images`, under the LoRA `parameters`."""

        def build_graph(input_specs: InputSpecs, vector: T.Array, *features: T.Array) -> list[T.Array]:
            encoder = self._partition_encoder(input_specs)
            return [encoder.compute_embeddings(self._lora.split_matrices(vector), features)]

        if not self._lora.size:  # the whole encoder is frozen, so the features are the embeddings
            return [embeddings for _, (embeddings,) in self._iterate_features(images)]
        return [
            self._graph_runner.run_graph(("vision_forward", specs), partial(build_graph, specs), parameters, *features)[
                0
            ]
            for specs, features in self._iterate_features(images)
        ]

    def compute_gradient(
        self, parameters: FloatArray, images: Iterable[ImageInput], embedding_gradients: Sequence[FloatArray]
    ) -> FloatArray:
        """Return the loss's gradient for `parameters`, given its gradient for each result of `encode_images`."""

        def build_graph(
            input_specs: InputSpecs, vector: T.Array, upstream: T.Array, *features: T.Array
        ) -> list[T.Array]:
            encoder = self._partition_encoder(input_specs)
            compute_gradients = T.grad(
                lambda matrices: (encoder.compute_embeddings(matrices, features) * upstream).sum()
            )
            return [flatten_arrays(compute_gradients(self._lora.split_matrices(vector)))]

        gradient = np.zeros_like(parameters)
        for (specs, features), upstream in zip(self._iterate_features(images), embedding_gradients, strict=True):
            inputs = parameters, upstream, *features
            gradient += self._graph_runner.run_graph(("vision_backward", specs), partial(build_graph, specs), *inputs)[
                0
            ]
        return gradient

    def _iterate_features(self, images: Iterable[ImageInput]) -> Iterator[tuple[InputSpecs, EncoderInputs]]:
        """Yield the input specs and the features of each encoder pass."""
        for image in images:
            if not self._layers_are_frozen:
                yield from ((get_input_specs(inputs), inputs) for inputs in image.processed.iter_encoder_inputs())
                continue
            if image.content_hash not in self._cached_passes:
                passes = [self._cache_features(inputs) for inputs in image.processed.iter_encoder_inputs()]
                self._cached_passes[image.content_hash] = passes
            for input_specs, entry in self._cached_passes[image.content_hash]:
                yield input_specs, self._feature_cache.read_arrays(entry)

    def _cache_features(self, inputs: EncoderInputs) -> tuple[InputSpecs, _CacheEntry]:
        input_specs = get_input_specs(inputs)

        def build_graph(*placeholders: T.Array) -> list[T.Array]:
            return self._partition_encoder(input_specs).compute_features(*placeholders)

        return input_specs, self._feature_cache.write_arrays(
            self._graph_runner.run_graph("vision_features", build_graph, *inputs)
        )
