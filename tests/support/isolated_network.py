"""A guard for tests that run third-party clients, which may try to reach their vendors."""

import psutil
import pytest


def require_loopback_only():
    """Skip the test unless loopback is the only network interface that is up."""
    if [name for name, stats in psutil.net_if_stats().items() if stats.isup] != ["lo"]:
        pytest.skip("This test needs a network namespace with only loopback. See docs/integrations.md.")
