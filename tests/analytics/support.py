"""Inserts campaigns, slices and ledger entries directly, and computes the states that the ledger implies."""

import time
from collections import Counter

from ray_notify.analytics.report import build_report
from ray_notify.model.reports import ReportQuery
from ray_notify.model.states import State
from ray_notify.outcomes import ledger
from ray_notify.outcomes.slices import NewSlice
from ray_notify.policy import outcome


async def add_campaign(backend, name, template="marketing"):
    return await backend.general_pool.fetchval(
        """INSERT INTO campaigns (name, template, category, channels, state)
           VALUES ($1, $2, 'marketing', '{push,email}', 'running') RETURNING key""",
        name,
        template,
    )


async def add_slice(
    backend, user_keys, campaign=0, *, holdout=False, template="marketing", due_at=None, **overrides
):
    slice_id = await backend.general_pool.fetchval("SELECT next_id_block()")
    leading_fields = (
        slice_id,
        due_at or time.time(),
        None,
        campaign,
        2,
        False,
        False,
        False,
        holdout,
        template,
    )
    new_slice = NewSlice(*leading_fields, "marketing", ["push", "email"], list(user_keys))._replace(
        **overrides
    )
    await backend.general_pool.execute("SELECT add_slices($1::new_slice[])", [new_slice])
    return slice_id


async def add_routed_slice(backend, user_keys, campaign=0, **overrides):
    """Add a slice that has already ended, so that only the test writes its ledger entries."""
    slice_id = await add_slice(backend, user_keys, campaign, **overrides)
    await backend.general_pool.execute("UPDATE slices SET ended_at = now() WHERE base = $1", slice_id)
    return slice_id


async def append_entry(backend, slice_id, positions, state, reason="", channel=0, **fields):
    positions, gateway = list(positions), ("ios", "email", "sms")[channel]
    addresses = [3 * position + channel + 1 for position in positions]
    await ledger.append_entries(
        backend.general_pool,
        [ledger.LedgerEntry(slice_id, positions, addresses, state, reason, gateway, channel, **fields)],
    )


async def fetch_report(backend, **query):
    result = await build_report(backend, ReportQuery(**query))
    assert (result.behind_seconds, result.problem) == (0, None)
    return result


def get_state_counts(row):
    return Counter(row.states) + Counter(queued=row.funnel.pending)


async def count_ledger_states(backend):
    """Return the counts of notifications by state, and of deliveries by state."""
    notifications, deliveries = Counter(), Counter()
    for (slice_id,) in await backend.general_pool.fetch("SELECT base FROM slices"):
        for events in (await ledger.fetch_events(backend.general_pool, slice_id, range(1024))).values():
            if groups := outcome.group_by_delivery(events):
                notifications[State(outcome.compute_outcome(events)).label] += 1
            states = [
                outcome.select_deciding_event(group).state for address, group in groups.items() if address
            ]
            deliveries.update(State(state if state > State.RETRYING else 0).label for state in states)
    return notifications, deliveries
