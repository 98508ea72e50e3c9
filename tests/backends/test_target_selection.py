"""On an untested system, an instruction set must match the portable target in a self-test before it is used."""

from dataclasses import replace

import pytest
from support.stored_matrices import RandomMatrix, draw_normal

from ropewalk import Error
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.cpu import simd, target_selection
from ropewalk.backends.cpu.simd import registry

BEST_TARGET = next(iter(simd.get_available_targets().values()))


class SaturatingByteDot(simd.ByteDot):
    """Correct for all but the largest sums."""

    def finalize_sum(self, total):
        return total - (total > 500_000).to(total.type * 0)


FAULTS = {
    "select_byte_dot": lambda self, max_code, zero_point, column_count: (SaturatingByteDot(self), zero_point),
    "accumulate_int16_dot": lambda self, word, words, total: total + words * word,
    "look_up_entries": lambda self, table, codes: simd.Target.look_up_entries(self, table[:-1] + table[:1], codes),
    "to_half": lambda self, x: simd.Target.to_half(self, abs(x)),
}


@pytest.fixture(autouse=True)
def untested_system(monkeypatch):
    monkeypatch.setattr(simd.System, "is_tested", False)
    monkeypatch.delenv("ROPEWALK_CPU", raising=False)


def register_faulty_target(monkeypatch, primitive):
    target_class = type(f"Broken_{primitive}", (type(BEST_TARGET),), {primitive: FAULTS[primitive]})
    broken = target_class(**vars(replace(BEST_TARGET, name="broken")))
    targets = {"broken": broken, **simd.get_available_targets()}
    monkeypatch.setattr(registry, "get_available_targets", lambda: targets)


def test_correct_target_passes_self_test(target, monkeypatch, caplog):
    monkeypatch.setenv("ROPEWALK_CPU", target)
    assert target_selection.select_target().name == target
    assert not caplog.records


@pytest.mark.parametrize("primitive", FAULTS)
def test_faulty_target_is_skipped_and_logged_once(primitive, monkeypatch, caplog):
    register_faulty_target(monkeypatch, primitive)
    backend = open_backend()
    matrix = RandomMatrix("Q8_0", 37, 64)
    x = draw_normal(3, 64)
    assert backend.target == open_backend().target == BEST_TARGET
    assert ["broken code gives wrong results" in message for message in caplog.messages] == [True]
    matrix.assert_matmul_close(T.linear(T.array(x), matrix.store_on(backend)).numpy(), x, exact=False)


def test_faulty_target_requested_by_name_raises_error(monkeypatch):
    register_faulty_target(monkeypatch, "accumulate_int16_dot")
    monkeypatch.setenv("ROPEWALK_CPU", "broken")
    with pytest.raises(Error, match="wrong results"):
        open_backend()
