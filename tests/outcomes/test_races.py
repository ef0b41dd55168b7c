"""Cancellations, pauses and erasures race with sends. Responses and states must match the simulator's log."""

import asyncio
import time
from random import Random

import pytest

from tests.support import send_notification
from tests.system import build_token

SEND_COUNT = 150
GATE_RESULT_TTL_SECONDS = 0.2  # the documented maximum age of a gate result at the write


async def create_recipient(system, index, rng):
    """Return a new user's id and addresses. No other user has these addresses."""
    addresses = {
        "ios": build_token(index),
        "email": f"user{index}@example.com",
        "phone": f"+1415555{index:04}",
    }
    kinds = rng.choice([["ios"], ["email"], ["phone"], ["ios", "email"]])
    devices = [("ios", addresses["ios"])] * ("ios" in kinds)
    user = await system.create_user(*devices, **{kind: addresses[kind] for kind in kinds if kind != "ios"})
    return user, {addresses[kind] for kind in kinds}


async def send_and_interrupt(api, user, rng):
    """Send a notification, and at random cancel it or erase the user.

    Return its id, whether the response reported it as cancelled, and the time of the response if that reported it
    as not in flight.
    """
    await asyncio.sleep(rng.uniform(0, 3))
    id = await send_notification(api, user, "updates", cancel_key=user)
    await asyncio.sleep(rng.choice([0, rng.uniform(0, 0.05), rng.uniform(0, 0.5)]))
    match rng.choice(["id", "key", "erase", "none"]):
        case "id":
            status = (await api.delete(f"/v1/notifications/{id}")).json()
            assert status["in_flight"] or status["state"] not in ("queued", "held", "retrying")
            return id, status["state"] == "cancelled", None if status["in_flight"] else time.time()
        case "key":
            result = (await api.delete("/v1/notifications", params={"cancel_key": user})).json()
            return id, id in result["cancelled"], None if id in result["in_flight"] else time.time()
        case "erase":
            result = (await api.delete(f"/v1/users/{user}")).json()
            return id, False, None if id in result["in_flight"] else time.time()
    return id, False, None


async def toggle_pauses(api, rng):
    """Pause and resume the template repeatedly, and return the intervals in which it was paused."""
    intervals = []
    for _ in range(4):
        await asyncio.sleep(rng.uniform(0.1, 0.5))
        await api.put("/v1/brakes/template/updates")
        start = time.time()
        await asyncio.sleep(rng.uniform(0.3, 0.6))
        intervals.append((start, time.time()))
        await api.delete("/v1/brakes/template/updates")
    return intervals


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.settings(
    categories={
        "updates": {"lane": "transactional", "channels": ["push", "email", "sms"], "escalate_after": "never"}
        | {"retry_base": "0.2s", "retry_cap": "0.2s"}
    },
    limits={"callback_wait": "0.5s"},
)
async def test_responses_and_states_match_the_provider_request_log(system, api, recorded_writes, seed):
    rng = Random(seed)
    system.simulator.configure(None, latency=0.05, jitter=0.2, fail=0.1, seed=seed)
    recipients = [await create_recipient(system, index, rng) for index in range(SEND_COUNT)]
    pauses, *results = await asyncio.gather(
        toggle_pauses(api, Random(seed)),
        *(send_and_interrupt(api, user, Random(rng.random())) for user, _ in recipients),
    )
    await system.wait_until_idle()

    request_log, states = system.simulator.received(), set()
    for (_, addresses), (id, reported_cancelled, final_since) in zip(recipients, results, strict=True):
        requests = [request for request in request_log if request.address in addresses]
        was_sent = any(request.accepted for request in requests)
        state = (await system.get_status(id))["state"]
        assert state == "unknown" or was_sent == (state == "accepted"), (id, state)
        assert not reported_cancelled or (not was_sent and state == "cancelled"), (id, state)
        assert final_since is None or all(request.at <= final_since for request in requests), id
        states.add(state)
    assert {"accepted", "cancelled"} <= states
    # Use write times, because arrival times are delayed when the simulator is CPU-starved.
    assert not [
        written_at
        for written_at, _ in recorded_writes
        for start, end in pauses
        if start + GATE_RESULT_TTL_SECONDS < written_at < end
    ]
