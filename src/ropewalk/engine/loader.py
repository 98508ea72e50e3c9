"""Model loading: resolves a source, loads its weights, applies an Ollama preset and builds the engine."""

import copy
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import fields, replace
from functools import partial
from typing import Any

from ropewalk import concurrency
from ropewalk import tensor as T
from ropewalk.backends import open_backend, with_cpu_fallback
from ropewalk.engine.core import AdapterPath, Engine, EngineCore
from ropewalk.engine.encoder_runner import EncoderRunner
from ropewalk.engine.input_validation import validate_int32
from ropewalk.engine.kv_cache.context_shift import ContextShifter
from ropewalk.engine.kv_cache.factory import create_kv_cache
from ropewalk.engine.model import Model, ModelInfo
from ropewalk.engine.model_runner import LogitsHead, ModelRunner, PoolingHead
from ropewalk.engine.params import ChatDefaults, SamplingParams
from ropewalk.engine.retrieval import Retrieval, RetrievalProcessor
from ropewalk.engine.scheduler import Scheduler
from ropewalk.errors import Error, InputError, ModelFileError, OutOfMemoryError
from ropewalk.formats import Checkpoint
from ropewalk.formats.hf.pooling import DEFAULT_DIMENSIONS_KEY, MAX_EMBEDDING_LENGTH_KEY
from ropewalk.formats.mmproj import VISION_TENSOR_PREFIXES
from ropewalk.formats.stores.resolver import resolve_model
from ropewalk.formats.stores.stored_model import StoredModel
from ropewalk.models import (
    ARCHITECTURES,
    CheckpointWeights,
    Decoder,
    LoRAWeights,
    ModelConfig,
    Network,
    build_vision_encoder,
    get_decoder_builder,
    get_network_builder,
    get_pooling_type,
    open_checkpoint,
    open_projector,
)
from ropewalk.models.pooled_head import is_reranker, load_pooled_head
from ropewalk.models.validation import validate_vision_encoder
from ropewalk.models.vision.interface import VisionEncoder
from ropewalk.models.weights import split_qkv_tensors
from ropewalk.text import ChatTemplate, Tokenizer, load_tokenizer
from ropewalk.text.chat.go_template import select_modelfile_template
from ropewalk.validation import validate_integer, validate_number

LoRAPairs = Mapping[str, tuple[T.Array, ...]]  # the `adapters` of LoRAWeights

_MIN_WORKING_BYTES = 100 << 20  # for activations, the tokenizer and a short context, in addition to the weights

_OLLAMA_SAMPLING_OPTIONS = {field.name for field in fields(SamplingParams)} - {"logprobs", "logit_bias"}


