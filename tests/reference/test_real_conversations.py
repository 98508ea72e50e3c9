"""Real Gemma beyond its 512-token sliding window: batch invariance, prefix caching and context shift."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ropewalk

GEMMA = os.environ.get("ROPEWALK_TEST_GEMMA")
pytestmark = [pytest.mark.reference, pytest.mark.skipif(not GEMMA, reason="ROPEWALK_TEST_GEMMA is not set")]

TEXT = "\n".join(path.read_text("utf-8") for path in sorted(Path(__file__).parents[2].glob("benchmarks/texts/*.txt")))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 3, "logprobs": 3}])
def test_reply_is_independent_of_cache_batch_and_speculation(options):
    def generate_reply(model, tokens, **overrides):
        return model.generate(tokens, max_tokens=24, ignore_eos=True, **options, **overrides)

    with ropewalk.load(GEMMA, cache_size=0) as uncached, ropewalk.load(GEMMA, cache_size=40 << 20) as cached:
        tokens = uncached.tokenize(TEXT)
        long_prompt = tokens[:1280] + tokens[100:120]  # ends with a repeat, to trigger draft tokens
        prefix = tokens[:700]
        expected = [generate_reply(uncached, prompt, speculate=False) for prompt in (long_prompt, prefix)]
        first, repeated, prefix_reply = (
            generate_reply(cached, prompt) for prompt in (long_prompt, long_prompt, prefix)
        )
        assert [first, repeated, prefix_reply] == [expected[0], *expected]
        assert [output.usage.cached_tokens for output in (first, repeated, prefix_reply)] == [0, 1299, 699]

        with ThreadPoolExecutor(8) as executor:
            other_prompts = [tokens[seed : seed + 300] for seed in range(1, 7)]
            assert (
                list(
                    executor.map(lambda prompt: generate_reply(cached, prompt), [long_prompt, prefix, *other_prompts])
                )[:2]
                == expected
            )
        generate_reply(cached, tokens[9:1400])
        evicted = generate_reply(cached, long_prompt)
        assert evicted == expected[0] and evicted.usage.cached_tokens < 1299


@pytest.mark.parametrize("context_length", [200, 1800])
def test_counting_continues_across_context_shifts(context_length):
    with ropewalk.load(GEMMA, ctx_size=context_length) as model:
        prompt = "".join(f"{number}, " for number in range(100, 112))
        reply = model.generate(prompt.strip(), max_tokens=int(2.2 * context_length), temperature=0, context_shift=True)
    numbers = [int(digits) for digits in re.findall(r"(\d+),", reply.text)]
    assert numbers == list(range(112, 112 + len(numbers))) and len(numbers) > 0.4 * context_length
    assert reply.usage.dropped_tokens > context_length
