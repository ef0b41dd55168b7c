"""Delivers outcomes, consent changes and inbound texts to the webhooks in the settings, with retries."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterable, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

from ray_notify.feedback.webhook_batches import (
    PendingEvents,
    WebhookBatch,
    fetch_events,
    fetch_oldest_pending_events,
    sql,
)
from ray_notify.feedback.webhook_client import TOO_LARGE_CAUSE, WebhookClient
from ray_notify.store.backend import Backend, run_periodically
from ray_notify_client.backoff import compute_backoff

log = logging.getLogger(__name__)

_FEED_BY_EVENT_TYPE = {"outcome": "ledger", "consent": "consent", "inbound": "inbound"}
_EVENT_TYPE_BY_FEED = {feed: event_type for event_type, feed in _FEED_BY_EVENT_TYPE.items()}
_POLL_SECONDS = 0.5
_REPLAY_POLL_SECONDS = 1
_MIN_ATTEMPTS = 3
_MAX_BACKOFF_SECONDS = 300


class _DeadLetter(NamedTuple):
    cause: str
    event_count: int
    batch: WebhookBatch


def _get_reader_name(webhook_name: str) -> str:
    return f"webhook:{webhook_name}"


async def register_webhooks(backend: Backend) -> None:
    """A new webhook receives only later events. A webhook that was removed from the settings loses its backlog."""
    pairs = [
        (_get_reader_name(name), _FEED_BY_EVENT_TYPE[event_type])
        for name, webhook in backend.settings.webhooks.items()
        for event_type in webhook.events
    ]
    await backend.general_pool.execute(
        sql.sync_readers, [name for name, _ in pairs], [feed for _, feed in pairs]
    )


def build_webhook_tasks(backend: Backend, rng: Random | None = None) -> list[Coroutine[Any, Any, None]]:
    return [WebhookSender(backend, name, rng or Random()).run_loops() for name in backend.settings.webhooks]


class WebhookSender:
    """Sends to one webhook, and holds no database connection while it waits for a response."""

    def __init__(self, backend: Backend, name: str, rng: Random) -> None:
        self._backend, self._name, self._rng = backend, name, rng
        self._settings = backend.settings.webhooks[name]
        self._client = WebhookClient(backend, name)
        self._failing_feeds: set[str] = set()  # the feeds whose last _MIN_ATTEMPTS posts failed

    async def run_loops(self) -> None:
        """Each feed has its own loop, so that an opt-out does not wait behind a campaign's outcomes."""
        description = f"the webhook {self._name}"
        async with self._client.http, asyncio.TaskGroup() as loops:
            for event_type in set(self._settings.events):
                send_batch = partial(self._send_oldest_batch, _FEED_BY_EVENT_TYPE[event_type])
                loops.create_task(run_periodically(description, send_batch, _POLL_SECONDS))
            loops.create_task(run_periodically(description, self._replay_dead_letter, _REPLAY_POLL_SECONDS))

    async def _send_oldest_batch(self, feed: str) -> bool:
        pending = await fetch_oldest_pending_events(
            self._backend.send_pool, _get_reader_name(self._name), feed
        )
        if pending is None:
            self._client.reset_max_bytes(_EVENT_TYPE_BY_FEED[feed])
            return False
        await self._deliver_batch(pending)
        return True

    async def _deliver_batch(self, pending: PendingEvents) -> None:
        """Retry until each event is delivered, or has failed in an attempt made after its own `retry_for`."""
        batch, feed, retry_for = pending.batch, pending.batch.feed, self._settings.retry_for
        unread_entries, failure_count = set(pending.entry_ids), 0
        while True:
            started_at = time.time()
            # Fetched for each attempt, so that a user who was erased since the last one is not included.
            events = await fetch_events(self._backend.send_pool, batch)
            oversized, unsent, failure = await self._client.post_events(_EVENT_TYPE_BY_FEED[feed], events)
            letters = [_DeadLetter(TOO_LARGE_CAUSE, len(oversized), batch.select_events(oversized))]
            if failure is None:
                if events:
                    self._failing_feeds.discard(feed)
                return await self._mark_read(feed, unread_entries, letters)
            if len(unsent) < len(events):
                failure_count = 0
                self._failing_feeds.discard(feed)
            failure_count += 1
            if failure_count == 1:
                log.warning("the webhook %s failed, and will be retried: %s", self._name, failure.cause)
            # During an outage an expired batch gets one attempt, so that the backlog drains.
            if failure_count >= _MIN_ATTEMPTS or feed in self._failing_feeds:
                self._failing_feeds.add(feed)
                expired = [event for event in unsent if event.created_at + retry_for <= started_at]
                unsent = [event for event in unsent if event.created_at + retry_for > started_at]
                letters.append(_DeadLetter(failure.cause, len(expired), batch.select_events(expired)))
            batch = batch.select_events(unsent)
            await self._mark_read(feed, unread_entries.difference(batch.entries), letters)
            if not unsent:
                return None
            unread_entries = set(batch.entries)
            remaining_seconds = max(pending.newest_created_at + retry_for - time.time(), _POLL_SECONDS)
            max_delay = compute_backoff(
                failure_count, initial_seconds=1, max_seconds=min(_MAX_BACKOFF_SECONDS, remaining_seconds)
            )
            await asyncio.sleep(
                min(failure.retry_after, _MAX_BACKOFF_SECONDS) + self._rng.uniform(0, max_delay)
            )

    async def _mark_read(
        self, feed: str, entries: Iterable[int], dead_letters: Sequence[_DeadLetter]
    ) -> None:
        async with self._backend.send_pool.acquire() as db, db.transaction():
            await db.execute(sql.mark_entries_read, _get_reader_name(self._name), feed, list(entries))
            for cause, event_count, batch in dead_letters:
                if event_count:
                    await db.execute(sql.insert_dead_letter, self._name, cause, event_count, batch._asdict())

    async def _replay_dead_letter(self) -> bool:
        """Post one dead letter that is due for replay, once. It keeps only the events that were not delivered."""
        db = self._backend.general_pool
        letter = await db.fetchrow(sql.find_dead_letter_to_replay, self._name)
        if letter is None:
            return False
        batch = WebhookBatch(**letter["payload"])
        events = await fetch_events(self._backend.send_pool, batch)
        oversized, unsent, failure = await self._client.post_events(_EVENT_TYPE_BY_FEED[batch.feed], events)
        if remaining := [*oversized, *unsent]:
            cause = failure.cause if failure else TOO_LARGE_CAUSE
            payload = batch.select_events(remaining)._asdict()
            await db.execute(sql.record_replay_failure, letter["id"], cause, len(remaining), payload)
        else:
            await db.execute(sql.delete_dead_letter, letter["id"])
        return not remaining