class ModelLoader:
    """Opens a model's files and builds its networks, for both inference and training.

    The constructor loads no weights. It raises OutOfMemoryError if they would not fit in memory.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        quant: str | None,
        threads: int | None,
        exact: bool,
        progress: Callable[[int, int], None] | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        allow_embedding_model: bool = False,
        device: str = "cpu",
    ) -> None:
        self.backend = open_backend(threads, exact, device)
        stored = open_checkpoint(source)
        self._build_network = get_network_builder(stored)
        self.config = ModelConfig(stored)
        self.pooling = get_pooling_type(self.config)
        if self.pooling and not allow_embedding_model:
            raise InputError(f"{stored.name} is an embedding model. Only generative models can be trained.")
        self.checkpoint = split_qkv_tensors(self.config)
        self.weights = CheckpointWeights(self.checkpoint, self.backend, quant, progress)
        self.available_bytes = self._require_memory(self.weights, stored.name)

        self.projector: Checkpoint | None = None
        # An error in a projector that was found automatically is deferred until the first image.
        self._vision_weights: CheckpointWeights | Error | None = None
        self._vision_lock = concurrency.create_fork_safe_lock()
        self._is_vision_loaded = False
        try:
            self.projector = open_projector(stored, mmproj)
            self._vision_weights = CheckpointWeights(self.projector, self.backend, quant) if self.projector else None
        except Error as error:
            if mmproj is not None:
                raise
            self._vision_weights = error
        if self.projector and mmproj is not None:
            validate_vision_encoder(self.projector, self.config, self.backend)
        if isinstance(self._vision_weights, CheckpointWeights):
            remaining_bytes = self.available_bytes - self._vision_weights.nbytes
            if remaining_bytes >= _MIN_WORKING_BYTES:
                self.available_bytes = remaining_bytes

    @property
    def has_vision_encoder(self) -> bool:
        return self._vision_weights is not None

    def load_decoder(self, adapters: LoRAPairs | None = None) -> Decoder:
        """Return the decoder with `adapters` applied. The first call loads the weights."""
        return self._build_module(partial(get_decoder_builder(self.checkpoint), self.config), self.weights, adapters)

    def load_network(self, adapters: LoRAPairs) -> Network:
        """Like `load_decoder`, but the model may also be an encoder."""
        return self._build_module(partial(self._build_network, self.config), self.weights, adapters)

    def load_vision_encoder(self, adapters: LoRAPairs | None = None) -> VisionEncoder:
        """Return the vision encoder with `adapters` applied. The first call loads its weights.

        Raises ModelFileError if the projector is missing or invalid, or OutOfMemoryError if it does not fit.
        """
        if isinstance(self._vision_weights, Error):
            raise copy.copy(self._vision_weights)
        if not self.projector or not self._vision_weights:
            raise ModelFileError(f"{self.checkpoint.name} has no vision weights. Pass mmproj (--mmproj FILE).")
        with self._vision_lock:
            if not self._is_vision_loaded:
                self._require_memory(self._vision_weights, f"The vision encoder of {self.checkpoint.name}")
            build = partial(build_vision_encoder, self.projector, text_config=self.config)
            encoder = self._build_module(build, self._vision_weights, adapters)
            self._is_vision_loaded = True
            return encoder

    def _build_module[Module](
        self, build: Callable[[LoRAWeights], Module], weights: CheckpointWeights, adapters: LoRAPairs | None
    ) -> Module:
        """Build the text model or the vision encoder from `weights` and from those `adapters` that belong to it."""
        is_vision = weights is self._vision_weights
        pairs = {
            name: pair
            for name, pair in (adapters or {}).items()
            if name.startswith(VISION_TENSOR_PREFIXES) == is_vision
        }
        adapted_weights = LoRAWeights(weights, pairs)
        module = build(adapted_weights)
        weights.validate_all_used()
        if (name := next(iter(adapted_weights.unused_adapters), None)) is not None:
            raise ModelFileError(f"The adapter changes {name}, which is not a linear layer of {self.checkpoint.name}.")
        return module

    def _require_memory(self, weights: CheckpointWeights, name: str) -> int:
        """Return the bytes available after loading `weights`. Raise OutOfMemoryError if too few would remain."""
        available_bytes = self.backend.get_available_memory()
        required_bytes = weights.nbytes + _MIN_WORKING_BYTES
        if available_bytes < required_bytes:
            raise OutOfMemoryError(
                f"{name} needs {required_bytes / 2**30:.1f} GiB of memory, but {available_bytes / 2**30:.1f} GiB is "
                "free. Close other programs, or use a smaller model or quantization."
            )
        return available_bytes - weights.nbytes


def _load_lora_pairs(loader: ModelLoader, lora: AdapterPath, scale: float) -> LoRAPairs:
    if lora is None:
        if validate_number("lora_scale", scale, "(-inf, inf)") != 1:
            raise InputError(f"lora_scale is {scale}, but lora names no adapter.")
        return {}
    from ropewalk.formats.lora import open_adapter, validate_lora_scale

    scale = validate_lora_scale(scale)
    adapter = open_adapter(lora, loader.checkpoint, loader.projector)
    return {
        name: (T.array(pair.a), T.array(pair.b.mT * (pair.scale * scale)))
        + (() if pair.row_gains is None else (T.array(1 + pair.row_gains * (pair.scale * scale)),))
        for name, pair in adapter.items()
    }


def resolve_context_length(config: ModelConfig, network: Network, ctx_size: int | None) -> int:
    """Return `ctx_size`, or by default the trained length. An encoder is limited to its position embeddings."""
    max_positions = config.context_length
    context_length = ctx_size or min(config.get_count(MAX_EMBEDDING_LENGTH_KEY, max_positions), max_positions)
    return min(context_length, max_positions) if network.bidirectional else context_length


@with_cpu_fallback
def load(
    source: str | os.PathLike[str],
    *,
    mmproj: str | os.PathLike[str] | None = None,
    lora: AdapterPath = None,
    lora_scale: float = 1.0,
    quant: str | None = None,
    ctx_size: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    exact: bool = False,
    chat_template: str | None = None,
    image_max_tokens: int | None = None,
    cache_size: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Load a GGUF file, a safetensors directory, a hub name (`owner/repo[:Q4_K_M]`) or a model in Ollama's store.

    mmproj: the file of a vision model's encoder and projector, if it is not found next to the model.
    lora: an adapter, as a GGUF file or a PEFT directory. `lora_scale` multiplies its effect.
    quant: a recipe such as "Q8_0" or "Q4_K_M" to quantize the weights while loading. By default they stay as stored.
    ctx_size: the maximum number of tokens in a prompt and its completion. The default is the trained length.
    device: "cpu", "cuda" or "cuda:N". "auto" uses a GPU that can run the model, and otherwise the CPU.
    threads: the default is the number of physical cores that the process may use.
    exact: keeps activations and the KV cache in float32. This is slower, and is meant for comparison with references.
    chat_template: Jinja source that replaces the model's template.
    image_max_tokens: the maximum number of tokens per image.
    cache_size: the maximum size of the prefix cache in bytes. 0 disables prefix caching.
    progress: called with the bytes of weights loaded so far, and their total.

    Raises ModelNotFoundError, ModelFileError, OutOfMemoryError, DeviceError, or InputError for an invalid argument.
    """
    if ctx_size is not None:
        ctx_size = validate_int32("ctx_size", ctx_size, minimum=1)
    if image_max_tokens is not None:
        image_max_tokens = validate_int32("image_max_tokens", image_max_tokens, minimum=1)
    if cache_size is not None:
        cache_size = validate_integer("cache_size", cache_size, minimum=0)
    resolved = resolve_model(source, ARCHITECTURES)
    stored = resolved if isinstance(resolved, StoredModel) else None
    if stored:
        resolved = stored.strip_preset()
        ctx_size = ctx_size or stored.preset.context_length
        lora = get_preset_adapter(stored) if lora is None else lora
    loader = ModelLoader(resolved, quant, threads, exact, progress, mmproj, allow_embedding_model=True, device=device)
    checkpoint = loader.checkpoint
    backend = loader.backend
    is_generative = loader.pooling is None
    accepts_images = loader.has_vision_encoder and is_generative
    defaults = SamplingParams.from_checkpoint(checkpoint)
    adapters = _load_lora_pairs(loader, lora, lora_scale)

    tokenizer_future: Future[Tokenizer] = Future()
    concurrency.start_background_thread(partial(load_tokenizer, checkpoint), tokenizer_future)
    loader.config.max_sequence_length = ctx_size or loader.config.context_length
    network = loader.load_network(adapters)
    context_length = resolve_context_length(loader.config, network, ctx_size)
    kv_cache = create_kv_cache(backend, network, context_length, loader.available_bytes, cache_size)

    pooled_head = load_pooled_head(loader.config)
    reranks = is_reranker(loader.config)
    width = min(loader.config.get_count(DEFAULT_DIMENSIONS_KEY, pooled_head.output_size), pooled_head.output_size)
    retrieval = None
    if not is_generative:
        processor = RetrievalProcessor(loader.config, tokenizer_future.result(), context_length, network.vocab_size)
        retrieval = Retrieval(processor, pooled_head)

    def compile_runner(network: Network, adapters: LoRAPairs) -> ModelRunner:
        separator_id = retrieval.processor.type_separator_id if retrieval and reranks else None
        head = (
            PoolingHead(loader.pooling, network.bidirectional, separator_id)
            if loader.pooling
            else LogitsHead(network.vocab_size)
        )
        encoder_runner = None
        if accepts_images:
            load_encoder = partial(loader.load_vision_encoder, adapters)
            encoder_runner = EncoderRunner(backend, load_encoder, enable_cache=kv_cache.enable_prefix_caching)
        return ModelRunner(backend, network, head, kv_cache, context_length, encoder_runner)

    def create_adapter_runner(lora: AdapterPath, scale: float) -> ModelRunner:
        adapters = _load_lora_pairs(loader, lora, scale)
        return compile_runner(loader.load_network(adapters), adapters)

    runner = compile_runner(network, adapters)
    tokenizer = tokenizer_future.result()
    template = ChatTemplate(tokenizer, checkpoint.spec, chat_template)
    context_shifter = ContextShifter(backend, network.attention_layers, kv_cache)
    core = EngineCore(Scheduler(kv_cache, context_shifter, context_length, tokenizer.end_ids))
    engine = Engine(tokenizer, template, core, create_adapter_runner, image_max_tokens)
    engine.retrieval = retrieval
    info = ModelInfo(
        name=checkpoint.name,
        architecture=checkpoint.architecture,
        vocabulary=network.vocab_size,
        context=context_length,
        weight_bytes=loader.weights.nbytes,
        device=backend.description,
        sees=accepts_images,
        embeds=not is_generative and not reranks,
        reranks=reranks,
        generates=is_generative,
        width=width,
    )
    model = Model(
        info=info,
        defaults=defaults,
        habits=ChatDefaults(),
        engine=engine,
        runner=runner,
        template=engine.resolve_template(lora),
        owns_engine=True,
    )
    return apply_preset(model, stored) if stored else model


