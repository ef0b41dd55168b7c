"""Stores the consent choices of an email address or phone number, independently of its owners.

Each function runs in the caller's transaction.
"""

from collections.abc import Callable, Collection, Mapping

from ray_notify.model.settings import Settings
from ray_notify.policy.consent import ALL_BULK, AddressFlag, Choices, apply_choice, intersect_choices
from ray_notify.store.postgres import Connection
from ray_notify.store.queries import Queries

sql = Queries("address_consent")


def decode_choices(channel: str, flags: int, stored_choices: Choices | None) -> dict[str, bool]:
    """Return `stored_choices` plus the opt-out from ALL_BULK, which is stored in `flags` as UNSUBSCRIBED."""
    bulk_opt_out = {f"{channel}:{ALL_BULK}": False} if flags & AddressFlag.UNSUBSCRIBED else {}
    return dict(stored_choices or {}) | bulk_opt_out


async def set_address_choice(
    db: Connection,
    settings: Settings,
    fingerprints: Collection[bytes],
    channel: str,
    category: str,
    enabled: bool,
) -> list[bytes]:
    """Return the fingerprints whose choices changed."""
    return await _update_choices(
        db,
        channel,
        fingerprints,
        lambda _, choices: apply_choice(settings, choices, channel, category, enabled),
    )


async def copy_opt_outs(
    db: Connection, settings: Settings, channel: str, new_owners: Collection[tuple[bytes, Choices | None]]
) -> None:
    """Copy users' opt-outs to their new addresses, without removing any opt-out of an address.

    `new_owners` holds pairs of an address's fingerprint and the choices of the user who now has it.
    """
    owner_choices: dict[bytes, Choices] = {}
    for fingerprint, user_choices in new_owners:
        if user_choices and (
            choices := intersect_choices(settings, channel, owner_choices.get(fingerprint, {}), user_choices)
        ):
            owner_choices[fingerprint] = choices
    await _update_choices(
        db,
        channel,
        owner_choices,
        lambda fingerprint, choices: intersect_choices(
            settings, channel, choices, owner_choices[fingerprint]
        ),
    )


async def _update_choices(
    db: Connection,
    channel: str,
    fingerprints: Collection[bytes],
    compute_choices: Callable[[bytes, Choices], Mapping[str, bool]],
) -> list[bytes]:
    if not fingerprints:
        return []
    await db.execute(sql.insert_addresses_if_absent, list(fingerprints))
    changes = []
    for fingerprint, flags, stored_choices in await db.fetch(sql.lock_addresses, list(fingerprints)):
        choices = dict(compute_choices(fingerprint, decode_choices(channel, flags, stored_choices)))
        unsubscribed_bit = 0 if choices.pop(f"{channel}:{ALL_BULK}", True) else int(AddressFlag.UNSUBSCRIBED)
        new_flags = flags & ~int(AddressFlag.UNSUBSCRIBED) | unsubscribed_bit
        if (new_flags, choices or None) != (flags, stored_choices):
            changes.append((fingerprint, new_flags, choices or None))
    if changes:
        await db.execute(sql.upsert_choices, *zip(*changes, strict=True))
    return [fingerprint for fingerprint, _, _ in changes]
