"""Erases all data about a user or an address. Opt-outs are kept, under the fingerprint of their address."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from ray_notify.intake.cancel import confirm_cancellation, request_cancellation
from ray_notify.intake.outbox_dead_letters import upgrade_dead_letters
from ray_notify.model.channels import CONTACT_CHANNELS
from ray_notify.model.users import Erasure
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection, fetch_one
from ray_notify.store.queries import Queries
from ray_notify.users.address_choices import copy_opt_outs
from ray_notify.users.fields import check_user_id, convert_value_errors
from ray_notify.users.repository import run_in_transaction
from ray_notify.users.subjects import find_subject, list_owner_ids, parse_contact
from ray_notify.users.suppression import withdraw_sms_opt_ins

sql = Queries("erasure")

_INTAKE_POLL_INTERVAL_SECONDS = 0.01


class _ErasedRows(NamedTuple):
    address_count: int
    notification_count: int
    unfinished_ids: list[int]  # of the notifications that may not have ended


async def erase_user(backend: Backend, user_id: str) -> Erasure:
    with convert_value_errors():
        user_id = check_user_id(user_id)
    return await _erase_subject(backend, [user_id], [])


async def erase_address(backend: Backend, address: str) -> Erasure:
    """Erase the address, and every user who currently has it."""
    fingerprint = backend.signer.hash_address(parse_contact(backend.settings, address))
    owner_ids = await list_owner_ids(backend.general_pool, fingerprint)
    return await _erase_subject(backend, owner_ids, [fingerprint])


async def _erase_subject(backend: Backend, user_ids: Sequence[str], fingerprints: Sequence[bytes]) -> Erasure:
    await upgrade_dead_letters(backend)

    async def erase_in_transaction(db: Connection) -> tuple[Erasure, list[int]]:
        existing_ids = await db.fetchval(sql.lock_users, user_ids)
        subject = await find_subject(db, backend.signer, user_ids, fingerprints)
        sends = await db.fetch(
            sql.list_sends_to_anonymous_users, subject.user_keys, subject.user_hashes, fingerprints
        )
        # An anonymous user is kept if another person's notification was sent to its address.
        retained_keys = {send["anonymous_user_key"] for send in sends if send["belongs_to_other_person"]}
        user_keys = [key for key in subject.user_keys if key not in retained_keys]
        notification_ids = [send["id"] for send in sends if not send["belongs_to_other_person"]]
        erased = await _erase_users(backend, db, user_keys, subject.user_hashes, notification_ids)
        former_address_count, dead_letter_count = await fetch_one(
            db, sql.erase_references, user_ids, subject.fingerprints, fingerprints
        )
        inbound_count = await db.fetchval(sql.erase_inbound_messages, subject.user_keys, subject.fingerprints)
        erasure = Erasure(
            users=existing_ids,
            addresses=erased.address_count + former_address_count,
            notifications=erased.notification_count,
            dead_letters=dead_letter_count,
            inbound_messages=inbound_count,
        )
        return erasure, erased.unfinished_ids

    erasure, unfinished_ids = await run_in_transaction(backend, erase_in_transaction)
    # The router and the gate would also reject these notifications, but not until they are due.
    await request_cancellation(backend, unfinished_ids, "erased")
    await finish_erasures(backend)
    erasure.in_flight = (await confirm_cancellation(backend, unfinished_ids)).in_flight
    return erasure


async def finish_erasures(backend: Backend) -> bool:
    """Repeat the pending erasures after all concurrent intake transactions end. Return whether there were any.

    Such a transaction may have read a user before the erasure and stored rows for it afterwards. The second pass
    deletes those rows, so intake does not have to lock users.
    """
    user_keys = await backend.general_pool.fetchval(sql.list_pending_erasures)
    if not user_keys:
        return False
    transaction_ids = None
    while transaction_ids := await backend.general_pool.fetchval(
        sql.list_open_intake_transactions, transaction_ids
    ):
        await asyncio.sleep(_INTAKE_POLL_INTERVAL_SECONDS)

    async def erase_in_transaction(db: Connection) -> list[int]:
        erased = await _erase_users(backend, db, user_keys, [], [])
        await db.execute(sql.delete_pending_erasures, user_keys)
        return erased.unfinished_ids

    await request_cancellation(backend, await run_in_transaction(backend, erase_in_transaction), "erased")
    return True


async def _erase_users(
    backend: Backend,
    db: Connection,
    user_keys: list[int],
    user_hashes: list[bytes],
    notification_ids: list[int],
) -> _ErasedRows:
    addresses = await db.fetch(sql.list_exclusive_addresses, user_keys, user_hashes)
    for kind, traits in CONTACT_CHANNELS.items():
        # The application may keep sending to the same address under the same id, so the address keeps the opt-outs.
        choices = [(row["fingerprint"], row["preferences"]) for row in addresses if row["kind"] == kind]
        await copy_opt_outs(db, backend.settings, traits.name, choices)
    user_keys = user_keys + [row["user_key"] for row in addresses]
    await withdraw_sms_opt_ins(db, await db.fetchval(sql.lock_unshared_numbers, user_keys), "erasure")
    campaign_notifications = await db.fetch(sql.list_campaign_notifications, user_keys)
    address_count, notification_count, unfinished_ids = await fetch_one(
        db, sql.erase_users, user_keys, user_hashes, notification_ids
    )
    unfinished_ids += [row["id"] for row in campaign_notifications if row["may_be_unfinished"]]
    return _ErasedRows(address_count, notification_count + len(campaign_notifications), unfinished_ids)
