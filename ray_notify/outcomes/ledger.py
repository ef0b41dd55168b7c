"""The ledger: an append-only log. One entry covers all deliveries of a slice that had the same event."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ray_notify.policy.outcome import LedgerEvent
from ray_notify.store.postgres import Executor, format_pg_array
from ray_notify.store.queries import Queries

sql = Queries("ledger")


class LedgerEntry(NamedTuple):
    """The SQL type `new_ledger_entry`."""

    slice_id: int
    positions: list[int]
    addresses: list[int]  # parallel to `positions`. 0: the event is about the notification, not one delivery
    state: int
    reason: str = ""
    gateway: str = ""
    channel: int | None = None
    step: int = 0
    attempts: int = 0
    units: int = 0
    from_feedback: bool = False


async def append_entries(db: Executor, entries: Sequence[LedgerEntry]) -> None:
    if entries:
        encoded_entries = [
            (slice_id, format_pg_array(positions), format_pg_array(addresses), *other_fields)
            for slice_id, positions, addresses, *other_fields in entries
        ]
        await db.execute(sql.append_entries, encoded_entries)


async def fetch_events(db: Executor, slice_id: int, positions: Iterable[int]) -> dict[int, list[LedgerEvent]]:
    """Return the events of each position, oldest first."""
    events = defaultdict(list)
    for record in await db.fetch(sql.list_events, slice_id, list(positions)):
        event = LedgerEvent(*record)
        events[event.notification - slice_id].append(event)
    return events
