"""The supervisor over real gateways and leases, without Ray."""

import asyncio
import time

import pytest

from ray_notify.cluster.supervision import LeaseKey, supervise_actors
from tests.system import wait_until

LEASE_SECONDS = 0.3
pytestmark = pytest.mark.settings(limits={"lease": LEASE_SECONDS})


class FakeActor:
    def __init__(self):
        self.ping_count, self.restart_count, self.is_unreachable = 0, 0, False
        self.responsive = asyncio.Event()
        self.responsive.set()

    async def call_method(self, method):
        self.ping_count += 1
        await self.responsive.wait()
        if self.is_unreachable:
            raise ConnectionError

    async def restart_actor(self):
        self.restart_count += 1


async def wait_for_checks(healthy_actor, check_count):
    expected_count = healthy_actor.ping_count + check_count
    await wait_until(lambda: healthy_actor.ping_count >= expected_count, 60)


@pytest.fixture
async def supervised_actors(system):
    gateway, dispatcher, healthy = FakeActor(), FakeActor(), FakeActor()
    query = "SELECT count(*) = 4 FROM leases WHERE expires_at > now()"
    await wait_until(lambda: system.backend.general_pool.fetchval(query))
    actors = {
        "gateway": (gateway, LeaseKey("ios", 0)),
        "dispatcher": (dispatcher, None),
        "healthy": (healthy, None),
    }
    system.spawn_task("supervisor", supervise_actors(system.backend, actors))
    await wait_for_checks(healthy, 3)
    return gateway, dispatcher, healthy


async def test_unresponsive_actors_are_restarted_once_and_their_successors_get_time_to_start(
    system, supervised_actors
):
    gateway, dispatcher, healthy = supervised_actors
    await system.kill_task(("ios", 0))
    dispatcher.responsive.clear()
    await wait_until(lambda: gateway.restart_count and dispatcher.restart_count)
    await wait_for_checks(healthy, 20)
    assert [actor.restart_count for actor in supervised_actors] == [1, 1, 0]


async def test_an_actor_that_ray_is_restarting_is_not_restarted_again(system, supervised_actors):
    gateway, _, healthy = supervised_actors
    gateway.is_unreachable = True
    await system.kill_task(("ios", 0))
    await wait_for_checks(healthy, 2)
    gateway.responsive.clear()
    await wait_for_checks(healthy, 25)
    assert gateway.restart_count == 0


async def test_no_gateway_is_restarted_while_postgres_renews_no_lease(system, supervised_actors):
    gateway, _, healthy = supervised_actors
    async with system.backend.general_pool.acquire() as db, db.transaction():
        await db.execute("LOCK leases IN EXCLUSIVE MODE")
        await wait_for_checks(healthy, 25)
        assert await db.fetchval("SELECT bool_and(expires_at < clock_timestamp()) FROM leases")
    await wait_for_checks(healthy, 3)
    assert gateway.restart_count == 0


async def test_no_actor_is_restarted_while_the_machine_is_too_busy(supervised_actors):
    _, dispatcher, _ = supervised_actors
    dispatcher.responsive.clear()
    for _ in range(100):
        time.sleep(LEASE_SECONDS / 8)  # each check takes several event loop iterations
        await asyncio.sleep(0)
    assert dispatcher.restart_count == 0
    await wait_until(lambda: dispatcher.restart_count)
