"""Computes a notification's outcome from its ledger events. The result does not depend on their order."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ray_notify.model.channels import get_traits
from ray_notify.model.states import State
from ray_notify.policy.transitions import STEPS_PER_REPLAY

ANNOTATION_STEP = -1  # the step of an event that changes no state


class LedgerEvent(NamedTuple):
    notification: int
    address: int  # 0: the event is about the notification, not one delivery
    step: int
    state: int
    from_feedback: bool
    attempts: int
    channel: int | None
    gateway: str
    reason: str
    at: float = 0

    @property
    def is_bounce(self) -> bool:
        return self.from_feedback and self.state < State.UNKNOWN

    @property
    def is_acceptance_conclusive(self) -> bool:
        """Whether the event is about a delivery that counts as successful once the provider has accepted it."""
        return self.channel is not None and not get_traits(self.channel).silence_is_evidence


def select_deciding_event(events: Iterable[LedgerEvent]) -> LedgerEvent:
    """Return the event that gives one delivery its state.

    Within a step a bounce wins, and then the highest state. Between steps the latest wins, except that a later
    failure cannot override an attempt that reached the provider, or may have.
    """
    ranked = sorted(events, key=lambda event: (event.step, event.is_bounce, event.state))
    events_by_step = {event.step: event for event in ranked}
    latest = events_by_step[max(events_by_step)]
    best = max(events_by_step.values(), key=lambda event: (event.state, event.step))
    is_retrying = latest.state <= State.RETRYING and best.state == State.UNKNOWN
    return best if best.state >= State.UNKNOWN and not is_retrying else latest


def group_by_delivery(events: Iterable[LedgerEvent]) -> dict[int, list[LedgerEvent]]:
    """Group one notification's events by address key. Of those before its last replay, only `delivered` is kept."""
    changes = [event for event in events if event.step != ANNOTATION_STEP]
    last_replay = max((event.step // STEPS_PER_REPLAY for event in changes), default=0)
    grouped = defaultdict(list)
    for event in changes:
        if event.step // STEPS_PER_REPLAY == last_replay or event.state == State.DELIVERED:
            grouped[event.address].append(event)
    return grouped


def compute_outcome(events: Iterable[LedgerEvent]) -> int:
    """Return the best outcome among one notification's deliveries, or `QUEUED` if none has one."""
    best = max(
        (select_deciding_event(group).state for group in group_by_delivery(events).values()),
        default=State.QUEUED,
    )
    return best if best > State.RETRYING else State.QUEUED
