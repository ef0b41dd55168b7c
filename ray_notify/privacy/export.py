"""Exports all data about a user or an address, except secret params."""

from typing import Any

from ray_notify.intake.outbox_dead_letters import upgrade_dead_letters
from ray_notify.model.channels import CHANNELS
from ray_notify.model.errors import NotFoundError
from ray_notify.model.formatting import format_time
from ray_notify.model.timeline import MAX_TIMELINE_LIMIT
from ray_notify.model.users import UserExport
from ray_notify.operations.timeline import list_dead_letters, list_notifications
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Executor, fetch_one
from ray_notify.store.queries import Queries
from ray_notify.users import address_choices
from ray_notify.users.fields import check_user_id
from ray_notify.users.preferences import fetch_consent_events, get_preferences, group_by_category
from ray_notify.users.repository import describe_user, find_user, list_flag_names
from ray_notify.users.subjects import (
    DataSubject,
    find_subject,
    get_contact_channel,
    list_owner_ids,
    parse_contact,
)
from ray_notify.users.topics import list_user_topics

sql = Queries("export")


async def export_user(backend: Backend, user_id: str) -> dict[str, Any]:
    """An id without a user can still have a history, if sends or outbox rows named it."""
    db = backend.general_pool
    try:
        user = await find_user(db, user_id)
    except NotFoundError:
        subject = await find_subject(db, backend.signer, [check_user_id(user_id)])
        history = await _export_history(backend, subject, None)
        if not any(history.values()):
            raise
        return UserExport(**history).model_dump()
    return {
        "user": await describe_user(db, user),
        "former_addresses": [
            dict(row) | {"channel": CHANNELS[row["channel"]], "removed_at": format_time(row["removed_at"])}
            for row in await db.fetch(sql.list_former_addresses, user["key"])
        ],
        "preferences": (await get_preferences(backend, user_id))["chosen"],
        "topics": await list_user_topics(backend, user_id),
        "topics_left": await db.fetchval(sql.list_unsubscribed_topics, user["key"]),
        "audience_rows": list(map(dict, await db.fetch(sql.list_audience_rows, user["key"]))),
    } | await _export_history(backend, await find_subject(db, backend.signer, [user["id"]]), user["key"])


async def export_address(backend: Backend, address: str) -> dict[str, Any]:
    """Export the data stored under the address itself, and that of each user who currently has it."""
    db = backend.general_pool
    contact = parse_contact(backend.settings, address)
    fingerprint = backend.signer.hash_address(contact)
    channel = get_contact_channel(contact).name
    flags, choices = await fetch_one(db, address_choices.sql.get_consent, fingerprint)
    export = {
        "marks": list_flag_names(flags),
        "preferences": group_by_category(channel, address_choices.decode_choices(channel, flags, choices)),
        "users": [await export_user(backend, user_id) for user_id in await list_owner_ids(db, fingerprint)],
        "former_users": await db.fetchval(sql.list_former_owner_ids, fingerprint),
    } | await _export_history(backend, await find_subject(db, backend.signer, [], [fingerprint]), None)
    if not any(export.values()):
        raise NotFoundError("no user has this address, and nothing is recorded about it")
    return {"address": contact} | export


async def _export_history(backend: Backend, subject: DataSubject, user_key: int | None) -> dict[str, Any]:
    await upgrade_dead_letters(backend)
    db = backend.general_pool
    dead_letters = await list_dead_letters(db, subject, None)
    return {
        "consent_history": (await fetch_consent_events(db, subject.user_keys, subject.fingerprints))[::-1],
        "notifications": await _export_notifications(db, subject, user_key),
        "dead_letters": [dead_letter.model_dump() for dead_letter in reversed(dead_letters)],
        "inbound_messages": [
            dict(row) | {"at": format_time(row["at"])}
            for row in await db.fetch(sql.list_inbound_messages, user_key, subject.fingerprints)
        ],
    }


async def _export_notifications(
    db: Executor, subject: DataSubject, user_key: int | None
) -> list[dict[str, Any]]:
    """Return the subject's notifications, oldest first."""
    exported, cursor = [], None
    while True:
        page, cursor = await list_notifications(db, subject, cursor, MAX_TIMELINE_LIMIT)
        ids = [int(notification.id) for notification in page]
        rows = await db.fetch(sql.list_contents, ids, user_key, subject.user_hashes)
        contents = {str(row["id"]): dict(row) for row in rows}
        for notification in page:
            if content := contents.get(notification.id):
                events = notification.events
                event_address = next((event.address for event in events if event.address), None)
                summary = {
                    "address": content["address"] or event_address,
                    "channels": list(dict.fromkeys(event.channel for event in events if event.channel)),
                    "created_at": format_time(content["created_at"]),
                }
                exported.append(content | notification.model_dump() | summary)
        if cursor is None:
            return exported[::-1]
