"""The demo's steps. They use only the commands and the API that a user would call."""

import json
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import httpx

from ray_notify.cli.common import DEFAULT_CONFIG, read_settings
from ray_notify.cli.demo_users import ExpectedTotals, write_users
from ray_notify.cli.lifecycle import copy_starter
from ray_notify.cli.local import LocalDeployment
from ray_notify.model.errors import NotifyError
from ray_notify.model.settings import Settings

_CODE_INTERVAL_SECONDS = 0.1
_CODE_GATEWAY = "sms"  # the starter's gateway that sends the login codes, and no offer


def create_demo_settings(directory: Path, port: int) -> Settings:
    """Write the starter's settings with `port`, no quiet hours and no rate ramp, and load them."""
    copy_starter(directory)
    config = directory / DEFAULT_CONFIG
    text = re.sub(r"(?m)^port = \d+", f"port = {port}", config.read_text())
    text = text.replace("[gateways.android]\n", "[gateways.android]\nramp = 0\n")
    config.write_text(f'{text}\n[categories.marketing]\nquiet_hours = "none"\n')
    return read_settings(config)


class DemoScenario:
    def __init__(self, deployment: LocalDeployment) -> None:
        assert deployment.simulator
        self._settings, self._simulator = deployment.settings, deployment.simulator
        self.api_key: str = self._run_command("keys", "create", "demo", "--scope", "admin")["key"]

    def run_steps(self, user_count: int) -> dict[str, Any]:
        print(f"Importing {user_count:,} users…", file=sys.stderr)
        expected = write_users(self._settings.folder / "users.csv", user_count, Random(0))
        self._run_command("users", "import", "users.csv")
        print("Blasting an offer to all of them, while login codes are sent…", file=sys.stderr)
        with ThreadPoolExecutor(1) as pool:
            blast = pool.submit(
                self._run_command, "blast", "offer", "--name", "demo", "--audience", "all", "--yes"
            )
            requested_at = self._send_codes_during(blast)
        state_counts = blast.result()["counts"]
        with suppress(TimeoutError):  # missing codes are reported by the comparison below
            self._simulator.wait_for(len(requested_at), _CODE_GATEWAY)
        return self._compare_totals(expected, state_counts, requested_at)

    def _run_command(self, *arguments: str) -> Any:
        command = [sys.executable, "-P", "-m", "ray_notify", *arguments, "--json"]
        command += ["--config", str(self._settings.folder)]
        process = subprocess.run(command, cwd=self._settings.folder, stdout=subprocess.PIPE, check=False)
        if process.returncode:
            raise NotifyError(f"`ray-notify {' '.join(arguments)}` failed")
        return json.loads(process.stdout)

    def _send_codes_during(self, blast: Future[Any]) -> dict[str, float]:
        """Send login codes until `blast` ends, and return the request time by phone number."""
        requested_at: dict[str, float] = {}
        while not blast.done() and not self._simulator.count():
            wait([blast], _CODE_INTERVAL_SECONDS)
        url = f"http://127.0.0.1:{self._settings.api.port}"
        headers = {"Authorization": f"Bearer {self.api_key}"}
        with httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False) as api:
            while not (requested_at and wait([blast], _CODE_INTERVAL_SECONDS).done):
                phone = f"+1415{5550100 + len(requested_at)}"
                requested_at[phone] = time.time()
                body = {"to": {"phone": phone}, "template": "login_code", "params": {"code": phone[-6:]}}
                api.post("/v1/notifications", json=body).raise_for_status()
        return requested_at

    def _compare_totals(
        self, expected: ExpectedTotals, state_counts: dict[str, int], requested_at: dict[str, float]
    ) -> dict[str, Any]:
        accepted = [message for message in self._simulator.stream() if message.accepted]
        codes = [message for message in accepted if message.gateway == _CODE_GATEWAY]
        offers = [message for message in accepted if message.gateway != _CODE_GATEWAY]
        offer_addresses = {message.address for message in offers}
        states = Counter(state_counts)
        states["accepted"] += states.pop("delivered", 0)
        checks = [
            ("users with an outcome", expected.state_counts.total(), states.total()),
            ("users whose offer was accepted", expected.state_counts["accepted"], states["accepted"]),
            ("users who had opted out", expected.state_counts["suppressed"], states["suppressed"]),
            ("users with a dead token", expected.state_counts["unreachable"], states["unreachable"]),
            (
                "addresses that providers saw",
                len(expected.addresses),
                len(offer_addresses & expected.addresses),
            ),
            ("offers to any other address", 0, len(offer_addresses - expected.addresses)),
            ("offers repeated", 0, len(offers) - len(offer_addresses)),
            ("login codes that providers saw", len(requested_at), len(codes)),
        ]
        latencies = [message.at - requested_at[message.address] for message in codes] or [0]
        return {
            "checks": [
                {
                    "check": name,
                    "expected": expected_count,
                    "counted": actual_count,
                    "agrees": expected_count == actual_count,
                }
                for name, expected_count, actual_count in checks
            ],
            "messages_per_second": round(len(offers) / (offers[-1].at - offers[0].at)) if offers[1:] else 0,
            "code_median_ms": round(statistics.median(latencies) * 1000),
            "code_worst_ms": round(max(latencies) * 1000),
        }
