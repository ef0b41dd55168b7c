"""When a notification uses its next fallback channel, in every lane and in campaigns."""

import asyncio

import pytest

from ray_notify.gateway.gate import Gate
from tests.support import (
    DEAD_TOKEN,
    EMAIL,
    PHONE,
    get_deliveries,
    run_campaign,
    send_notification,
    set_choice,
)
from tests.system import wait_until

BOUNCE_ADDRESS = "bounce@simulator.amazonses.com"
# The timer also runs for the email, from its routing. If its acceptance is recorded later, SMS rightly follows.
THREE_CHANNELS = {"channels": ["push", "email", "sms"], "escalate_after": "1.5s"}


async def create_audience(system, api):
    """Create three users: one opted out of push, one with a dead token, and one whose push gets no receipt."""
    devices = "ios", ("ios", DEAD_TOKEN), "ios"
    users = [
        await system.create_user(device, email=f"user{n}@example.com") for n, device in enumerate(devices)
    ]
    await set_choice(api, users[0], "push", "marketing", False)
    return users


async def test_marketing_falls_back_after_an_opt_out_or_a_dead_token_but_not_a_missing_receipt(system, api):
    ids = [await send_notification(api, user, "marketing") for user in await create_audience(system, api)]
    assert [await get_deliveries(system, id) for id in ids] == [
        {"ios": "suppressed", "email": "accepted"},
        {"ios": "unreachable", "email": "accepted"},
        {"ios": "accepted"},
    ]


async def test_a_campaign_and_its_dry_run_use_fallback_channels(system, api):
    await create_audience(system, api)
    spec = {"name": "spring", "template": "marketing", "audience": "all"}
    dry_run = (await api.post("/v1/campaigns/dry-run", json=spec)).json()
    assert dry_run["by_channel"] == {"push": 2, "email": 1}
    assert await run_campaign(api, "spring", "marketing") == {"accepted": 3}
    assert (system.simulator.count("ios"), system.simulator.count("email")) == (1, 2)


async def test_a_fallback_to_marketing_sms_requires_an_opt_in(system, api):
    user = await system.create_user(("ios", DEAD_TOKEN), phone=PHONE)
    id = await send_notification(api, user, "marketing", channels=["push", "sms"])
    assert await get_deliveries(system, id) == {"ios": "unreachable", "sms": "suppressed"}


@pytest.mark.settings(categories={"marketing": {"budget": "1/day"}})
async def test_an_exhausted_budget_blocks_fallback(system, api):
    user = await system.create_user("ios", email=EMAIL)
    await system.wait_until_ended(await send_notification(api, user, "marketing"))
    id = await send_notification(api, user, "marketing")
    assert await get_deliveries(system, id) == {"ios": "suppressed"}


async def test_a_service_notice_falls_back_after_a_bounce_callback(system, api):
    system.simulator.configure("email", callbacks=1, repeat_callbacks=1, feedback_delay=0.6)
    await system.create_user(email=BOUNCE_ADDRESS, phone=PHONE)
    await run_campaign(api, "notice", "transactional", service_notice=True, channels=["email", "sms"])
    await wait_until(lambda: system.simulator.count("sms"))
    await asyncio.to_thread(system.simulator.wait_for_feedback)
    await system.wait_until_idle()
    assert (await system.get_state_counts(), system.simulator.count("sms")) == ({"accepted": 1}, 1)


async def test_a_bounce_after_a_cancellation_does_not_fall_back(system, api):
    system.simulator.configure("email", callbacks=1, feedback_delay=0.6)
    id = await send_notification(
        api, await system.create_user(email=BOUNCE_ADDRESS, phone=PHONE), "social", channels=["email", "sms"]
    )
    await system.wait_for_state(id, "accepted")
    await api.delete(f"/v1/notifications/{id}")
    await system.wait_for_state(id, "unreachable")
    assert await get_deliveries(system, id) == {"email": "unreachable"}


@pytest.mark.settings(categories={"transactional": THREE_CHANNELS})
@pytest.mark.parametrize(
    ("email_result", "email_state"), [("MessageRejected", "failed"), ("bounce", "unreachable")]
)
async def test_sms_follows_an_unconfirmed_push_and_a_failed_email(system, api, email_result, email_state):
    # The bounce arrives after the timer has found the email accepted.
    system.simulator.configure("email", callbacks=1, feedback_delay=2.5, answers={EMAIL: email_result})
    await system.create_user("ios", receipts=True, email=EMAIL, phone=PHONE)
    id = await send_notification(api, "u1", "transactional")
    await wait_until(lambda: system.simulator.count("sms"), timeout=8)
    assert await get_deliveries(system, id) == {"ios": "accepted", "email": email_state, "sms": "accepted"}


@pytest.mark.settings(categories={"transactional": THREE_CHANNELS})
async def test_an_accepted_email_does_not_escalate(system, api):
    id = await send_notification(
        api, await system.create_user("ios", receipts=True, email=EMAIL, phone=PHONE), "transactional"
    )
    assert await get_deliveries(system, id) == {"ios": "accepted", "email": "accepted"}


async def test_a_device_without_receipts_is_used_after_an_opt_out_of_the_later_channel(system, api):
    user = await system.create_user("ios", email=EMAIL)
    id = await send_notification(api, user, "transactional")
    assert await get_deliveries(system, id) == {"email": "accepted"}
    await set_choice(api, user, "email", "transactional", False)
    id = await send_notification(api, user, "transactional")
    assert await get_deliveries(system, id) == {"email": "suppressed", "ios": "accepted"}


@pytest.mark.settings(limits={"lease": 0.5})
async def test_a_crash_does_not_turn_an_opt_out_into_unknown(system, api, monkeypatch):
    user = await system.create_user("ios", email=EMAIL)
    await set_choice(api, user, "push", "marketing", False)
    gate_entered = asyncio.Event()

    async def block_gate(*_):
        gate_entered.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(Gate, "check_segments", block_gate)
        id = await send_notification(api, user, "marketing")
        await gate_entered.wait()
        await system.kill_task(("ios", 0))
    await wait_until(lambda: system.backend.general_pool.fetchval("SELECT holder IS NULL FROM queue"))
    system.start_gateway("ios")
    assert await get_deliveries(system, id) == {"ios": "suppressed", "email": "accepted"}


@pytest.mark.settings(limits={"fuse": ["1/2s"]}, categories={"ride": {"escalate_after": "1s"}})
async def test_a_safety_limit_hold_does_not_escalate(system, api):
    user = await system.create_user("ios", receipts=True, phone=PHONE)
    system.simulator.configure("ios", receipts=1)
    assert await get_deliveries(system, await send_notification(api, user, "ride")) == {"ios": "delivered"}
    assert set(await get_deliveries(system, await send_notification(api, user, "ride"))) == {"ios"}
