"""Measures a blast through each provider, and compares it with a plain send loop on that provider's SDKs."""

from functools import partial

from benchmarks import peers
from benchmarks.harness import add_users, get_simulated_gateway, round_median, run_blast, start_system


def tune_peer(name, gateway):
    """Return a function that measures the peer once, at the concurrency that needs the least CPU."""
    peer, measure = peers.PEERS[name], partial(peers.measure_peer, name, gateway)
    best_concurrency = min(
        peer.concurrencies, key=lambda concurrency: measure(peer.send_count // 4, concurrency).cpu_micros
    )
    return partial(measure, peer.send_count, best_concurrency)


def _compare_with_peers(gateway, peer_names, user_count, run_count, template="offer"):
    with start_system(gateway) as live:
        add_users(live, user_count)
        peer_runners = {
            name: tune_peer(name, get_simulated_gateway(live))
            for name in peer_names
            if peers.is_available(name)
        }
        meters, results_by_peer = [], {name: [] for name in peer_runners}
        for _ in range(run_count):
            meters.append(run_blast(live, user_count, template))
            for name, run_peer in peer_runners.items():
                results_by_peer[name].append(run_peer())
    cpu_micros = [meter.get_cpu_micros(user_count) for meter in meters]
    median_meter = sorted(meters, key=lambda meter: meter.get_cpu_micros(user_count))[run_count // 2]
    result = {
        "users": user_count,
        "cpu_micros": [round(micros, 1) for micros in cpu_micros],
        "per_second": round_median([user_count / meter.elapsed_seconds for meter in meters], 0),
        "profile": median_meter.get_cpu_profile(user_count),
    }
    for name, runs in results_by_peer.items():
        ratios = [run.cpu_micros / micros for run, micros in zip(runs, cpu_micros, strict=True)]
        result[name] = {
            "cpu_micros": round_median([run.cpu_micros for run in runs]),
            "per_second": round_median([run.sends_per_second for run in runs], 0),
            "ratio": round_median(ratios, 2),
        }
    return result


def benchmark_apns(scale, run_count):
    return _compare_with_peers("ios", ["aioapns", "node_apn", "celery"], int(1_000_000 * scale), run_count)


def benchmark_fcm(scale, run_count):
    peer_names = ["firebase_admin", "firebase_admin_threads"]
    return _compare_with_peers("android", peer_names, int(1_000_000 * scale), run_count)


def benchmark_ses(scale, run_count):
    return _compare_with_peers("email", ["boto3"], int(100_000 * scale), run_count)


def benchmark_twilio(scale, run_count):
    return _compare_with_peers("sms", ["twilio"], int(100_000 * scale), run_count, "text_offer")
