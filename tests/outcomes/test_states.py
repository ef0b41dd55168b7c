"""Reported states, counts and timelines after crashes, cancellations and erasures."""

import asyncio

import pytest

from tests.support import EMAIL, get_timeline, send_notification, wait_for_campaign
from tests.system import build_token, wait_until


async def count_scheduled(api):
    return sum(lane["later"] for lane in (await api.get("/v1/status")).json()["lanes"])


@pytest.mark.settings(limits={"lease": 0.5})
@pytest.mark.parametrize("cause", ["expiry", "cancellation"])
async def test_a_push_in_flight_at_a_crash_ends_as_unknown(system, api, cause):
    system.simulator.configure("ios", drop=1)
    id = await send_notification(api, await system.create_user("ios"), "social")
    await wait_until(lambda: system.simulator.count())
    await system.kill_task(("ios", 0))
    await wait_until(lambda: system.backend.general_pool.fetchval("SELECT holder IS NULL FROM queue"))
    if cause == "expiry":
        await system.backend.general_pool.execute("UPDATE queue SET expires_at = now()")
    else:
        await api.delete(f"/v1/notifications/{id}")
    system.start_gateway("ios")
    status = await system.wait_until_ended(id)
    assert (status["state"], status["reason"], system.simulator.count()) == ("unknown", "interrupted", 1)


async def test_a_push_in_flight_is_not_reported_as_cancelled(system, api):
    system.simulator.configure("ios", latency=2.5)
    id = await send_notification(api, await system.create_user("ios"), "social", cancel_key="ride")
    await wait_until(lambda: system.simulator.count())
    by_id, by_key = await asyncio.gather(
        api.delete(f"/v1/notifications/{id}"), api.delete("/v1/notifications", params={"cancel_key": "ride"})
    )
    assert (by_id.json()["state"], by_id.json()["in_flight"]) == ("queued", True)
    assert (by_key.json()["cancelled"], by_key.json()["in_flight"]) == ([], [id])
    assert (await system.wait_until_ended(id))["state"] == "accepted"
    (notification,) = (await get_timeline(api, user="u1"))["notifications"]
    assert [event["state"] for event in notification["events"]] == ["queued", "accepted"]


async def test_a_repeated_cancellation_by_key_returns_the_same_ids(system, api):
    await api.put("/v1/brakes/gateway/ios")
    id = await send_notification(api, await system.create_user("ios"), "social", cancel_key="ride")
    await wait_until(
        lambda: system.backend.general_pool.fetchval("SELECT gateway = 'ios' AND holder IS NULL FROM queue")
    )
    for _ in range(2):
        response = await api.delete("/v1/notifications", params={"cancel_key": "ride"})
        assert response.json()["cancelled"] == [id]


async def test_a_push_that_fails_while_it_is_cancelled_is_not_retried(system, api):
    system.simulator.configure("ios", latency=0.5, answers={build_token(1): ["fail"]}, retry_after=600)
    id = await send_notification(api, await system.create_user(("ios", build_token(1))), "social")
    await wait_until(lambda: system.simulator.count(accepted=False))
    await api.delete(f"/v1/notifications/{id}")
    assert ((await system.wait_until_ended(id))["state"], system.simulator.count()) == ("cancelled", 0)


async def test_the_timeline_shows_the_address_used_at_send_time(system, api):
    user = await system.create_user(email=EMAIL)
    id = await send_notification(api, user, "transactional")
    await system.wait_until_ended(id)
    await api.put(f"/v1/users/{user}", json={"email": "corrected@example.com"})
    for query in {"user": user}, {"email": EMAIL}:
        timeline = await get_timeline(api, **query)
        assert {event["address"] for event in timeline["notifications"][0]["events"]} == {EMAIL}
        assert {item["address"]: item["marks"] for item in timeline["addresses"]} == {
            EMAIL: ["former"],
            "corrected@example.com": [],
        }


async def test_duplicate_requests_are_one_timeline_event(system, api):
    user = await system.create_user("ios")
    await system.wait_until_ended(await system.send_notification(user, "social"))
    await system.send_notifications([user] * 500, "social")
    (notification,) = (await get_timeline(api, user=user))["notifications"]
    assert [event["text"] for event in notification["events"]] == [
        "Queued",
        "The provider accepted it",
        "The request was repeated 500 times",
    ]


async def test_cancelled_sends_are_not_counted_as_scheduled(idle_system, api):
    users = await idle_system.create_users(1500)
    ids = await idle_system.send_notifications(users, "social", delay="1d", cancel_key="reminder")
    await api.delete(f"/v1/notifications/{ids[3]}")
    assert await count_scheduled(api) == 1499
    await api.delete("/v1/notifications", params={"cancel_key": "reminder"})
    assert (await count_scheduled(api), await idle_system.get_state_counts()) == (0, {"cancelled": 1500})


async def test_an_erased_users_sends_are_cancelled(system, api):
    user = await system.create_user("ios")
    id = await send_notification(api, user, "social", delay="1d")
    await api.put("/v1/brakes/template/marketing")
    await api.post("/v1/campaigns", json={"name": "spring", "template": "marketing", "audience": "all"})
    await wait_until(
        lambda: system.backend.general_pool.fetchval("SELECT count(*) FROM slices WHERE campaign <> 0")
    )
    await api.delete(f"/v1/users/{user}")
    status = await system.get_status(id)
    assert (status["state"], status["reason"], await count_scheduled(api)) == ("cancelled", "erased", 0)
    await api.delete("/v1/brakes/template/marketing")
    await system.wait_until_idle()
    assert await system.get_state_counts() == {"cancelled": 2}


async def test_a_routed_campaign_message_of_an_erased_user_is_cancelled(system, api):
    user = await system.create_user("ios")
    await api.put("/v1/brakes/gateway/ios")
    await system.create_user("android")
    await api.post("/v1/campaigns", json={"name": "spring", "template": "social", "audience": "all"})
    await wait_until(
        lambda: system.backend.general_pool.fetchval("SELECT count(*) FROM queue WHERE gateway = 'ios'")
    )
    await api.delete(f"/v1/users/{user}")
    await api.delete("/v1/brakes/gateway/ios")
    assert await wait_for_campaign(api, "spring") == {"accepted": 1, "cancelled": 1}


async def test_erasure_counts_and_cancels_a_queued_campaign_message(idle_system, api):
    user = await idle_system.create_user("ios")
    await idle_system.create_user("ios")
    await api.post("/v1/campaigns", json={"name": "spring", "template": "social", "audience": "all"})
    assert (await api.delete(f"/v1/users/{user}")).json()["notifications"] == 1
    assert (await api.get("/v1/campaigns/spring")).json()["counts"] == {"queued": 1, "cancelled": 1}
    await idle_system.start_tasks()
    assert await wait_for_campaign(api, "spring") == {"accepted": 1, "cancelled": 1}
