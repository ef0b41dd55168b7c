import time

import pytest
from pydantic import ValidationError

from ray_notify.catalog.published import Catalog
from ray_notify.feedback.webhooks import register_webhooks
from ray_notify.model.dead_letters import ReplayRequest
from ray_notify.model.settings import WebhookSettings
from ray_notify.operations.dead_letters import replay_dead_letters
from ray_notify.privacy.erasure import erase_user
from ray_notify.users.preferences import set_preference
from tests.feedback.receiver import SECRET, start_webhooks, wait_until_drained
from tests.feedback.support import send_and_get_outcome
from tests.system import wait_until


@pytest.fixture
def overrides(receiver):
    crm = {"url": f"{receiver.url}/crm", "secret": SECRET, "timeout": "60s"}
    return {"webhooks": {"crm": crm, "audit": crm | {"url": f"{receiver.url}/audit", "events": ["outcome"]}}}


@pytest.fixture
async def webhook_system(system):
    await start_webhooks(system)
    return system


async def test_outcomes_and_consent_arrive_once_in_signed_batches(webhook_system, receiver):
    users = await webhook_system.create_users(2100)
    await set_preference(webhook_system.backend, "c7", "push", "social", False, "test")
    ids = await webhook_system.send_notifications(users, "social")
    await webhook_system.wait_until_idle()
    await wait_until_drained(webhook_system)
    events = receiver.list_events("audit")
    assert sorted((int(e["notification"]), e["user"], e["state"]) for e in events) == [
        (id, user, "suppressed" if user == "c7" else "accepted") for id, user in zip(ids, users, strict=True)
    ]
    assert len({event["id"] for event in events}) == 2100
    assert 3 <= len(receiver.posts["audit"]) < 20
    assert all(body["simulated"] for _, body in receiver.posts["audit"])
    [change] = [event for event in receiver.list_events("crm") if event not in events]
    assert (change["user"], change["category"], change["enabled"]) == ("c7", "social", False)


async def test_a_failure_or_redirect_is_retried_under_the_same_id(webhook_system, receiver):
    receiver.next_statuses["crm"] = [500, 307]
    await send_and_get_outcome(webhook_system, await webhook_system.create_user("ios"), "social")
    await wait_until_drained(webhook_system)
    assert receiver.posts["crm"] == receiver.posts["crm"][:1] * 3
    assert "elsewhere" not in receiver.posts
    assert not await webhook_system.backend.general_pool.fetchval("SELECT count(*) FROM dead_letters")


async def test_an_unresponsive_receiver_blocks_no_other_feed_or_webhook(webhook_system, receiver):
    receiver.next_statuses["crm"] = [None]
    user = await webhook_system.create_user("ios")
    await send_and_get_outcome(webhook_system, user, "social")
    await wait_until(lambda: receiver.posts["crm"])
    assert await send_and_get_outcome(webhook_system, user, "otp") == ("accepted", None)
    await set_preference(webhook_system.backend, user, "push", "*", False, "test")
    await wait_until(lambda: len(receiver.list_events("audit")) == len(receiver.list_events("crm")) == 2)
    assert receiver.list_events("crm")[1]["type"] == "consent"


@pytest.mark.settings(webhooks={"crm": {"retry_for": "0s", "timeout": "0.5s"}})
async def test_a_batch_is_dead_lettered_and_replayed_without_an_erased_user(webhook_system, receiver):
    db = webhook_system.backend.general_pool
    receiver.next_statuses["crm"] = [500, 500, None, 401]
    user = await webhook_system.create_user("ios")
    await send_and_get_outcome(webhook_system, user, "social")
    await wait_until_drained(webhook_system)
    letters_query = "SELECT source, origin, cause, size FROM dead_letters WHERE replay_at IS NULL"
    assert list(map(tuple, await db.fetch(letters_query))) == [("webhook", "crm", "timeout", 1)]

    await db.execute("UPDATE dead_letters SET replay_at = now()")
    assert (await wait_until(lambda: db.fetchrow(letters_query)))["cause"] == "http_401"
    await erase_user(webhook_system.backend, user)
    await db.execute("UPDATE dead_letters SET replay_at = now()")
    await wait_until(lambda: db.fetchval("SELECT count(*) = 0 FROM dead_letters"))
    assert [event["user"] for event in receiver.list_events("crm")] == [user] * 4 + [None]
    assert len({id for id, _ in receiver.posts["crm"]}) == 1


@pytest.mark.settings(webhooks={"crm": {"retry_for": "0s", "max_bytes": 1_000_000}})
async def test_an_expired_backlog_is_dead_lettered_and_replayed_at_the_rate(idle_system, receiver):
    system = idle_system
    await register_webhooks(system.backend)
    await system.backend.general_pool.execute(
        """INSERT INTO consent_events (channel, category, enabled, source)
           SELECT 1, '*', false, 'import' FROM generate_series(1, 4000)"""
    )
    receiver.next_statuses["crm"] = [503] * 6
    await start_webhooks(system)
    await wait_until_drained(system)
    sizes = await system.backend.general_pool.fetchval("SELECT array_agg(size ORDER BY id) FROM dead_letters")
    assert (sizes, len(receiver.posts["crm"])) == ([1000] * 4, 6)
    await set_preference(system.backend, "u1", "push", "*", False, "test")
    await wait_until_drained(system)
    assert receiver.list_events("crm")[-1]["user"] == "u1"

    started_at = time.monotonic()
    result = await replay_dead_letters(system.backend, Catalog(system.backend), ReplayRequest(rate=1250))
    assert result.seconds > 2
    await wait_until(lambda: len(receiver.posts["crm"]) == 11)
    assert time.monotonic() - started_at >= 3000 / 1250


async def test_registration_follows_the_settings_and_keeps_other_readers(backend):
    await backend.general_pool.execute("INSERT INTO readers VALUES ('other', 'consent')")
    await register_webhooks(backend)
    await set_preference(backend, "u1", "push", "*", False, "test")
    backend.settings.webhooks.pop("crm")
    await register_webhooks(backend)
    readers = {row["name"] for row in await backend.general_pool.fetch("SELECT name FROM readers")}
    assert {"other", "webhook:audit", "webhook:crm"} & readers == {"other", "webhook:audit"}
    unread = {row["reader"] for row in await backend.general_pool.fetch("SELECT reader FROM unread")}
    assert "other" in unread and "webhook:crm" not in unread


@pytest.mark.parametrize("secret", ["", "whsec_c2hvcnQ=", "not base64, however long it may be", "é" * 40])
def test_a_weak_or_malformed_secret_is_rejected(secret):
    with pytest.raises(ValidationError, match="24 or more bytes in base64"):
        WebhookSettings(url="http://127.0.0.1/", secret=secret)
