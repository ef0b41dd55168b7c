"""A fan-out task offers a row only if it wins the row's claim."""

import asyncio
from random import Random

import pytest

from ray_notify.dispatch.fanout import FanOutTask, fan_out
from ray_notify.queue import idempotency
from ray_notify.queue.capacity import SUBQUEUES, CapacityReport
from ray_notify.queue.idempotency import generate_task_tokens
from ray_notify.store.queries import Queries
from tests.system import wait_until

REPORT = CapacityReport("ios", 0, 0, (100,) * len(SUBQUEUES), False)
FIRST_TOKEN, SECOND_TOKEN = (token for token, _ in zip(generate_task_tokens(1), range(2), strict=False))
NEXT_EPOCH_TOKEN = next(generate_task_tokens(2))


class FanOutRunner:
    """Runs fan-out tasks without a dispatcher, against a gateway that only records offers."""

    def __init__(self, backend):
        self.backend, self.rng = backend, Random(1)
        self.offers = []  # the task token of each offer
        self.is_accepting = True
        self.can_reply = asyncio.Event()
        self.can_reply.set()

    async def lease_rows(self, token):
        await self.backend.general_pool.execute("UPDATE queue SET holder = $1", token)

    async def run_task(self, token, reports=(REPORT,)):
        async def offer_rows(gateway, actor, rows):
            self.offers.append(token)
            await self.can_reply.wait()
            return len(rows) * self.is_accepting, REPORT

        await fan_out(self.backend, FanOutTask(token, False, "test", list(reports)), offer_rows, self.rng)

    async def start_blocked_task(self, token):
        """Return a task that has claimed the row and is waiting for the gateway's reply."""
        await self.lease_rows(token)
        self.can_reply.clear()
        task = asyncio.create_task(self.run_task(token))
        await wait_until(lambda: self.offers)
        return task


@pytest.fixture
async def runner(idle_system, monkeypatch):
    """The queue has one unowned send row. Claims do not expire during a test, however slow the machine is."""
    monkeypatch.setattr(idempotency, "CLAIM_TTL_SECONDS", 60)
    await idle_system.send_notifications(await idle_system.create_users(1), "social")
    runner = FanOutRunner(idle_system.backend)
    await runner.lease_rows(FIRST_TOKEN)
    await runner.run_task(FIRST_TOKEN, reports=())
    assert await idle_system.backend.general_pool.fetchval("SELECT array_agg(gateway) FROM queue") == ["ios"]
    return runner


async def test_of_concurrent_runs_of_one_task_only_one_offers_the_row(runner):
    await runner.lease_rows(FIRST_TOKEN)
    await asyncio.gather(*(runner.run_task(FIRST_TOKEN) for _ in range(8)))
    assert runner.offers == [FIRST_TOKEN]


async def test_a_second_task_does_not_offer_a_row_that_the_first_is_offering(runner):
    first_task = await runner.start_blocked_task(FIRST_TOKEN)
    await runner.lease_rows(SECOND_TOKEN)
    await runner.run_task(SECOND_TOKEN)
    runner.can_reply.set()
    await first_task
    assert runner.offers == [FIRST_TOKEN]


async def test_a_later_epoch_takes_over_a_claim_and_an_earlier_one_does_not(runner):
    for token in FIRST_TOKEN, NEXT_EPOCH_TOKEN, SECOND_TOKEN:
        await runner.lease_rows(token)
        await runner.run_task(token)
    assert runner.offers == [FIRST_TOKEN, NEXT_EPOCH_TOKEN]


async def test_a_declined_row_can_be_claimed_again_immediately(runner):
    runner.is_accepting = False
    for token in FIRST_TOKEN, SECOND_TOKEN:
        await runner.lease_rows(token)
        await runner.run_task(token)
    assert runner.offers == [FIRST_TOKEN, SECOND_TOKEN]


async def test_a_crash_between_claim_and_send_loses_nothing(idle_system, runner, monkeypatch):
    monkeypatch.setattr(idempotency, "CLAIM_TTL_SECONDS", 1)
    # No dispatcher has a later epoch than this, so only the TTL can end the claim.
    crashing_task = await runner.start_blocked_task(next(generate_task_tokens(1000)))
    crashing_task.cancel()
    await idle_system.start_tasks()
    await idle_system.wait_until_idle()
    assert (await idle_system.get_state_counts(), idle_system.simulator.count()) == ({"accepted": 1}, 1)


async def test_the_row_of_a_task_that_is_known_to_have_crashed_is_offered_again_immediately(runner):
    crashing_task = await runner.start_blocked_task(FIRST_TOKEN)
    crashing_task.cancel()
    await runner.backend.general_pool.execute(Queries("queue").release_crashed_rows, FIRST_TOKEN)
    runner.can_reply.set()
    await runner.lease_rows(SECOND_TOKEN)
    await runner.run_task(SECOND_TOKEN)
    assert runner.offers == [FIRST_TOKEN, SECOND_TOKEN]
