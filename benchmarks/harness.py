"""Starts the system that a benchmark measures, adds its users, and runs blasts on it."""

from contextlib import contextmanager
from datetime import datetime
from itertools import count
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.meter import ResourceMeter
from ray_notify.model.zones import list_zone_names, load_zone
from ray_notify.policy.consent import AddressFlag
from tests.live import LiveSystem

UNLIMITED_RATE = 1_000_000
LOCALES = ["en", "de", "fr", "pt-BR", "ja"]
GATEWAYS = {
    "ios": 'provider = "apns"\ntopic = "com.example.app"',
    "android": 'provider = "fcm"\nramp = 0',
    "email": 'provider = "ses"\nregion = "eu-west-1"\nsender = "Example <hello@example.com>"',
    "sms": 'provider = "twilio"\nsender = "+15005550006"\ncountries = ["US"]\ndaily_spend = 1e9',
}
# The default budget of two messages per week would reject the third run.
CATEGORIES_TOML = """
[categories.marketing]
budget = "20/week"
channels = ["push", "email", "sms"]
"""
TEMPLATES = {
    "text_offer": """
        category = "marketing"
        params.percent = { type = "integer", default = 20 }
        locales.en.sms.body = "Hi {user_name}. Take {percent}% off for the next 3 days."
    """,
    "shipped": """
        category = "transactional"
        params = { order = "string", items = "integer" }
        locales.en.push.title = "Order {order} shipped"
        locales.en.push.body = "{user_name}, {items, plural, one {# item is} other {# items are}} on the way."
    """,
}

# $1, $2: first and last user number. $3: locales. $4: time zones. $5: channel number. $6: gateway.
# $7: address kind. $8: consent flags, or 0 to store none.
_ADD_USERS_SQL = """
WITH new_users AS (
    INSERT INTO users (id, locale, timezone, attributes)
    SELECT 'u' || n, ($3::text[])[1 + n % cardinality($3)], ($4::text[])[1 + n % cardinality($4)],
           jsonb_build_object('name', 'Name ' || n)
    FROM generate_series($1::integer, $2) n RETURNING key
), new_addresses AS (
    SELECT key, CASE $7::text WHEN 'token' THEN overlay(encode(sha256(int8send(key)), 'hex') PLACING '0' FROM 1)
                              WHEN 'email' THEN 'user' || key || '@example.com'
                              ELSE '+1415' || (2000000 + key) END AS value
    FROM new_users
), new_consent AS (
    INSERT INTO address_consent (fingerprint, flags)
    SELECT decode(md5(value), 'hex'), $8::integer FROM new_addresses WHERE $8 <> 0
)
INSERT INTO addresses (user_key, channel, value, gateway, country, fingerprint)
SELECT key, $5::integer, value, CASE WHEN $7 = 'token' THEN $6 END, CASE WHEN $7 = 'phone' THEN 'US' END,
       CASE WHEN $7 <> 'token' THEN decode(md5(value), 'hex') END
FROM new_addresses
"""
_USER_BATCH_SIZE = 500_000
_campaign_counter = count()


@contextmanager
def start_system(gateway, *, outbox=False, extra_toml=""):
    """Start a system with one gateway. Callbacks and receipts are off, because the peers do not handle them."""
    settings_toml = (
        f"{CATEGORIES_TOML}{extra_toml}\n[gateways.{gateway}]\n{GATEWAYS[gateway]}\nrate = {UNLIMITED_RATE}\n"
    )
    with TemporaryDirectory() as directory:
        live = LiveSystem(directory, settings_toml, TEMPLATES)
        if outbox:
            live.write_settings(f'{settings_toml}[outboxes.app]\ndatabase_url = "{live.database_url}"')
        with live:
            live.simulator.configure(None, callbacks=0, receipts=0)
            if outbox:
                live.execute_script(live.run_command("outbox", "schema"))
            yield live


def list_daytime_zones():
    """Return the time zones that are outside quiet hours now."""
    zones = sorted(zone for zone in list_zone_names() if "/" in zone)
    return [zone for zone in zones if 9 <= datetime.now(load_zone(zone)).hour < 18]


def _get_first_gateway_name(live):
    return next(iter(live.settings.gateways))


def add_users(live, user_count, zones=None):
    """Add users until there are `user_count`, each with one address for the first gateway."""
    zones = zones or list_daytime_zones()[::4]
    gateway = _get_first_gateway_name(live)
    traits = live.settings.gateways[gateway].traits
    consent_flags = AddressFlag.OPTED_IN if traits.needs_opt_in else 0
    arguments = LOCALES, zones, traits.number, gateway, traits.address_kind, consent_flags
    existing_count = live.fetch_value("SELECT count(*) FROM users")
    for first in range(existing_count + 1, user_count + 1, _USER_BATCH_SIZE):
        last = min(first + _USER_BATCH_SIZE - 1, user_count)
        live.fetch_value(_ADD_USERS_SQL, first, last, *arguments)
    live.fetch_value("VACUUM ANALYZE")
    live.fetch_value("CHECKPOINT")


def get_simulated_gateway(live):
    """Return the first gateway's settings with the simulator's endpoint and credentials, for a peer to use."""
    return live.simulator.simulated(live.settings, feedback=True).gateways[_get_first_gateway_name(live)]


def run_blast(live, user_count, template="offer"):
    """Return a meter of the whole `blast` command. Fails unless the simulator accepted `user_count` messages."""
    campaign, initial_count = f"run-{next(_campaign_counter)}", live.simulator.count()
    with ResourceMeter(live) as meter:
        live.run_command("blast", template, "--name", campaign, "--audience", "all", "--yes")
    sent_count = live.simulator.count() - initial_count
    assert sent_count == user_count, f"expected {user_count} messages, got {sent_count}"
    return meter


def round_median(values, digits=1):
    return round(median(values), digits)
