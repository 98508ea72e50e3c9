"""A model traced once into a program, and the execution of one step over chunks of several sequences."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.backends.graph import Shape
from ropewalk.backends.interface import INDEX_DTYPE, Backend
from ropewalk.backends.recurrent_state import SequenceField
from ropewalk.engine.encoder_runner import EncoderRunner
from ropewalk.engine.kv_cache.manager import KVCacheManager, PageTable
from ropewalk.engine.kv_cache.recurrent_state import StateStep, compute_state_offsets
from ropewalk.engine.logprobs import RowReducer, compute_logsumexp
from ropewalk.engine.multimodal import compute_slot_indices
from ropewalk.formats.hf.pooling import PoolingType
from ropewalk.integer_math import ceil_div
from ropewalk.models import Decoder, Network
from ropewalk.nn.cache_spec import get_pool_layer_index
from ropewalk.tensor.reductions import retain_columns

MAX_BATCHED_TOKENS = 512  # per step
MAX_LOGIT_ROWS = 64  # per step, and therefore also the maximum number of requests in a step
_MAX_TOP_K = 128
_POSITION_AXES = ("temporal_positions", "height_positions", "width_positions")  # of M-RoPE

InputValues = dict[str, Any]  # the value of each program input, by name: an array or a list of integers


class MultimodalInputs(NamedTuple):
    """The additional inputs of a chunk in a model with a vision encoder."""

    positions: NDArray[Any]  # [3, token_count]
    attention_ends: NDArray[Any]  # [token_count]: each token attends to the indices below its entry
    image_embeddings: list[NDArray[np.float32]]  # one row for each placeholder (negative) token


class ScheduledChunk(NamedTuple):
    """The tokens of one sequence in a step, from index `start`. Output rows are computed for the last few."""

    page_tables: list[PageTable]
    start: int
    tokens: Sequence[int]
    candidate_counts: list[int]  # for each output row, how many of its largest logits are needed, or 0 for all
    token_mask: NDArray[np.uint32] | None = None  # one bit per token that may be a candidate of the first output row
    multimodal_inputs: MultimodalInputs | None = None
    draft_token_count: int = 0  # trailing tokens that are drafts
    lookahead_count: int = 0  # trailing tokens that complete a bidirectional image: they have keys but no output rows
    preceding_tokens: Sequence[int] = ()  # the last MAX_HISTORY_LENGTH tokens before `tokens`, for a lookup table
    state_step: StateStep | None = None  # in a recurrent model


class StepOutput(NamedTuple):
    """The output head's result for the requested tokens of a step."""

    rows: NDArray[np.float32]  # [row_count, vocab_size] from LogitsHead; [row_count, hidden_size] from PoolingHead
    top_k_ids: NDArray[np.int32] | None = None  # each row's candidates in rank order, or all -1 if it has too many

    def slice_rows(self, start: int, stop: int) -> StepOutput:
        return StepOutput(self.rows[start:stop], None if self.top_k_ids is None else self.top_k_ids[start:stop])


class Runner(Protocol):
    """What the scheduler, the engine core and requests need of a model. ModelRunner is the compiled implementation."""

    max_output_rows: int  # per step
    bidirectional: bool  # whether tokens attend to later ones, so that a sequence cannot be split across steps
    cache_salt: bytes  # separates its prefix cache entries from those of other runners
    encoder_runner: EncoderRunner | None
    logsumexp: RowReducer

    def execute_step(self, chunks: Sequence[ScheduledChunk]) -> StepOutput | None:
        """Return the output rows of `chunks`, in order and valid until the next step, or None if cancelled."""

    def cancel_step(self) -> None:
        """Cancel the running step from another thread."""


