"""Stores what providers report about addresses: dead addresses, STOP and START, and unsubscribes.

Each function runs in the caller's transaction, if there is one.
"""

from collections.abc import Mapping, Sequence

from ray_notify.model.channels import SMS, Channel, get_traits
from ray_notify.model.settings import Settings
from ray_notify.policy.consent import ALL_BULK, AddressFlag
from ray_notify.store.postgres import Connection, Executor
from ray_notify.store.queries import Queries
from ray_notify.users.address_choices import set_address_choice

sql = Queries("address_consent")
_NO_FLAGS = AddressFlag(0)
# The category of a STOP or START event: unlike ALL_BULK, it includes the transactional lane.
_ALL_CATEGORIES = "all"


async def change_flags(
    db: Executor,
    fingerprints: Sequence[bytes],
    *,
    add: AddressFlag = _NO_FLAGS,
    remove: AddressFlag = _NO_FLAGS,
) -> list[bytes]:
    """Return the fingerprints whose flags changed, or that had no row before."""
    return [row[0] for row in await db.fetch(sql.update_flags, fingerprints, int(add), int(remove))]


async def clear_flags(db: Executor, fingerprints: Sequence[bytes], flags: AddressFlag) -> list[bytes]:
    """Return the fingerprints that had any of `flags`."""
    return [row[0] for row in await db.fetch(sql.clear_flags, fingerprints, int(flags))]


async def mark_addresses_dead(db: Executor, fingerprints: Sequence[bytes]) -> None:
    await change_flags(db, fingerprints, add=AddressFlag.DEAD)


async def mark_devices_dead(db: Executor, dead_since: Mapping[int, float]) -> None:
    """`dead_since` maps an address key to the Unix time at which its token became invalid."""
    keys = sorted(dead_since)
    await db.execute(sql.mark_devices_dead_unless_reregistered, keys, [dead_since[key] for key in keys])


async def record_sms_stop(db: Executor, fingerprints: Sequence[bytes], source: str) -> None:
    """STOP blocks every SMS, and withdraws the opt-in to marketing, which START does not restore."""
    changed = await change_flags(db, fingerprints, add=AddressFlag.STOPPED, remove=AddressFlag.OPTED_IN)
    await db.execute(sql.insert_address_events, changed, SMS.number, _ALL_CATEGORIES, False, source)


async def record_sms_start(db: Executor, fingerprints: Sequence[bytes], source: str) -> None:
    changed = await clear_flags(db, fingerprints, AddressFlag.STOPPED)
    await db.execute(sql.insert_address_events, changed, SMS.number, _ALL_CATEGORIES, True, source)


async def withdraw_sms_opt_ins(db: Executor, fingerprints: Sequence[bytes], source: str) -> None:
    changed = await clear_flags(db, fingerprints, AddressFlag.OPTED_IN)
    await db.execute(sql.insert_address_events, changed, SMS.number, ALL_BULK, False, source)


async def unsubscribe_addresses(
    db: Connection, settings: Settings, channel: Channel, fingerprints: Sequence[bytes], source: str
) -> None:
    """Opt these addresses out of every category outside the transactional lane. Users' choices are unchanged."""
    changed = await set_address_choice(db, settings, fingerprints, channel, ALL_BULK, False)
    await db.execute(sql.insert_address_events, changed, get_traits(channel).number, ALL_BULK, False, source)
