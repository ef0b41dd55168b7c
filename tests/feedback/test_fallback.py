"""Fallback channels from end to end, with the simulator's devices and callbacks."""

import asyncio

import pytest

from tests.support import DEAD_TOKEN, EMAIL, PHONE, get_deliveries
from tests.system import wait_until


async def test_a_receipt_stops_the_sms(system, api):
    system.simulator.configure("ios", receipts=1)
    id = await system.send_notification(await system.create_user("ios", receipts=True, phone=PHONE), "otp")
    assert await get_deliveries(system, id) == {"ios": "delivered"}
    await system.make_rows_due()

    async def is_queue_empty():
        return not await system.backend.general_pool.fetchval("SELECT count(*) FROM queue")

    await wait_until(is_queue_empty)
    assert system.simulator.count("sms", accepted=False) == 0


@pytest.mark.settings(categories={"otp": {"escalate_after": "0.6s"}})
async def test_a_missing_receipt_escalates_after_the_timeout(system, api):
    id = await system.send_notification(await system.create_user("ios", receipts=True, phone=PHONE), "otp")
    assert await get_deliveries(system, id) == {"ios": "accepted", "sms": "accepted"}
    query = "SELECT extract(epoch FROM max(at) - min(at)) FROM ledger WHERE state = 0"
    assert await system.backend.general_pool.fetchval(query) > 0.55


async def test_a_dead_token_escalates_immediately(system):
    user = await system.create_user(("ios", DEAD_TOKEN), receipts=True, phone=PHONE)
    id = await system.send_notification(user, "ride")
    # The wait times out long before the category's escalate_after of 60 s.
    assert await get_deliveries(system, id) == {"ios": "unreachable", "sms": "accepted"}


async def test_a_login_code_skips_a_device_that_sends_no_receipts(system):
    users = [await system.create_user("ios", phone=PHONE), await system.create_user("ios")]
    ids = await system.send_notifications(users, "otp")
    assert [await get_deliveries(system, id) for id in ids] == [{"sms": "accepted"}, {"ios": "accepted"}]


@pytest.mark.settings(categories={"social": {"channels": ["push", "sms"]}})
async def test_a_social_notification_falls_back_from_a_dead_token_but_never_escalates(system):
    users = [
        await system.create_user(device, receipts=True, phone=PHONE)
        for device in ("ios", ("ios", DEAD_TOKEN))
    ]
    ids = await system.send_notifications(users, "social")
    assert [await get_deliveries(system, id) for id in ids] == [
        {"ios": "accepted"},
        {"ios": "unreachable", "sms": "accepted"},
    ]
    assert system.simulator.count("sms", accepted=False) == 1


async def test_a_stale_token_is_used_only_without_another_address(system):
    users = [await system.create_user("ios", email=EMAIL), await system.create_user("ios")]
    await system.backend.general_pool.execute("UPDATE addresses SET seen_at = now() - interval '31 days'")
    ids = await system.send_notifications(users, "marketing")
    assert [await get_deliveries(system, id) for id in ids] == [
        {"email": "accepted"},
        {"ios": "accepted"},
    ]


@pytest.mark.settings(categories={"ride": {"all_channels": True, "channels": ["push", "email", "sms"]}})
async def test_a_category_may_use_every_channel_despite_a_receipt(system, api):
    system.simulator.configure("ios", receipts=1)
    id = await system.send_notification(
        await system.create_user("ios", receipts=True, email=EMAIL, phone=PHONE), "ride"
    )
    await system.wait_for_state(id, "delivered")
    assert await get_deliveries(system, id) == {
        "ios": "delivered",
        "email": "accepted",
        "sms": "accepted",
    }


@pytest.mark.settings(categories={"transactional": {"channels": ["email", "sms"]}})
async def test_a_bounce_escalates_immediately(system, api):
    system.simulator.configure("email", callbacks=1, feedback_delay=0.2)
    user = await system.create_user(email="bounce@simulator.amazonses.com", phone=PHONE)
    id = await system.send_notification(user, "transactional")
    assert await get_deliveries(system, id) == {"email": "unreachable", "sms": "accepted"}


@pytest.mark.settings(gateways={"sms": {"timeout": "0.5s"}})
@pytest.mark.parametrize(("callbacks", "state", "send_count"), [(1, "delivered", 1), (0, "accepted", 2)])
async def test_an_unknown_result_is_retried_only_without_a_callback(
    system, api, callbacks, state, send_count
):
    system.simulator.configure("sms", callbacks=callbacks, feedback_delay=0.9, answers={PHONE: ["drop"]})
    id = await system.send_notification(await system.create_user(phone=PHONE), "ride")
    await wait_until(lambda: system.backend.general_pool.fetchval("SELECT count(*) FROM queue WHERE unsure"))
    await asyncio.to_thread(system.simulator.wait_for_feedback)
    await system.make_rows_due()
    assert await get_deliveries(system, id) == {"sms": state}
    assert system.simulator.count() == send_count
