"""Generation past the context length."""

from functools import partial

import numpy as np
import pytest
from support import tiny_models
from support.engine_recorder import REPRODUCIBLE, EngineRecorder, make_prompt

from ropewalk import ContextLengthError, nn
from ropewalk import tensor as T
from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.engine.kv_cache.context_shift import ContextShifter
from ropewalk.engine.kv_cache.manager import KVAllocation, KVCacheManager
from ropewalk.engine.loader import ModelLoader
from ropewalk.nn.cache_spec import get_pool_layer_index

SHIFT_OPTIONS = REPRODUCIBLE | {"context_shift": True}


def access_kv(backend, pool, page_table, indices, layer, keys=None, values=None):
    """Store `keys` and `values` at the token `indices` or, without them, load those that are stored there."""
    storage = T.wrap_storage(pool.storage)
    table = T.array(page_table.pages, INDEX_DTYPE)
    slots = T.SlotMapping(T.array(np.full(len(indices), -page_table.first_page_index)), T.array(indices))
    if keys is None:
        return T.Program(backend, [], T.load_kv(storage, table, slots, layer))()
    return T.Program(backend, [], [T.store_kv(keys, values, storage, table, slots, layer)])()


def rotate_keys(keys, rope):
    return T.rope(keys, np.arange(len(keys)), rope) if rope else T.array(keys)


@pytest.mark.parametrize("name", ["gemma3-yarn", "llama3"])
@pytest.mark.parametrize("exact", [True, False])
def test_shifted_keys_match_keys_rotated_at_new_positions(name, exact, tmp_path):
    loader = ModelLoader(tiny_models.write_gguf(name, tmp_path / "model.gguf"), None, None, exact)
    layers: list[nn.Attention] = [layer.attn for layer in loader.load_decoder().layers]
    if name == "llama3":
        layers[0].rope = None  # some architectures have layers without RoPE
    specs = [layer.cache_spec for layer in layers]
    kv_cache = KVCacheManager(loader.backend, specs, context_length=400, max_sequences=2, budget_bytes=1 << 30)
    source = KVAllocation(page_hasher=None, prompt_page_count=0, frees_outside_window=False)
    kv_cache.attach_cached_prefix(source, 0)
    kv_cache.allocate_slots(source, 400)
    shape = (len(layers), 2, 400, specs[0].head_count, specs[0].head_size)
    unrotated_kv = np.random.default_rng(0).standard_normal(shape, np.float32)

    def iter_layers(allocation):
        for layer, (keys, values) in zip(layers, unrotated_kv, strict=True):
            pool = kv_cache.pools[layer.cache_spec]
            page_table = allocation.page_tables[list(kv_cache.pools).index(layer.cache_spec)]
            pool_layer = get_pool_layer_index(specs, layer.cache_spec)
            yield partial(access_kv, loader.backend, pool, page_table, layer=pool_layer), layer.rope, keys, values

    for access, rope, keys, values in iter_layers(source):
        access(np.arange(400), keys=rotate_keys(keys, rope), values=T.array(values))
    target = kv_cache.fork_allocation(source, shared_page_count=1, token_count=290)
    kv_cache.allocate_slots(target, 290)
    ContextShifter(loader.backend, layers, kv_cache).copy_shifted_kv(
        source, target, prefix_length=150, token_count=290, index_shift=110, position_shift=110
    )
    retained = np.r_[0:150, 260:400]
    tolerance = 1e-5 if exact else 6e-3
    for access, rope, keys, values in iter_layers(target):
        shifted_keys, shifted_values = access(np.arange(290))
        np.testing.assert_allclose(shifted_keys, rotate_keys(keys[retained], rope).numpy(), atol=tolerance)
        np.testing.assert_allclose(shifted_values, values[retained], atol=tolerance)


@pytest.mark.parametrize(("window", "context_length"), [(0, 41), (8, 600), (200, 300), (30, 41)])
def test_single_layer_shift_matches_prompt_without_dropped_tokens(window, context_length, load_tiny):
    """With one layer, a key depends only on its own token and position."""
    removed_tensors = {
        name: None for name in tiny_models.build_gguf_tensors("gemma3") if name.startswith("blk.") and name[4] != "0"
    }
    metadata = {"gemma3.block_count": 1, "gemma3.attention.sliding_window": window}
    model = load_tiny("gemma3", "F32", metadata, removed_tensors, ctx_size=context_length, exact=True)
    prefix_length = context_length // 4
    prompt = make_prompt(context_length - 9)
    chunks = list(model.generate(prompt, max_tokens=context_length + 30, stream=True, **SHIFT_OPTIONS))
    tokens = prompt + [chunk.tokens[0] for chunk in chunks]
    checked_counts = set()
    for length, chunk in enumerate(chunks, len(prompt)):
        if (dropped_count := chunk.usage.dropped_tokens) not in checked_counts or chunk is chunks[-1]:
            checked_counts.add(dropped_count)
            retained = tokens[:prefix_length] + tokens[prefix_length + dropped_count : length]
            logits = model.logits(retained)[-1]
            expected = logits[tokens[length]] - np.logaddexp.reduce(logits)
            assert chunk.logprobs[0].logprob == pytest.approx(expected, abs=1e-3)
    assert len(checked_counts) >= 3


def test_overlong_prompt_is_truncated_only_with_context_shift(load_tiny):
    model = load_tiny("llama", ctx_size=100)
    tokens = make_prompt(250)
    with pytest.raises(ContextLengthError, match=r"250.*100"):
        model.generate(tokens)
    reply = model.generate(tokens, max_tokens=1, **SHIFT_OPTIONS)
    assert (reply.usage.prompt_tokens, reply.usage.dropped_tokens) == (250, 185)
    assert reply.logprobs == model.generate(tokens[:25] + tokens[210:], max_tokens=1, **REPRODUCIBLE).logprobs
    assert model.generate(tokens[:90], **REPRODUCIBLE).finish_reason == "length"


def test_context_shift_is_batch_invariant_and_not_prefix_cached(load_tiny):
    load = partial(load_tiny, "gemma3", "Q8_0", ctx_size=300)
    recorder = EngineRecorder(load(), page_count=7)
    uncached = load(cache_size=0)
    calls = [
        partial(recorder.model.generate, make_prompt(200, seed), max_tokens=400, **SHIFT_OPTIONS) for seed in range(3)
    ]
    expected = [uncached.generate(*call.args, speculate=False, **call.keywords) for call in calls]
    assert [future.result() for future in recorder.run_concurrently(calls)] == expected == [call() for call in calls]
    tokens = make_prompt(200, 2) + expected[2].tokens
    for prompt in (tokens[:290], tokens[:75] + tokens[188:330]):
        assert recorder.model.generate(prompt, max_tokens=2, **REPRODUCIBLE) == uncached.generate(
            prompt, max_tokens=2, **REPRODUCIBLE
        )
