"""Admission control: a limit on running requests, with a bounded wait queue."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ropewalk.server.errors import APIError


class ConcurrencyLimiter:
    """Lets `max_running` requests run at once, and `max_waiting` more wait for a slot."""

    def __init__(self, max_running: int, max_waiting: int) -> None:
        self._semaphore = asyncio.Semaphore(max_running)
        self._capacity = max_running + max_waiting
        self.running_count = 0
        self.waiting_count = 0

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        """Wait for a slot and hold it until the context exits. Raise APIError (429) if the queue is full."""
        if self.running_count + self.waiting_count >= self._capacity:
            raise APIError(429, "The server's queue is full. Try again shortly.", "queue_full")
        self.waiting_count += 1
        try:
            await self._semaphore.acquire()
        finally:
            self.waiting_count -= 1
        self.running_count += 1
        try:
            yield
        finally:
            self.running_count -= 1
            self._semaphore.release()
