"""Reads and writes users' consent choices and their history. `policy.consent` evaluates the choices."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ray_notify.model.channels import CHANNEL_TRAITS, CHANNELS, EMAIL, AddressKind, Channel, get_traits
from ray_notify.model.errors import ConflictError, InvalidError
from ray_notify.model.formatting import format_time
from ray_notify.model.settings import Settings
from ray_notify.model.signing import UnsubscribeClaims
from ray_notify.model.validation import format_suggestion
from ray_notify.policy.consent import (
    ALL_BULK,
    AddressFlag,
    ConsentState,
    apply_choice,
    get_suppression_reason,
)
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection, Executor, Record
from ray_notify.store.queries import Queries
from ray_notify.users.address_choices import decode_choices, set_address_choice
from ray_notify.users.repository import find_user, lock_or_create_user, run_in_transaction
from ray_notify.users.subjects import assign_notifications, parse_contact
from ray_notify.users.suppression import change_flags, clear_flags

sql = Queries("preferences")


class ConsentChoice(NamedTuple):
    channel: Channel
    category: str
    enabled: bool
    source: str
    notification_id: int | None = None  # the notification whose link was used


async def set_preference(
    backend: Backend, user_id: str, channel: str, category: str, enabled: bool, source: str
) -> bool:
    """Return whether anything changed. An unknown user is created, so that no opt-out is lost."""
    settings = backend.settings
    if channel not in CHANNELS:
        expected = f"{', '.join(CHANNELS[:-1])} or {CHANNELS[-1]}"
        raise InvalidError(f"unknown channel {channel[:40]!r}: expected {expected}")
    if category != ALL_BULK and category not in settings.categories:
        suggestion = format_suggestion(category[:100], settings.categories)
        raise InvalidError(f"unknown category {category[:100]!r}{suggestion}")
    choice = ConsentChoice(channel, category, enabled, source)

    async def write_preference(db: Connection) -> bool:
        user = await lock_or_create_user(db, user_id)
        user_key = user["key"]
        await assign_notifications(db, backend.signer, {user["id"]: user_key})
        contact = (await _fetch_contacts(db, user_key)).get(get_traits(choice.channel).address_kind)
        fingerprint = contact["fingerprint"] if contact else None
        return await record_choice(db, settings, choice, [user_key], fingerprint)

    return await run_in_transaction(backend, write_preference)


async def record_choice(
    db: Connection,
    settings: Settings,
    choice: ConsentChoice,
    user_keys: Sequence[int],
    fingerprint: bytes | None,
) -> bool:
    """Store `choice` for the users `user_keys` and the address `fingerprint`. Return whether anything changed.

    An opt-out is also stored for the users' current addresses. An opt-in changes no other address.
    """
    channel, category, enabled = choice.channel, choice.category, choice.enabled
    traits = get_traits(channel)
    is_opt_in = traits.needs_opt_in and enabled and settings.get_category(category).lane == "marketing"
    if is_opt_in and not fingerprint:
        raise ConflictError(
            f"a marketing opt-in for {channel} is stored with the user's {traits.address_kind}, "
            "and this user has none"
        )
    users = await db.fetch(sql.lock_users, user_keys)
    changed = False
    for user in users:
        choices = apply_choice(settings, user["preferences"], channel, category, enabled)
        if user["named"] and choices != user["preferences"]:
            await db.execute(sql.set_preferences, user["key"], choices)
            changed = True
    if fingerprint:
        fingerprints = {fingerprint}
        if not enabled:
            fingerprints.update(await db.fetchval(sql.list_fingerprints, user_keys, traits.address_kind))
        changed |= bool(await set_address_choice(db, settings, fingerprints, channel, category, enabled))
        if is_opt_in:
            changed |= bool(await change_flags(db, [fingerprint], add=AddressFlag.OPTED_IN))
    if changed:
        event = fingerprint, traits.number, category, enabled, choice.source, choice.notification_id
        await db.execute(sql.insert_events, [user["key"] for user in users], *event)
    return changed


async def unsubscribe_recipient(backend: Backend, claims: UnsubscribeClaims, source: str) -> bool:
    """Opt the address and the user in `claims` out of bulk email. Return whether anything changed."""
    return await run_in_transaction(
        backend, lambda db: record_unsubscribe(db, backend.settings, claims, source)
    )


async def record_unsubscribe(
    db: Connection, settings: Settings, claims: UnsubscribeClaims, source: str
) -> bool:
    """Run `unsubscribe_recipient` in the caller's transaction.

    If the notification was not sent to a named user, the opt-out is stored for every owner of the address.
    """
    recipient = await db.fetchrow(sql.get_user, claims.user_key)
    user_keys = [claims.user_key]
    if not (recipient and recipient["named"]):
        user_keys += [owner["user_key"] for owner in await db.fetch(sql.list_owners, claims.fingerprint)]
    # For an erased user, a notification id in the consent history would link the address to that user again.
    notification_id = (claims.notification_id or None) if recipient else None
    choice = ConsentChoice(EMAIL.name, ALL_BULK, False, source, notification_id)
    return await record_choice(db, settings, choice, user_keys, claims.fingerprint)


async def _fetch_contacts(db: Executor, user_key: int) -> dict[AddressKind, Record]:
    return {row["kind"]: row for row in await db.fetch(sql.list_contacts, user_key)}


def get_allowed_by_category(settings: Settings, channel: Channel, state: ConsentState) -> dict[str, bool]:
    return {
        name: get_suppression_reason(channel, name, category.lane, state) is None
        for name, category in settings.categories.items()
    }


async def get_preferences(backend: Backend, user_id: str) -> dict[str, Any]:
    """Return, by channel and category, what was `chosen` and what is `allowed` once address flags apply."""
    user = await find_user(backend.general_pool, user_id)
    contacts = await _fetch_contacts(backend.general_pool, user["key"])
    chosen, allowed = {}, {}
    for traits in CHANNEL_TRAITS:
        channel = traits.name
        state = ConsentState(user_choices=user["preferences"])
        choices = user["preferences"] or {}
        if contact := contacts.get(traits.address_kind):
            state = ConsentState(contact["flags"], contact["choices"], user["preferences"], owns_address=True)
            # An address stores no opt-in to ALL_BULK, because that is the default. Report it if the user has a
            # choice for ALL_BULK and the address has no opt-out.
            bulk_opt_in = {key: True for key in choices if key == f"{channel}:{ALL_BULK}"}
            choices = bulk_opt_in | decode_choices(channel, contact["flags"], contact["choices"])
        chosen[channel] = group_by_category(channel, choices)
        allowed[channel] = get_allowed_by_category(backend.settings, channel, state)
    return {"chosen": chosen, "allowed": allowed}


def group_by_category(channel: str, choices: Mapping[str, bool]) -> dict[str, bool]:
    prefix = f"{channel}:"
    return {key.removeprefix(prefix): enabled for key, enabled in choices.items() if key.startswith(prefix)}


async def get_consent_history(backend: Backend, user_id: str) -> list[dict[str, Any]]:
    """Return the user's consent events, oldest first."""
    db = backend.general_pool
    user_key = (await find_user(db, user_id))["key"]
    fingerprints = [row["fingerprint"] for row in await db.fetch(sql.list_contacts, user_key)]
    return (await fetch_consent_events(db, [user_key], fingerprints))[::-1]


async def fetch_consent_events(
    db: Executor, user_keys: Sequence[int], fingerprints: Sequence[bytes], limit: int | None = None
) -> list[dict[str, Any]]:
    """Return the consent events of these users and addresses, newest first."""
    return [
        dict(row)
        | {
            "at": format_time(row["at"]),
            "channel": CHANNELS[row["channel"]],
            "notification": row["notification"] and str(row["notification"]),
        }
        for row in await db.fetch(sql.list_events, user_keys, fingerprints, limit)
    ]


async def reactivate_address(backend: Backend, address: str) -> bool:
    """Clear the DEAD flag of an email address or phone number, and return whether it was set. Opt-outs remain."""
    fingerprint = backend.signer.hash_address(parse_contact(backend.settings, address))
    return bool(await clear_flags(backend.general_pool, [fingerprint], AddressFlag.DEAD))