class PagedForwardBatch:
    """The `nn.ForwardBatch` of inference: named placeholders, their values for a step, and paged attention."""

    def __init__(
        self, network: Network, kv_cache: KVCacheManager, max_tokens: int, max_output_rows: int, accepts_images: bool
    ) -> None:
        self.inputs: dict[str, T.Array] = {}
        token_shape = (T.SymbolicDim("tokens", max_tokens),)
        self.token_ids = self.add_input("token_ids", token_shape)
        self._token_indices = self.add_input("token_indices", token_shape)
        self.logits_indices = self.add_input("logits_indices", (T.SymbolicDim("output_rows", max_output_rows),))
        self.positions: nn.Positions = self._token_indices  # a text token's rotary position is its index
        self.images: nn.ImageEmbeddings | None = None
        self.top_k_filter: T.Array | None = None
        self.token_types: T.Array | None = None
        self._is_bidirectional = network.bidirectional

        self._lookup_table: nn.LookupTable | None = None
        self._cache_specs = network.cache_specs
        self._kv_writes: dict[int, T.Array] = {}  # by cache index
        self._pool_input_names = [(f"page_table.{i}", f"table_offsets.{i}") for i in range(len(kv_cache.pools))]
        self._pools: dict[nn.KVCacheSpec, tuple[T.Array, T.Array, T.Array]] = {}
        for (spec, pool), (table_name, offsets_name) in zip(
            kv_cache.pools.items(), self._pool_input_names, strict=True
        ):
            page_table = self.add_input(table_name, (T.SymbolicDim("pages", kv_cache.max_table_size),))
            table_offsets = self.add_input(offsets_name, token_shape)
            self._pools[spec] = T.wrap_storage(pool.storage), page_table, table_offsets

        self._recurrent_states: dict[nn.RecurrentStateSpec, T.RecurrentState] = {}
        if kv_cache.states:
            slots = T.wrap_storage(kv_cache.states.pool.storage)
            sequences = self.add_input("sequences", (T.SymbolicDim("sequences", MAX_LOGIT_ROWS), len(SequenceField)))
            snapshot_slots = self.add_input("snapshot_slots", token_shape)
            for state_spec, offset in zip(
                network.state_specs, compute_state_offsets(network.state_specs), strict=False
            ):
                self._recurrent_states[state_spec] = T.RecurrentState(slots, offset, sequences, snapshot_slots)

        self._attention_ends: T.Array | None = None
        if accepts_images or network.bidirectional:
            self._attention_ends = self.add_input("attention_ends", token_shape)
        if accepts_images:
            assert isinstance(network, Decoder)
            embedding_size = network.image_embedding_size
            axes = tuple(self.add_input(name, token_shape) for name in _POSITION_AXES)
            self.positions = network.select_position_axes(axes)
            embeddings_shape = (T.SymbolicDim("image_tokens", max_tokens), embedding_size)
            self.images = nn.ImageEmbeddings(
                embeddings=self.add_input("image_embeddings", embeddings_shape, np.dtype(np.float32)),
                slot_indices=self.add_input("image_slot_indices", token_shape),
            )
            self._unused_embedding = np.zeros((1, embedding_size), np.float32)  # for a step without image tokens

    def add_input(self, name: str, shape: Shape, dtype: np.dtype[Any] = INDEX_DTYPE) -> T.Array:
        """Declare a program input, and return its placeholder."""
        self.inputs[name] = T.placeholder(shape, dtype)
        return self.inputs[name]

    def lookup_rows(self, table: nn.LookupTable) -> T.Array:
        """Return the input that holds each token's rows of `table`. A model has at most one table."""
        if self._lookup_table is None:
            self._lookup_table = table
            self.add_input("table_rows", (self.token_ids.shape[0], table.output_size), np.dtype(np.float32))
        return self.inputs["table_rows"]

    def get_recurrent_state(self, spec: nn.RecurrentStateSpec) -> T.RecurrentState:
        return self._recurrent_states[spec]

    def store_kv(self, spec: nn.KVCacheSpec, k: T.Array, v: T.Array) -> None:
        """Write every token's key and value to the pages of the cache `spec`."""
        pages, page_table, _ = self._pools[spec]
        slots = self._get_slots(spec)
        pool_layer_index = get_pool_layer_index(self._cache_specs, spec)
        self._kv_writes[spec.cache_index] = T.store_kv(k, v, pages, page_table, slots, pool_layer_index)

    def attend(
        self,
        spec: nn.KVCacheSpec,
        q: T.Array,
        scale: float,
        query_indices: T.Array | None,
        sinks: T.Array | None = None,
        always_causal: bool = False,
        position_bias: T.Array | None = None,
    ) -> T.Array:
        """Return attention over the pages of the cache `spec` for `q`: the tokens at `query_indices`, or all."""
        slots = self._get_slots(spec, query_indices)
        stops = None
        if self._attention_ends is not None and not always_causal:
            stops = nn.gather_rows(query_indices, self._attention_ends)
            if self._is_bidirectional and spec.sliding_window:
                stops = T.minimum(stops, slots.indices + spec.sliding_window)
        kv_write = self._kv_writes[spec.cache_index]
        return T.attend_paged(
            q,
            kv_write,
            slots,
            scale=scale,
            window=spec.sliding_window,
            stops=stops,
            sinks=sinks,
            position_bias=position_bias,
        )

    def attend_with_bias(
        self, spec: nn.KVCacheSpec, q: T.Array, scale: float, query_indices: T.Array | None, position_bias: T.Array
    ) -> T.Array:
        return self.attend(spec, q, scale, query_indices, position_bias=position_bias)

    def attend_blocks(
        self, spec: nn.KVCacheSpec, q: T.Array, scale: float, query_indices: T.Array | None, index: nn.BlockIndex
    ) -> T.Array:
        """Store the keys of `index` in their pages, and return attention over the blocks that it selects."""
        pages, page_table, _ = self._pools[index.spec]
        block_size = index.spec.block_size
        blocks = T.select_paged_blocks(
            index.queries,
            index.keys,
            pages,
            page_table,
            query_slots=self._get_slots(index.spec, query_indices),
            key_slots=self._get_slots(index.spec),
            layer=get_pool_layer_index(self._cache_specs, index.spec),
            block_size=block_size,
            max_block_count=index.max_block_count,
        )
        slots = self._get_slots(spec, query_indices)
        return T.attend_paged_blocks(
            q, self._kv_writes[spec.cache_index], slots, blocks, block_size=block_size, scale=scale
        )

    def _get_slots(self, spec: nn.KVCacheSpec, indices: T.Array | None = None) -> T.SlotMapping:
        """Return the slots in the cache `spec` of the tokens at `indices`, or of all."""
        _, _, table_offsets = self._pools[spec]
        return T.SlotMapping(nn.gather_rows(indices, table_offsets), nn.gather_rows(indices, self._token_indices))

    def prepare_inputs(self, chunks: Sequence[ScheduledChunk]) -> InputValues:
        """Return the values for `chunks` of the inputs that the constructor declared."""
        token_ids: list[int] = []
        token_indices: list[int] = []
        logits_indices: list[int] = []
        for chunk in chunks:
            token_ids += chunk.tokens
            token_indices += range(chunk.start, chunk.start + len(chunk.tokens))
            output_end = len(token_ids) - chunk.lookahead_count
            logits_indices += range(output_end - len(chunk.candidate_counts), output_end)
        values: InputValues = {"token_ids": token_ids, "token_indices": token_indices, "logits_indices": logits_indices}

        for pool_index, (table_name, offsets_name) in enumerate(self._pool_input_names):
            pages = values[table_name] = []
            table_offsets = values[offsets_name] = []
            for chunk in chunks:
                page_table = chunk.page_tables[pool_index]
                table_offsets += [len(pages) - page_table.first_page_index] * len(chunk.tokens)
                pages += page_table.pages

        if self._recurrent_states:
            values |= _prepare_state_inputs(chunks)
        if table := self._lookup_table:
            values["table_rows"] = table.read_chunks([(chunk.preceding_tokens, chunk.tokens) for chunk in chunks])
        if self.images is not None:
            values |= self._prepare_image_inputs(chunks, token_ids)
        elif self._attention_ends is not None:  # bidirectional: each chunk is a complete sequence
            lengths = [len(chunk.tokens) for chunk in chunks]
            values["attention_ends"] = np.repeat(lengths, lengths)
        return values

    def _prepare_image_inputs(self, chunks: Sequence[ScheduledChunk], token_ids: list[int]) -> InputValues:
        chunk_inputs = [chunk.multimodal_inputs for chunk in chunks if chunk.multimodal_inputs]
        positions = np.concatenate([inputs.positions for inputs in chunk_inputs], axis=1)
        embeddings = [rows for inputs in chunk_inputs for rows in inputs.image_embeddings]
        tokens = np.array(token_ids)
        return {
            "token_ids": np.maximum(tokens, 0),
            "image_slot_indices": compute_slot_indices(tokens < 0),
            "image_embeddings": np.concatenate(embeddings or [self._unused_embedding]),
            "attention_ends": np.concatenate([inputs.attention_ends for inputs in chunk_inputs]),
            **dict(zip(_POSITION_AXES, positions, strict=True)),
        }


