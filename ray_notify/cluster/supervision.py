"""Restarts actors that are frozen or make no progress. Ray itself restarts only those whose process has died."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from ray_notify.store.backend import UNAVAILABLE_ERRORS, Backend
from ray_notify.store.queries import Queries

log = logging.getLogger(__name__)
sql = Queries("status")

_CHECKS_PER_LEASE = 5
_MAX_MISSED_CHECKS = 3 * _CHECKS_PER_LEASE
# A new process on an overloaded machine can take minutes to start.
_MAX_MISSED_STARTUP_CHECKS = 36 * _CHECKS_PER_LEASE


class LeaseKey(NamedTuple):
    gateway: str
    actor_index: int


class SupervisedActor(Protocol):
    async def call_method(self, method: str) -> Any: ...

    async def restart_actor(self) -> None: ...


class _HealthCheck:
    """Counts one actor's consecutive missed checks. A gateway must hold its lease, and any other must respond."""

    def __init__(self, name: str, actor: SupervisedActor, lease_key: LeaseKey | None) -> None:
        self.name, self.actor, self._lease_key = name, actor, lease_key
        self._ping_task: asyncio.Task[bool] | None = None
        self._remaining_checks = _MAX_MISSED_STARTUP_CHECKS
        self._max_missed_checks = _MAX_MISSED_STARTUP_CHECKS

    def is_unresponsive(self, live_leases: set[LeaseKey] | None, task_group: asyncio.TaskGroup) -> bool:
        """Run one check. `live_leases` is None if Postgres cannot renew leases."""
        responded = self._ping_task.result() if self._ping_task and self._ping_task.done() else None
        if self._ping_task is None or self._ping_task.done():
            self._ping_task = task_group.create_task(self._ping_actor())
        is_healthy = self._lease_key in (live_leases or ()) if self._lease_key else responded
        if responded is False:  # Ray knows that the actor has died, or a deploy is replacing it
            self._expect_startup()
        elif self._lease_key and live_leases is None:
            self._remaining_checks = self._max_missed_checks
        elif is_healthy:
            # A live lease alone may be the predecessor's, so it does not end the startup period.
            if responded:
                self._max_missed_checks = _MAX_MISSED_CHECKS
            self._remaining_checks = self._max_missed_checks
        else:
            self._remaining_checks -= 1
        if self._remaining_checks > 0:
            return False
        self._expect_startup()
        return True

    def _expect_startup(self) -> None:
        self._remaining_checks = self._max_missed_checks = _MAX_MISSED_STARTUP_CHECKS

    async def _ping_actor(self) -> bool:
        with suppress(OSError):
            await self.actor.call_method("ping")
            return True
        return False


async def supervise_actors(
    backend: Backend, actors: Mapping[str, tuple[SupervisedActor, LeaseKey | None]]
) -> None:
    """`actors` maps each name to the actor and the lease that it should hold, if any."""
    health_checks = [_HealthCheck(name, actor, lease_key) for name, (actor, lease_key) in actors.items()]
    interval = backend.settings.limits.lease / _CHECKS_PER_LEASE
    needs_leases = any(lease_key for _, lease_key in actors.values())
    async with asyncio.TaskGroup() as group:
        while True:
            started_at = time.monotonic()
            await asyncio.sleep(interval)
            if time.monotonic() - started_at > 1.5 * interval:
                continue  # the load that delayed this loop may also be delaying the actors
            live_leases = await _fetch_live_leases(backend, interval) if needs_leases else None
            for check in health_checks:
                if check.is_unresponsive(live_leases, group):
                    log.error("%s is unresponsive, and will be restarted", check.name)
                    await check.actor.restart_actor()


async def _fetch_live_leases(backend: Backend, timeout: float) -> set[LeaseKey] | None:
    with suppress(*UNAVAILABLE_ERRORS):
        async with asyncio.timeout(timeout):
            return {
                LeaseKey(*record) for record in await backend.send_pool.fetch(sql.list_leases_if_renewable)
            }
    return None
