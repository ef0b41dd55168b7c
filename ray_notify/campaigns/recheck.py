"""Rechecks each zone's users shortly before they are due, because a local-time campaign lasts a day or more."""

from itertools import batched

from ray_notify.campaigns.audiences import AudienceSource, sql
from ray_notify.campaigns.conditions import ConditionMatcher
from ray_notify.intake.cancel import request_cancellation
from ray_notify.store.backend import Backend

LOOKAHEAD_SECONDS = 60
_SLICE_BATCH_SIZE = 16


async def cancel_former_members(backend: Backend) -> None:
    """Cancel the messages, due within LOOKAHEAD_SECONDS, of users who have left the topic or fail a condition."""
    for campaign in await backend.general_pool.fetch(sql.list_campaigns_to_recheck, LOOKAHEAD_SECONDS):
        source = AudienceSource(campaign["topic"], None, list(map(ConditionMatcher, campaign["conditions"])))
        for slice_ids in batched(campaign["slice_ids"], _SLICE_BATCH_SIZE, strict=False):
            notification_ids = await _find_former_members(backend, source, slice_ids)
            await request_cancellation(backend, notification_ids, "left_audience")
        await backend.general_pool.execute(sql.set_rechecked_until, campaign["key"], campaign["last_due_at"])


async def _find_former_members(
    backend: Backend, source: AudienceSource, slice_ids: tuple[int, ...]
) -> set[int]:
    """Return the ids of the notifications whose users are no longer in the audience."""
    ids, columns, unfollowed_ids = await source.fetch_values(
        backend.general_pool, sql.list_slice_values, slice_ids, source.topic
    )
    selection = await source.evaluate_values(ids, columns)
    return set(ids).difference(selection.keys).union(unfollowed_ids)
