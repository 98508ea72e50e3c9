"""A model as a function of one flat parameter vector: its forward and backward pass over a pack."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.backends.interface import PAGE_SIZE, Buffer
from ropewalk.engine.loader import ModelLoader
from ropewalk.finetune import output_head
from ropewalk.finetune.batches import BidirectionalBatch, SharedPrefixBatch, TrainingPages
from ropewalk.finetune.data.packing import Pack
from ropewalk.finetune.graph_runner import GraphRunner
from ropewalk.finetune.losses import Loss, LossTask, TargetOutputs, TracedLoss
from ropewalk.finetune.parameters import FloatArray, LoRAParameters, ParameterLayout, flatten_arrays
from ropewalk.finetune.vision import VisionTrainer
from ropewalk.models import Decoder, Network
from ropewalk.models.moe import count_expert_activations

# The activation memory budget is the larger of these bytes and this fraction of the weights' bytes.
_MIN_ACTIVATION_BYTES = 512 << 20
_ACTIVATION_WEIGHT_FRACTION = 0.5

type GraphInputs = dict[str, T.Array]


class TrainableModel(ABC):
    """The parameter vector holds the text model's parameters and then the vision encoder's.

    Cached image features are written to a temporary file in `cache_directory`.
    """

    trains_head: bool  # whether the logits' matrix depends on the parameters

    def __init__(
        self, loader: ModelLoader, text: ParameterLayout, vision: LoRAParameters, cache_directory: Path | None
    ) -> None:
        self.loader = loader
        self.text_layout = text
        self.vision_layout = vision
        self.graph_runner = GraphRunner(loader.backend)
        self._vision_trainer = VisionTrainer(loader, vision, self.graph_runner, cache_directory)
        self._pages: TrainingPages | None = None

    @abstractmethod
    def initialize_parameters(self, seed: int) -> FloatArray:
        """Return the parameter vector at step 0."""

    @abstractmethod
    def build_network(self, matrices: Sequence[T.Array]) -> Network:
        """Return the text model for `matrices`, which have the shapes in `text_layout`."""

    @abstractmethod
    def write_parameters(self, path: Path, parameters: FloatArray, chat_template: str | None) -> None:
        """Write the trained adapter or model to `path` atomically."""

    @cached_property
    def _network_structure(self) -> Network:
        return self.build_network([T.placeholder(shape) for shape in self.text_layout.shapes])

    @cached_property
    def can_share_prefixes(self) -> bool:
        """Whether a token depends on earlier ones only through their keys and values."""
        network = self._network_structure
        has_block_keys = any(isinstance(spec, nn.BlockKeySpec) for spec in network.cache_specs)
        return not (network.state_specs or has_block_keys or self._lookup_table)

    def use_paged_attention(self, page_count: int) -> None:
        """Compute attention as the engine does, for packs that have a key layout and up to `page_count` pages."""
        self._pages = TrainingPages(self.loader.backend, self._network_structure.cache_specs, page_count)

    def compute_outputs(self, parameters: FloatArray, pack: Pack) -> FloatArray:
        """Return the `TargetOutputs.values` of `pack`."""
        inputs, _ = self._prepare_inputs(parameters, pack)
        return np.asarray(self._run_graph(None, inputs)[0])

    def compute_metrics(self, parameters: FloatArray, task: LossTask) -> FloatArray:
        """Return the results of `task.loss`, [metric_count]."""

        def build_graph(values: T.Array, sequence_indices: T.Array, *inputs: T.Array) -> list[T.Array]:
            return [T.stack(task.loss(TargetOutputs(values, sequence_indices), inputs))]

        values = self.compute_outputs(parameters, task.pack)
        return self.graph_runner.run_graph(task.loss, build_graph, values, task.pack.sequence_indices, *task.inputs)[0]

    def compute_gradient(self, parameters: FloatArray, task: LossTask) -> tuple[FloatArray, Buffer]:
        """Return the results of `task.loss`, and the gradient of the first for `parameters`."""
        pack = task.pack
        if not self.text_layout.size and not pack.images:
            return self.compute_metrics(parameters, task), np.zeros_like(parameters)
        inputs, chunk_lengths = self._prepare_inputs(parameters, pack)
        metrics, gradient = self._run_graph(task.loss, inputs, task.inputs)
        if not self.vision_layout.size:
            return np.asarray(metrics), gradient
        text_gradient, embedding_gradient = np.split(np.asarray(gradient), [self.text_layout.size])
        vision_parameters = parameters[self.text_layout.size :]
        vision_gradient = np.zeros_like(vision_parameters)
        if pack.images:
            row_gradients = embedding_gradient.reshape(len(pack.token_ids), -1)
            *chunk_gradients, _padding = np.split(row_gradients, np.cumsum(chunk_lengths))
            vision_gradient = self._vision_trainer.compute_gradient(vision_parameters, pack.images, chunk_gradients)
        return np.asarray(metrics), np.concatenate([text_gradient, vision_gradient])

    @cached_property
    def _lookup_table(self) -> nn.LookupTable | None:
        return getattr(self._network_structure, "lookup_table", None)

    def _prepare_inputs(self, parameters: FloatArray, pack: Pack) -> tuple[dict[str, NDArray[Any]], list[int]]:
        """Return the graph's inputs by name, and the row count of each pass of the vision encoder."""
        inputs: dict[str, NDArray[Any]] = {"parameters": parameters, **pack.get_arrays()}
        if self._pages and (layout := pack.key_layout):
            self._pages.commit_pages(1 + int((layout.key_first_pages + layout.key_positions // PAGE_SIZE).max()))
        if table := self._lookup_table:
            token_ids = pack.token_ids.astype(np.int64)
            if pack.images:
                token_ids[inputs["slot_indices"] >= 0] = [
                    token for image in pack.images for token in image.get_placeholder_tokens()
                ]
            inputs["table_rows"] = table.read_packed(token_ids, pack.positions)
        if not pack.images:
            return inputs, []
        chunks = self._vision_trainer.encode_images(parameters[self.text_layout.size :], pack.images)
        embeddings = np.concatenate(chunks)
        inputs["image_embeddings"] = np.pad(embeddings, ((0, len(pack.token_ids) - len(embeddings)), (0, 0)))
        return inputs, [len(chunk) for chunk in chunks]

    def _run_graph(
        self, loss: Loss | None, inputs: dict[str, NDArray[Any]], loss_inputs: Sequence[NDArray[Any]] = ()
    ) -> Sequence[Buffer]:
        """Return [outputs] without a `loss`, and otherwise [metrics, gradient]."""
        names = tuple(inputs)

        def build_graph(*placeholders: T.Array) -> list[T.Array]:
            named = dict(zip(names, placeholders, strict=False))
            if loss is None:
                return self._build_forward_graph(named)
            return self._build_backward_graph(named, partial(_apply_loss, loss, named, placeholders[len(names) :]))

        return self.graph_runner.run_on_device(("text", loss, names), build_graph, *inputs.values(), *loss_inputs)

    def _build_forward_graph(self, inputs: GraphInputs) -> list[T.Array]:
        network = self.build_network(self.text_layout.split_matrices(inputs["parameters"]))
        values = self._compute_hidden_states(network, inputs)
        if not self.loader.pooling:
            assert isinstance(network, Decoder)
            values = output_head.compute_logprobs(network, values, inputs["labels"])
        return [_mask_padding(values, inputs)]

    def _build_backward_graph(self, inputs: GraphInputs, loss: TracedLoss) -> list[T.Array]:
        """The flat gradient is for the text parameters and then, if there are vision targets, the image embeddings."""
        matrices = self.text_layout.split_matrices(inputs["parameters"])
        image_variables = [inputs["image_embeddings"]] if self.vision_layout.size and "slot_indices" in inputs else []

        def compute_loss(variables: list[T.Array]) -> tuple[T.Array, T.Array]:
            network = self.build_network(variables[: len(matrices)])
            image_inputs = {"image_embeddings": variables[-1]} if image_variables else {}
            hidden_states = self._compute_hidden_states(network, inputs | image_inputs)
            if self.loader.pooling:
                return loss(hidden_states)[0], hidden_states
            assert isinstance(network, Decoder)
            return output_head.compute_surrogate_loss(network, hidden_states, inputs["labels"], loss, self.trains_head)

        (_, values), gradients = T.value_and_grad(compute_loss)(matrices + image_variables)
        return [T.stack(loss(values)), flatten_arrays(gradients)]

    def _compute_hidden_states(self, network: Network, inputs: GraphInputs) -> T.Array:
        batch_type = BidirectionalBatch if network.bidirectional else nn.PackedBatch
        if "key_sources" in inputs:
            batch: nn.PackedBatch = SharedPrefixBatch(inputs, self._pages)
        else:
            batch = batch_type(inputs["token_ids"], inputs["positions"], inputs["logits_indices"])
        if not isinstance(network, Decoder):
            return network.compute_hidden_states(batch)
        batch.table_rows = inputs.get("table_rows")
        if "slot_indices" in inputs:
            images = nn.ImageEmbeddings(inputs["image_embeddings"], inputs["slot_indices"])
            position_axes = network.select_position_axes(tuple(inputs["rotary_positions"]))
            batch.set_images(images, position_axes, inputs["last_visible_indices"])
        recomputed_layer_count = self._count_recomputed_layers(network, len(batch.token_ids))
        return network.compute_hidden_states(batch, recomputed_layer_count=recomputed_layer_count)

    def _count_recomputed_layers(self, decoder: Decoder, token_count: int) -> int:
        """Return how many layers use gradient checkpointing.

        The count must not depend on the available memory, or a resumed run could give different results.
        """
        config = self.loader.config
        head_size = next((spec.head_size for spec in decoder.cache_specs), 0)
        attention_size = 2 * (config.head_count + config.kv_head_count) * head_size
        mixer_size = max(attention_size, 10 * (config.get_value(int, "ssm.inner_size") or 0))
        residual_size = 6 * config.hidden_size * (config.get_value(int, "hyper_connection.count") or 1)
        ffn_size = 3 * config.intermediate_size + count_expert_activations(config)
        bytes_per_layer = 4 * token_count * (ffn_size + residual_size + mixer_size)
        budget_bytes = max(_MIN_ACTIVATION_BYTES, _ACTIVATION_WEIGHT_FRACTION * self.loader.weights.nbytes)
        return max(0, config.layer_count - int(budget_bytes // bytes_per_layer))


def _mask_padding(values: T.Array, inputs: GraphInputs) -> T.Array:
    return T.where(inputs["sequence_indices"].reshape(-1, *[1] * (values.ndim - 1)) < 0, 0, values)


def _apply_loss(loss: Loss, inputs: GraphInputs, loss_inputs: Sequence[T.Array], values: T.Array) -> Sequence[T.Array]:
    return loss(TargetOutputs(_mask_padding(values, inputs), inputs["sequence_indices"]), loss_inputs)
