"""The host memory of recurrent state, and how a kernel locates one sequence's part of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.compiler.ir_builder import Pointer, Value, clamp_index
from ropewalk.backends.cpu.memory import decommit_memory
from ropewalk.backends.graph import Node
from ropewalk.backends.recurrent_state import MAX_LOGGED_TOKENS, SequenceField


@dataclass(frozen=True, eq=False)
class CpuSlotPool:
    """Implements `SlotStorage`."""

    memory: NDArray[np.float32]  # [slot][float]

    @property
    def count(self) -> int:
        return len(self.memory)

    @property
    def float_count(self) -> int:
        return self.memory.shape[1]

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def commit_page(self, page: int) -> None:
        """Do nothing: the operating system commits memory when it is written."""

    def discard_page(self, page: int) -> None:
        decommit_memory(self.memory[page])

    def copy_page(self, source: int, target: int) -> None:
        self.memory[target] = self.memory[source]


class SequenceStep(NamedTuple):
    """A row of the sequence table, with every index clamped. See SequenceField."""

    first_token: Value
    commit_token: Value
    stop_token: Value
    state: Pointer  # the op's region of the sequence's slot
    is_new: Value  # whether the region's contents are to be ignored
    replay_count: Value


class StateRegion(NamedTuple):
    """The kernel arguments that locate one op's region in every slot."""

    memory: Any
    slot_count: Any
    slot_stride: Any  # floats
    sequences: Any
    snapshot_slots: Any
    token_count: Any

    @staticmethod
    def from_node(node: Node) -> StateRegion:
        """Return the arguments for `node`, whose first inputs are those of a `RecurrentState`."""
        slots, sequences, snapshot_slots = node.inputs[:3]
        return StateRegion(
            memory=slots.data.memory[0, node.get_param("offset") :],
            slot_count=slots.data.count,
            slot_stride=slots.data.float_count,
            sequences=sequences,
            snapshot_slots=snapshot_slots,
            token_count=snapshot_slots.shape[0],
        )

    def get_address(self, slot: Value) -> Pointer:
        return self.memory + clamp_index(slot, self.slot_count) * self.slot_stride

    def load_sequence(self, sequence_index: Value) -> SequenceStep:
        row = self.sequences + sequence_index * len(SequenceField)
        first_token, commit_token, stop_token = (
            clamp_index(row[field], self.token_count + 1)
            for field in (SequenceField.FIRST_TOKEN, SequenceField.COMMIT_TOKEN, SequenceField.STOP_TOKEN)
        )
        return SequenceStep(
            first_token=first_token,
            commit_token=commit_token,
            stop_token=stop_token,
            state=self.get_address(row[SequenceField.SLOT]),
            is_new=row[SequenceField.REPLAY_COUNT] < 0,
            replay_count=clamp_index(row[SequenceField.REPLAY_COUNT], MAX_LOGGED_TOKENS + 1),
        )
