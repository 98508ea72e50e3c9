import json

import pytest
from support.cli import assert_fails, run_cli

import ropewalk
from ropewalk.tasks.bench import BenchmarkRunner, Workload, build_workloads


def run_bench_json(*arguments):
    return json.loads(run_cli("bench", *arguments, "--json", "--turns", 1).stdout)


def test_bench_json_reports_standard_workload_sizes(model_path):
    result = run_bench_json(model_path, "--depth", 600, "--threads", 1)
    sizes = {name: timing["tokens"] for name, timing in result["workloads"].items()}
    assert sizes == {"prompt": 512, "generation": 48, "streams": 8 * 48, "deep-prompt": 600, "deep-generation": 48}
    assert result["model"]["device"].startswith("1 thread,")
    assert result["peak_memory_bytes"] > 10 * model_path.stat().st_size


@pytest.mark.parametrize("context_length", [8, 9, 50, 512])
def test_bench_generates_all_tokens_with_unique_prompts(model_path, context_length, monkeypatch):
    prompts = []
    generated = []
    with ropewalk.load(model_path, ctx_size=context_length) as model:
        generate = model.generate
        runner = BenchmarkRunner(model)

        def record_generate(prompt, **options):
            prompts.append(tuple(prompt))
            for chunk in generate(prompt, **options):
                generated.extend(chunk.tokens)
                yield chunk

        monkeypatch.setattr(model, "generate", record_generate)
        workloads = 2 * build_workloads(context_length, depth=4096)
        for workload in workloads:
            runner.measure_workload(workload)
    assert len(set(prompts)) == len(prompts)
    assert len(generated) == sum(workload.stream_count * (1 + workload.step_count) for workload in workloads)


def test_decode_timing_starts_at_first_token():
    workload = Workload(("prefill", "decode"), prompt_token_count=100, step_count=10, stream_count=2)
    timings = workload.build_timings(1.0, 5.0, 7.0)
    assert {name: timing.tokens_per_second for name, timing in timings.items()} == {"prefill": 50, "decode": 10}


def test_profile_tables_are_sorted_and_sum_to_total_time(model_path):
    tables = run_cli("bench", model_path, "--profile", "--turns", 1).stdout.split("GOP/s\n")[1:]
    assert len(tables) == 3
    for table in (table.partition("\n\n")[0] for table in tables):
        percentages = [float(word.removesuffix("%")) for word in table.split() if word.endswith("%")]
        assert "waiting" in table and "Python" in table
        assert percentages == sorted(percentages, reverse=True) and sum(percentages) == pytest.approx(100, abs=2)


def test_bench_rejects_too_small_context(model_path):
    assert_fails(run_cli("bench", model_path, "--json", "--ctx-size", 4), 1, "at least 8")
