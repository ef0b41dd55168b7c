"""Cancels notifications that have not been sent yet."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched
from random import Random

from ray_notify.model.ids import split_notification_id
from ray_notify.model.notifications import Cancelled
from ray_notify.model.states import State
from ray_notify.outcomes import digests
from ray_notify.outcomes.recovery import load_crashed_sent_keys, recover_row
from ray_notify.outcomes.transaction import SliceTransaction, begin_slice_transaction
from ray_notify.policy.fallback import FALLBACK_CANCELLED
from ray_notify.queue.rows import SendRow, build_bitmap, decode_row, encode_progress
from ray_notify.store.backend import Backend
from ray_notify.store.queries import Queries

sql = Queries("intake")
queue_sql = Queries("queue")

_BATCH_SIZE = 500
_CONFIRMATION_TIMEOUT_SECONDS = 1.5  # a mailbox holds about a second of work
_POLL_INTERVAL_SECONDS = 0.03


async def cancel_by_ids(backend: Backend, ids: Sequence[int]) -> Cancelled:
    await request_cancellation(backend, ids)
    return await confirm_cancellation(backend, ids)


async def cancel_by_key(backend: Backend, key: str) -> Cancelled:
    """Cancel every notification and digest event with this key that was requested before, even in an outbox."""
    ids, reduced_digest_ids = await cancel_by_key_hashes(
        backend, await store_cancellations(backend, [(key, None)])
    )
    result = await confirm_cancellation(backend, ids)
    for id, state, is_open in await backend.send_pool.fetch(sql.get_progress, reduced_digest_ids):
        if is_open:
            result.in_flight.append(str(id))
        elif state <= State.RETRYING:
            result.digests.append(str(id))
    return result


async def request_cancellation(backend: Backend, ids: Iterable[int], reason: str = "cancelled") -> None:
    """Unowned queue rows end now. A message that a gateway owns ends at its gate, unless it has been written."""
    for chunk in batched(sorted(ids), _BATCH_SIZE, strict=False):
        async with begin_slice_transaction(backend, _list_slice_ids(chunk)) as transaction:
            await _cancel_in_transaction(transaction, chunk, reason)


async def confirm_cancellation(backend: Backend, ids: Sequence[int]) -> Cancelled:
    """Wait briefly for the gateways, and report which of `ids` will not be sent and which still may be."""
    deadline = time.monotonic() + _CONFIRMATION_TIMEOUT_SECONDS
    cancelled, pending = [], list(ids)
    while True:
        rows = await backend.send_pool.fetch(sql.get_progress, pending)
        cancelled += [row["id"] for row in rows if row["state"] == State.CANCELLED]
        pending = [row["id"] for row in rows if row["is_open"]]
        if not pending or time.monotonic() > deadline:
            return Cancelled(
                cancelled=list(map(str, sorted(set(cancelled)))), in_flight=list(map(str, pending))
            )
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def store_cancellations(backend: Backend, keys: Sequence[tuple[str, float | None]]) -> list[bytes]:
    """Store each (key, time), so that the router cancels what was requested with that key before that time or now."""
    hashes = [backend.signer.compute_hmac("cancel", key.encode()) for key, _ in keys]
    if hashes:
        await backend.send_pool.execute(
            sql.upsert_cancellations, hashes, [cancelled_at for _, cancelled_at in keys]
        )
    return hashes


async def cancel_by_key_hashes(backend: Backend, key_hashes: Sequence[bytes]) -> tuple[list[int], list[int]]:
    """Returns the notifications that are to be cancelled, and the digests that have lost only some events."""
    if not key_hashes:
        return [], []
    ids = await backend.send_pool.fetchval(sql.list_notifications_by_cancel_keys, key_hashes)
    await request_cancellation(backend, ids)
    reduced_digest_ids: list[int] = []
    digest_ids = await backend.send_pool.fetchval(digests.sql.list_digests_by_cancel_keys, key_hashes)
    for chunk in batched(sorted(digest_ids), _BATCH_SIZE, strict=False):
        async with begin_slice_transaction(backend, _list_slice_ids(chunk)) as transaction:
            # Locked, so that no event can join a digest that is being cancelled.
            await transaction.db.execute(digests.sql.lock_open_digests, chunk)
            empty_ids = await digests.update_params(backend, transaction.db, list(chunk))
            await _cancel_in_transaction(transaction, empty_ids, "cancelled")
        ids += empty_ids
        reduced_digest_ids += set(chunk).difference(empty_ids)
    return ids, reduced_digest_ids


def _list_slice_ids(ids: Iterable[int]) -> list[int]:
    return [slice_id for slice_id, _ in map(split_notification_id, ids)]


async def _cancel_in_transaction(transaction: SliceTransaction, ids: Iterable[int], reason: str) -> None:
    positions_by_slice = defaultdict(set)
    for slice_id, position in map(split_notification_id, ids):
        if slice_id in transaction.slices and position < len(transaction.slices[slice_id].states):
            positions_by_slice[slice_id].add(position)
    for slice_id, positions in positions_by_slice.items():
        transaction.cancel_recipients(transaction.slices[slice_id], positions, reason)
    progress = []
    for row in map(
        decode_row, await transaction.db.fetch(queue_sql.lock_unowned_rows, list(positions_by_slice))
    ):
        channel_indices = transaction.slices[row.slice_id].channel_indices
        cancelled_bitmap = ~row.done & build_bitmap(
            index
            for index, position in enumerate(row.positions)
            if position in positions_by_slice[row.slice_id]
            and channel_indices[position] == FALLBACK_CANCELLED
        )
        if cancelled_bitmap:
            if isinstance(row, SendRow):
                await _cancel_deliveries(transaction, row, cancelled_bitmap, reason)
            progress.append(encode_progress(row, row.done | cancelled_bitmap))
    if progress:
        await transaction.db.execute(queue_sql.advance_rows_if_owned, *zip(*progress, strict=True))


async def _cancel_deliveries(transaction: SliceTransaction, row: SendRow, bitmap: int, reason: str) -> None:
    """Terminate the items of `row` that are set in `bitmap`, unless an earlier owner has sent them."""
    row = replace(row, done=((1 << len(row.positions)) - 1) ^ bitmap)
    sent_keys = await load_crashed_sent_keys(transaction.backend, [row])
    if remainder := await recover_row(transaction, row, sent_keys, Random()):
        transaction.terminate_row(remainder, State.CANCELLED, reason)
