"""Decides, when a notification's deliveries on one channel have finished, whether and when the next channel starts."""

from collections import defaultdict
from collections.abc import Iterable

from ray_notify.eligibility.routes import NO_ADDRESSES, RouteCache, fetch_addresses
from ray_notify.model.settings import Settings
from ray_notify.model.states import State
from ray_notify.outcomes import ledger
from ray_notify.outcomes.ledger import LedgerEntry
from ray_notify.outcomes.slices import Slice
from ray_notify.policy.fallback import (
    FALLBACK_DONE,
    can_escalate,
    can_fall_back_after,
    find_channel_index_after_failure,
    is_timer_started_at_routing,
)
from ray_notify.policy.outcome import ANNOTATION_STEP, compute_outcome
from ray_notify.queue.rows import RouteRow
from ray_notify.store.postgres import Connection, fetch_dict
from ray_notify.store.queries import Queries

sql = Queries("transaction")


class FallbackScheduler:
    """For one slice, inside the transaction that has locked it and appended its new ledger entries."""

    def __init__(self, settings: Settings, db: Connection, slice: Slice, now: float) -> None:
        self._settings, self._db, self._slice, self._now = settings, db, slice, now
        self._category = settings.get_category(slice.category)

    async def schedule_fallbacks(
        self, finished_positions: Iterable[int], new_entries: Iterable[LedgerEntry]
    ) -> list[RouteRow]:
        """Return the route rows for the next channels, and set FALLBACK_DONE where there is no next channel."""
        slice, category = self._slice, self._category
        escalates = can_escalate(category, slice.campaign)
        channel_indices = slice.channel_indices
        outcomes = slice.outcomes
        pending_counts = slice.pending_counts
        undecided = {position for position in finished_positions if channel_indices[position] < FALLBACK_DONE}
        after_failure = await self._review_ledger(undecided if escalates else (), new_entries)
        groups: dict[tuple[int, float], list[int]] = defaultdict(list)  # positions by channel index and delay
        for position, channel_index in after_failure.items():
            channel_indices[position] = channel_index
            groups[channel_index, 0].append(position)
        min_sent_state, delivered = int(State.UNKNOWN), int(State.DELIVERED)
        for position in undecided.difference(after_failure):
            channel_index, outcome = channel_indices[position], outcomes[position]
            if outcome == delivered:
                channel_indices[position] = FALLBACK_DONE
            elif pending_counts[position]:
                continue
            elif outcome < min_sent_state and can_fall_back_after(outcome, category, slice.campaign):
                groups[channel_index, 0].append(position)
            elif outcome < min_sent_state or not escalates or channel_index == len(slice.channels):
                channel_indices[position] = FALLBACK_DONE
            elif not is_timer_started_at_routing(category, slice.campaign):
                groups[channel_index, category.escalate_after or 0].append(position)
        return [
            slice.create_route_row(sorted(positions), channel_index, self._now + delay, category.ttl)
            for (channel_index, delay), positions in groups.items()
        ]

    async def _review_ledger(
        self, escalating_positions: Iterable[int], new_entries: Iterable[LedgerEntry]
    ) -> dict[int, int]:
        """Recompute outcomes that one byte cannot decide. Returns, by position, the channel index after a failure.

        There are two such cases. A bounce lowers an outcome, and can arrive before the acceptance that it overrides.
        And an earlier channel's acceptance hides a later channel's failure.
        """
        slice = self._slice
        positions = slice.changed_positions.intersection(slice.bounced_positions) | {
            position
            for position in escalating_positions
            if 1 < slice.channel_indices[position] < len(slice.channels)
            and State.UNKNOWN <= slice.outcomes[position] < State.DELIVERED
        }
        if not positions:
            return {}
        # Only a new event of a delivery can start a channel. Otherwise the end of a route row would start it again.
        positions_with_new_events = {
            position
            for entry in new_entries
            if entry.slice_id == slice.id and entry.channel is not None and entry.step != ANNOTATION_STEP
            for position in entry.positions
        }
        next_indices = {}
        for position, events in (await ledger.fetch_events(self._db, slice.id, positions)).items():
            slice.outcomes[position] = compute_outcome(events)
            index = find_channel_index_after_failure(
                self._category, slice.campaign, slice.channels, events, self._now
            )
            # Secret params are erased when a notification ends, so it cannot start again.
            restartable_indices = (index,) if slice.secret else (index, FALLBACK_DONE)
            if (
                index
                and position in positions_with_new_events
                and slice.channel_indices[position] in restartable_indices
                and not slice.pending_counts[position]
                and slice.outcomes[position] != State.DELIVERED
            ):
                next_indices[position] = index
        return await self._select_routable(next_indices) if next_indices else {}

    async def _select_routable(self, channel_indices: dict[int, int]) -> dict[int, int]:
        """Keep the users who have an address at their index or later. Others would be `queued` only to end again."""
        slice, settings = self._slice, self._settings
        user_keys = (await fetch_dict(self._db, sql.list_user_keys, [slice.id]))[slice.id]
        addresses = await fetch_addresses(
            self._db, settings, [user_keys[position] for position in channel_indices], slice.channels
        )
        routes = {
            index: RouteCache(settings, slice.category, slice.campaign, slice.channels, index)
            for index in set(channel_indices.values())
        }
        routable = {}
        for position, index in channel_indices.items():
            _, address_infos = addresses.get(user_keys[position], NO_ADDRESSES)
            if routes[index][address_infos].targets:
                routable[position] = index
        return routable
