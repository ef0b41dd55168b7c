"""Retries, holds and failover when a provider fails, throttles or does not respond."""

import time

import pytest

from ray_notify.operations.status import get_system_status
from tests.system import build_token, wait_until

SHORT_BACKOFF = {"retry_base": "0.05s", "retry_cap": "0.1s"}
FAILOVER_GATEWAY = {"provider": "ses", "region": "us-east-1", "sender": "Example <hello@example.com>"}


async def get_gateway_status(system, name):
    statuses = (await get_system_status(system.backend))["gateways"]
    return next(status for status in statuses if status["gateway"] == name)


async def drain_without_delays(system):
    """Wait until every notification has ended, skipping every backoff and hold."""

    async def is_drained():
        await system.make_rows_due()
        return not await system.backend.general_pool.fetchval(
            "SELECT count(*) FROM slices WHERE ended_at IS NULL"
        )

    await wait_until(is_drained, 30)


async def get_max_attempts(system):
    return await system.backend.general_pool.fetchval("SELECT max(attempts) FROM ledger")


@pytest.mark.settings(categories={"ride": SHORT_BACKOFF})
async def test_a_failure_is_retried_up_to_the_attempt_limit(system):
    system.simulator.configure("ios", answers={build_token(100): ["fail", "fail"], build_token(200): "fail"})
    ids = await system.send_notifications(
        [await system.create_user("ios"), await system.create_user("ios")], "ride"
    )
    await system.wait_until_idle()
    deliveries = [(await system.get_status(id))["deliveries"][0] for id in ids]
    assert [(d["state"], d["attempts"]) for d in deliveries] == [("accepted", 3), ("dead", 4)]
    assert system.simulator.count(accepted=False) == 7
    assert (await get_system_status(system.backend))["dead_letters"] == 1


@pytest.mark.settings(
    categories={"social": SHORT_BACKOFF},
    gateways={"ios": {"retry_floor": 0}, "android": {"retry_floor": "30m"}},
)
async def test_retry_floor_overrides_the_recommended_delay(system):
    system.simulator.configure(None, answers={build_token(100): ["fail"], build_token(200): ["fail"]})
    ios_id, android_id = await system.send_notifications(
        [await system.create_user("ios"), await system.create_user("android")], "social"
    )
    await system.wait_for_state(ios_id, "accepted")
    await system.wait_for_state(android_id, "retrying")
    query = "SELECT due_at > now() + interval '29 minutes' FROM queue WHERE gateway = 'android'"
    assert await system.backend.general_pool.fetchval(query)


@pytest.mark.settings(categories={"ride": {"on_failure": "drop"}})
async def test_on_failure_drop_disables_retries(system):
    system.simulator.configure("ios", fail=1)
    id = await system.send_notification(await system.create_user("ios"), "ride")
    assert (await system.wait_until_ended(id))["state"] == "failed"
    assert system.simulator.count(accepted=False) == 1


async def test_retry_after_delays_only_the_throttled_device(system):
    system.simulator.configure("ios", answers={build_token(100): ["TooManyRequests"]}, retry_after=2)
    throttled_user, other_user = await system.create_user("ios"), await system.create_user("ios")
    await system.wait_for_state(await system.send_notification(throttled_user, "ride"), "held")
    await system.send_notification(other_user, "ride")
    await system.wait_until_idle()
    first, second, third = system.simulator.received()
    assert second.address == build_token(200) and third.at - first.at >= 2
    assert await get_max_attempts(system) == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("outage", "outage"), ("revoked", "credentials or settings"), ("wrong_environment", "suspect answers")],
)
async def test_a_gateway_fault_holds_messages_and_marks_no_address_dead(system, fault, reason):
    system.simulator.configure("ios", **{fault: True})
    await system.send_notifications(await system.create_users(300), "marketing")

    async def get_status_if_open():
        status = await get_gateway_status(system, "ios")
        return status["state"] == "open" and status

    assert reason in (await wait_until(get_status_if_open))["reason"]
    system.simulator.configure("ios", **{fault: False})
    await drain_without_delays(system)
    assert await system.get_state_counts() == {"accepted": 300}
    assert await get_max_attempts(system) == 1
    assert not await system.backend.general_pool.fetchval("SELECT bool_or(dead) FROM addresses")


async def test_a_suspect_result_fails_after_a_later_success_and_keeps_the_token(system):
    id = await system.send_notification(await system.create_user(("ios", "bad0" + "0" * 60)), "social")
    await system.wait_for_state(id, "held")
    await system.wait_until_ended(await system.send_notification(await system.create_user("ios"), "social"))
    await drain_without_delays(system)
    assert (await system.get_status(id))["state"] == "failed"
    assert not await system.backend.general_pool.fetchval("SELECT bool_or(dead) FROM addresses")


@pytest.mark.settings(
    gateways={name: {"timeout": 1.5} for name in ("ios", "email")}, categories={"social": SHORT_BACKOFF}
)
async def test_a_lost_response_resends_push_and_transactional_email_but_not_marketing_email(system):
    dropped_responses = {
        address: ["drop"] for address in (build_token(100), "a@example.com", "b@example.com")
    }
    system.simulator.configure(None, answers=dropped_responses)
    ids = [
        await system.send_notification(await system.create_user("ios"), "social"),
        await system.send_notification(await system.create_user(email="a@example.com"), "transactional"),
        await system.send_notification(await system.create_user(email="b@example.com"), "marketing"),
    ]
    await drain_without_delays(system)
    assert [(await system.get_status(id))["state"] for id in ids] == ["accepted", "accepted", "unknown"]
    summary = system.simulator.summary()
    assert (summary["ios"].repeats, summary["ios"].shown_repeats, summary["email"].repeats) == (1, 0, 1)


@pytest.mark.settings(gateways={"email": {"rate": 50}, "backup": FAILOVER_GATEWAY})
async def test_an_email_outage_fails_over_to_the_second_gateway(system):
    await system.send_notifications(
        [await system.create_user(email=f"u{n}@example.com") for n in range(100)], "marketing"
    )
    await wait_until(lambda: system.simulator.count("email") >= 10)
    system.simulator.configure("email", outage=True)
    await wait_until(lambda: system.simulator.count("backup"))
    await drain_without_delays(system)
    assert await system.get_state_counts() == {"accepted": 100}
    accepted = [request for request in system.simulator.received() if request.accepted]
    assert len(accepted) == len({request.address for request in accepted}) == 100
    assert {request.gateway for request in accepted} == {"email", "backup"}


@pytest.mark.settings(categories={"otp": {"ttl": "1s", "attempts": 1, "escalate_after": "never"}})
async def test_an_expired_notification_is_recorded_and_not_sent(idle_system):
    system = idle_system
    id = await system.send_notification(await system.create_user("ios"), "otp")
    expires_at = await system.backend.general_pool.fetchval("SELECT expires_at FROM queue")
    await wait_until(lambda: time.time() > expires_at)
    await system.start_tasks()
    assert (await system.wait_until_ended(id))["state"] == "expired"
    assert system.simulator.count(accepted=False) == 0
    assert await system.backend.general_pool.fetchval("SELECT params FROM notifications") is None
