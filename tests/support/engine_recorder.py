"""Records a model's steps and KV pages, and can block steps so that no test depends on timing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from support import tiny_models
from support.polling import wait_until

REPRODUCIBLE = {"ignore_eos": True, "seed": 1, "logprobs": 2}  # with logprobs, equal replies imply equal logits


def make_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(tiny_models.VOCAB_SIZE, size=length).tolist()


def limit_page_count(kv_cache, page_count):
    """Set the memory budget of `kv_cache` to `page_count` pages in every layer."""
    kv_cache.budget_bytes = page_count * sum(pool.page_bytes for pool in kv_cache.pools.values())


class RecordingRunner:
    """A Runner that appends each step to `steps`, waits for the event `steps_allowed`, and delegates to `runner`."""

    def __init__(self, runner, steps, steps_allowed):
        self._runner = runner
        self._steps = steps
        self._steps_allowed = steps_allowed

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def execute_step(self, chunks):
        self._steps.append([(chunk.start, len(chunk.tokens)) for chunk in chunks])
        assert self._steps_allowed.wait(60)
        return self._runner.execute_step(chunks)


class EngineRecorder:
    """Records the steps of `model` and of its adapters, each as a list of (start, token count).

    With `page_count`, the KV cache has memory for only that many pages in every layer.
    """

    def __init__(self, model, page_count=None):
        engine = model._engine
        self.model = model
        self.core = engine.core
        self.kv_cache = engine.core.kv_cache
        self.steps = []
        self.steps_allowed = threading.Event()
        self.steps_allowed.set()
        if page_count:
            limit_page_count(self.kv_cache, page_count)
        wrap_runner = partial(RecordingRunner, steps=self.steps, steps_allowed=self.steps_allowed)
        create_runner = engine.create_runner
        engine.runners[model] = wrap_runner(engine.runners[model])
        engine.create_runner = lambda lora, scale: wrap_runner(create_runner(lora, scale))

    def get_pool(self, sliding_window):
        return next(pool for pool in self.kv_cache.pools.values() if pool.sliding_window == sliding_window)

    def count_restarts(self, call_count):
        """Return how many times one of `call_count` requests was recomputed from its first token."""
        return sum(start == 0 for step in self.steps for start, _ in step) - call_count

    def wait_until_idle(self):
        """Wait until the engine has no request and references no page."""
        wait_until(lambda: self.core.request_count == 0 and self.kv_cache.used_page_count == 0)

    def run_concurrently(self, calls):
        """Run each call on its own thread, blocking steps until all are submitted. Return their finished futures."""
        self.steps_allowed.clear()
        with ThreadPoolExecutor(len(calls)) as executor:
            futures = []
            for call in calls:
                futures.append(executor.submit(call))
                wait_until(lambda: self.core.request_count >= len(futures))
            self.steps_allowed.set()
        return futures

    def make_generate_calls(self, prompts, max_tokens):
        return [partial(self.model.generate, prompt, max_tokens=max_tokens, **REPRODUCIBLE) for prompt in prompts]
