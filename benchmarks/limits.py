"""Measures throughput with a slow provider, and how CPU and memory grow with the size of the audience."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import redis

from benchmarks.harness import CATEGORIES_TOML, add_users, round_median, run_blast, start_system
from benchmarks.meter import ResourceMeter
from ray_notify.model.settings import Settings
from ray_notify.simulator import Simulator
from tests.live import LiveSystem

SENDS_PER_SECOND = 5000
_WARM_UP_SECONDS = 2  # the gateway opens its connections in this time
_LARGE_TEMPLATE = f'category = "marketing"\nlocales.en.push.body = "{{user_name}} {"x" * 1350}"'


def _fetch_gate_to_wire_ms(live):
    return live.run_json_command("status")["gateways"][0]["gate_to_wire"] * 1000


def benchmark_slow_provider(scale, run_count):
    """Send 1.5 KB payloads to a provider with 150 ms of latency and a 64 KB HTTP/2 flow-control window."""
    user_count = SENDS_PER_SECOND * max(int(20 * scale), 6)
    steady_rates, overall_rates, gate_to_wire_ms = [], [], []
    with (
        TemporaryDirectory() as directory,
        Simulator(Path(directory, "simulator"), window=65_535) as simulator,
    ):
        gateways = {"ios": {"provider": "apns", "topic": "com.example.app"}}
        gateway_settings = simulator.simulated(Settings(simulate=True, gateways=gateways)).gateways["ios"]
        Path(directory, "apns.p8").write_text(gateway_settings.key_file.get_secret_value())
        settings_toml = f"""default_timezone = "UTC"\n{CATEGORIES_TOML}
            [gateways.ios]
            provider = "apns"
            topic = "{gateway_settings.topic}"
            team_id = "{gateway_settings.team_id}"
            key_id = "{gateway_settings.key_id}"
            key_file = "apns.p8"
            endpoint = "{gateway_settings.endpoint}"
            ca_file = "{simulator.ca_path}"
            rate = {SENDS_PER_SECOND}
        """
        with LiveSystem(directory, settings_toml, {"large": _LARGE_TEMPLATE}, simulator) as live:
            add_users(live, user_count)
            simulator.configure("ios", latency=0.15)
            for _ in range(run_count):
                started_at = time.time()
                run_blast(live, user_count, "large")
                times = [request.at for request in simulator.stream(since=started_at)]
                steady_times = [
                    arrived_at for arrived_at in times if arrived_at >= times[0] + _WARM_UP_SECONDS
                ]
                steady_rates.append(len(steady_times) / (steady_times[-1] - steady_times[0]))
                overall_rates.append(user_count / (times[-1] - times[0]))
                gate_to_wire_ms.append(_fetch_gate_to_wire_ms(live))
            return {
                "payload_bytes": len(simulator.messages(limit=1)[0].raw),
                "share_of_rate": round_median([rate / SENDS_PER_SECOND for rate in steady_rates], 3),
                "share_from_the_first_send": round_median(
                    [rate / SENDS_PER_SECOND for rate in overall_rates], 3
                ),
                "peak_second": simulator.summary()["ios"].peak,
                "longest_gate_to_wire_ms": max(gate_to_wire_ms),
            }


def _measure_redis_bytes(live, pattern):
    with redis.from_url(live.runtime.redis_url) as client:
        pipeline = client.pipeline(transaction=False)
        for key in client.scan_iter(pattern, count=10_000):
            pipeline.memory_usage(key, samples=0)
        return sum(filter(None, pipeline.execute()))


def _measure_blast(user_count):
    with start_system("ios") as live:
        add_users(live, user_count)
        with ResourceMeter(live) as memory_meter:
            cpu_meter = run_blast(live, user_count)
            # A small blast ends before the analytics export starts. The report forces it, so its memory counts.
            live.run_command("report")
        summary = live.simulator.summary()["ios"]
        assert summary.addresses == summary.requests == user_count
        return {
            "cpu_micros": round(cpu_meter.get_cpu_micros(user_count), 1),
            "per_second": round(user_count / cpu_meter.elapsed_seconds),
            "peak_mb": dict(memory_meter.peak_mb),
            "above_idle_mb": dict(memory_meter.growth_mb),
            "redis_bytes_a_key": round(_measure_redis_bytes(live, "*:sent:*") / user_count, 1),
            "redis_bytes_a_budget": round(_measure_redis_bytes(live, "*:b:*") / user_count, 1),
            "longest_gate_to_wire_ms": _fetch_gate_to_wire_ms(live),
            "profile": cpu_meter.get_cpu_profile(user_count),
        }


def benchmark_growth(scale, run_count):
    """Run one blast at each size, each on a new system."""
    user_counts = [int(size * scale) for size in (1e5, 1e6, 1e7)]
    return {user_count: _measure_blast(user_count) for user_count in user_counts}
