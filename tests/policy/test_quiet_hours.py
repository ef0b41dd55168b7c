from datetime import UTC, datetime, time
from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest

from ray_notify.model.field_types import parse_daily_interval
from ray_notify.model.settings import Limits, Settings
from ray_notify.model.states import State
from ray_notify.model.zones import list_zone_names, load_zone
from ray_notify.policy.quiet_hours import find_send_window
from ray_notify.policy.transitions import GateRejection, get_transition_for_rejection

YEAR_START = datetime(2027, 1, 1, tzinfo=UTC).timestamp()
MARKETING = Settings(simulate=True).categories["marketing"]


def is_quiet_time(interval_text, zone, timestamp):
    start, end = map(time.fromisoformat, interval_text.split("-"))
    local_time = datetime.fromtimestamp(timestamp, load_zone(zone)).time()
    return start <= local_time < end if start < end else not end <= local_time < start


def list_offset_change_days(zone):
    days = [YEAR_START + 86400 * n for n in range(366)]
    offsets = [datetime.fromtimestamp(day, load_zone(zone)).utcoffset() for day in days]
    return [day for day, (before, after) in zip(days, pairwise(offsets), strict=False) if before != after]


def get_release_time(send_window, now, rng):
    row = SimpleNamespace(lane=2, channel=0, step=0, attempts=0, expires_at=None)
    return get_transition_for_rejection(
        GateRejection(State.HELD, "quiet_hours", send_window), row, MARKETING, Limits(), now, rng
    ).due_at


@pytest.mark.parametrize("text", ["21:00-08:00", "22:00-02:30", "01:30-06:00", "00:00-23:00"])
def test_send_windows_exclude_quiet_hours_in_every_zone_across_offset_changes(text):
    rng, hours, offset_change_count = Random(text), parse_daily_interval(text), 0
    for zone in sorted(list_zone_names()):
        days = list_offset_change_days(zone)
        offset_change_count += len(days)
        for now in (day + rng.uniform(-43200, 86400) for day in [YEAR_START, *days] for _ in range(3)):
            window = find_send_window(hours, [zone], now)
            assert (window.opens_at > now) == is_quiet_time(text, zone, now), (zone, now)
            assert window.opens_at == now or is_quiet_time(text, zone, window.opens_at - 1), (zone, now)
            assert is_quiet_time(text, zone, window.closes_at), (zone, now)
            window_times = (
                window.opens_at,
                rng.uniform(*window),
                get_release_time(window, now, rng),
                window.closes_at - 1e-3,
            )
            assert not any(is_quiet_time(text, zone, timestamp) for timestamp in window_times), (zone, now)
    assert offset_change_count > 300


def test_a_send_window_excludes_the_quiet_hours_of_all_its_zones():
    window = find_send_window(
        parse_daily_interval("21:00-08:00"), ["America/New_York", "Pacific/Honolulu"], YEAR_START + 6 * 3600
    )
    assert [(timestamp - YEAR_START) / 3600 for timestamp in window] == [18, 26]
