import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from ray_notify.campaigns import control, monitor
from ray_notify.campaigns.launch import launch_campaign
from ray_notify.campaigns.repository import sql
from ray_notify.campaigns.status import get_campaign_status
from ray_notify.model.channels import EMAIL
from ray_notify.model.errors import ConflictError
from ray_notify.model.states import State
from ray_notify.operations import pauses
from ray_notify.outcomes import ledger
from ray_notify.policy.outcome import ANNOTATION_STEP
from ray_notify.users.preferences import set_preference
from tests.campaigns.support import build_spec, list_members, run_campaign, wait_for_status, wait_until_ended
from tests.system import TEXT_TEMPLATE, build_template_source, build_token, wait_until

LOW_RATE_LIMIT = pytest.mark.settings(gateways={"ios": {"rate": 400}})


async def assert_stops_within_one_second(system, action):
    await wait_until(lambda: system.simulator.count() >= 100)
    await action(system.backend, "spring")
    requested_at = time.time()
    no_owned_rows_query = "SELECT NOT EXISTS (SELECT FROM queue WHERE holder IS NOT NULL)"
    await wait_until(lambda: system.backend.general_pool.fetchval(no_owned_rows_query))
    assert system.simulator.summary()["ios"].last_at < requested_at + 1
    return system.simulator.count()


async def backdate_campaigns(system, interval):
    """Move the timestamps of all campaigns and queue rows back by `interval`."""
    subtraction = f"- interval '{interval}'"
    await system.backend.general_pool.execute(
        f"""UPDATE campaigns SET start_at = start_at {subtraction}, created_at = created_at {subtraction},
                paused_at = paused_at {subtraction}, stopped_at = stopped_at {subtraction},
                spec = spec || jsonb_build_object('start_at', (spec ->> 'start_at')::timestamptz {subtraction});
            UPDATE queue SET due_at = due_at {subtraction}, expires_at = expires_at {subtraction}"""
    )


@LOW_RATE_LIMIT
async def test_pause_fix_the_text_and_resume_gives_everyone_one_message(system):
    await system.create_users(900)
    await launch_campaign(system.backend, build_spec())
    sent_count = await assert_stops_within_one_second(system, control.pause_campaign)
    assert sent_count < 900
    assert (await get_campaign_status(system.backend, "spring")).waiting_for == "a resume"

    await system.publish_templates(
        marketing=build_template_source("marketing", TEXT_TEMPLATE.replace("hello", "fixed"))
    )
    await control.resume_campaign(system.backend, "spring")

    assert (await wait_until_ended(system)).counts == {"accepted": 900}
    messages = system.simulator.messages(limit=1000)
    assert len({message.address for message in messages}) == 900
    assert Counter(message.body for message in messages) == {"hello": sent_count, "fixed": 900 - sent_count}


@LOW_RATE_LIMIT
async def test_cancel_stops_queued_sends_and_accounts_for_everyone(system):
    await system.create_users(3000)
    await launch_campaign(system.backend, build_spec())
    sent = await assert_stops_within_one_second(system, control.cancel_campaign)

    status = await wait_until_ended(system)
    assert (status.state, status.counts) == ("cancelled", {"accepted": sent, "cancelled": 3000 - sent})
    assert (await launch_campaign(system.backend, build_spec())).state == "cancelled"
    with pytest.raises(ConflictError):
        await control.resume_campaign(system.backend, "spring")


async def test_a_pause_counts_towards_neither_the_deadline_nor_the_ttl(idle_system):
    system = idle_system
    await system.create_users(1100)
    await launch_campaign(system.backend, build_spec())
    await system.backend.general_pool.execute("UPDATE queue SET expires_at = now() + '1h' WHERE size < 1024")
    await control.pause_campaign(system.backend, "spring")
    await backdate_campaigns(system, "3 days")
    await control.resume_campaign(system.backend, "spring")

    assert not await monitor.expire_overdue_rows(system.backend, system.rng)
    await system.start_tasks()
    assert (await wait_until_ended(system)).counts == {"accepted": 1100}


