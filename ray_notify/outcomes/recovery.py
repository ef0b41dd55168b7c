"""Finds what remains to be sent of a row that an earlier owner left partly done, so that gateways need not."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from random import Random
from typing import cast

from ray_notify.model.messages import SendResult, SendResultKind
from ray_notify.model.states import State
from ray_notify.outcomes import ledger
from ray_notify.outcomes.transaction import SliceTransaction
from ray_notify.policy.transitions import Transition, can_resend, get_transition_for_result
from ray_notify.queue.idempotency import SentKeys, find_sent_indices, load_sent_keys
from ray_notify.queue.rows import Row, SendRow
from ray_notify.store.backend import UNAVAILABLE_ERRORS, Backend

MAX_SOLO_CRASHES = 3
_INTERRUPTED = SendResult(SendResultKind.UNKNOWN, "interrupted")


def needs_recovery(row: SendRow, sent_keys: SentKeys) -> bool:
    return bool(
        row.done
        or row.sending
        or row.awaiting_callback
        or _may_be_poison(row)
        or find_sent_indices(row, sent_keys)
    )


async def recover_row[R: Row](
    transaction: SliceTransaction, row: R, sent_keys: SentKeys, rng: Random
) -> R | None:
    """Record the items that an earlier owner sent or a callback reported. Returns the rest as a new row, if any."""
    indices = row.list_unfinished_indices()
    if isinstance(row, SendRow):
        indices = _record_accepted_items(transaction, row, indices, sent_keys)
        indices = _record_interrupted_items(transaction, row, indices, rng)
        if row.awaiting_callback and indices:
            indices = await _select_items_to_resend(transaction, row, indices)
    remainder = cast(R, row.select_subset(indices))
    if isinstance(remainder, SendRow):
        remainder.awaiting_callback = False
    return remainder if indices else None


async def load_crashed_sent_keys(backend: Backend, rows: Iterable[Row]) -> SentKeys:
    """For rows that are about to be terminated. Without Redis, a push that a crashed gateway sent ends as `unknown`."""
    with suppress(*UNAVAILABLE_ERRORS):
        return await load_sent_keys(backend, (row for row in rows if row.crash_count))
    return {}


def isolate_poison_row(transaction: SliceTransaction, row: Row, remainder: Row) -> bool:
    """Returns whether `row` may be crashing its owners, in which case `remainder` must not be offered.

    Such a row is queued again in two halves, until one item remains. That item becomes a dead letter.
    """
    if not _may_be_poison(row):
        return False
    size = len(remainder.positions)
    if len(row.positions) == 1:
        transaction.terminate_row(remainder, State.DEAD, "poison")
    else:
        halves = range(size // 2), range(size // 2, size)
        transaction.new_rows += [remainder.select_subset(half) for half in halves if half]
    return True


def _may_be_poison(row: Row) -> bool:
    return row.solo_crash_count >= (MAX_SOLO_CRASHES if len(row.positions) == 1 else 1)


def _record_accepted_items(
    transaction: SliceTransaction, row: SendRow, indices: Sequence[int], sent_keys: SentKeys
) -> Sequence[int]:
    """Record the items that have a sent key, and return the other indices."""
    if not (sent_indices := find_sent_indices(row, sent_keys).intersection(indices)):
        return indices
    accepted = Transition(State.ACCEPTED, "", attempted=True)
    transaction.apply_transition(row.select_subset(sorted(sent_indices)), accepted, units=1)
    return [index for index in indices if index not in sent_indices]


def _record_interrupted_items(
    transaction: SliceTransaction, row: SendRow, indices: Sequence[int], rng: Random
) -> Sequence[int]:
    """Record the items marked `sending` as `unknown`, and return the other indices."""
    if not (row.sending and (interrupted := [index for index in indices if row.sending >> index & 1])):
        return indices
    settings = transaction.backend.settings
    transition = get_transition_for_result(
        _INTERRUPTED,
        row,
        settings.get_category(row.category),
        settings.limits,
        transaction.now,
        rng,
        outage=False,
    )
    transaction.apply_transition(row.select_subset(interrupted), transition, units=1)
    return [index for index in indices if not row.sending >> index & 1]


async def _select_items_to_resend(
    transaction: SliceTransaction, row: SendRow, indices: Sequence[int]
) -> list[int]:
    """After an unknown result: finish the items that a callback has reported, or that must not be sent twice."""
    resend_indices = set()
    if can_resend(row, transaction.backend.settings.get_category(row.category)):
        events = await ledger.fetch_events(
            transaction.db, row.slice_id, [row.positions[index] for index in indices]
        )
        for index in indices:
            if not any(
                event.from_feedback and event.address == row.addresses[index] and event.step == row.step - 1
                for event in events[row.positions[index]]
            ):
                resend_indices.add(index)
    transaction.finish_deliveries(
        row.select_subset([index for index in indices if index not in resend_indices])
    )
    return sorted(resend_indices)
