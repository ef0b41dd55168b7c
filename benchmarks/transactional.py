"""Measures transactional sends: single and batch POSTs, the outbox, and latency during a blast."""

import asyncio
import os
import subprocess
import sys
import time
from functools import partial
from itertools import repeat
from statistics import mean, quantiles
from typing import NamedTuple

import asyncpg
import orjson
import uvloop

from benchmarks.blasts import tune_peer
from benchmarks.harness import add_users, get_simulated_gateway, round_median, start_system
from benchmarks.load import BATCH_SIZE, build_notification, post_batches, run_closed_loop, run_open_loop
from benchmarks.meter import ResourceMeter
from ray_notify.embedded.processes import wait_until

USER_COUNT = 200_000
CONNECTION_COUNT = 128
OPEN_LOOP_RATE = 100  # requests per second while latency is measured
_COUNT_DUE_ROWS_SQL = "SELECT count(*) FROM queue WHERE due_at < now()"


class Latency(NamedTuple):
    p50_ms: float
    p99_ms: float


def post_single_notifications(live, duration_seconds, path="/v1/notifications"):
    bodies = map(build_notification, repeat(USER_COUNT))
    return uvloop.run(run_closed_loop(live, path, bodies, CONNECTION_COUNT, duration_seconds))


def benchmark_single(scale, run_count):
    """Compare single POSTs with an empty handler. The notifications are sent meanwhile, on the same cores."""
    duration_seconds = max(10 * scale, 2)
    rates, empty_rates, unsent_counts = [], [], []
    with start_system("ios") as live:
        add_users(live, USER_COUNT)
        command = [sys.executable, "-m", "benchmarks.empty_app"]
        subprocess.run(command, env=os.environ | live.runtime.ray_env, check=True, capture_output=True)
        total_count = post_single_notifications(live, 1)
        for _ in range(run_count):
            live.simulator.wait_for(total_count)
            empty_rates.append(
                post_single_notifications(live, duration_seconds, "/empty/x") / duration_seconds
            )
            with ResourceMeter(live, include_commands=False) as meter:
                accepted_count = post_single_notifications(live, duration_seconds)
            total_count += accepted_count
            rates.append(accepted_count / duration_seconds)
            unsent_counts.append(total_count - live.simulator.count())
    ratios = [rate / empty_rate for rate, empty_rate in zip(rates, empty_rates, strict=True)]
    return {
        "per_second": round_median(rates, 0),
        "empty_handler": round_median(empty_rates, 0),
        "ratio": round_median(ratios, 2),
        "unsent_at_the_end": round_median(unsent_counts, 0),
        "profile": meter.get_cpu_profile(accepted_count),
    }


def _measure_batch_api(live, notification_count):
    expected_count = live.simulator.count() + notification_count
    with ResourceMeter(live, include_commands=False) as meter:
        uvloop.run(post_batches(live, partial(build_notification, USER_COUNT), notification_count))
        live.simulator.wait_for(expected_count, timeout=300)
    return meter


async def _measure_outbox(live, notification_count):
    """Measure from the commit, because the inserts are the application's work."""
    expected_count = live.simulator.count() + notification_count
    db = await asyncpg.connect(live.runtime.database_url)
    await db.execute("BEGIN")
    rows = [orjson.dumps(build_notification(USER_COUNT)).decode() for _ in range(notification_count)]
    await db.execute("INSERT INTO notify_outbox (notification) SELECT unnest($1::jsonb[])", rows)
    with ResourceMeter(live, include_commands=False) as meter:
        await db.execute("COMMIT")
        live.simulator.wait_for(expected_count, timeout=300)
    await db.close()
    return meter


def benchmark_batch(scale, run_count):
    notification_count = max(int(100 * scale), 1) * BATCH_SIZE
    batch_meters, outbox_meters, peer_micros = [], [], []
    with start_system("ios", outbox=True) as live:
        add_users(live, USER_COUNT)
        run_peer = tune_peer("aioapns", get_simulated_gateway(live))
        for _ in range(run_count):
            batch_meters.append(_measure_batch_api(live, notification_count))
            outbox_meters.append(asyncio.run(_measure_outbox(live, notification_count)))
            peer_micros.append(run_peer().cpu_micros)

    def summarize_meters(meters):
        cpu_micros = [meter.get_cpu_micros(notification_count) for meter in meters]
        ratios = [peer / micros for peer, micros in zip(peer_micros, cpu_micros, strict=True)]
        return {
            "cpu_micros": round_median(cpu_micros),
            "per_second": round_median([notification_count / meter.elapsed_seconds for meter in meters], 0),
            "ratio": round_median(ratios, 2),
            "profile": meters[-1].get_cpu_profile(notification_count),
        }

    return {
        "aioapns_cpu_micros": round_median(peer_micros),
        "batch": summarize_meters(batch_meters),
        "outbox": summarize_meters(outbox_meters),
    }


