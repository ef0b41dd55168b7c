import asyncio

from ray_notify.model.states import State
from ray_notify.policy.outcome import ANNOTATION_STEP
from ray_notify.users.repository import remove_device
from tests.feedback.support import fetch_feedback_events, list_altered_tokens, snapshot_tables
from tests.support import EMAIL
from tests.system import build_token, wait_until


def post_receipts(client, references, event="rendered"):
    return client.post(
        "/v1/receipts", json={"receipts": [{"ref": ref, "event": event} for ref in references]}
    )


def list_references(system):
    return [received.reference for received in system.simulator.received()]


async def test_a_receipt_is_recorded_once_and_updates_seen_at(system, public_api):
    id = await system.send_notification(await system.create_user("ios"), "social")
    await system.wait_until_ended(id)
    backdate_query = "UPDATE addresses SET seen_at = now() - interval '20 days'"
    await system.backend.general_pool.execute(backdate_query)
    assert (await post_receipts(public_api, list_references(system) * 2, "opened")).json() == {
        "accepted": 2,
        "refused": 0,
    }
    [delivery] = (await system.get_status(id))["deliveries"]
    assert (delivery["state"], delivery["gateway"], delivery["attempts"]) == ("delivered", "ios", 1)
    assert await fetch_feedback_events(system) == [(ANNOTATION_STEP, 0, "opened"), (0, State.DELIVERED, "")]
    assert await system.backend.general_pool.fetchval(
        "SELECT seen_at > now() - interval '1 minute' FROM addresses"
    )

    await system.backend.general_pool.execute(backdate_query)
    before = await snapshot_tables(system)
    for event in ("rendered", "opened"):
        assert (await post_receipts(public_api, list_references(system), event)).status_code == 200
    assert await snapshot_tables(system) == before


async def test_forged_and_mismatched_references_change_nothing(system, public_api):
    await system.send_notifications(
        [await system.create_user("ios"), await system.create_user(email=EMAIL)], "marketing"
    )
    await system.wait_until_idle()
    [push], [email] = ([r.reference for r in system.simulator.received(name)] for name in ("ios", "email"))
    before = await snapshot_tables(system)
    forged = [*list_altered_tokens(push), "", "é", push + "=", push[:-1]]
    assert (await post_receipts(public_api, forged)).status_code == 403
    await post_receipts(public_api, [email, *system.backend.signer.create_references([1 << 40], [1], 0)])
    assert (await post_receipts(public_api, [push] * 1001)).status_code == 422
    assert (await post_receipts(public_api, [push], "eaten")).status_code == 422
    assert await snapshot_tables(system) == before
    assert (await post_receipts(public_api, ["nonsense", push])).json() == {"accepted": 1, "refused": 1}
    assert await system.get_state_counts() == {"accepted": 1, "delivered": 1}


async def test_a_receipt_may_precede_the_send_result_and_follow_a_device_removal(system, public_api):
    system.simulator.configure("ios", latency=0.7)
    user = await system.create_user("ios")
    id = await system.send_notification(user, "social")
    await wait_until(system.simulator.count)
    await remove_device(system.backend, user, build_token(100))
    await post_receipts(public_api, list_references(system))
    assert (await system.wait_until_ended(id))["state"] == "delivered"
    states = await system.backend.general_pool.fetch("SELECT state, gateway FROM ledger ORDER BY id")
    assert list(map(tuple, states)) == [
        (State.QUEUED, "ios"),
        (State.DELIVERED, "ios"),
        (State.ACCEPTED, "ios"),
    ]


async def test_concurrent_receipts_share_transactions_and_count_once(system, public_api):
    await system.send_notifications(await system.create_users(60), "social")
    await system.wait_until_idle()
    await asyncio.gather(*(post_receipts(public_api, [ref]) for ref in list_references(system) * 2))
    assert await system.get_state_counts() == {"delivered": 60}
    assert len(await fetch_feedback_events(system)) == 60
    assert await system.backend.general_pool.fetchval("SELECT count(*) FROM ledger WHERE evidence") < 30


async def test_receipts_and_opens_of_many_simulated_devices_are_recorded(system, api):
    system.simulator.configure("ios", receipts=1, opens=1, repeat_callbacks=0.5, reorder_callbacks=True)
    await system.send_notifications(await system.create_users(2500), "social")

    async def is_all_delivered():
        return await system.get_state_counts() == {"delivered": 2500}

    await wait_until(is_all_delivered)
    await asyncio.to_thread(system.simulator.wait_for_feedback)
    assert len(await fetch_feedback_events(system)) == 5000
