"""Measures a million notifications that wait in the queue, for the end of quiet hours or for their due time."""

import time
from collections import Counter
from datetime import UTC, datetime
from random import Random

import uvloop

from benchmarks.harness import add_users, start_system
from benchmarks.load import BATCH_SIZE, build_notification, post_batches, run_open_loop
from benchmarks.transactional import OPEN_LOOP_RATE, USER_COUNT, compute_latency, summarize_latencies
from ray_notify.embedded.processes import wait_until

_RELEASE_SECONDS = 90
_BUCKET_COUNT = 6
_DAY_SECONDS = 86_400
_COUNT_QUEUE_ROWS_SQL = "SELECT count(*) FROM queue"
_COUNT_ACTIVE_ROWS_SQL = f"{_COUNT_QUEUE_ROWS_SQL} WHERE holder IS NOT NULL OR due_at < now()"
_COUNT_WAITING_USERS_SQL = "SELECT sum(size) FROM queue WHERE due_at > now()"


def benchmark_held(scale, run_count):
    """Run once. All users are in one time zone, whose quiet hours end two to three minutes from now."""
    user_count = int(1_000_000 * scale)
    release_at = (time.time() // 60 + 3) * 60
    start, end = (datetime.fromtimestamp(timestamp, UTC) for timestamp in (release_at - 3600, release_at))
    extra_toml = f'quiet_hours = "{start:%H:%M}-{end:%H:%M}"\n[limits]\nquiet_release = {_RELEASE_SECONDS}'
    with start_system("ios", extra_toml=extra_toml) as live:
        add_users(live, user_count, ["UTC"])
        live.run_command("blast", "offer", "--name", "night", "--audience", "all", "--yes", "--no-wait")
        assert wait_until(
            lambda: time.sleep(1) or live.fetch_value(_COUNT_WAITING_USERS_SQL) == user_count,
            release_at - time.time(),
        )
        row_count = live.fetch_value(_COUNT_QUEUE_ROWS_SQL)
        live.simulator.wait_for(user_count, timeout=600)
        delays = [request.at - release_at for request in live.simulator.stream()]
    buckets = Counter(
        min(int(delay / _RELEASE_SECONDS * _BUCKET_COUNT), _BUCKET_COUNT - 1) for delay in delays
    )
    return {
        "users_in_a_queue_row": round(user_count / row_count),
        "first_and_last_second": [round(min(delays), 1), round(max(delays), 1)],
        "share_in_each_sixth": [round(buckets[index] / user_count, 3) for index in range(_BUCKET_COUNT)],
    }


def benchmark_scheduled(scale, run_count):
    """Compare latency with an empty and a full queue. Random due times give nearly one row per notification."""
    scheduled_count, rng = int(1000 * scale) * BATCH_SIZE, Random(0)

    def measure_latency():
        scheduled_times = uvloop.run(run_open_loop(live, USER_COUNT, OPEN_LOOP_RATE, 5))
        wait_until(lambda: not live.fetch_value(_COUNT_ACTIVE_ROWS_SQL), 30)
        return compute_latency(live, scheduled_times)

    def build_delayed_notification():
        return build_notification(USER_COUNT) | {"delay": rng.randrange(_DAY_SECONDS, 31 * _DAY_SECONDS)}

    with start_system("ios") as live:
        add_users(live, USER_COUNT)
        measure_latency()  # warm-up
        empty_latencies = [measure_latency() for _ in range(run_count)]
        uvloop.run(post_batches(live, build_delayed_notification, scheduled_count))
        assert live.fetch_value(f"{_COUNT_WAITING_USERS_SQL} + '1h'") == scheduled_count
        full_latencies = [measure_latency() for _ in range(run_count)]
        return {
            "queue_rows": live.fetch_value(_COUNT_QUEUE_ROWS_SQL),
            "empty_ms": summarize_latencies(empty_latencies),
            "full_ms": summarize_latencies(full_latencies),
        }
