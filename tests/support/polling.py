"""Waiting for another thread or process without fixed sleeps."""

import time


def wait_until(condition, timeout=60):
    """Poll `condition` until it returns a true value, and return that value. `timeout` turns a hang into a failure."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} seconds"
        time.sleep(0.005)
    return result
