"""Terminates queued rows that will not be sent: expired, cancelled, unroutable or shed."""

from collections.abc import Sequence
from random import Random

from ray_notify.model.channels import LANES, URGENT_LANE
from ray_notify.model.states import State
from ray_notify.outcomes.recovery import load_crashed_sent_keys, recover_row
from ray_notify.outcomes.transaction import begin_slice_transaction
from ray_notify.queue.rows import decode_row
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Record
from ray_notify.store.queries import Queries

sql = Queries("expiry")
queue_sql = Queries("queue")

# A transaction locks its slices, so it covers only about this many deliveries.
_TERMINATION_BATCH_SIZE = 8192


async def terminate_rows(
    backend: Backend, records: Sequence[Record], state: State, reason: str, rng: Random
) -> int:
    """Terminate one batch from the start of the `queue` records, except any leased since. Returns its size."""
    rows, size = [], 0
    for record in records:
        if size < _TERMINATION_BATCH_SIZE:
            rows.append(decode_row(record))
            size += record["size"]
    if not rows:
        return 0
    sent_keys = await load_crashed_sent_keys(backend, rows)
    async with begin_slice_transaction(backend, (row.slice_id for row in rows)) as transaction:
        deleted = await transaction.db.fetch(queue_sql.delete_rows_if_unowned, sorted(row.id for row in rows))
        for row in map(decode_row, deleted):
            if row.slice_id in transaction.slices and (
                remainder := await recover_row(transaction, row, sent_keys, rng)
            ):
                transaction.terminate_row(remainder, state, reason)
    return size


async def expire_rows(backend: Backend, rng: Random) -> int:
    """Record rows that have outlived their TTL in the queue, so that their next channel can start."""
    records = await backend.send_pool.fetch(sql.list_expired_rows)
    return await terminate_rows(backend, records, State.EXPIRED, "ttl", rng)


async def terminate_cancelled_rows(backend: Backend, rng: Random) -> int:
    records = await backend.send_pool.fetch(sql.list_cancelled_campaign_rows)
    return await terminate_rows(backend, records, State.CANCELLED, "cancelled", rng)


async def terminate_unroutable_rows(backend: Backend, gateways: list[str], rng: Random) -> int:
    """Terminate the due rows of `gateways`, which are no longer in the settings."""
    records = await backend.send_pool.fetch(sql.list_due_gateway_rows, gateways)
    return await terminate_rows(backend, records, State.UNREACHABLE, "gateway_removed", rng)


async def shed_excess_backlog(backend: Backend, rng: Random) -> None:
    """Store the backlog's size for intake, and shed what exceeds `limits.backlog`: marketing first, then social.

    The stored size is the one before shedding. Otherwise intake would keep accepting work that is then shed.
    """
    backlog_sizes = await backend.send_pool.fetchval(sql.measure_backlog)
    for lane in reversed(range(URGENT_LANE + 1, len(LANES))):
        excess = sum(backlog_sizes[: lane + 1]) - backend.settings.limits.backlog
        while excess > 0 and (records := await backend.send_pool.fetch(sql.list_rows_to_shed, lane, excess)):
            excess -= await terminate_rows(backend, records, State.SHED, "overload", rng)
