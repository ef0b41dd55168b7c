"""Gives urgent work priority on a gateway's single thread: bulk work runs in short chunks, and yields between them."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched

from ray_notify.gateway.mailbox import RowSegment
from ray_notify.queue.wake_event import WakeEvent

YIELD_BATCH_SIZE = 200  # messages checked or written without returning to the event loop
_MAX_YIELD_SECONDS = 0.01  # for each chunk, so that continuous urgent traffic cannot starve a campaign


class PriorityScheduler:
    def __init__(self) -> None:
        self._urgent_count = 0
        self._urgent_finished = WakeEvent()

    @contextmanager
    def track_work(self, *, urgent: bool) -> Iterator[None]:
        self._urgent_count += urgent
        try:
            yield
        finally:
            self._urgent_count -= urgent
            if urgent and not self._urgent_count:
                self._urgent_finished.set()

    async def yield_to_urgent(self, *, urgent: bool) -> None:
        """Return to the event loop once. A bulk caller also waits while urgent work is in progress."""
        await asyncio.sleep(0)
        if self._urgent_count and not urgent:
            self._urgent_finished.clear()
            await self._urgent_finished.wait_and_clear(_MAX_YIELD_SECONDS)

    async def iter_chunks(self, segments: Sequence[RowSegment]) -> AsyncIterator[RowSegment]:
        """Split `segments` into chunks, and yield to urgent work after every YIELD_BATCH_SIZE messages."""
        count_since_yield = 0
        for row, indices in segments:
            for chunk in batched(indices, YIELD_BATCH_SIZE, strict=False):
                if count_since_yield >= YIELD_BATCH_SIZE:
                    count_since_yield = 0
                    await self.yield_to_urgent(urgent=row.is_urgent)
                yield RowSegment(row, list(chunk))
                count_since_yield += len(chunk)
