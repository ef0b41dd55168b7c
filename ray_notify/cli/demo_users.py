"""Generates the demo's users, and the totals that a blast to them must produce."""

import csv
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import NamedTuple

_LOCALES_AND_TIMEZONES = (
    ("en", "America/New_York"),
    ("en-GB", "Europe/London"),
    ("de", "Europe/Berlin"),
    ("fr", "Europe/Paris"),
    ("pt-BR", "America/Sao_Paulo"),
    ("ja", "Asia/Tokyo"),
)


class _UserProfile(NamedTuple):
    percent: int  # of all users
    devices: list[str]  # gateway names, or "dead" for a token that the provider rejects
    has_opted_out: bool
    expected_state: str


_USER_PROFILES = (
    _UserProfile(47, ["ios"], False, "accepted"),
    _UserProfile(40, ["android"], False, "accepted"),
    _UserProfile(8, ["ios", "android"], False, "accepted"),
    _UserProfile(2, [], False, "accepted"),  # by email
    _UserProfile(2, ["ios"], True, "suppressed"),
    _UserProfile(1, ["dead"], False, "unreachable"),  # has no email address as a fallback
)


@dataclass
class ExpectedTotals:
    state_counts: Counter[str] = field(default_factory=Counter)
    addresses: set[str] = field(default_factory=set)  # exactly these receive the blast, once each


def write_users(path: Path, user_count: int, rng: Random) -> ExpectedTotals:
    expected = ExpectedTotals()
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "name", "email", "locale", "timezone", "opt_out", "gateway", "token"])
        profiles = rng.choices(_USER_PROFILES, [profile.percent for profile in _USER_PROFILES], k=user_count)
        for number, (_, devices, has_opted_out, state) in enumerate(profiles, 1):
            email = "" if "dead" in devices else f"u{number}@example.com"
            user_cells = (
                f"u{number}",
                f"User {number}",
                email,
                *rng.choice(_LOCALES_AND_TIMEZONES),
                "yes" * has_opted_out,
            )
            live_tokens = {
                gateway: f"f{rng.getrandbits(252):063x}" for gateway in devices if gateway != "dead"
            }
            dead_tokens = {"ios": f"dead{number:060x}"} if "dead" in devices else {}
            writer.writerows(
                [*user_cells, *device] for device in (live_tokens or dead_tokens or {"": ""}).items()
            )
            expected.state_counts[state] += 1
            if state == "accepted":
                expected.addresses.update(live_tokens.values() or [email])
    return expected
