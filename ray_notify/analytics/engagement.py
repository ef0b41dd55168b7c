"""Records email opens and clicks as annotations in the ledger."""

from contextlib import suppress
from typing import Literal

from ray_notify.analytics.export import sql
from ray_notify.model.channels import EMAIL
from ray_notify.model.ids import split_notification_id
from ray_notify.model.states import State
from ray_notify.outcomes import ledger
from ray_notify.policy.outcome import ANNOTATION_STEP
from ray_notify.store.backend import UNAVAILABLE_ERRORS, Backend

Engagement = Literal["email_opened", "email_prefetched", "clicked"]


def classify_open(user_agent: str) -> Engagement:
    """Apple's proxy fetches images even if the email is never read, and sends exactly this user agent."""
    return "email_prefetched" if user_agent.strip() == "Mozilla/5.0" else "email_opened"


async def record_engagement(
    backend: Backend, notification_id: int, address_key: int, engagement: Engagement
) -> None:
    """Idempotent. If Postgres is unavailable the annotation is dropped, so that links keep working."""
    slice_id, position = split_notification_id(notification_id)
    annotation = ledger.LedgerEntry(
        slice_id,
        [position],
        [address_key],
        State.QUEUED,
        engagement,
        channel=EMAIL.number,
        step=ANNOTATION_STEP,
    )
    with suppress(*UNAVAILABLE_ERRORS):
        async with backend.general_pool.acquire(timeout=10) as db:
            if await db.fetchval(sql.is_annotation_new, slice_id, position, address_key, engagement):
                await ledger.append_entries(db, [annotation])
