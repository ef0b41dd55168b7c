"""Derives a digest's params from its events. Each function joins the caller's transaction, which locks the slices."""

from ray_notify.catalog.template import MAX_DIGEST_ITEMS
from ray_notify.model.encryption import DecryptionError, StoredParams
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection
from ray_notify.store.queries import Queries

sql = Queries("digests")


async def close_digests(backend: Backend, db: Connection, ids: list[int]) -> list[int]:
    """Stop the digests `ids` from taking more events. Returns those whose events are all cancelled."""
    return await update_params(backend, db, await db.fetchval(sql.close_digests, ids))


async def update_params(backend: Backend, db: Connection, ids: list[int]) -> list[int]:
    """Compute the digests' params from their uncancelled events. Returns the digests that have no such event."""
    if not ids:
        return []
    summaries = await db.fetch(sql.summarize_events, ids, MAX_DIGEST_ITEMS)
    params = {
        id: _combine_events(backend, count, first, latest) for id, count, first, latest in summaries if count
    }
    await db.execute(sql.update_params_if_unsent, list(params), list(params.values()))
    return [id for id in ids if id not in params]


async def finish_digests(backend: Backend, db: Connection, ids: list[int]) -> None:
    """For digests that have ended, perhaps without being routed."""
    await close_digests(backend, db, ids)
    await db.execute(sql.erase_secret_params, ids)


def _combine_events(
    backend: Backend, count: int, first_events: list[StoredParams], latest_event: StoredParams
) -> StoredParams:
    try:
        items = list(map(backend.cipher.decrypt_params, first_events))
        params = backend.cipher.decrypt_params(latest_event) | {"digest_count": count, "digest_items": items}
    except DecryptionError as error:  # the gate then fails on it too, and records the cause
        return error.ciphertext
    is_secret = any(isinstance(event, str) for event in (*first_events, latest_event))
    return backend.cipher.encrypt_params(params) if is_secret else params
