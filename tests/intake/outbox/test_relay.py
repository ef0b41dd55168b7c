import asyncio
from dataclasses import replace

import asyncpg
import pytest

from ray_notify import outbox
from ray_notify.intake import outbox_rows, relay
from ray_notify.intake.accept import accept_notifications
from ray_notify.model.settings import OutboxSettings
from ray_notify.operations.status import get_outbox_status, get_system_status
from tests.system import wait_until


def build_receipt_request(to, amount=12, **fields):
    return {"to": to, "template": "receipt", "params": {"amount": amount}} | fields


async def count_notifications(system):
    return await system.backend.general_pool.fetchval("SELECT count(*) FROM notifications")


async def test_only_committed_rows_are_sent_in_any_commit_order(system, app, start_relay):
    user = await system.create_user("ios")
    start_relay()
    slow_connection = await asyncpg.connect(app.url)
    await slow_connection.execute("BEGIN")
    await outbox.enqueue(slow_connection, **build_receipt_request(user, 1))
    await app.db.execute("BEGIN")
    await outbox.enqueue(app.db, **build_receipt_request(user, 2))
    await app.db.execute("ROLLBACK")
    await app.insert_rows(build_receipt_request(user, 3))
    await wait_until(lambda: system.simulator.count())
    await slow_connection.execute("COMMIT")
    await slow_connection.close()
    await app.wait_until_drained()
    await system.wait_until_idle()
    assert [message.body[-6:] for message in system.simulator.messages()] == ["$1.00.", "$3.00."]


async def test_equal_rows_are_two_notifications_unless_they_share_a_key(idle_system, app, start_relay):
    user = await idle_system.create_user("ios")
    await app.insert_rows(
        *[build_receipt_request(user)] * 2, *[build_receipt_request(user, idempotency_key="paid-1")] * 2
    )
    start_relay()
    await app.wait_until_drained()
    assert await count_notifications(idle_system) == 3


async def test_two_relays_store_each_row_once(idle_system, app, start_relay):
    await app.insert_rows(*map(build_receipt_request, await idle_system.create_users(5000)))
    start_relay("one")
    start_relay("two")
    await app.wait_until_drained()
    assert await count_notifications(idle_system) == 5000


async def test_a_relay_that_crashes_after_intake_committed_creates_no_duplicate(
    idle_system, app, start_relay, monkeypatch
):
    committed, defer_or_dead_letter = asyncio.Event(), relay.Relay._defer_or_dead_letter

    async def block_after_intake_commit(self, db, rejected):
        await defer_or_dead_letter(self, db, rejected)
        if rejected:
            committed.set()
            await asyncio.Future()

    await app.insert_rows(
        build_receipt_request(await idle_system.create_user("ios")), {"to": "u1", "template": "receipt"}
    )
    with monkeypatch.context() as patch:
        patch.setattr(relay.Relay, "_defer_or_dead_letter", block_after_intake_commit)
        start_relay()
        await committed.wait()
        await idle_system.kill_task("relay 0")
    assert (await app.count_outbox_rows(), await count_notifications(idle_system)) == (2, 1)
    start_relay()
    await app.wait_until_drained()
    status = await get_system_status(idle_system.backend)
    assert (await count_notifications(idle_system), status["dead_letters"]) == (1, 1)


