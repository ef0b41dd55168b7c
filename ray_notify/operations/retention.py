"""Deletes rows and ledger partitions that are past their retention, in small batches that block no send."""

from ray_notify.model.settings import Retention
from ray_notify.store.backend import Backend
from ray_notify.store.queries import Queries

sql = Queries("retention")
installation_sql = Queries("installation")

# Longer than a daily limit counts usage, and than a provider repeats a callback.
_MIN_RETENTION_SECONDS = 2 * 86400


def _list_purges(retention: Retention) -> list[tuple[str, float]]:
    """Return each purge query with the age, in seconds, beyond which it deletes."""
    return [
        (sql.purge_requests, 0),
        (sql.purge_dead_letters, retention.dead_letters),
        (sql.purge_slices, retention.history),
        # A cancellation must outlast an outbox row that is retried for an unknown user and then is a dead letter.
        (sql.purge_cancellations, retention.history + retention.dead_letters),
        (sql.purge_gateway_usage, max(retention.history, _MIN_RETENTION_SECONDS)),
        (sql.purge_processed_callbacks, max(retention.history, _MIN_RETENTION_SECONDS)),
        (sql.purge_former_addresses, retention.history),
        (sql.purge_anonymous_users, retention.history),
        (sql.purge_consent_events, retention.history),
        (sql.purge_inbound_messages, retention.history),
    ]


async def add_partitions(backend: Backend) -> None:
    await backend.general_pool.execute(installation_sql.create_ledger_partitions)


async def remove_old_rows(backend: Backend) -> None:
    for query, max_age in _list_purges(backend.settings.retention):
        cursor = None
        while (cursor := await backend.send_pool.fetchval(query, max_age, cursor)) is not None:
            pass


async def drop_old_partitions(backend: Backend) -> None:
    db = backend.general_pool
    partitions = await db.fetch(sql.list_expired_partitions, backend.settings.retention.history)
    # Postgres detaches no partition while the detach of another is pending, so that one is first.
    for name, start, is_detach_pending in sorted(partitions, key=lambda row: not row["is_detach_pending"]):
        if is_detach_pending is False and await db.fetchval(sql.is_partition_needed.format(name=name), start):
            continue
        if is_detach_pending is not None:  # None: already detached
            mode = "FINALIZE" if is_detach_pending else "CONCURRENTLY"
            await db.execute(sql.detach_partition.format(name=name, mode=mode))
        await db.execute(sql.drop_partition.format(name=name))
