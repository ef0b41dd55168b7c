"""A gateway actor's bounded mailbox, and the event that wakes the send loops that read it."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ray_notify.queue.capacity import BULK_SUBQUEUES, SUBQUEUES, URGENT_SUBQUEUES, is_retry_subqueue
from ray_notify.queue.rows import CRASHES_BEFORE_ISOLATION, SendRow
from ray_notify.queue.wake_event import WakeEvent

_MIN_SUBQUEUE_SIZE, _MAX_SUBQUEUE_SIZE = 10, 20_000
_RETRY_SIZE_DIVISOR = 5


class RowSegment(NamedTuple):
    """The items of `row` at `indices`."""

    row: SendRow
    indices: list[int]


class Mailbox:
    """Each subqueue holds about one second of the actor's rate, and can exceed that by one row."""

    def __init__(self, rate: float) -> None:
        self.set_rate(rate)
        self.sizes = [0 for _ in SUBQUEUES]  # in messages
        self._subqueues: list[deque[RowSegment]] = [deque() for _ in SUBQUEUES]

    def set_rate(self, rate: float) -> None:
        first_attempt_size = min(max(int(rate), _MIN_SUBQUEUE_SIZE), _MAX_SUBQUEUE_SIZE)
        retry_size = max(first_attempt_size // _RETRY_SIZE_DIVISOR, _MIN_SUBQUEUE_SIZE)
        self.max_sizes = [
            retry_size if is_retry_subqueue(subqueue) else first_attempt_size for subqueue in SUBQUEUES
        ]

    def has_messages(self, subqueues: Iterable[int]) -> bool:
        return any(map(self.sizes.__getitem__, subqueues))

    def get_capacity(self, subqueue: int) -> int:
        """A bulk subqueue reports no capacity until it is half empty, so that it is refilled by few, large tasks."""
        capacity = self.max_sizes[subqueue] - self.sizes[subqueue]
        if subqueue in BULK_SUBQUEUES and (
            capacity * 2 < self.max_sizes[subqueue] or self._has_isolated_row()
        ):
            return 0
        return max(capacity, 0)

    def select_admissible(self, rows: Iterable[SendRow]) -> list[SendRow]:
        sizes, admissible = list(self.sizes), []
        for row in rows:
            if sizes[row.subqueue] < self.max_sizes[row.subqueue]:
                sizes[row.subqueue] += len(row.positions)
                admissible.append(row)
        return admissible

    def add_row(self, row: SendRow) -> None:
        self._subqueues[row.subqueue].append(RowSegment(row, list(range(len(row.positions)))))
        self.sizes[row.subqueue] += len(row.positions)

    def dequeue_segments(self, subqueue: int, limit: int) -> list[RowSegment]:
        """Remove and return up to `limit` messages."""
        segments, queue = [], self._subqueues[subqueue]
        while queue and limit > 0:
            row, indices = queue.popleft()
            if len(indices) > limit:
                queue.appendleft(RowSegment(row, indices[limit:]))
                indices = indices[:limit]
            segments.append(RowSegment(row, indices))
            limit -= len(indices)
            self.sizes[subqueue] -= len(indices)
        return segments

    def dequeue_all(self, subqueues: Iterable[int]) -> list[RowSegment]:
        return [
            segment
            for subqueue in subqueues
            for segment in self.dequeue_segments(subqueue, self.sizes[subqueue])
        ]

    def requeue_segments(self, segments: list[RowSegment]) -> None:
        """Return `segments` to the front of their subqueues, in order."""
        for row, indices in reversed(segments):
            queue = self._subqueues[row.subqueue]
            following_indices = queue.popleft().indices if queue and queue[0].row is row else []
            queue.appendleft(RowSegment(row, indices + following_indices))
            self.sizes[row.subqueue] += len(indices)

    def _has_isolated_row(self) -> bool:
        """A row that may be crashing this actor must be its only bulk work, so that another crash identifies it."""
        queues = map(self._subqueues.__getitem__, BULK_SUBQUEUES)
        return any(queue and queue[-1].row.crash_count >= CRASHES_BEFORE_ISOLATION for queue in queues)


class SendLoopWakeup:
    """Set by whatever may have made more messages sendable. It wakes only a send loop that has messages waiting."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._events = {subqueues: WakeEvent() for subqueues in (URGENT_SUBQUEUES, BULK_SUBQUEUES)}

    def wake_send_loops(self) -> None:
        for subqueues, event in self._events.items():
            if self._mailbox.has_messages(subqueues):
                event.set()

    async def wait_for_wakeup(self, subqueues: tuple[int, ...], timeout: float) -> None:
        await self._events[subqueues].wait_and_clear(timeout)
