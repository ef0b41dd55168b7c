"""Quiet hours, by the wall clock of the recipient's zone."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from ray_notify.model.field_types import DailyInterval
from ray_notify.model.zones import load_zone

_MINUTES_PER_DAY = 1440
_MAX_SEARCH_SECONDS = 3 * 86400


class SendWindow(NamedTuple):
    """An interval of Unix time that has no quiet minute."""

    opens_at: float
    closes_at: float


def is_quiet(hours: DailyInterval, zones: Sequence[str], timestamp: float) -> bool:
    return any(_is_in_interval(hours, _get_minute_of_day(_get_local_time(zone, timestamp))) for zone in zones)


def find_send_window(hours: DailyInterval, zones: Sequence[str], now: float) -> SendWindow | None:
    """Return the current or next interval that is quiet in none of `zones`, or None if there is none."""
    opens_at = _find_next_time(False, hours, zones, now)
    if opens_at is None:
        return None
    return SendWindow(
        opens_at, _find_next_time(True, hours, zones, opens_at) or opens_at + _MAX_SEARCH_SECONDS
    )


def _find_next_time(quiet: bool, hours: DailyInterval, zones: Sequence[str], start: float) -> float | None:
    timestamp = start
    while is_quiet(hours, zones, timestamp) != quiet:
        if timestamp > start + _MAX_SEARCH_SECONDS:
            return None
        timestamp = timestamp // 60 * 60
        timestamp += 60 * min(_get_step_minutes(hours, zone, timestamp) for zone in zones)
    return timestamp


def _get_step_minutes(hours: DailyInterval, zone: str, timestamp: float) -> int:
    """Return how many minutes can be skipped without missing a boundary: 1 near a change of UTC offset."""
    local_time = _get_local_time(zone, timestamp)
    step = min(60, *((edge - _get_minute_of_day(local_time) - 1) % _MINUTES_PER_DAY + 1 for edge in hours))
    return step if _get_local_time(zone, timestamp + step * 60).utcoffset() == local_time.utcoffset() else 1


def _get_local_time(zone: str, timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, load_zone(zone))


def _get_minute_of_day(local_time: datetime) -> int:
    return local_time.hour * 60 + local_time.minute


def _is_in_interval(hours: DailyInterval, minute: int) -> bool:
    return (minute - hours.start) % _MINUTES_PER_DAY < (hours.end - hours.start) % _MINUTES_PER_DAY
