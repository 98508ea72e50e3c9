"""Times several functions in alternating rounds."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

SETTLE_SECONDS = 0.25  # before each run, so that the other engine's threads stop spinning and go to sleep


def measure_alternating(calls: Sequence[Callable[[], object]], round_count: int) -> NDArray[np.float64]:
    """Return seconds as [call, round]. The order is reversed each round, so that no call always runs first."""
    seconds = np.empty((len(calls), round_count))
    for round_index in range(round_count):
        for index in range(len(calls))[:: -1 if round_index % 2 else 1]:
            time.sleep(SETTLE_SECONDS)
            start_time = time.perf_counter()
            calls[index]()
            seconds[index, round_index] = time.perf_counter() - start_time
    return seconds