async def test_rows_stay_while_intake_cannot_commit(idle_system, app, start_relay):
    await app.insert_rows(build_receipt_request(await idle_system.create_user("ios")))
    async with idle_system.backend.general_pool.acquire() as db, db.transaction():
        await db.execute("LOCK notifications")
        start_relay()
        await wait_until(lambda: db.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        assert await app.count_outbox_rows() == 1
    await app.wait_until_drained()
    assert await count_notifications(idle_system) == 1


async def test_invalid_rows_become_dead_letters_and_block_nothing(idle_system, app, start_relay):
    user = await idle_system.create_user("ios")
    rows_by_cause = {
        "JSON object": ["[]", "null", '"text"', '{"to": 1e400}', '{"to": %s}' % ("[" * 2000 + "]" * 2000)],
        "unknown template 'reciept'": [{"to": user, "template": "reciept"}],
        "must be a number": [build_receipt_request(user, "twelve")],
        "unknown key 'parms'": [build_receipt_request(user, parms={})],
        "to.user id": [build_receipt_request(1.5)],
        "template: ": [{"to": user, "template": "x" * 50_000}, {"to": user}],
        "over 131,072": [build_receipt_request(user, "x" * 200_000)],
        "cancel_id": [{"cancel_id": "9" * 19}],
    }
    await app.insert_rows(
        *(row for rows in rows_by_cause.values() for row in rows), build_receipt_request(user)
    )
    start_relay()
    await app.wait_until_drained()
    causes = [
        row[0] for row in await idle_system.backend.general_pool.fetch("SELECT cause FROM dead_letters")
    ]
    assert {fragment: sum(fragment in cause for cause in causes) for fragment in rows_by_cause} == {
        fragment: len(rows) for fragment, rows in rows_by_cause.items()
    }
    assert await count_notifications(idle_system) == 1


async def test_a_row_that_makes_intake_raise_blocks_no_other(idle_system, app, start_relay, monkeypatch):
    async def accept_or_raise(backend, catalog, submissions):
        if any(item.request.to == "c3" for item in submissions):
            raise KeyError
        return await accept_notifications(backend, catalog, submissions)

    monkeypatch.setattr(outbox_rows, "accept_notifications", accept_or_raise)
    await app.insert_rows(*map(build_receipt_request, await idle_system.create_users(8)))
    start_relay()
    await app.wait_until_drained(remaining=1)
    assert await count_notifications(idle_system) == 7


async def test_a_row_for_an_unknown_user_is_retried_until_the_ttl(idle_system, app, start_relay):
    await app.insert_rows(build_receipt_request("never"), age=86400 - 0.5)
    await app.insert_rows(
        build_receipt_request("u2"), build_receipt_request(await idle_system.create_user("ios"))
    )
    start_relay()
    await app.wait_until_drained(remaining=1)
    letter = await idle_system.backend.general_pool.fetchrow("SELECT cause, user_id FROM dead_letters")
    assert (*letter, await count_notifications(idle_system)) == ("unknown user", "never", 1)
    await idle_system.create_user("ios")
    await app.wait_until_drained()
    assert await count_notifications(idle_system) == 2


async def test_a_login_code_that_expired_in_the_outbox_is_recorded_and_not_sent(
    idle_system, app, start_relay
):
    system = idle_system
    user = await system.create_user("ios", receipts=True, phone="+14155550123")
    await app.insert_rows({"to": user, "template": "otp"}, age=120)
    start_relay()
    await app.wait_until_drained()
    # The keeper is not started, because its expiry task would race the dispatcher.
    system.spawn_task("dispatcher", system.dispatcher.run())
    system.start_gateway("ios")
    system.start_gateway("sms")
    await system.wait_until_idle()
    assert (await system.get_state_counts(), system.simulator.count()) == ({"expired": 1}, 0)


@pytest.mark.settings(limits={"backlog": 5})
async def test_rows_wait_in_the_outbox_while_the_backlog_is_full(idle_system, app, start_relay):
    user, db = await idle_system.create_user("ios"), idle_system.backend.general_pool
    await db.execute("UPDATE installation SET backlog = '{0,0,5}'")
    await app.insert_rows({"to": user, "template": "marketing"}, build_receipt_request(user))
    start_relay()
    await wait_until(lambda: app.db.fetchval("SELECT count(retry_at) FROM notify_outbox"))
    await app.wait_until_drained(remaining=1)
    await db.execute("UPDATE installation SET backlog = '{0,0,0}'")
    await app.wait_until_drained()
    assert await count_notifications(idle_system) == 2


@pytest.mark.parametrize("backlog_template", ["marketing", "transactional"])
async def test_a_login_code_is_relayed_before_a_large_backlog(
    idle_system, app, start_relay, backlog_template
):
    user = await idle_system.create_user("ios")
    await app.insert_rows(*[{"to": user, "template": backlog_template}] * 30_000)
    start_relay()
    await wait_until(lambda: count_notifications(idle_system))
    await app.insert_rows({"to": user, "template": "otp"})
    await wait_until(
        lambda: idle_system.backend.general_pool.fetchval("SELECT 1 FROM slices WHERE template = 'otp'")
    )
    assert await app.count_outbox_rows() > 10_000


async def test_a_cancellation_applies_only_to_earlier_rows(system, app, start_relay):
    user = await system.create_user("ios")
    by_id = await system.send_notification(user, "social", delay="1h")
    async with app.db.transaction():
        await outbox.enqueue(app.db, **build_receipt_request(user, 1, cancel_key="k", delay="1h"))
        await outbox.cancel(app.db, "k")
        await outbox.enqueue(app.db, **build_receipt_request(user, 2, cancel_key="k"))
        await outbox.cancel(app.db, id=str(by_id))
    start_relay()
    await app.wait_until_drained()
    # A row that was inserted before the cancellation, by a transaction that committed after it.
    await app.insert_rows(build_receipt_request(user, 3, cancel_key="k"), age=60)
    await app.wait_until_drained()
    await system.make_rows_due()
    await system.wait_until_idle()
    assert await system.get_state_counts() == {"cancelled": 3, "accepted": 1}
    assert "$2.00" in system.simulator.messages()[0].body


async def test_an_outbox_without_a_table_reports_its_error_and_blocks_no_other(
    idle_system, app, start_relay, database_factory
):
    without_table = OutboxSettings(database_url=await database_factory())
    settings = idle_system.settings
    settings = settings.model_copy(update={"outboxes": settings.outboxes | {"bare": without_table}})
    backend = replace(idle_system.backend, settings=settings)
    assert [item["error"] for item in await get_outbox_status(backend)] == ["the relay is not running"] * 2
    await app.insert_rows(
        build_receipt_request("nobody"), build_receipt_request(await idle_system.create_user("ios"))
    )
    start_relay(backend=backend)

    async def get_updated_outbox_statuses():
        statuses = (await get_system_status(backend))["outboxes"]
        return (statuses[1]["depth"], statuses[1]["waiting"]) == (1, 1) and statuses

    broken, healthy = await wait_until(get_updated_outbox_statuses)
    assert "outbox schema" in broken["error"] and (healthy["error"], healthy["lag_seconds"]) == (None, 0)
