"""End-to-end sends: collapse ids, campaign rates, shared addresses, digests and the safety limit."""

import asyncio
import sys
import time
from datetime import UTC, datetime, timedelta
from subprocess import PIPE, STDOUT

import pytest

from tests.support import EMAIL, PHONE, run_campaign, send_notification, wait_for_campaign
from tests.system import build_template_source, build_token, get_peak_rate, wait_until

RIDE_STATUS_TEMPLATE = """
[params]
text = "string"
ride = "string"
[locales.en]
push.body = "{text}"
push.collapse_id = "ride-{ride}"
"""


def format_quiet_hours():
    """From an hour ago to an hour from now."""
    return "-".join(f"{datetime.now(UTC) + timedelta(hours=offset):%H:%M}" for offset in (-1, 1))


def list_bodies(system):
    return [message.body for message in reversed(system.simulator.messages())]


@pytest.mark.settings(categories={"ride": {"retry_base": "60s", "retry_cap": "60s"}})
async def test_a_newer_push_supersedes_a_retry_with_its_collapse_id(system, api):
    await system.publish_templates(status=build_template_source("ride", RIDE_STATUS_TEMPLATE))
    user = await system.create_user(("ios", build_token(1)))
    system.simulator.configure("ios", answers={build_token(1): ["fail", "fail"]}, retry_after=30)
    ids = []
    for text, ride, state in (
        ("arriving", "1", "retrying"),
        ("other", "2", "retrying"),
        ("delivered", "1", "accepted"),
    ):
        ids.append(await send_notification(api, user, "status", params={"text": text, "ride": ride}))
        await system.wait_for_state(ids[-1], state)
    await system.make_rows_due()
    await system.wait_until_idle()
    status = await system.get_status(ids[0])
    assert (status["state"], status["reason"]) == ("cancelled", "superseded")
    assert list_bodies(system) == ["delivered", "other"]


async def test_a_campaign_keeps_its_rate_after_a_gateway_is_resumed(system, api, recorded_writes):
    await system.create_users(60)
    await system.create_users(1, "android", prefix="a")
    await api.put("/v1/brakes/gateway/ios")
    await api.post(
        "/v1/campaigns", json={"name": "spring", "template": "social", "audience": "all", "rate": 20}
    )
    await wait_until(lambda: system.simulator.count("android"))
    await api.delete("/v1/brakes/gateway/ios")
    assert await wait_for_campaign(api, "spring") == {"accepted": 61}
    # A rate of 20 is released in bursts of 10, so a sliding second can overlap three of them.
    assert get_peak_rate(recorded_writes[1:]) <= 30
    assert recorded_writes[-1][0] - recorded_writes[1][0] > 2


async def test_rows_of_a_renamed_gateway_end_as_unreachable_and_can_be_resent(system, api):
    await system.create_users(3)
    await api.put("/v1/brakes/gateway/ios")
    await api.post("/v1/campaigns", json={"name": "spring", "template": "social", "audience": "all"})
    await wait_until(
        lambda: system.backend.general_pool.fetchval(
            "UPDATE queue SET gateway = 'old' WHERE gateway = 'ios' RETURNING 1"
        )
    )
    assert await wait_for_campaign(api, "spring") == {"unreachable": 3}
    await api.delete("/v1/brakes/gateway/ios")
    await api.post("/v1/campaigns/spring/resend")
    await wait_until(lambda: system.simulator.count() == 3)


async def test_check_names_a_gateway_that_stored_devices_need(idle_system, tmp_path):
    await idle_system.create_users(3, "old")
    url = idle_system.settings.database_url.get_secret_value()
    (tmp_path / "notify.toml").write_text(f'simulate = true\ndatabase_url = "{url}"\n')
    (tmp_path / "templates").mkdir()
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "ray_notify", "check", cwd=tmp_path, stdout=PIPE, stderr=STDOUT
    )
    output = (await process.communicate())[0].decode()
    assert "the gateway old is not in the settings, but 0 queued messages and 3 devices name it" in output


@pytest.mark.parametrize("contact", [{"email": EMAIL}, {"phone": PHONE}])
@pytest.mark.settings(categories={"social": {"channels": ["email", "sms"]}})
async def test_a_campaign_sends_once_to_a_shared_address(system, api, contact):
    users = [await system.create_user(**contact) for _ in range(2)]
    await system.create_user(email="bo@example.com")
    spec = {"name": "spring", "template": "social", "audience": "all"}
    assert (await api.post("/v1/campaigns/dry-run", json=spec)).json()["excluded"] == {"duplicate_address": 1}
    for name in "spring", "summer":
        assert await run_campaign(api, name, "social") == {"accepted": 2, "suppressed": 1}
    await system.send_notifications(users, "social")
    await system.wait_until_idle()
    assert system.simulator.count() == 2 + 2 + 2


async def test_a_cancel_key_removes_one_event_of_a_digest(system, api):
    user = await system.create_user("ios")
    ids = {
        await send_notification(api, user, "new_likes", params={"name": name}, cancel_key=f"like-{name}")
        for name in ("Ana", "Bo", "Cy")
    }
    response = await api.delete("/v1/notifications", params={"cancel_key": "like-Cy"})
    assert response.json() == {"cancelled": [], "in_flight": [], "digests": list(ids)}
    await system.make_rows_due()
    await system.wait_until_idle()
    assert [(item.title, item.body) for item in system.simulator.messages()] == [
        ("2 new likes", "Liked by people including Ana and Bo.")
    ]


