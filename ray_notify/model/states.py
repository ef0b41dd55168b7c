"""The states of a notification. Their numbers are stored, so they never change."""

from enum import IntEnum


class State(IntEnum):
    """Ordered by precedence: of two outcomes for one user, the higher value applies."""

    QUEUED = 0
    HELD = 1
    RETRYING = 2
    UNREACHABLE = 3
    SUPPRESSED = 4
    SHED = 5
    EXPIRED = 6
    FAILED = 7
    DEAD = 8
    CANCELLED = 9
    UNKNOWN = 10
    ACCEPTED = 11
    DELIVERED = 12

    @property
    def label(self) -> str:
        return self.name.lower()
