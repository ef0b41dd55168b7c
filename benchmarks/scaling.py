"""Checks that the rates of several gateways add up, and that the actors of one gateway share its rate."""

from tempfile import TemporaryDirectory

from benchmarks.harness import CATEGORIES_TOML, GATEWAYS, add_users
from tests.live import LiveSystem

SENDS_PER_SECOND = 1500


def _measure_blast(gateways, rate, actor_count, duration_seconds):
    """Send a blast that takes `duration_seconds` at `rate` per gateway, and return the simulator's rates."""
    user_count = len(gateways) * rate * duration_seconds
    gateway_toml = f"{GATEWAYS['android']}\nrate = {rate}\nactors = {actor_count}\n"
    settings_toml = CATEGORIES_TOML + "".join(f"[gateways.{name}]\n{gateway_toml}" for name in gateways)
    with TemporaryDirectory() as directory, LiveSystem(directory, settings_toml) as live:
        live.simulator.configure(None, callbacks=0, receipts=0)
        add_users(live, user_count)
        live.fetch_value("UPDATE addresses SET gateway = ($1::text[])[1 + key % cardinality($1)]", gateways)
        live.fetch_value("VACUUM ANALYZE")
        live.run_command("blast", "offer", "--name", "scaling", "--audience", "all", "--yes")
        summaries = live.simulator.summary().values()
    accepted_count = sum(summary.accepted for summary in summaries)
    assert accepted_count == sum(summary.addresses for summary in summaries) == user_count
    first_at = min(summary.first_at for summary in summaries)
    last_at = max(summary.last_at for summary in summaries)
    return {
        "users": user_count,
        "sustained": round(user_count / (last_at - first_at) / rate, 3),
        "busiest_second": round(max(summary.peak for summary in summaries) / rate, 3),
    }


def benchmark_scaling(scale, run_count):
    """Run once, whatever `run_count` is. The reported rates are multiples of SENDS_PER_SECOND."""
    duration_seconds = max(int(15 * scale), 5)
    return {
        "three_gateways": _measure_blast(["a", "b", "c"], SENDS_PER_SECOND, 1, duration_seconds),
        "three_actors": _measure_blast(["a"], SENDS_PER_SECOND, 3, duration_seconds),
    }
