"""Stops a push that would replace a newer one on the device: one with its collapse id that has passed the gate."""

import struct
from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple

from ray_notify.eligibility.recipients import GateSnapshot
from ray_notify.gateway.delivery import Delivery
from ray_notify.store.backend import Backend

_SORT_KEY_STRUCT = struct.Struct(">dq")


class _CollapsiblePush(NamedTuple):
    due_at: float  # of the notification, not of this attempt
    id: int
    address_key: int
    collapse_id: str


async def find_superseded(
    backend: Backend, deliveries: Iterable[Delivery], snapshot: GateSnapshot
) -> list[Delivery]:
    """Return the superseded deliveries, and store each of the others as the newest for its device and collapse id."""
    deliveries_by_push = {
        _CollapsiblePush(
            _get_due_time(delivery, snapshot), delivery.id, delivery.address_key, collapse_id
        ): delivery
        for delivery in deliveries
        if (collapse_id := delivery.content.collapse_id)
    }
    if not deliveries_by_push:
        return []
    settings, newest_first = backend.settings, sorted(deliveries_by_push, reverse=True)
    hash_collapse_id = cache(partial(backend.signer.compute_hmac, "collapse"))
    ttl = max(category.ttl for category in settings.categories.values()) + settings.limits.quiet_release
    keys, args = [], list[bytes | int]([int(ttl) + 1])
    for due_at, id, address_key, collapse_id in newest_first:
        # 32 consecutive address keys share a hash, which Redis stores packed.
        hash_number, field = divmod(address_key, 32)
        keys.append(
            b"%bc:%b%d" % (backend.redis_prefix, hash_collapse_id(collapse_id.encode())[:8], hash_number)
        )
        args += field, _SORT_KEY_STRUCT.pack(due_at, id)
    return [
        deliveries_by_push[newest_first[index]] for index in await backend.run_script("collapse", keys, args)
    ]


def _get_due_time(delivery: Delivery, snapshot: GateSnapshot) -> float:
    """A slice's due time is exact only to a second, so sends without a delay are ordered by their creation time."""
    slice_due_at, created_at = snapshot.slices[delivery.row.slice_id].due_at, delivery.recipient.created_at
    return created_at if created_at and slice_due_at - created_at < 1 else slice_due_at