async def test_a_digest_whose_only_event_is_cancelled_is_closed_without_sending(system, api):
    user = await system.create_user("ios")
    id = await send_notification(api, user, "new_likes", params={"name": "Ana"}, cancel_key="like")
    assert (await api.delete("/v1/notifications", params={"cancel_key": "like"})).json()["cancelled"] == [id]
    assert await send_notification(api, user, "new_likes", params={"name": "Bo"}, cancel_key="like") != id
    await system.make_rows_due()
    await system.wait_until_idle()
    assert list_bodies(system) == ["Bo liked your post."]


@pytest.mark.settings(categories={"social": {"quiet_hours": "21:00-08:00"}})
async def test_events_during_quiet_hours_become_one_digest(system, api):
    user = await system.create_user("ios", quiet_hours=format_quiet_hours())
    for count in range(1, 6):
        await send_notification(api, user, "new_likes", params={"name": f"Friend {count}"})
        await system.make_rows_due()  # the window ends
        query = "SELECT bool_and(due_at > now() + interval '50 minutes') FROM queue"
        await wait_until(lambda query=query: system.backend.general_pool.fetchval(query))
    await api.put(f"/v1/users/{user}", json={"quiet_hours": "none"})
    await system.make_rows_due()
    await system.wait_until_idle()
    assert [message.title for message in system.simulator.messages()] == ["5 new likes"]


async def test_the_safety_limit_holds_receipts_but_not_a_login_code(system, api):
    user = await system.create_user("ios")
    receipts = [{"to": user, "template": "transactional", "params": {"text": str(n)}} for n in range(70)]
    await api.post("/v1/notifications/batch", json={"notifications": receipts})
    await wait_until(lambda: system.simulator.count() == 60)
    assert (await system.wait_until_ended(await send_notification(api, user, "otp")))["state"] == "accepted"
    assert await system.get_state_counts() == {"accepted": 61, "held": 10}
    due_at = await system.backend.general_pool.fetchval("SELECT min(due_at) FROM queue")
    assert 30 < due_at - time.time() < 65


@pytest.mark.settings(limits={"fuse": ["2/2s"]})
async def test_held_notifications_are_sent_when_the_safety_limit_allows(system, api):
    user = await system.create_user("ios")
    for _ in range(3):
        await send_notification(api, user, "transactional")
    await system.wait_until_idle()
    assert await system.get_state_counts() == {"accepted": 3}


async def test_a_template_reads_the_profile(system, api):
    text = '[locales.en]\nemail.subject = "{user_id} {user_email} {user_phone}"\nemail.text = "Hello"'
    await system.publish_templates(profile=build_template_source("transactional", text))
    user = await system.create_user(email=EMAIL, phone=PHONE)
    await system.wait_until_ended(await send_notification(api, user, "profile"))
    direct_address = {"id": await system.create_user(phone=PHONE), "email": "bo@example.com"}
    await system.wait_until_ended(await send_notification(api, direct_address, "profile"))
    subjects = [message.subject for message in reversed(system.simulator.messages())]
    assert subjects == [f"u1 {EMAIL} {PHONE}", f"u2 bo@example.com {PHONE}"]


async def test_the_newer_push_of_a_batch_is_not_superseded(system, api):
    await system.publish_templates(
        arriving=build_template_source("ride", RIDE_STATUS_TEMPLATE),
        delivered=build_template_source("ride", RIDE_STATUS_TEMPLATE),
    )
    other, user = await system.create_user("android"), await system.create_user("ios")
    batch = [
        {"to": to, "template": name, "params": {"text": f"{to} {name}", "ride": "1"}}
        for to, name in ((other, "delivered"), (user, "arriving"), (user, "delivered"))
    ]
    await api.post("/v1/notifications/batch", json={"notifications": batch})
    await system.wait_until_idle()
    assert [body for body in list_bodies(system) if body.startswith(user)][-1] == f"{user} delivered"


async def test_a_repeated_cancellation_lists_a_digest_again(system, api):
    user = await system.create_user("ios")
    id = await send_notification(api, user, "new_likes", params={"name": "Ana"}, cancel_key="like")
    for _ in range(2):
        response = await api.delete("/v1/notifications", params={"cancel_key": "like"})
        assert response.json()["cancelled"] == [id]


@pytest.mark.settings(categories={"social": {"attempts": 1}})
async def test_a_cancel_key_stops_the_replay_of_a_dead_digest(system, api):
    system.simulator.configure("ios", answers={build_token(1): ["fail"]})
    user = await system.create_user(("ios", build_token(1)))
    id = await send_notification(api, user, "new_likes", params={"name": "Ana"}, cancel_key="like")
    await system.make_rows_due()
    await system.wait_for_state(id, "dead")
    await api.delete("/v1/notifications", params={"cancel_key": "like"})
    (await api.post("/v1/dead-letters/replay", json={})).raise_for_status()
    await system.wait_until_idle()
    assert list_bodies(system) == []
