"""The cost of a send does not depend on the number of scheduled rows."""

from ray_notify.operations.status import get_system_status
from tests.system import wait_until

SCHEDULED_COUNT = 100_000
TUPLES_READ_QUERY = """SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class
          WHERE relname ~ '^(queue|slices)' AND relnamespace = 'public'::regnamespace"""
ACTIVE_CONNECTIONS_QUERY = """SELECT count(*) FROM pg_stat_activity
          WHERE datname = current_database() AND backend_type = 'client backend' AND state <> 'idle'"""


async def test_a_send_does_not_scan_a_large_scheduled_queue(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    user = await system.create_user("ios")
    await db.execute(
        """SELECT add_slices(ARRAY(
               SELECT ROW(n::bigint << 10, now() + n * interval '1 minute', now() + (n + 5) * interval '1 minute',
                          0, n % 3, false, false, false, false, 'ride', 'ride', '{push}', '{1}')::new_slice
               FROM generate_series(10, $1 + 9) n))""",
        SCHEDULED_COUNT,
    )
    await system.start_tasks()
    for n in range(3):
        await system.wait_for_state(
            await system.send_notification(user, "ride", params={"text": str(n)}), "accepted"
        )
        lanes = (await get_system_status(system.backend))["lanes"]
        assert sum(lane["later"] for lane in lanes) == SCHEDULED_COUNT
    for name in list(system.tasks):
        await system.kill_task(name)
    await system.backend.send_pool.close()  # a connection flushes its statistics when it closes
    await db.expire_connections()

    async def has_one_active_connection():
        return await db.fetchval(ACTIVE_CONNECTIONS_QUERY) == 1

    await wait_until(has_one_active_connection)
    tuples_read = await wait_until(lambda: db.fetchval(TUPLES_READ_QUERY))
    assert tuples_read < SCHEDULED_COUNT + SCHEDULED_COUNT / 20  # `get_system_status` scans the rows once
