"""Events of a digest template are merged into one notification."""

import asyncio
import time

from ray_notify.intake.accept import Submission, accept_notifications
from ray_notify.model.requests import Notification
from ray_notify.outcomes.transaction import SliceTransaction
from tests.system import wait_until


def send_like_event(system, user, name="Ana", **fields):
    return system.send_notification(user, "new_likes", params={"name": name}, **fields)


async def test_a_thousand_concurrent_events_and_a_killed_worker_give_one_message(system, api, monkeypatch):
    user = await system.create_user("ios")
    batch = {"notifications": [{"to": user, "template": "new_likes", "params": {"name": "Ana"}}] * 10}
    results = await asyncio.gather(
        *(send_like_event(system, user) for _ in range(500)),
        *(api.post("/v1/notifications/batch", json=batch) for _ in range(50)),
    )
    ids = set(results[:500]) | {
        int(item["id"]) for response in results[500:] for item in response.json()["results"]
    }
    assert len(ids) == 1

    finalize, killed = SliceTransaction._finalize_ended, []

    async def disconnect_after_digest_close(transaction, changed):
        await finalize(transaction, changed)
        if not killed:
            killed.append(True)
            await transaction.db.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    monkeypatch.setattr(SliceTransaction, "_finalize_ended", disconnect_after_digest_close)
    await system.make_rows_due()
    await system.wait_until_idle()
    assert killed and [message.title for message in system.simulator.messages()] == ["1,000 new likes"]


async def test_digests_are_separate_for_each_user_and_digest_key(system):
    first_user, second_user = await system.create_user("ios"), await system.create_user("ios")
    await system.send_notifications(
        [first_user, second_user, first_user], "new_likes", params={"name": "Ana"}, digest_key="post 1"
    )
    await send_like_event(system, first_user, "Bo", digest_key="post 1")
    await send_like_event(system, first_user, "Cy", digest_key="post 2")
    await system.make_rows_due()
    await system.wait_until_idle()
    assert sorted(message.body for message in system.simulator.messages()) == [
        "Ana liked your post.",
        "Cy liked your post.",
        "Liked by people including Ana and Bo.",
    ]


async def test_events_sent_while_a_digest_closes_are_each_counted_once(system):
    user = await system.create_user("ios")

    async def send_like_events():
        for _ in range(60):
            await send_like_event(system, user)

    senders = asyncio.gather(*(send_like_events() for _ in range(3)))
    while not senders.done():
        await system.make_rows_due()
        await asyncio.wait([senders], timeout=0.02)
    await senders
    await system.make_rows_due()
    await system.wait_until_idle()
    rows = await system.backend.general_pool.fetch("SELECT params -> 'digest_count' FROM notifications")
    counts = [row[0] for row in rows]
    assert sum(counts) == 180 and len(counts) > 1


async def test_a_repeated_event_counts_once_and_a_cancelled_digest_accepts_no_events(system, api):
    user = await system.create_user("ios")
    await api.delete(f"/v1/notifications/{await send_like_event(system, user, 'Bo')}")
    for _ in range(2):
        await send_like_event(system, user, idempotency_key="like 1")
    await system.make_rows_due()
    await wait_until(lambda: system.simulator.count())
    await system.wait_until_idle()
    assert [message.body for message in system.simulator.messages()] == ["Ana liked your post."]


async def test_an_event_that_expired_in_an_outbox_does_not_expire_newer_events(system):
    user, now = await system.create_user("ios"), time.time()
    events = [
        Submission(Notification(to=user, template="new_likes", params={"name": name}), requested_at=now - age)
        for name, age in (("Bo", 7200), ("Ana", 600), ("Cy", 7100))
    ]
    await accept_notifications(system.backend, system.catalog, events)
    await system.wait_until_idle()
    assert await system.get_state_counts() == {"expired": 1, "accepted": 1}
    assert [message.body for message in system.simulator.messages()] == ["Ana liked your post."]