def _prepare_state_inputs(chunks: Sequence[ScheduledChunk]) -> InputValues:
    sequences = []  # rows of SequenceField
    snapshot_slots: list[int] = []
    for chunk in chunks:
        step = chunk.state_step
        assert step
        first_token = len(snapshot_slots)
        snapshot_slots += [-1] * len(chunk.tokens)
        for length, slot in step.snapshot_slots.items():
            snapshot_slots[first_token + length - 1 - chunk.start] = slot
        commit_token = first_token + step.committed_length - chunk.start
        sequences.append((first_token, commit_token, len(snapshot_slots), step.slot, step.replay_count))
    return {"sequences": sequences, "snapshot_slots": snapshot_slots}


class LogitsHead:
    """The output head of a generative model: logits, and the ids of each row's sampling candidates."""

    def __init__(self, vocab_size: int) -> None:
        # A row is a candidate count followed by a token mask. -1 sets all bits, which allows every token.
        self._top_k_filter = np.full((MAX_LOGIT_ROWS, 1 + ceil_div(vocab_size, 32)), -1, INDEX_DTYPE)
        self._masked_rows: list[int] = []

    def get_max_rows(self, max_tokens: int) -> int:
        """Return the maximum number of output rows in a step of `max_tokens` tokens."""
        return MAX_LOGIT_ROWS

    def trace_outputs(self, network: Network, batch: PagedForwardBatch) -> list[T.Array]:
        """Declare the head's inputs in `batch`, and return the graph outputs: the fields of StepOutput."""
        assert isinstance(network, Decoder)
        filter_shape = (batch.logits_indices.shape[0], self._top_k_filter.shape[1])
        batch.top_k_filter = batch.add_input("top_k_filter", filter_shape)
        logits = network(batch)
        top_k_ids = T.select_top_k(logits, batch.top_k_filter, _MAX_TOP_K)
        return [retain_columns(logits, top_k_ids), top_k_ids]

    def prepare_inputs(self, chunks: Sequence[ScheduledChunk]) -> InputValues:
        """Return the values of the head's inputs for `chunks`."""
        # Masks are cleared here, not after their own step, because a child forked during that step never ends it.
        while self._masked_rows:
            self._top_k_filter[self._masked_rows[-1]] = -1
            self._masked_rows.pop()
        candidate_counts: list[int] = []
        for chunk in chunks:
            if chunk.token_mask is not None and chunk.candidate_counts:
                self._masked_rows.append(len(candidate_counts))
                self._top_k_filter[len(candidate_counts), 1:] = chunk.token_mask.view(INDEX_DTYPE)
            candidate_counts += chunk.candidate_counts
        top_k_filter = self._top_k_filter[: len(candidate_counts)]
        top_k_filter[:, 0] = candidate_counts
        return {"top_k_filter": top_k_filter}


