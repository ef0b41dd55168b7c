"""Reads a webhook's batches of ledger entries, consent events or inbound texts, and encodes them as JSON."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import orjson

from ray_notify.model.channels import CHANNELS, SMS
from ray_notify.model.formatting import format_time
from ray_notify.model.states import State
from ray_notify.store.postgres import Executor, Record
from ray_notify.store.queries import Queries

sql = Queries("webhooks")

MAX_WEBHOOK_BATCH_EVENTS = 1000  # a single ledger entry, of up to 1,024 events, may exceed it


class WebhookEvent(NamedTuple):
    id: str
    entry_id: int
    created_at: float
    json: bytes


class WebhookBatch(NamedTuple):
    """References to events, also stored as a dead letter's payload. It names no user, so an erasure can keep it."""

    feed: str
    entries: list[int]
    slices: list[int | None]
    event_ids: list[str] | None = None  # None: every event of `entries`

    def select_events(self, events: Sequence[WebhookEvent]) -> Self:
        slices = dict(zip(self.entries, self.slices, strict=True))
        entries = list(dict.fromkeys(event.entry_id for event in events))
        return self._replace(
            entries=entries,
            slices=[slices[entry] for entry in entries],
            event_ids=[event.id for event in events],
        )


class PendingEvents(NamedTuple):
    batch: WebhookBatch
    entry_ids: list[int]  # the entries of `batch`, and the entries between them that have no event
    newest_created_at: float


async def fetch_oldest_pending_events(db: Executor, reader: str, feed: str) -> PendingEvents | None:
    candidates = await db.fetch(sql.list_oldest_unread_entries, reader, feed, MAX_WEBHOOK_BATCH_EVENTS)
    rows, event_count = [], 0
    for row in candidates:
        if event_count and event_count + row["size"] > MAX_WEBHOOK_BATCH_EVENTS:
            break
        rows.append(row)
        event_count += row["size"]
    if not rows:
        return None
    with_events = [row for row in rows if row["size"]]
    return PendingEvents(
        WebhookBatch(feed, [row["entry"] for row in with_events], [row["slice"] for row in with_events]),
        [row["entry"] for row in rows],
        newest_created_at=max(row["at"] for row in rows),
    )


async def fetch_events(db: Executor, batch: WebhookBatch) -> list[WebhookEvent]:
    """Omits the events that retention or an erasure has removed."""
    match batch.feed:
        case "ledger":
            rows = await db.fetch(sql.list_ledger_events, batch.entries, batch.slices)
            format_event = _format_outcome
        case "consent":
            rows = await db.fetch(sql.list_consent_events, batch.entries)
            format_event = _format_consent
        case _:
            rows = await db.fetch(sql.list_inbound_events, batch.entries)
            format_event = _format_inbound
    selected_ids = None if batch.event_ids is None else set(batch.event_ids)
    return [
        WebhookEvent(fields["id"], row["entry"], row["at"], orjson.dumps(fields))
        for row, fields in zip(rows, map(format_event, rows), strict=True)
        if selected_ids is None or fields["id"] in selected_ids
    ]


def encode_body(event_type: str, simulated: bool, events: Sequence[WebhookEvent]) -> bytes:
    return orjson.dumps(
        {
            "type": f"{event_type}.batch",
            "timestamp": format_time(events[-1].created_at),
            "simulated": simulated,
            "data": [orjson.Fragment(event.json) for event in events],
        }
    )


def count_events_within_limit(
    event_type: str, simulated: bool, events: Sequence[WebhookEvent], max_bytes: int
) -> int:
    """Count the leading `events` whose body is smaller than `max_bytes`. The result is at least 1."""
    size = len(encode_body(event_type, simulated, events[:1]))
    for event_count, event in enumerate(events[1:], 1):
        size += len(b",") + len(event.json)
        if size >= max_bytes:
            return event_count
    return len(events)


def _format_outcome(row: Record) -> dict[str, Any]:
    return {
        "id": f"o{row['entry']}-{row['number']}",
        "type": "outcome",
        "at": format_time(row["at"]),
        "notification": str(row["notification"]),
        "state": State(row["state"]).label,
        "reason": row["reason"] or None,
        "channel": None if row["channel"] is None else CHANNELS[row["channel"]],
        "gateway": row["gateway"] or None,
    } | {
        name: row[name]
        for name in ("user", "template", "category", "campaign", "step", "attempts", "evidence")
    }


def _format_consent(row: Record) -> dict[str, Any]:
    return {
        "id": f"c{row['entry']}",
        "type": "consent",
        "at": format_time(row["at"]),
        "notification": row["notification"] and str(row["notification"]),
        "channel": CHANNELS[row["channel"]],
    } | {name: row[name] for name in ("user", "address", "category", "enabled", "source")}


def _format_inbound(row: Record) -> dict[str, Any]:
    return {
        "id": f"i{row['entry']}",
        "type": "inbound",
        "at": format_time(row["at"]),
        "channel": SMS.name,
    } | {
        name: row[name]
        for name in ("gateway", "provider_id", "users", "from", "to", "text", "media_urls", "intent")
    }
