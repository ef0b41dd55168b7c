import asyncio

import pytest

from ray_notify.intake.accept import _IntakeBatch
from ray_notify.privacy.erasure import erase_user, finish_erasures
from tests.system import wait_until

REMAINING_ROW_COUNT_QUERY = """SELECT (SELECT count(*) FROM notifications) + (SELECT count(*) FROM digests)
                 + (SELECT count(*) FROM addresses) + count(*) FROM users"""


@pytest.mark.parametrize("is_erasure_cancelled", [False, True])
async def test_an_intake_that_races_an_erasure_leaves_no_rows(idle_system, monkeypatch, is_erasure_cancelled):
    system, db = idle_system, idle_system.backend.general_pool
    user = await system.create_user("ios")
    store_batch = _IntakeBatch._store_batch
    paused_intakes = []
    resume_event = asyncio.Event()

    async def store_after_resume(intake):
        paused_intakes.append(intake)
        await resume_event.wait()
        await store_batch(intake)

    monkeypatch.setattr(_IntakeBatch, "_store_batch", store_after_resume)
    sends = asyncio.gather(
        system.send_notification(user, "ride", params={"text": "private"}),
        system.send_notification(user, "new_likes", params={"name": "private"}),
        system.send_notification({"id": user, "email": "private@example.com"}, "transactional"),
    )
    await wait_until(lambda: len(paused_intakes) == 3)
    erasure = asyncio.create_task(erase_user(system.backend, user))
    await wait_until(lambda: db.fetchval("SELECT NOT EXISTS (SELECT FROM users)"))
    assert not (await asyncio.wait([erasure], timeout=0.1))[0]
    if is_erasure_cancelled:
        erasure.cancel()
    resume_event.set()
    await sends
    assert await (finish_erasures(system.backend) if is_erasure_cancelled else erasure)
    assert await db.fetchval(REMAINING_ROW_COUNT_QUERY) == 0
    await system.start_tasks()
    await system.make_rows_due()
    await system.wait_until_idle()
    assert system.simulator.count() == 0
    await wait_until(lambda: db.fetchval("SELECT NOT EXISTS (SELECT FROM erasures)"))
