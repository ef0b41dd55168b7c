"""Times the remaining features through the CLI, the client and the console, with few and with many users."""

import csv
import re
import time
from contextlib import contextmanager
from functools import partial
from itertools import batched
from random import Random
from tempfile import TemporaryDirectory

import httpx

from benchmarks.harness import GATEWAYS, UNLIMITED_RATE, list_daytime_zones
from benchmarks.load import BATCH_SIZE
from ray_notify.client import Client
from ray_notify.embedded.processes import wait_until
from ray_notify.model.campaigns import CampaignSpec
from ray_notify.model.dead_letters import ReplayRequest
from tests.live import LiveSystem

_LOCALES = [
    f"{language}-{region}"
    for language in ("en", "de", "fr", "pt", "ja", "es", "ar", "pl")
    for region in ("US", "BR", "CH", "IN", "CA")
]
_PUSH_GATEWAY_NAMES = "ios", "android"
_GATEWAY_NAMES = *_PUSH_GATEWAY_NAMES, "email"
_DEVICE_COUNT_WEIGHTS = 2, 60, 25, 10, 3  # percent of users with 0 to 4 devices
_CSRF_PATTERN = re.compile(r'name="csrf" value="(.*?)"')
# With one attempt, each failure becomes a dead letter.
_SETTINGS_TOML = "[categories.marketing]\nattempts = 1\n" + "".join(
    f"[gateways.{name}]\n{GATEWAYS[name]}\nrate = {UNLIMITED_RATE}\n" for name in _GATEWAY_NAMES
)


def _write_users(path, user_count, rng):
    """Write a CSV of users with random ids, an email address and up to four devices. Returns the ids."""
    user_ids, zones = [rng.randbytes(12).hex() for _ in range(user_count)], list_daytime_zones()
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "email", "locale", "timezone", "name", "age", "gateway", "token"])
        for user_id in user_ids:
            locale, zone, age = rng.choice(_LOCALES), rng.choice(zones), rng.randrange(16, 90)
            profile = user_id, f"{user_id}@example.com", locale, zone, user_id[:6], age
            (device_count,) = rng.choices(range(len(_DEVICE_COUNT_WEIGHTS)), _DEVICE_COUNT_WEIGHTS)
            devices = [
                (rng.choice(_PUSH_GATEWAY_NAMES), f"f{rng.getrandbits(252):063x}")
                for _ in range(device_count)
            ]
            writer.writerows([*profile, *device] for device in devices or [("", "")])
    return user_ids


class _ConsoleClient:
    def __init__(self, live):
        self._http = httpx.Client(base_url=f"{live.url}/console", timeout=600, follow_redirects=True)
        self.get_page("/sign-in")
        self.post_form("/sign-in", key=live.api_key)

    def get_page(self, path):
        self._store_csrf_token(self._http.get(path))

    def post_form(self, path, **form):
        self._store_csrf_token(self._http.post(path, data=form | {"csrf": self._csrf_token}))

    def _store_csrf_token(self, response):
        self._csrf_token = _CSRF_PATTERN.search(response.raise_for_status().text)[1]


def _wait_until_drained(live):
    query = "SELECT count(*) FROM slices WHERE ended_at IS NULL AND NOT digest"
    assert wait_until(lambda: time.sleep(0.1) or not live.fetch_value(query), 600)


