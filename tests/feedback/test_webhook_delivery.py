"""What a webhook's receiver gets when it limits the size of a body, or is unavailable."""

import json

import pytest

from tests.feedback.receiver import SECRET, start_webhooks, wait_until_drained
from tests.system import wait_until

DEAD_LETTERS_QUERY = "SELECT cause, size FROM dead_letters WHERE replay_at IS NULL ORDER BY id"


@pytest.fixture
def overrides(receiver):
    return {"webhooks": {"crm": {"url": f"{receiver.url}/crm", "secret": SECRET}}}


async def add_consent_events(system, count=1, age_seconds=0, source="import"):
    """Return the webhook event ids of the new rows."""
    rows = await system.backend.general_pool.fetch(
        """INSERT INTO consent_events (at, channel, category, enabled, source)
           SELECT now() - make_interval(secs => $2), 1, '*', false, $3 FROM generate_series(1, $1) RETURNING id""",
        *(count, age_seconds, source),
    )
    return [f"c{row['id']}" for row in rows]


async def list_dead_letters(system):
    return list(map(tuple, await system.backend.general_pool.fetch(DEAD_LETTERS_QUERY)))


async def replay_dead_letters(system):
    await system.backend.general_pool.execute("UPDATE dead_letters SET replay_at = now()")
    await wait_until(
        lambda: system.backend.general_pool.fetchval("SELECT count(replay_at) = 0 FROM dead_letters")
    )


@pytest.mark.parametrize(("max_bytes", "rejection_counts"), [(100_000, {0}), (10_000, {1, 2, 3, 4, 5, 6})])
async def test_posts_are_under_64_kb_and_a_413_splits_one(system, receiver, max_bytes, rejection_counts):
    receiver.max_bytes = max_bytes
    await start_webhooks(system)
    users = await system.create_users(1000)
    await system.send_notifications(users, "social")
    await system.wait_until_idle()
    await wait_until_drained(system)
    assert sorted(event["user"] for event in receiver.accepted_events) == sorted(users)
    assert max(receiver.body_sizes) < 64_000
    assert sum(size > max_bytes for size in receiver.body_sizes) in rejection_counts
    assert len({post_id for post_id, _ in receiver.posts["crm"]}) == len(receiver.posts["crm"])
    assert await list_dead_letters(system) == []


@pytest.mark.settings(webhooks={"crm": {"max_bytes": 4000}})
async def test_an_event_that_is_too_large_alone_blocks_no_other(idle_system, receiver):
    receiver.max_bytes = 5000
    await start_webhooks(idle_system)
    before = await add_consent_events(idle_system, 100)
    oversized = await add_consent_events(idle_system, source="x" * 6000)
    after = await add_consent_events(idle_system, 100)
    await wait_until_drained(idle_system)
    assert receiver.accepted_ids == before + after
    assert sum(size >= 4000 for size in receiver.body_sizes) == 1
    assert await list_dead_letters(idle_system) == [("http_413", 1)]
    receiver.max_bytes = 7000
    await replay_dead_letters(idle_system)
    assert receiver.accepted_ids == before + after + oversized


async def test_a_recent_event_is_retried_after_an_older_one_in_its_batch_expires(idle_system, receiver):
    receiver.next_statuses["crm"] = [503] * 3
    await start_webhooks(idle_system)
    await idle_system.backend.general_pool.execute(
        """INSERT INTO consent_events (at, channel, category, enabled, source)
               VALUES (now() - interval '2 hours', 1, '*', false, 'old'), (now(), 1, '*', false, 'young')"""
    )
    await wait_until_drained(idle_system)
    assert [event["source"] for event in receiver.accepted_events] == ["young"]
    assert await list_dead_letters(idle_system) == [("http_503", 1)]


@pytest.mark.parametrize("backlog_size", [1, 2000])
async def test_an_event_behind_an_expired_batch_is_attempted(idle_system, receiver, backlog_size):
    receiver.next_statuses["crm"] = [503] * 3
    await start_webhooks(idle_system)
    await add_consent_events(idle_system, age_seconds=7200)
    await wait_until(lambda: receiver.posts["crm"])
    later = await add_consent_events(idle_system, backlog_size, age_seconds=7100)
    later += await add_consent_events(idle_system)
    await wait_until_drained(idle_system)
    assert receiver.accepted_ids == later
    assert await list_dead_letters(idle_system) == [("http_503", 1)]


async def test_a_letter_in_the_released_format_is_replayed_in_parts_without_repeats(idle_system, receiver):
    event_ids = await add_consent_events(idle_system, 1000)
    payload = {"feed": "consent", "entries": [int(id[1:]) for id in event_ids], "slices": [None] * 1000}
    await idle_system.backend.general_pool.execute(
        """INSERT INTO dead_letters (source, origin, cause, size, payload)
           VALUES ('webhook', 'crm', 'http_413', 1000, $1::text::jsonb)""",
        json.dumps(payload),
    )
    receiver.max_bytes, receiver.next_statuses["crm"] = 100_000, [204, 500]
    await start_webhooks(idle_system)
    await replay_dead_letters(idle_system)
    assert await list_dead_letters(idle_system) == [("http_500", 1000 - len(receiver.accepted_events))]
    await replay_dead_letters(idle_system)
    assert receiver.accepted_ids == event_ids
    assert await list_dead_letters(idle_system) == []
