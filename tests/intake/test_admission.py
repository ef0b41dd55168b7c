"""A login code is stored while the commits of other work are blocked."""

import asyncio

import pytest

from ray_notify.intake import group_commit
from ray_notify.intake.accept import Accepted, Submission, accept_notifications
from ray_notify.model.errors import InvalidError
from ray_notify.model.requests import Notification


@pytest.fixture
def unblock_event(monkeypatch):
    """Until this event is set, a commit of more than ten submissions waits, as on a slow database."""
    event = asyncio.Event()

    async def accept_slowly(backend, catalog, batch):
        if len(batch) > 10:
            await event.wait()
        return await accept_notifications(backend, catalog, batch)

    monkeypatch.setattr(group_commit, "accept_notifications", accept_slowly)
    return event


@pytest.fixture
async def intake(idle_system):
    await idle_system.catalog.refresh_templates()
    return group_commit.IntakeWriter(idle_system.backend, idle_system.catalog, lambda: None)


def build_submission(user, template, **params):
    return Submission(Notification(to=user, template=template, params=params))


async def start_task(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def test_an_unknown_template_in_a_bulk_batch_does_not_delay_login_codes(
    idle_system, intake, unblock_event
):
    user = await idle_system.create_user("ios")
    batch = [build_submission(user, "marketing", text=str(number)) for number in range(999)]
    batch.insert(500, build_submission(user, "marketting"))
    bulk = await start_task(intake.submit_requests(batch))
    codes = [build_submission(user, "login_code", code=str(number)) for number in range(8)]
    async with asyncio.timeout(5):
        assert {type(result) for result in await intake.submit_requests(codes)} == {Accepted}
    unblock_event.set()
    assert [type(result) for result in await bulk] == [Accepted] * 500 + [InvalidError] + [Accepted] * 499


async def test_a_login_code_is_accepted_while_transactional_batches_are_rejected(
    idle_system, intake, unblock_event
):
    user = await idle_system.create_user("ios")
    batch = [build_submission(user, "transactional")] * 1000
    batches = [await start_task(intake.submit_requests(batch)) for _ in range(40)]
    async with asyncio.timeout(5):
        (result,) = await intake.submit_requests([build_submission(user, "login_code", code="1")])
    assert isinstance(result, Accepted)
    assert sum(task.done() for task in batches) == 20
    unblock_event.set()
    await asyncio.gather(*batches)