def _time_features(user_count):
    durations = {}

    @contextmanager
    def record_duration(name):
        started_at = time.perf_counter()
        yield
        durations[name] = round(time.perf_counter() - started_at, 3)

    def time_interfaces(feature, **interfaces):
        for interface, call in interfaces.items():
            with record_duration(f"{feature}, {interface}"):
                call()

    with TemporaryDirectory() as directory:
        live, started_at = LiveSystem(directory, _SETTINGS_TOML), time.perf_counter()
        with live, Client(live.url, live.api_key) as client:
            durations["first start"] = round(time.perf_counter() - started_at, 1)
            console, simulator = _ConsoleClient(live), live.simulator
            simulator.configure(None, callbacks=0, receipts=0)
            user_ids = _write_users(live.directory / "users.csv", user_count, Random(user_count))

            def bind_command(command_line):
                return partial(live.run_command, *command_line.split())

            time_interfaces("--help", cli=bind_command("--help"))
            time_interfaces("import", cli=bind_command("users import users.csv"))
            for feature, where in ("dry run", []), ("audience filter", ["age>=80", "locale=de-CH,fr-CH"]):
                spec = CampaignSpec(name="a", template="offer", audience={"all": True, "where": where})
                options = "".join(f" --where {condition}" for condition in where)
                form = {"name": "a", "template": "offer", "audience": "all", "where": "\n".join(where)}
                time_interfaces(
                    feature,
                    cli=bind_command(f"blast offer --name a --audience all --dry-run{options}"),
                    client=partial(client.dry_run, spec),
                    console=partial(console.post_form, "/new-campaign/review", **form),
                )
            simulator.configure(None, fail=0.1)
            time_interfaces(
                "blast with 10% failures", cli=bind_command("blast offer --name a --audience all --yes")
            )
            simulator.configure(None, fail=0)
            time_interfaces(
                "dead letters",
                cli=bind_command("dlq list"),
                client=client.dead_letter_groups,
                console=partial(console.get_page, "/dead-letters"),
            )
            time_interfaces(
                "replay",
                cli=bind_command(f"dlq replay --origin ios --rate {UNLIMITED_RATE}"),
                client=partial(
                    client.replay_dead_letters, ReplayRequest(origin="android", rate=UNLIMITED_RATE)
                ),
                console=partial(
                    console.post_form, "/dead-letters/replay", origin="email", rate=UNLIMITED_RATE
                ),
            )
            _wait_until_drained(live)

            accepted_requests = (request for request in simulator.stream("ios") if request.accepted)
            references = [request.reference for request in accepted_requests][: user_count // 3]
            Random(0).shuffle(references)
            with record_duration("receipts from a third of the users, API"), httpx.Client(timeout=60) as http:
                for batch in batched(references, BATCH_SIZE, strict=False):
                    receipts = [{"ref": reference, "event": "rendered"} for reference in batch]
                    http.post(f"{live.url}/v1/receipts", json={"receipts": receipts}).raise_for_status()
            simulator.configure("email", callbacks=1)
            with record_duration("emails to 1% of the users, with callbacks"):
                for batch in batched(user_ids[: user_count // 100], BATCH_SIZE, strict=False):
                    client.send_batch({"to": to, "template": "offer", "channels": ["email"]} for to in batch)
                _wait_until_drained(live)
                assert simulator.wait_for_feedback(600).delivered >= user_count // 100
            with record_duration("a digest of as many events as 10% of the users, client"):
                event = {"to": user_ids[0], "template": "new_likes", "params": {"name": "A"}}
                for batch in batched([event] * (user_count // 10), BATCH_SIZE, strict=False):
                    assert len({result.id for result in client.send_batch(batch)}) == 1

            time_interfaces(
                "timeline",
                cli=bind_command(f"why {user_ids[1]}"),
                client=partial(client.timeline, user_ids[2]),
                console=partial(console.get_page, f"/users?id={user_ids[3]}"),
            )
            assert wait_until(lambda: not live.fetch_value("SELECT count(*) FROM unread"), 600)
            time_interfaces(
                "report",
                cli=bind_command("report"),
                client=client.report,
                console=partial(console.get_page, "/reports"),
            )
            time_interfaces(
                "status",
                cli=bind_command("status"),
                client=client.status,
                console=partial(console.get_page, "/live"),
            )
            time_interfaces(
                "erasure",
                cli=bind_command(f"users erase {user_ids[4]} --yes"),
                client=partial(client.erase_user, user_ids[5]),
            )
    return durations


def benchmark_features(scale, run_count):
    """Run once at each size."""
    user_counts = 3000, max(int(300_000 * scale), 3000)
    small, large = map(_time_features, user_counts)
    return {"users": user_counts} | {name: [small[name], large[name]] for name in small}
