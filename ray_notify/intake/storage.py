"""Reads what a batch is validated against, and writes its new requests as slices, notifications and digests."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import asyncpg
import orjson

from ray_notify.intake.deduplication import Deduplicator, StoredKey
from ray_notify.intake.validation import NewRequest, is_secret
from ray_notify.model.channels import LANES
from ray_notify.model.encryption import StoredParams
from ray_notify.outcomes.slices import NewSlice
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection, fetch_one
from ray_notify.store.queries import Queries
from ray_notify.users.subjects import hash_user_id

sql = Queries("intake")


class IntakeSnapshot(NamedTuple):
    now: float
    templates_version: int
    backlog: list[int]  # by lane
    encryption_key_id: str | None
    user_keys: dict[str | None, int]  # by user id, for the users that exist
    stored_keys: list[StoredKey]


class _NotificationColumns(NamedTuple):
    """New rows of `notifications`, by column."""

    ids: list[int]
    user_keys: list[int | None]
    request_times: list[float | None]
    address_ids: list[int | None]
    locales: list[str | None]
    cancel_keys: list[bytes | None]
    params: list[StoredParams]
    unknown_user_hashes: list[bytes | None]


async def fetch_snapshot(
    db: Connection, user_ids: Collection[str | None], request_keys: list[bytes]
) -> IntakeSnapshot:
    record = await fetch_one(db, sql.read_intake_snapshot, user_ids, request_keys)
    now, templates_version, backlog, encryption_key_id, users, stored_keys = record
    return IntakeSnapshot(now, templates_version, backlog, encryption_key_id, dict(users), stored_keys)


class NotificationWriter:
    """Writes one batch in the caller's transaction. A UniqueViolationError means that it must be retried."""

    def __init__(
        self, backend: Backend, db: Connection, snapshot: IntakeSnapshot, deduplicator: Deduplicator
    ) -> None:
        self._backend, self._settings, self._signer = backend, backend.settings, backend.signer
        self._db, self._snapshot, self._deduplicator = db, snapshot, deduplicator

    async def store_requests(self, items: list[NewRequest]) -> None:
        """Store `items` and the deduplicator's new keys, and set the `id` of each item."""
        await self._resolve_anonymous_users(items)
        digests = await self._join_digests([item for item in items if item.plan.template.digest_window])
        # The first event of a new digest becomes its notification, and the others share that id.
        new_digests = {key: events[0] for key, events in digests.items() if not events[0].id}
        notifications = [item for item in items if not item.plan.template.digest_window]
        notifications += new_digests.values()
        slices = await self._build_slices(notifications)
        for events in digests.values():
            for event in events:
                event.id = events[0].id
        await self._db.execute(
            sql.insert_notifications,
            slices,
            *self._build_notification_columns(notifications),
            *self._deduplicator.build_key_columns(),
        )
        if test_ids := [item.id for item in notifications if item.is_test]:
            await self._db.execute(sql.mark_test_slices, test_ids)
        if digests:
            all_events = [event for events in digests.values() for event in events]
            await self._store_digest_events(new_digests, all_events)

    async def _resolve_anonymous_users(self, items: list[NewRequest]) -> None:
        """Give each direct address an anonymous user, so that limits and consent apply to it as usual."""
        direct_sends = [
            (item, self._signer.hash_address(address.value), address)
            for item in items
            if (address := item.plan.direct_address)
        ]
        if not direct_sends:
            return
        rows_by_alias = {
            alias: (alias, address.channel.number, address.value, address.country)
            for _, alias, address in direct_sends
        }
        columns = zip(*sorted(rows_by_alias.values()), strict=True)
        await self._db.execute(sql.insert_anonymous_users_if_absent, *columns)
        records = await self._db.fetch(sql.mark_anonymous_users_seen, sorted(rows_by_alias))
        records_by_alias = {record[0]: record for record in records}
        for item, alias, _ in direct_sends:
            if alias not in records_by_alias:
                raise asyncpg.UniqueViolationError("the anonymous user was erased concurrently")
            _, user_key, item.address_id = records_by_alias[alias]
            item.user_key = item.user_key or user_key

    async def _join_digests(self, items: list[NewRequest]) -> dict[bytes, list[NewRequest]]:
        """Group events by digest, in key order. The first event of a digest that is already open gets its id."""
        if not items:
            return {}
        events_by_key = defaultdict(list)
        for item in items:
            events_by_key[self._hash_digest_identity(item)].append(item)
        for key, notification_id in await self._db.fetch(sql.lock_digests, sorted(events_by_key)):
            events_by_key[key][0].id = notification_id
        return dict(sorted(events_by_key.items()))

    def _hash_digest_identity(self, item: NewRequest) -> bytes:
        plan, request = item.plan, item.request
        # Events that expired in an outbox get a separate digest, or newer events would expire with them.
        is_expired = plan.due_at + self._settings.get_category(plan.category).ttl <= self._snapshot.now
        identity = [item.user_key, item.address_id, plan.template.name, request.digest_key, is_expired]
        if (user_id := request.user) and user_id not in self._snapshot.user_keys:
            identity.append(user_id)  # so that an erasure of that id finds all of its events
        return self._signer.compute_hmac("digest", orjson.dumps(identity))

    async def _store_digest_events(
        self, new_digests: dict[bytes, NewRequest], events: list[NewRequest]
    ) -> None:
        await self._db.execute(
            sql.insert_digest_events,
            list(new_digests),
            [item.id for item in new_digests.values()],
            [event.id for event in events],
            [event.requested_at for event in events],
            list(map(self._hash_cancel_key, events)),
            list(map(self._encode_params, events)),
        )

    async def _build_slices(self, items: list[NewRequest]) -> list[NewSlice]:
        """Build one slice for the items that are sent alike and due in the same second, and set their ids."""
        groups, now = defaultdict(list), self._snapshot.now
        for item in items:
            template, category, channels, _, due_at, _ = item.plan
            groups[template, category, channels, int(due_at), due_at > now, item.is_test].append(item)
        slice_ids = await self._db.fetchval(sql.allocate_id_blocks, len(groups))
        slices = []
        for slice_id, group in zip(slice_ids, groups.values(), strict=True):
            for position, item in enumerate(group):
                item.id = slice_id + position
            slices.append(self._build_slice(slice_id, group))
        return slices

    def _build_slice(self, slice_id: int, items: list[NewRequest]) -> NewSlice:
        plan, due_at = items[0].plan, max(item.plan.due_at for item in items)
        category = self._settings.get_category(plan.category)
        return NewSlice(
            id=slice_id,
            due_at=due_at,
            expires_at=due_at + category.ttl,
            campaign=0,
            lane=LANES.index(category.lane),
            has_recipient_params=True,
            secret=is_secret(self._settings, plan.template, plan.category),
            digest=bool(plan.template.digest_window),
            holdout=False,
            template=plan.template.name,
            category=plan.category,
            channels=list(plan.fallback_channels),
            user_keys=[item.user_key or 0 for item in items],
        )

    def _build_notification_columns(self, items: list[NewRequest]) -> _NotificationColumns:
        user_ids, user_keys = [item.request.user for item in items], self._snapshot.user_keys
        return _NotificationColumns(
            [item.id for item in items],
            [item.user_key for item in items],
            [item.requested_at for item in items],
            [item.address_id for item in items],
            [address.locale if (address := item.plan.direct_address) else None for item in items],
            # The cancel key of a digest's event cancels only that event, so it is stored with the event.
            [None if item.plan.template.digest_window else self._hash_cancel_key(item) for item in items],
            list(map(self._encode_params, items)),
            [hash_user_id(self._signer, id) if id and id not in user_keys else None for id in user_ids],
        )

    def _hash_cancel_key(self, item: NewRequest) -> bytes | None:
        key = item.request.cancel_key
        return self._signer.compute_hmac("cancel", key.encode()) if key else None

    def _encode_params(self, item: NewRequest) -> StoredParams:
        if not is_secret(self._settings, item.plan.template, item.plan.category):
            return item.plan.params
        self._backend.cipher.require_key_id(self._snapshot.encryption_key_id)
        return self._backend.cipher.encrypt_params(item.plan.params)
