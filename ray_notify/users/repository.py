"""Reads and writes users, their contacts and their devices.

The tables have no foreign keys, so every change to a user's rows first locks the row in `users`.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import asyncpg

from ray_notify.model.channels import CHANNELS, CONTACT_CHANNELS, ChannelTraits
from ray_notify.model.errors import NotFoundError
from ray_notify.model.formatting import format_time
from ray_notify.model.gateways import list_token_forms
from ray_notify.policy.consent import AddressFlag
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection, Executor, Record, fetch_one
from ray_notify.store.queries import Queries
from ray_notify.users import fields
from ray_notify.users.address_choices import copy_opt_outs
from ray_notify.users.country_columns import parse_user_phone
from ray_notify.users.fields import MAX_DEVICES, PROFILE_FIELDS, Contact, convert_value_errors

sql = Queries("users")

_MAX_TRANSACTION_ATTEMPTS = 20


async def retry_transaction[T](db: Connection, operation: Callable[[Connection], Awaitable[T]]) -> T:
    """Run `operation` in a transaction. Retry after a deadlock, or a unique violation on an id or a token."""
    for _ in range(_MAX_TRANSACTION_ATTEMPTS - 1):
        try:
            async with db.transaction():
                return await operation(db)
        except asyncpg.UniqueViolationError, asyncpg.DeadlockDetectedError:
            continue
    async with db.transaction():
        return await operation(db)


async def run_in_transaction[T](backend: Backend, operation: Callable[[Connection], Awaitable[T]]) -> T:
    async with backend.general_pool.acquire() as db:
        return await retry_transaction(db, operation)


async def find_user(db: Executor, user_id: str, *, lock: bool = False) -> Record:
    with convert_value_errors():
        user_id = fields.check_user_id(user_id)
    if user := await db.fetchrow(sql.lock_user if lock else sql.find_user, user_id):
        return user
    raise NotFoundError(f"no user has the id {user_id!r}")


async def lock_or_create_user(db: Connection, user_id: str) -> Record:
    try:
        return await find_user(db, user_id, lock=True)
    except NotFoundError:
        return await fetch_one(db, sql.upsert_user, fields.check_user_id(user_id))


async def put_user(backend: Backend, user_id: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Create or update a user. Only the fields in `changes` are written, and None clears a field."""
    with convert_value_errors():
        changes = fields.clean_changes(changes)

    async def write_user(db: Connection) -> dict[str, Any]:
        stored = await lock_or_create_user(db, user_id)
        attributes = _merge_attributes(stored["attributes"], changes.get("attributes", {}))
        user = {**dict(stored), **changes, "attributes": attributes}
        if changes.get("phone") is not None:
            with convert_value_errors():
                sources = changes.get("attributes") or {}, attributes
                user["phone"] = parse_user_phone(changes["phone"], backend.settings.default_country, *sources)
        profile = [user[name] for name in PROFILE_FIELDS]
        await db.execute(sql.update_user_if_changed, stored["key"], *profile, attributes)
        for kind, traits in CONTACT_CHANNELS.items():
            if kind in changes:
                await _set_contact(backend, db, stored, traits, user[kind])
        return await describe_user(db, user)

    return await run_in_transaction(backend, write_user)


def _merge_attributes(attributes: dict[str, Any], changes: dict[str, Any] | None) -> dict[str, Any]:
    merged = {} if changes is None else attributes | changes
    with convert_value_errors():
        return fields.check_attributes({key: value for key, value in merged.items() if value is not None})


async def _set_contact(
    backend: Backend, db: Connection, user: Record, traits: ChannelTraits, contact: Contact | None
) -> None:
    user_key, kind = user["key"], traits.address_kind
    value = contact.value if contact else None
    old_fingerprint = await db.fetchval(sql.delete_contact_if_different, user_key, kind, value)
    if contact:
        fingerprint = backend.signer.hash_address(contact.value)
        is_added = await db.fetchval(
            sql.insert_contact_if_absent, user_key, kind, traits.number, *contact, fingerprint
        )
        if is_added and fingerprint != old_fingerprint:
            await copy_opt_outs(db, backend.settings, traits.name, [(fingerprint, user["preferences"])])


async def get_user(backend: Backend, user_id: str) -> dict[str, Any]:
    return await describe_user(backend.general_pool, await find_user(backend.general_pool, user_id))


async def describe_user(db: Executor, user: Record | Mapping[str, Any]) -> dict[str, Any]:
    addresses = await db.fetch(sql.list_addresses, user["key"])
    contacts = {row["kind"]: row for row in addresses if row["kind"] != "token"}
    flagged_contacts = [row for row in contacts.values() if row["flags"]]
    return {
        "id": user["id"],
        **{kind: contacts[kind]["value"] if kind in contacts else None for kind in CONTACT_CHANNELS},
        **{name: user[name] for name in (*PROFILE_FIELDS, "attributes")},
        "devices": [_describe_device(row) for row in addresses if row["kind"] == "token"],
        "marks": {CHANNELS[row["channel"]]: list_flag_names(row["flags"]) for row in flagged_contacts},
    }


def list_flag_names(flags: int) -> list[str]:
    return [name.lower() for name, flag in AddressFlag.__members__.items() if flags & flag]


def _describe_device(row: Record) -> dict[str, Any]:
    return {
        "gateway": row["gateway"],
        "token": row["value"],
        "receipts": row["receipts"],
        "dead": row["dead"],
        "last_seen": format_time(row["seen_at"]),
    }


async def add_device(
    backend: Backend, user_id: str, gateway: str, token: str, receipts: bool = False
) -> dict[str, Any]:
    """Register a device, and create the user if it does not exist. The token's previous owner loses it."""
    with convert_value_errors():
        token = fields.clean_token(backend.settings, gateway, token)
    channel_number = backend.settings.gateways[gateway].traits.number

    async def register_device(db: Connection) -> dict[str, Any]:
        user_key = (await lock_or_create_user(db, user_id))["key"]
        device = None
        while device is None:  # another transaction may register the token between the two statements
            await db.execute(sql.delete_conflicting_device, user_key, gateway, token)
            device = await db.fetchrow(
                sql.register_device_if_free, user_key, gateway, token, receipts, channel_number
            )
        await db.execute(sql.delete_excess_devices, user_key, device["key"], MAX_DEVICES - 1)
        return _describe_device(device)

    return await run_in_transaction(backend, register_device)


async def remove_device(backend: Backend, user_id: str, token: str) -> bool:
    """Delete a device. Return False, and change nothing, unless `token` belongs to this user."""
    with convert_value_errors():
        user_id = fields.check_user_id(user_id)
    return bool(await backend.general_pool.fetchval(sql.delete_device, user_id, list_token_forms(token)))
