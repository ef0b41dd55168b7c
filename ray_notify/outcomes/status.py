"""Reads the state of one notification and of its deliveries."""

from typing import Any

from ray_notify.model.channels import CHANNELS
from ray_notify.model.errors import NotFoundError
from ray_notify.model.ids import split_notification_id
from ray_notify.model.states import State
from ray_notify.outcomes import ledger
from ray_notify.policy.outcome import group_by_delivery, select_deciding_event
from ray_notify.store.backend import Backend
from ray_notify.store.queries import Queries

sql = Queries("status")


async def get_notification_status(backend: Backend, id: int) -> dict[str, Any]:
    slice_id, position = split_notification_id(id)
    # One snapshot, so that the state and the deliveries agree.
    async with backend.send_pool.acquire() as db, db.transaction(isolation="repeatable_read", readonly=True):
        record = await db.fetchrow(sql.get_notification_state, slice_id, position)
        if record is None:
            raise NotFoundError(f"no notification {id}")
        events = (await ledger.fetch_events(db, slice_id, [position]))[position]
    deliveries = [(select_deciding_event(history), history) for history in group_by_delivery(events).values()]
    state = State(record["state"])
    return {
        "id": str(id),
        "state": state.label,
        "reason": next(
            (event.reason for event, _ in deliveries if event.state == state and event.reason), None
        ),
        "in_flight": record["in_flight"],
        "template": record["template"],
        "category": record["category"],
        "deliveries": [
            {
                "channel": CHANNELS[event.channel],
                "gateway": event.gateway,
                "state": State(event.state).label,
                "reason": event.reason or None,
                "attempts": max(other.attempts for other in history),
            }
            for event, history in deliveries
            if event.channel is not None
        ],
    }
