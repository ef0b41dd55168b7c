import asyncio
from datetime import UTC, datetime, timedelta

from ray_notify.intake.cancel import cancel_by_ids, cancel_by_key
from ray_notify.operations import retention
from ray_notify.users.address_choices import set_address_choice
from tests.system import wait_until


async def count_rows(system, from_clause):
    return await system.backend.general_pool.fetchval(f"SELECT count(*) FROM {from_clause}")


async def test_ended_slices_and_their_notifications_are_deleted_unless_still_needed(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    users = await system.create_users(12_000)
    await db.execute(
        """INSERT INTO campaigns (name, template, category, channels, state)
           SELECT state, 'ride', 'ride', '{push}', state FROM unnest('{paused,finished}'::text[]) state"""
    )
    paused, finished, unread, recent, still_open = [
        await system.send_notification(user, "ride") for user in users[:5]
    ]
    await cancel_by_ids(
        system.backend, [*await system.send_notifications(users, "social"), paused, finished, unread]
    )
    await db.execute("UPDATE slices SET ended_at = ended_at - interval '31 days', due_at = '2020-01-01'")
    await cancel_by_ids(system.backend, [recent])
    await db.executemany("UPDATE slices SET campaign = $2 WHERE base = $1", [(paused, 1), (finished, 2)])
    await db.execute("INSERT INTO unread VALUES ('export', 'ledger', 1, $1, now())", unread)

    await retention.remove_old_rows(system.backend)
    for query in ("SELECT base FROM slices", "SELECT id FROM notifications"):
        assert {row[0] for row in await db.fetch(query)} == {paused, unread, recent, still_open}
    assert await count_rows(system, "campaigns") == 2


async def test_old_rows_of_auxiliary_tables_are_deleted(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    await system.send_notification(
        await system.create_user("ios"), "ride", cancel_key="scheduled", delay="300d"
    )
    for key in ("scheduled", "spent"):
        await cancel_by_key(system.backend, key)
    await db.execute(
        """UPDATE cancellations SET at = now() - interval '45 days';
           UPDATE notifications SET created_at = now() - interval '46 days';
           INSERT INTO cancellations VALUES ('recent', now() - interval '43 days');
           INSERT INTO requests SELECT int4send(n), '', 0, now() FROM generate_series(1, 4500) n;
           INSERT INTO dead_letters (source, origin, cause, size, at)
           SELECT 'webhook', '', '', 1, now() - days * interval '1 day' FROM unnest('{13,15}'::integer[]) days;
           INSERT INTO gateway_usage VALUES ('sms', now() - interval '31 days', 1), ('sms', now(), 1);
           INSERT INTO address_consent VALUES ('stopped', 4);
           INSERT INTO consent_events (at, user_key, fingerprint, channel, category, enabled, source)
           SELECT '2020-01-01', user_key, fingerprint::bytea, 1, '*', false, fingerprint
           FROM (VALUES (1, 'of a user'), (NULL, 'stopped'), (NULL, 'spent')) e (user_key, fingerprint)"""
    )
    await retention.remove_old_rows(system.backend)
    expected_counts = {
        "cancellations": 2,
        "requests": 1,
        "dead_letters": 1,
        "gateway_usage": 1,
        "consent_events": 2,
    }
    assert {table: await count_rows(system, table) for table in expected_counts} == expected_counts
    assert await count_rows(system, "consent_events WHERE source = 'spent'") == 0


async def test_an_unused_anonymous_user_is_deleted_and_its_choices_remain(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    await system.create_user(email="user@example.com")
    names = "unused", "chose", "scheduled", "recent"
    ids = await system.send_notifications([{"email": f"{name}@example.com"} for name in names], "marketing")
    await db.execute("DELETE FROM notifications WHERE id <> $1", ids[2])
    await db.execute("UPDATE addresses SET seen_at = '2020-01-01' WHERE value !~ 'recent'")
    fingerprints = [system.backend.signer.hash_address("chose@example.com")]
    await set_address_choice(db, system.settings, fingerprints, "email", "marketing", False)
    await retention.remove_old_rows(system.backend)
    remaining = {row[0] for row in await db.fetch("SELECT split_part(value, '@', 1) FROM addresses")}
    assert (remaining, await count_rows(system, "users")) == ({"user", "scheduled", "recent"}, 3)
    await system.start_tasks()
    id = await system.send_notification({"email": "chose@example.com"}, "marketing", params={"text": "x"})
    assert (await system.wait_until_ended(id))["reason"] == "opted_out"


async def create_old_partition(db, age_days, slice_id=0):
    day = datetime.now(UTC).date() - timedelta(age_days)
    name = f"ledger_{day:%Y%m%d}"
    await db.execute(
        f"""CREATE TABLE {name} PARTITION OF ledger FOR VALUES FROM ('{day}') TO ('{day + timedelta(1)}');
            INSERT INTO ledger VALUES (0, '{day}', {slice_id}, 0, 0, 0, 0, 0, false, '', '', '{{0}}', '{{0}}')"""
    )
    return name


async def has_table(db, name):
    return await db.fetchval("SELECT to_regclass($1) IS NOT NULL", name)


async def test_partitions_are_added_ahead_and_dropped_when_nothing_needs_them(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    await system.send_notification(await system.create_user("ios"), "ride")
    await db.execute("UPDATE slices SET base = 1024")
    old_partitions = [await create_old_partition(db, *args) for args in ((30,), (32,), (33,), (34, 1024))]
    await db.execute("INSERT INTO unread VALUES ('export', 'ledger', 1, 0, now() - interval '33 days')")
    future_partition = f"ledger_{datetime.now(UTC) + timedelta(6):%Y%m%d}"
    await db.execute(f"DROP TABLE {future_partition}")
    await retention.add_partitions(system.backend)
    await retention.drop_old_partitions(system.backend)
    assert [await has_table(db, name) for name in (future_partition, *old_partitions)] == [
        True,
        True,
        False,
        True,
        True,
    ]


async def test_a_drop_that_waits_for_a_reader_blocks_no_writer_and_may_be_interrupted(system):
    db = system.backend.general_pool
    user = await system.create_user("ios")
    names = [await create_old_partition(db, days) for days in (40, 41)]
    async with db.acquire() as reader, reader.transaction():
        await reader.execute("SELECT count(*) FROM ledger")
        drop = asyncio.create_task(retention.drop_old_partitions(system.backend))
        await wait_until(lambda: count_rows(system, "pg_inherits WHERE inhdetachpending"))
        await system.wait_for_state(await system.send_notification(user, "otp"), "accepted", timeout=5)
        drop.cancel()
        await wait_until(lambda: db.fetchval("SELECT bool_and(granted) FROM pg_locks"))
    await retention.drop_old_partitions(system.backend)
    assert [await has_table(db, name) for name in names] == [False, False]
