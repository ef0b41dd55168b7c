"""Finds all ids, keys and addresses of one person (a data subject), for timelines, exports and erasure."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ray_notify.model.addresses import normalise_contact
from ray_notify.model.channels import CONTACT_CHANNELS, ChannelTraits
from ray_notify.model.errors import InvalidError
from ray_notify.model.settings import Settings
from ray_notify.model.signing import Signer
from ray_notify.store.postgres import Connection, Executor, fetch_one
from ray_notify.store.queries import Queries
from ray_notify.users.fields import convert_value_errors

sql = Queries("subjects")


class DataSubject(NamedTuple):
    user_ids: list[str]  # including ids without a user, which a send or an outbox row may still name
    user_hashes: list[bytes]  # of `user_ids`
    user_keys: list[int]  # of the named users, and of the anonymous users at `fingerprints`
    fingerprints: list[bytes]  # of their current addresses, and former ones that no named user has now


def hash_user_id(signer: Signer, user_id: str) -> bytes:
    return signer.compute_hmac("user", user_id.encode())


def parse_contact(settings: Settings, address: str) -> str:
    """Normalize an email address or a phone number. Raises InvalidError."""
    with convert_value_errors():
        return normalise_contact(address, settings.default_country)


def get_contact_channel(contact: str) -> ChannelTraits:
    """Return the channel of a normalized email address or phone number."""
    return CONTACT_CHANNELS["email" if "@" in contact else "phone"]


def hash_recipient(settings: Settings, signer: Signer, to: Any) -> list[bytes]:
    """Return the fingerprints of the addresses in an unvalidated `to`, of any type and with any keys."""
    fingerprints = []
    for value in to.values() if isinstance(to, dict) else to if isinstance(to, list) else [to]:
        if isinstance(value, str | int):
            with suppress(InvalidError):
                fingerprints.append(signer.hash_address(parse_contact(settings, str(value))))
    return fingerprints


async def assign_notifications(db: Connection, signer: Signer, keys_by_id: Mapping[str, int]) -> None:
    """Attach to these users the notifications sent to their ids before they existed, so that their choices apply."""
    user_hashes = [hash_user_id(signer, user_id) for user_id in keys_by_id]
    await db.execute(sql.reassign_notifications, user_hashes, list(keys_by_id.values()))


async def find_subject(
    db: Executor, signer: Signer, user_ids: Sequence[str], fingerprints: Sequence[bytes] = ()
) -> DataSubject:
    user_keys, all_fingerprints = await fetch_one(db, sql.find_subject, user_ids, fingerprints)
    user_hashes = [hash_user_id(signer, user_id) for user_id in user_ids]
    return DataSubject(list(user_ids), user_hashes, user_keys, all_fingerprints)


async def list_owner_ids(db: Executor, fingerprint: bytes) -> list[str]:
    return list(await db.fetchval(sql.list_owner_ids, fingerprint))