def convert_ollama_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return Ollama's generation `options` as keywords of `chat`. A negative count or seed disables its option."""
    keywords = {name: name for name in (*_OLLAMA_SAMPLING_OPTIONS, "stop")} | {"num_predict": "max_tokens"}
    converted = {keywords[name]: value for name, value in options.items() if name in keywords}
    for name, disabled_value in (("max_tokens", None), ("seed", None), ("top_k", 0)):
        if type(converted.get(name)) is int and converted[name] < 0:
            converted[name] = disabled_value
    return converted


def get_preset_adapter(stored: StoredModel) -> AdapterPath:
    """Return the adapter of an Ollama Modelfile, or None. Raise ModelFileError if it names several."""
    if len(stored.preset.adapters) > 1:
        raise ModelFileError(f"{stored.name} has {len(stored.preset.adapters)} adapters, but only one can be applied.")
    return next(iter(stored.preset.adapters), None)


def apply_preset(model: Model, stored: StoredModel) -> Model:
    """Return a replacement for `model` with the template, system prompt, messages and parameters of a Modelfile.

    `model` must already have the Modelfile's adapter. Raises ModelFileError if a parameter or the template is invalid.
    """
    options = convert_ollama_options(stored.preset.options)
    chat_defaults = ChatDefaults(
        system=stored.preset.system,
        messages=stored.preset.messages,
        max_tokens=options.get("max_tokens"),
        stop=options.get("stop") or (),
    )
    template = model.template
    if model.info.generates and not template.is_overridden:
        template = template.with_default_source(get_preset_template(stored, model.tokenizer))
    return model.with_defaults(apply_preset_sampling(model.defaults, stored), chat_defaults, template)


def apply_preset_sampling(defaults: SamplingParams, stored: StoredModel) -> SamplingParams:
    """Return `defaults` with the sampling parameters of a Modelfile. Raise ModelFileError if one is invalid."""
    options = convert_ollama_options(stored.preset.options)
    try:
        return replace(defaults, **{name: options[name] for name in _OLLAMA_SAMPLING_OPTIONS & options.keys()})
    except InputError as error:
        raise ModelFileError(f"{stored.name}: among its parameters, {error}") from error


def get_preset_template(stored: StoredModel, tokenizer: Tokenizer) -> str | None:
    """Return the Modelfile's template as Jinja, or None if the model's own applies. It may raise ModelFileError."""
    return select_modelfile_template(stored.name, stored.preset.template, tokenizer.chat_template)