class PoolingHead:
    """The output head of an embedding model: the hidden states that each request pools.

    Keys and values use the paged cache as in a decoder, so texts are packed without padding and stay batch-invariant.
    """

    def __init__(self, pooling_type: PoolingType, bidirectional: bool, type_separator_id: int | None = None) -> None:
        """The tokens after the first `type_separator_id` of a sequence have token type 1."""
        self.pooling_type = pooling_type
        self._type_separator_id = type_separator_id
        # A bidirectional sequence is one chunk, so the single row that it requests can be its first.
        self._outputs_first_row = bidirectional and pooling_type is PoolingType.FIRST
        self.needs_all_rows = pooling_type is not PoolingType.LAST and not self._outputs_first_row

    def get_max_rows(self, max_tokens: int) -> int:
        return max_tokens if self.needs_all_rows else MAX_LOGIT_ROWS

    def trace_outputs(self, network: Network, batch: PagedForwardBatch) -> list[T.Array]:
        if self._type_separator_id is not None:
            batch.token_types = batch.add_input("token_types", batch.token_ids.shape)
        return [network.compute_hidden_states(batch)]

    def prepare_inputs(self, chunks: Sequence[ScheduledChunk]) -> InputValues:
        values: InputValues = {}
        if self._outputs_first_row:
            values["logits_indices"] = [0, *accumulate(len(chunk.tokens) for chunk in chunks[:-1])]
        if self._type_separator_id is not None:
            types = [np.arange(len(chunk.tokens)) > chunk.tokens.index(self._type_separator_id) for chunk in chunks]
            values["token_types"] = np.concatenate(types)
        return values


class ModelRunner:
    """The compiled forward pass of `network` and `head`, for one LoRA adapter or none."""

    def __init__(
        self,
        backend: Backend,
        network: Network,
        head: LogitsHead | PoolingHead,
        kv_cache: KVCacheManager,
        context_length: int,
        encoder_runner: EncoderRunner | None = None,
    ) -> None:
        self.head = head
        self.encoder_runner = encoder_runner
        self.bidirectional = network.bidirectional
        self.is_recurrent = kv_cache.states is not None
        self.cache_salt = os.urandom(16)
        self.logsumexp = RowReducer(backend, compute_logsumexp)
        max_tokens = max(MAX_BATCHED_TOKENS, context_length) if self.bidirectional else MAX_BATCHED_TOKENS
        self.max_output_rows = head.get_max_rows(max_tokens)
        self._batch = PagedForwardBatch(
            network, kv_cache, max_tokens, self.max_output_rows, accepts_images=encoder_runner is not None
        )
        outputs = head.trace_outputs(network, self._batch)
        self._input_dtypes = {name: placeholder.dtype for name, placeholder in self._batch.inputs.items()}
        self.program = T.Program(backend, list(self._batch.inputs.values()), outputs)

    def execute_step(self, chunks: Sequence[ScheduledChunk]) -> StepOutput | None:
        """Return the output rows of `chunks`, in order and valid until the next step, or None if cancelled."""
        values = self._batch.prepare_inputs(chunks) | self.head.prepare_inputs(chunks)
        outputs = self.program(*[np.asarray(values[name], dtype) for name, dtype in self._input_dtypes.items()])
        return StepOutput(*outputs) if outputs else None

    def cancel_step(self) -> None:
        """Cancel the running step from another thread."""
        self.program.compiled.cancel()
