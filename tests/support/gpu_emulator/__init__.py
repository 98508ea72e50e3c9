"""A GPU in NumPy, which interprets the LLVM IR that the CUDA back end traces.

Each value is an array over threads, which run in lockstep. It checks bounds, alignment and convergence, and fills new
memory with NaN. It finds races in shared memory and between overlapping launches, but not between the blocks of a
launch, and it shares any misreading of the PTX manual with the kernels.
"""

from support.gpu_emulator.device import TARGETS, EmulatedDevice
from support.gpu_emulator.memory import MemoryFault
from support.gpu_emulator.races import DataRace

__all__ = ["TARGETS", "DataRace", "EmulatedDevice", "MemoryFault"]