def compute_latency(live, scheduled_times):
    """Return the latency from the scheduled time of each POST to the push's arrival at the provider."""
    requests = live.simulator.stream(since=min(scheduled_times.values()))
    latencies = [
        request.at - scheduled_times[request.nid] for request in requests if request.nid in scheduled_times
    ]
    assert len(latencies) == len(scheduled_times)
    percentiles = quantiles(latencies, n=100)
    return Latency(p50_ms=percentiles[49] * 1000, p99_ms=percentiles[98] * 1000)


def summarize_latencies(latencies):
    return {
        "p50": round_median([latency.p50_ms for latency in latencies]),
        "p99": round_median([latency.p99_ms for latency in latencies]),
    }


def benchmark_latency(scale, run_count):
    """Compare latency on an idle system with latency during a blast that has no rate limit."""
    user_count, duration_seconds = int(1_000_000 * scale), max(15 * scale, 3)
    idle_latencies, blast_latencies, blast_rates = [], [], []
    with start_system("ios") as live:
        add_users(live, user_count)
        uvloop.run(run_open_loop(live, user_count, OPEN_LOOP_RATE, 1))  # warm-up
        for run_index in range(run_count):
            scheduled_times = uvloop.run(run_open_loop(live, user_count, OPEN_LOOP_RATE, duration_seconds))
            wait_until(lambda: not live.fetch_value(_COUNT_DUE_ROWS_SQL), 30)
            idle_latencies.append(compute_latency(live, scheduled_times))

            live.simulator.reset()
            live.simulator.configure(None, receipts=0)
            campaign = f"busy-{run_index}"
            live.run_command("blast", "offer", "--name", campaign, "--audience", "all", "--yes", "--no-wait")
            initial_count, started_at = live.simulator.wait_for(5000, timeout=120), time.time()
            scheduled_times = uvloop.run(run_open_loop(live, user_count, OPEN_LOOP_RATE, duration_seconds))
            sent_count = live.simulator.count()
            assert sent_count < user_count, "the blast ended before the measurement did: increase --scale"
            blast_rates.append((sent_count - initial_count) / (time.time() - started_at))
            live.run_command("campaigns", "cancel", campaign)
            wait_until(lambda: not live.fetch_value(_COUNT_DUE_ROWS_SQL), 60)
            blast_latencies.append(compute_latency(live, scheduled_times))
    ratios = [blast.p99_ms / idle.p99_ms for blast, idle in zip(blast_latencies, idle_latencies, strict=True)]
    return {
        "idle_ms": summarize_latencies(idle_latencies),
        "blast_ms": summarize_latencies(blast_latencies),
        "blast_per_second": round_median(blast_rates, 0),
        "ratio": round_median(ratios, 2),
    }


def benchmark_snapshot(scale, run_count):
    """Compare the send rate of single POSTs with and without an open Postgres snapshot, which blocks vacuum.

    Runs once, whatever `run_count` is, because a run takes thirteen minutes.
    """
    interval_seconds = max(60 * scale, 5)

    def measure_send_rates(live, interval_count):
        rates = []
        for _ in range(interval_count):
            initial_count = live.simulator.count()
            post_single_notifications(live, interval_seconds)
            rates.append(round((live.simulator.count() - initial_count) / interval_seconds))
        return rates

    with start_system("ios") as live, asyncio.Runner() as runner:
        add_users(live, USER_COUNT)
        baseline_rates = measure_send_rates(live, 3)
        db = runner.run(asyncpg.connect(live.runtime.database_url))
        runner.run(db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 FROM users LIMIT 1"))
        snapshot_rates = measure_send_rates(live, 10)
        runner.run(db.close())
    return {
        "seconds_held": interval_seconds * len(snapshot_rates),
        "per_second_without": baseline_rates,
        "per_second_held": snapshot_rates,
        "ratio": round(mean(snapshot_rates) / mean(baseline_rates), 2),
        "ratio_in_the_last_tenth": round(snapshot_rates[-1] / mean(baseline_rates), 2),
    }
