"""Merges one batch of an import into the stored users, in the caller's transaction.

It locks the users and applies the merge rules in Python. New rows are inserted with COPY, and only rows that differ
are updated.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray_notify.imports.rejects import RejectedRow
from ray_notify.imports.row_parser import ImportedDevice, ImportRecord, RejectedOptOut
from ray_notify.model.channels import CHANNELS, CONTACT_CHANNELS, SMS, AddressKind, get_traits
from ray_notify.policy.consent import ALL_BULK, AddressFlag, apply_choice
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection
from ray_notify.store.queries import Queries
from ray_notify.users.address_choices import copy_opt_outs, set_address_choice
from ray_notify.users.country_columns import find_country_cells, parse_user_phone
from ray_notify.users.fields import MAX_DEVICES, PROFILE_FIELDS, Contact, check_attributes
from ray_notify.users.subjects import assign_notifications
from ray_notify.users.suppression import unsubscribe_addresses

sql = Queries("imports")


_USER_COLUMNS = ("key", *PROFILE_FIELDS, "attributes", "preferences", "id")
_CONTACT_COLUMNS = ("user_key", "channel", "value", "country", "fingerprint")
_DEVICE_COLUMNS = ("user_key", "value", "receipts", "seen_at", "registered_at", "gateway", "channel")
_EVENT_COLUMNS = ("user_key", "fingerprint", "channel", "category", "enabled", "source")
_CONSENT_SOURCE = "import"

type _ConsentEvent = tuple[int, bytes | None, int, str, bool]  # _EVENT_COLUMNS without the source

# The encoding of `_UserState.imported_names`, which is packed because it is written for every user. An item is a field
# name, _ATTRIBUTE_PREFIX and an attribute name, or _NATIONAL_PHONE_PREFIX and an unparsed phone number. Between
# batches the items are stored in `pg_temp.imported_fields`, joined by _SEPARATOR.
_ATTRIBUTE_PREFIX = "."
_NATIONAL_PHONE_PREFIX = "#"
_SEPARATOR = "\x1f"


@dataclass(slots=True, eq=False)
class _UserState:
    id: str
    fields: dict[str, Any]
    attributes: dict[str, Any]
    imported_names: list[str]  # what earlier rows of this file have set
    key: int = 0
    preferences: dict[str, bool] | None = None
    device_count: int = 0
    # `fields` and `build_row()` before this batch. None for a new user.
    stored_fields: dict[str, Any] | None = None
    stored_row: tuple[Any, ...] | None = None

    def build_row(self) -> tuple[Any, ...]:
        return (self.key, *map(self.fields.get, PROFILE_FIELDS), self.attributes, self.preferences)


@dataclass(slots=True)
class _TokenState:
    owner: _UserState | None  # None: a user outside this batch
    gateway: str
    receipts: bool
    seen_at: float | None
    # `receipts` and `seen_at` before this batch. None for a new token.
    stored: tuple[bool, float] | None = None


@dataclass
class MergeResult:
    created_keys: set[int] = field(default_factory=set)  # of new users
    changed_keys: set[int] = field(default_factory=set)  # of existing users
    rejects: list[RejectedRow] = field(default_factory=list)


async def merge_batch(backend: Backend, db: Connection, records: Sequence[ImportRecord]) -> MergeResult:
    await db.execute(sql.force_index_scans)
    return await _BatchMerger(backend, db).merge_records(records)


async def merge_opt_outs(
    backend: Backend, db: Connection, opt_outs: Mapping[int, RejectedOptOut], result: MergeResult
) -> None:
    """Store the opt-outs of rejected rows, which are keyed by line, and add the affected users to `result`."""
    records = [
        ImportRecord(line, opt_out.user_id, {}, {}, None, (), opt_out.channels, False)
        for line, opt_out in opt_outs.items()
        if opt_out.user_id
    ]
    user_result = await merge_batch(backend, db, records)
    result.created_keys |= user_result.created_keys
    result.changed_keys |= user_result.changed_keys - result.created_keys
    for channel in CHANNELS:
        addresses = {
            opt_out.addresses[channel] for opt_out in opt_outs.values() if channel in opt_out.addresses
        }
        if fingerprints := list(set(map(backend.signer.hash_address, addresses))):
            await unsubscribe_addresses(db, backend.settings, channel, fingerprints, _CONSENT_SOURCE)


class _BatchMerger:
    def __init__(self, backend: Backend, db: Connection) -> None:
        self._backend = backend
        self._db = db
        self._users: dict[str, _UserState] = {}
        self._tokens: dict[str, _TokenState] = {}
        self._result = MergeResult()

    async def merge_records(self, records: Sequence[ImportRecord]) -> MergeResult:
        await self._load_stored_state(records)
        accepted_records = []
        for record in records:
            try:
                self._apply_record(record)
                accepted_records.append(record)
            except ValueError as error:
                self._result.rejects.append((record.line, record.id, str(error)))
        new_users = [user for user in self._users.values() if not user.stored_row]
        new_keys = await self._db.fetchval(sql.allocate_user_keys, len(new_users))
        for user, key in zip(new_users, new_keys, strict=True):
            user.key = key
        await self._copy_opt_outs()
        await self._write_consent(accepted_records)
        await self._write_users(new_users)
        await self._write_contacts()
        await self._write_devices()
        await self._write_topics(accepted_records)
        self._result.created_keys = {user.key for user in new_users}
        self._result.changed_keys -= self._result.created_keys
        return self._result

    async def _load_stored_state(self, records: Sequence[ImportRecord]) -> None:
        db = self._db
        users_by_key = {}
        user_rows = await db.fetch(sql.lock_users, [record.id for record in records])
        for key, user_id, *profile, attributes, preferences in user_rows:
            fields = dict(zip(PROFILE_FIELDS, profile, strict=True))
            user = _UserState(user_id, fields, attributes, [], key, preferences)
            users_by_key[key] = self._users[user_id] = user
        if keys := list(users_by_key):
            for key, kind, value, country in await db.fetch(sql.list_addresses, keys):
                if kind == "token":
                    users_by_key[key].device_count += 1
                else:
                    users_by_key[key].fields[kind] = Contact(value, country)
            for key, names in await db.fetch(sql.list_imported_fields, keys):
                users_by_key[key].imported_names += names.split(_SEPARATOR)
            for user in users_by_key.values():
                user.stored_fields, user.stored_row = user.fields, user.build_row()
        tokens = [record.device.token for record in records if record.device]
        for token, key, gateway, receipts, seen_at in await db.fetch(sql.find_tokens, tokens):
            owner = users_by_key.get(key)
            self._tokens[token] = _TokenState(owner, gateway, receipts, seen_at, (receipts, seen_at))

    def _apply_record(self, record: ImportRecord) -> None:
        """Apply `record` to the in-memory state, or raise ValueError and leave the state unchanged."""
        user = self._users.get(record.id)
        if record.national_phone and (user or "phone" not in record.fields):
            country = self._backend.settings.default_country
            phone = parse_user_phone(record.national_phone, country, user.attributes if user else {})
            record = record._replace(fields=record.fields | {"phone": phone})
        if user is None:
            user = _UserState(record.id, record.fields, record.attributes, [])
            fields, attributes = record.fields, record.attributes
        else:
            earlier_fields = _reparse_earlier_phone(user, record)
            _reject_conflicts(user, earlier_fields, record)
            fields, attributes = earlier_fields | record.fields, user.attributes | record.attributes
            if len(attributes) > len(record.attributes) > 0:
                check_attributes(attributes)
        if record.device:
            self._apply_device(user, record.device)
        user.fields, user.attributes = fields, attributes
        names = [*record.fields, *[_ATTRIBUTE_PREFIX + name for name in record.attributes]]
        if record.national_phone:
            names.append(_NATIONAL_PHONE_PREFIX + record.national_phone.replace(_SEPARATOR, ""))
        user.imported_names = [*{*user.imported_names, *names}] if user.imported_names else names
        self._users[record.id] = user

    def _apply_device(self, user: _UserState, device: ImportedDevice) -> None:
        token = self._tokens.get(device.token)
        if token is None:
            if user.device_count >= MAX_DEVICES:
                raise ValueError(f"token: this user already has {MAX_DEVICES} devices")
            user.device_count += 1
            self._tokens[device.token] = _TokenState(
                user, device.gateway, bool(device.receipts), device.last_seen
            )
        elif token.owner is not user:
            raise ValueError("token: it belongs to another user")
        elif token.gateway != device.gateway:
            raise ValueError(f"token: it is registered with the gateway {token.gateway}")
        else:
            if device.receipts is not None:
                token.receipts = device.receipts
            if device.last_seen and token.seen_at is not None:
                token.seen_at = max(token.seen_at, device.last_seen)

    async def _copy_rows(
        self, table: str, columns: Sequence[str], rows: list[Any], schema: str | None = None
    ) -> None:
        if rows:
            await self._db.copy_records_to_table(table, records=rows, columns=columns, schema_name=schema)

    async def _execute_changes(self, query: str, rows: list[Any]) -> None:
        """Run `query` with one array for each column of `rows`. The first column is the user's key."""
        if rows:
            await self._db.execute(query, *zip(*rows, strict=True))
            self._result.changed_keys.update(row[0] for row in rows)

    async def _write_users(self, new_users: list[_UserState]) -> None:
        users = self._users.values()
        await self._copy_rows("users", _USER_COLUMNS, [(*user.build_row(), user.id) for user in new_users])
        changed_rows = [
            row for user in users if user.stored_row and (row := user.build_row()) != user.stored_row
        ]
        await self._execute_changes(sql.update_users, changed_rows)
        name_rows = [
            (user.key, _SEPARATOR.join(user.imported_names)) for user in users if user.imported_names
        ]
        await self._copy_rows("imported_fields", ("user_key", "names"), name_rows, "pg_temp")

    async def _write_contacts(self) -> None:
        hash_address = self._backend.signer.hash_address
        replaced, added = [], []
        for user in self._users.values():
            for kind, traits in CONTACT_CHANNELS.items():
                contact = user.fields.get(kind)
                stored_contact = user.stored_fields.get(kind) if user.stored_fields else None
                if contact and not (stored_contact and stored_contact.value == contact.value):
                    added.append((user.key, traits.number, *contact, hash_address(contact.value)))
                    if user.stored_row:
                        replaced.append((user.key, kind))
        await self._execute_changes(sql.delete_contacts, replaced)
        await self._copy_rows("addresses", _CONTACT_COLUMNS, added)

    async def _write_devices(self) -> None:
        now = time.time()
        gateways = self._backend.settings.gateways
        channel_numbers = {name: gateway.traits.number for name, gateway in gateways.items()}
        refreshed, added = [], []
        for value, token in self._tokens.items():
            if token.owner is None or token.stored == (token.receipts, token.seen_at):
                continue
            row = (token.owner.key, value, token.receipts, token.seen_at or now)
            if token.stored:
                refreshed.append(row)
            else:
                # `registered_at` is not the import time, which would void a report that the token died earlier.
                added.append((*row, token.seen_at or 0, token.gateway, channel_numbers[token.gateway]))
                if token.owner.stored_row:
                    self._result.changed_keys.add(token.owner.key)
        await self._execute_changes(sql.update_devices, refreshed)
        await self._copy_rows("addresses", _DEVICE_COLUMNS, added)

    async def _write_topics(self, records: Sequence[ImportRecord]) -> None:
        if pairs := [(self._users[record.id].key, topic) for record in records for topic in record.topics]:
            added = await self._db.fetch(sql.subscribe_users_unless_unsubscribed, *zip(*pairs, strict=True))
            self._result.changed_keys.update(row[0] for row in added)

    async def _copy_opt_outs(self) -> None:
        """Copy the opt-outs of existing users to the addresses that this batch gives them."""
        users = [user for user in self._users.values() if user.stored_row and user.preferences]
        for kind, traits in CONTACT_CHANNELS.items():
            new_owners = [
                (fingerprint, user.preferences)
                for user in users
                if (fingerprint := self._hash_contact(user.fields, kind))
                and fingerprint != self._hash_contact(user.stored_fields or {}, kind)
            ]
            await copy_opt_outs(self._db, self._backend.settings, traits.name, new_owners)

    async def _write_consent(self, records: Sequence[ImportRecord]) -> None:
        events = await self._apply_opt_outs(records) + await self._apply_opt_ins(records)
        await self._copy_rows(
            "consent_events", _EVENT_COLUMNS, [(*event, _CONSENT_SOURCE) for event in events]
        )
        self._result.changed_keys.update(event[0] for event in events)

    def _hash_contact(self, fields: dict[str, Any], kind: AddressKind) -> bytes | None:
        contact = fields.get(kind)
        return self._backend.signer.hash_address(contact.value) if contact else None

    async def _apply_opt_outs(self, records: Sequence[ImportRecord]) -> list[_ConsentEvent]:
        db, settings = self._db, self._backend.settings
        opt_outs = dict.fromkeys(
            (self._users[record.id], channel) for record in records for channel in record.opt_outs
        )
        if not opt_outs:
            return []
        await assign_notifications(db, self._backend.signer, {user.id: user.key for user, _ in opt_outs})
        targets = [
            (user, channel, self._hash_contact(user.fields, get_traits(channel).address_kind))
            for user, channel in opt_outs
        ]
        changed_fingerprints: set[bytes] = set()
        for name in CHANNELS:
            fingerprints = [
                fingerprint for _, channel, fingerprint in targets if fingerprint and channel == name
            ]
            changed_fingerprints.update(
                await set_address_choice(db, settings, fingerprints, name, ALL_BULK, False)
            )
        events: list[_ConsentEvent] = []
        for user, channel, fingerprint in targets:
            old_preferences = user.preferences
            user.preferences = apply_choice(settings, old_preferences, channel, ALL_BULK, False)
            if user.preferences != old_preferences or fingerprint in changed_fingerprints:
                events.append((user.key, fingerprint, get_traits(channel).number, ALL_BULK, False))
        return events

    async def _apply_opt_ins(self, records: Sequence[ImportRecord]) -> list[_ConsentEvent]:
        """Set only the phone number's flag: an explicit preference would override the user's opt-outs."""
        users = [self._users[record.id] for record in records if record.sms_opt_in]
        if not users:
            return []
        user_keys = {self._hash_contact(user.fields, SMS.address_kind): user.key for user in users}
        opt_out_flags = int(AddressFlag.STOPPED | AddressFlag.UNSUBSCRIBED)
        rows = await self._db.fetch(
            sql.set_opt_in_unless_ever_opted_out, list(user_keys), int(AddressFlag.OPTED_IN), opt_out_flags
        )
        return [
            (user_keys[fingerprint], fingerprint, SMS.number, "marketing", True) for (fingerprint,) in rows
        ]


