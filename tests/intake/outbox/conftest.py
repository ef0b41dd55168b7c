import json

import asyncpg
import pytest

from ray_notify import outbox
from ray_notify.intake.relay import build_relay_tasks
from tests.system import wait_until


class ApplicationDatabase:
    """A database with an outbox."""

    def __init__(self, url, db):
        self.url, self.db = url, db

    async def insert_rows(self, *rows, age=0):
        """Insert with plain SQL. Each row is JSON text or a value to encode; `age` is in seconds."""
        await self.db.execute(
            """INSERT INTO notify_outbox (notification, created_at)
               SELECT unnest($1::text[])::jsonb, clock_timestamp() - make_interval(secs => $2)""",
            [row if isinstance(row, str) else json.dumps(row) for row in rows],
            age,
        )

    async def count_outbox_rows(self):
        return await self.db.fetchval("SELECT count(*) FROM notify_outbox")

    async def wait_until_drained(self, remaining=0):
        async def is_drained():
            return await self.count_outbox_rows() == remaining

        await wait_until(is_drained, 30)


@pytest.fixture
async def app(database_factory):
    url = await database_factory()
    db = await asyncpg.connect(url)
    await db.execute(outbox.SCHEMA)
    yield ApplicationDatabase(url, db)
    await db.close()


@pytest.fixture
def overrides(app):
    return {"outboxes": {"shop": {"database_url": app.url}}}


@pytest.fixture
def start_relay(idle_system):
    def spawn_relay_tasks(name="relay", backend=idle_system.backend):
        for number, coroutine in enumerate(build_relay_tasks(backend, idle_system.dispatcher.wake_up)):
            idle_system.spawn_task(f"{name} {number}", coroutine)

    return spawn_relay_tasks
