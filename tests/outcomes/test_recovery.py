"""Recovery after a gateway, dispatcher or fan-out task fails. tests/crash kills real processes instead."""

from copy import deepcopy

import pytest

from ray_notify.dispatch import fanout
from ray_notify.dispatch.router import route_rows
from ray_notify.gateway.daily_quota import DailyQuota
from tests.system import wait_until


@pytest.mark.settings(limits={"lease": 0.5}, gateways={"ios": {"rate": 500, "max_in_flight": 30}})
async def test_a_restarted_gateway_resends_only_in_flight_messages(system):
    await system.send_notifications(await system.create_users(600), "social")
    await wait_until(lambda: system.simulator.count() > 100)
    await system.kill_task(("ios", 0))
    system.start_gateway("ios")
    await system.wait_until_idle()
    summary = system.simulator.summary()["ios"]
    assert await system.get_state_counts() == {"accepted": 600}
    assert summary.addresses == 600 and summary.repeats <= 30 and summary.shown_repeats == 0


@pytest.mark.settings(limits={"lease": 0.5, "callback_wait": 0})
async def test_an_email_in_flight_at_a_crash_becomes_unknown(system):
    system.simulator.configure("email", drop=1)
    id = await system.send_notification(await system.create_user(email="a@example.com"), "marketing")
    await wait_until(lambda: system.simulator.count())
    await system.kill_task(("email", 0))
    system.start_gateway("email")
    status = await system.wait_until_ended(id)
    assert (status["state"], status["reason"], system.simulator.count()) == ("unknown", "interrupted", 1)


async def test_sent_keys_prevent_duplicates_after_postgres_loses_commits(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    await system.send_notifications(await system.create_users(20), "social")
    await db.execute("CREATE TABLE old_queue AS TABLE queue; CREATE TABLE old_slices AS TABLE slices")
    await system.start_tasks()
    await system.wait_until_idle()
    columns = "slice, due_at, expires_at, lane, size, template, category, positions"
    await db.execute(
        f"""DELETE FROM ledger; DELETE FROM slices; INSERT INTO slices TABLE old_slices;
            INSERT INTO queue ({columns}) SELECT {columns} FROM old_queue"""
    )
    await system.wait_until_idle()
    assert (await system.get_state_counts(), system.simulator.count()) == ({"accepted": 20}, 20)


async def test_a_poison_message_is_isolated_and_the_rest_of_its_row_is_sent(system, monkeypatch):
    async def crash_on_position_2(transaction, rows, rng):
        if any(2 in row.positions for row in rows):
            raise MemoryError
        return await route_rows(transaction, rows, rng)

    monkeypatch.setattr(fanout, "route_rows", crash_on_position_2)
    ids = await system.send_notifications(await system.create_users(8), "social")
    await system.wait_until_idle()
    assert await system.get_state_counts() == {"accepted": 7, "dead": 1}
    assert (await system.get_status(ids[2]))["reason"] == "poison"


async def test_a_new_dispatcher_reclaims_rows_leased_by_the_previous_one(system):
    await system.kill_task("dispatcher")
    id = await system.send_notification(await system.create_user("ios"), "otp")
    await system.backend.general_pool.execute("UPDATE queue SET holder = -1")
    system.spawn_task("dispatcher", system.dispatcher.run())
    await system.wait_for_state(id, "accepted")
    assert system.simulator.count() == 1


@pytest.mark.settings(gateways={"ios": {"rate": 300}})
async def test_a_drain_causes_no_duplicates(system):
    system.simulator.configure("ios", latency=0.1)
    await system.send_notifications(await system.create_users(300), "social")
    await wait_until(lambda: system.simulator.count())
    system.gateways["ios", 0].start_draining()
    await system.tasks.pop(("ios", 0))
    assert 0 < system.simulator.count() == (await system.get_state_counts())["accepted"] < 300
    system.start_gateway("ios")
    await system.wait_until_idle()
    assert system.simulator.count() == 300


async def test_a_drain_between_quota_reservation_and_write_loses_no_marketing_email(system, monkeypatch):
    reserve_quota, gateway = DailyQuota.reserve_quota, system.gateways["email", 0]

    async def reserve_and_drain(*arguments):
        reserved = await reserve_quota(*arguments)
        gateway.start_draining()
        return reserved

    with monkeypatch.context() as patch:
        patch.setattr(DailyQuota, "reserve_quota", reserve_and_drain)
        patch.setattr("ray_notify.gateway.gateway._CHECK_INTERVAL_SECONDS", 0.5)
        id = await system.send_notification(await system.create_user(email="a@example.com"), "marketing")
        await system.tasks.pop(("email", 0))
    system.start_gateway("email")
    assert ((await system.wait_until_ended(id))["state"], system.simulator.count()) == ("accepted", 1)


async def test_a_timed_out_offer_that_arrives_late_does_not_add_its_row_again(idle_system):
    system, db, offers = idle_system, idle_system.backend.general_pool, []
    await system.send_notifications(await system.create_users(5), "social")
    offer_rows = system._offer_rows

    async def delay_first_offer(gateway, actor, rows):
        offers.append(deepcopy(rows))
        if len(offers) == 1:
            raise TimeoutError
        async with db.acquire() as connection, connection.transaction():
            await connection.execute("LOCK users")  # blocks the gate's query, so the row stays in the gateway
            reply = await offer_rows(gateway, actor, rows)
            offers.append(await offer_rows(gateway, actor, offers[0]))
        return reply

    system._offer_rows = delay_first_offer
    await system.start_tasks()
    await system.wait_until_idle(5)
    assert (offers[2][0], system.simulator.count()) == (0, 5)