def _reparse_earlier_phone(user: _UserState, record: ImportRecord) -> dict[str, Any]:
    """Return `user.fields`, with an earlier row's national phone parsed in `record`'s country. Raises ValueError."""
    for name in user.imported_names:
        if name.startswith(_NATIONAL_PHONE_PREFIX) and find_country_cells(record.attributes):
            try:
                phone = parse_user_phone(name.removeprefix(_NATIONAL_PHONE_PREFIX), None, record.attributes)
            except ValueError as error:
                raise ValueError(
                    f"an earlier row gives this id a phone of another country: {error}"
                ) from None
            return user.fields | {"phone": phone}
    return user.fields


def _reject_conflicts(user: _UserState, fields: dict[str, Any], record: ImportRecord) -> None:
    """Raise ValueError if `record` contradicts an earlier row of the file.

    If the last row won instead, each run of the file would replace the address twice.
    """
    for name in user.imported_names:
        if name.startswith(_ATTRIBUTE_PREFIX):
            name = name.removeprefix(_ATTRIBUTE_PREFIX)
            new_values, earlier_values = record.attributes, user.attributes
        else:
            new_values, earlier_values = record.fields, fields
        if name in new_values and new_values[name] != earlier_values.get(name):
            raise ValueError(f"{name}: an earlier row gives this id another value")