async def test_a_paused_lane_is_named_and_suspends_the_deadline(idle_system):
    system = idle_system
    await system.create_users(10)
    await pauses.pause_sending(system.backend, "lane", "marketing")
    assert "lane:marketing" in (await launch_campaign(system.backend, build_spec())).waiting_for
    await monitor.check_running_campaigns(system.backend)
    await backdate_campaigns(system, "3 days")
    assert not await monitor.expire_overdue_rows(system.backend, system.rng)

    await pauses.resume_sending(system.backend, "lane", "marketing")
    assert "ios (not running)" in (await get_campaign_status(system.backend, "spring")).waiting_for
    await system.start_tasks()
    assert (await wait_until_ended(system)).counts == {"accepted": 10}


async def test_rows_that_a_task_owned_during_a_resume_do_not_expire(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    await system.create_users(10)
    await launch_campaign(system.backend, build_spec())
    await control.pause_campaign(system.backend, "spring")
    await backdate_campaigns(system, "3 days")
    await db.execute("UPDATE queue SET holder = -1")
    await control.resume_campaign(system.backend, "spring")
    await db.execute("UPDATE queue SET holder = NULL")
    assert not await monitor.expire_overdue_rows(system.backend, system.rng)
    await backdate_campaigns(system, "25 hours")
    assert await monitor.expire_overdue_rows(system.backend, system.rng)


async def test_the_deadline_expires_overdue_rows_and_a_resend_delivers_them(idle_system):
    system = idle_system
    await system.create_users(10)
    await launch_campaign(system.backend, build_spec())
    await backdate_campaigns(system, "23 hours")
    assert not await monitor.expire_overdue_rows(system.backend, system.rng)
    await backdate_campaigns(system, "2 hours")
    assert await monitor.expire_overdue_rows(system.backend, system.rng) == 10
    await system.start_tasks()
    assert (await wait_until_ended(system)).counts == {"expired": 10}

    assert await control.resend_campaign(system.backend, "spring") == 10
    assert (await wait_until_ended(system)).counts == {"accepted": 10}


async def test_a_resend_requeues_only_failed_notifications(system):
    await system.create_user("ios")
    await system.create_user(("ios", build_token(7)))
    await set_preference(system.backend, await system.create_user("ios"), "push", "marketing", False, "api")
    system.simulator.configure("ios", answers={build_token(7): ["PayloadEmpty"]})
    assert (await run_campaign(system)).counts == {"accepted": 1, "failed": 1, "suppressed": 1}

    assert await control.resend_campaign(system.backend, "spring") == 1
    assert (await wait_until_ended(system)).counts == {"accepted": 2, "suppressed": 1}
    assert await control.resend_campaign(system.backend, "spring") == 0
    assert system.simulator.count() == 2


async def test_a_canary_waits_for_approval(system):
    await system.create_users(1000)
    await launch_campaign(system.backend, build_spec(canary=10))
    status = await wait_for_status(system, lambda status: status.waiting_for.startswith("approval"))
    assert 70 < status.done == system.simulator.count() < 130

    await control.approve_campaign(system.backend, "spring")
    assert (await wait_until_ended(system)).counts == {"accepted": 1000}
    assert system.simulator.count() == 1000


async def test_a_scheduled_campaign_starts_at_its_time_and_respects_its_rate(system):
    await system.create_users(400)
    start = datetime.now(UTC) + timedelta(seconds=0.7)
    status = await launch_campaign(system.backend, build_spec(start_at=start, rate=200))
    assert (status.state, status.waiting_for[:12]) == ("scheduled", "its start at")

    assert (await wait_until_ended(system)).counts == {"accepted": 400}
    summary = system.simulator.summary()["ios"]
    assert summary.first_at >= start.timestamp() and summary.last_at >= start.timestamp() + 1.25


@pytest.mark.settings(default_timezone="America/Lima")
async def test_local_time_uses_each_users_time_zone(system):
    await system.create_user("ios", timezone="Asia/Tokyo")
    await system.create_user("ios", timezone="America/Bogota")
    await system.create_user("ios")
    now = datetime.now(UTC).replace(microsecond=0)
    await launch_campaign(system.backend, build_spec(local_time=now.replace(tzinfo=None), send_late=True))

    status = await wait_for_status(system, lambda status: status.waiting_for.startswith("local time"))
    assert status.counts == {"queued": 2, "accepted": 1}
    due_condition = f"s.due_at = '{now + timedelta(hours=5)}'"
    assert await list_members(system, condition=due_condition) == ["u2", "u3"]


@pytest.mark.settings(gateways={"ios": {"rate": 1000}})
async def test_a_small_campaign_does_not_wait_for_a_large_one(system):
    await system.create_users(20_000)
    await system.create_users(300, prefix="d", attributes="'{\"vip\": true}'")
    await launch_campaign(system.backend, build_spec("large"))
    await wait_until(system.simulator.count)

    assert (await run_campaign(system, audience={"where": ["vip=true"]})).counts == {"accepted": 300}
    assert system.simulator.count() < 8000


async def test_a_high_bounce_or_complaint_rate_pauses_the_campaign(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    await system.create_users(2000)

    async def append_events(name, state, count, **fields):
        query = "SELECT min(base) FROM slices JOIN campaigns c ON c.key = campaign WHERE name = $1"
        entry = [await db.fetchval(query, name), [0] * count, [1] * count, state]
        await ledger.append_entries(db, [ledger.LedgerEntry(*entry, channel=EMAIL.number, **fields)])

    async def run_bounce_check():
        await db.execute("UPDATE ledger SET at = at - interval '3s' WHERE at > now() - interval '3s'")
        await db.execute("UPDATE installation SET feedback_counted_to = now() - interval '1m'")
        await monitor.pause_on_bounce_rate(system.backend)
        await db.execute("DELETE FROM ledger")
        return {name for (name,) in await db.fetch("SELECT name FROM campaigns WHERE state = 'paused'")}

    for name, bounces, complaints in (("healthy", 40, 2), ("bouncing", 60, 0), ("complaints", 0, 6)):
        await launch_campaign(system.backend, build_spec(name))
        await append_events(name, State.ACCEPTED, 1000)
        await append_events(name, State.UNREACHABLE, bounces, from_feedback=True)
        await append_events(
            name, State.SUPPRESSED, complaints, reason="complaint", step=ANNOTATION_STEP, from_feedback=True
        )
    assert await run_bounce_check() == {"bouncing", "complaints"}
    assert "60 of the last 1,000 email" in (await get_campaign_status(system.backend, "bouncing")).waiting_for

    await control.resume_campaign(system.backend, "bouncing")
    await control.resume_campaign(system.backend, "complaints", by_job=True)
    assert await run_bounce_check() == {"complaints"}


async def test_the_generic_plan_of_the_feedback_query_uses_the_partial_index(backend):
    async with backend.general_pool.acquire() as db, db.transaction():
        await db.execute("SET LOCAL enable_seqscan = off; SET LOCAL plan_cache_mode = force_generic_plan")
        await db.execute(f"PREPARE feedback AS {sql.update_feedback_counts}")
        plan = str(await db.fetch("EXPLAIN EXECUTE feedback(1, '{1}', 1)"))
        await db.execute("DEALLOCATE feedback")
        index_names = await db.fetch("SELECT relid::text FROM pg_partition_tree('ledger_feedback')")
    assert any(name in plan for (name,) in index_names), plan


async def test_a_restored_backup_sends_nothing_until_it_is_resumed(idle_system):
    system, backend = idle_system, idle_system.backend
    await system.create_users(5)
    await launch_campaign(backend, build_spec())
    for name, days in (("due", 1), ("future", 9)):
        await launch_campaign(backend, build_spec(name, start_at=datetime.now(UTC) + timedelta(days=days)))
    assert await monitor.pause_late_campaigns(backend) == []
    await backdate_campaigns(system, "2 days")
    await backend.general_pool.execute("UPDATE installation SET alive_at = now() - interval '2 days'")

    assert sorted(await monitor.pause_late_campaigns(backend)) == ["due", "spring"]
    await system.start_tasks()
    await control.resume_campaign(backend, "spring", by_job=True)
    assert "restored backup" in (await get_campaign_status(backend, "spring")).waiting_for
    await control.resume_campaign(backend, "due")
    await wait_until_ended(system, "due")
    assert system.simulator.count() == 5


async def test_a_campaign_keeps_its_name_and_totals_after_its_slices_are_purged(system):
    await system.create_users(5)
    await run_campaign(system, params={"text": "hi"})
    await system.backend.general_pool.execute("DELETE FROM slices")

    assert await system.backend.general_pool.fetchval(sql.purge_old_campaigns, 0) == 1
    assert (await launch_campaign(system.backend, build_spec(params={"text": "hi"}))).counts == {
        "accepted": 5
    }
