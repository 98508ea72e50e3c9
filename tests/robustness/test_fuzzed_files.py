"""A short run of the fuzzer. See fuzzer.py for a long one."""

from fuzzer import fuzz_files

SEED_NAMES = ["gemma", "sharded-hf", "bert", "smolvlm-projector", "gguf-adapter", "checkpoint", "optimizer"]


def test_mutated_file_is_accepted_or_raises_one_short_error():
    outcomes = list(fuzz_files(SEED_NAMES, count=12, seed=0))
    assert [result for result in outcomes if result[1] not in ("accepted", "rejected")] == []
    assert len(outcomes) == 12 * len(SEED_NAMES)
    accepted_count = sum(outcome == "accepted" for _, outcome in outcomes)
    assert accepted_count > len(SEED_NAMES)  # some mutated files reached the kernels
