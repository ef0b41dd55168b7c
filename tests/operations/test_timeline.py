import asyncio
import sys
from subprocess import PIPE

import pytest

from ray_notify.model.timeline import TimelineQuery
from ray_notify.operations.timeline import get_timeline
from ray_notify.outcomes.slices import NewSlice
from ray_notify.privacy.erasure import erase_user
from ray_notify.store.keys import create_key
from ray_notify.users.preferences import set_preference
from tests.feedback.support import send_and_get_outcome, send_inbound_sms
from tests.support import EMAIL, PHONE
from tests.system import build_token


@pytest.mark.settings(categories={"ride": {"retry_base": "0.05s", "retry_cap": "0.1s"}})
async def test_the_timeline_has_every_decision_attempt_and_result_but_no_params(system, api):
    system.simulator.configure("ios", answers={build_token(100): ["fail", "dead"]})
    system.simulator.configure("sms", callbacks=1, feedback_delay=0.2)
    user = await system.create_user("ios", receipts=True, email=EMAIL, phone=PHONE)
    ride = await system.send_notification(user, "ride", params={"text": "hunter2"})
    await system.wait_for_state(ride, "delivered")
    await set_preference(system.backend, user, "email", "*", False, "test")
    await send_and_get_outcome(system, user, "marketing")
    await send_and_get_outcome(system, await system.create_user("ios"), "social")

    response = await api.get(f"/v1/users/{user}/timeline")
    assert "hunter2" not in response.text
    timeline = response.json()
    offer, ride = timeline["notifications"]
    assert offer["events"][-1]["text"] == "Not sent: the address is unsubscribed"
    assert [(e["address"], e["state"], e["attempts"]) for e in ride["events"] if not e["evidence"]] == [
        (build_token(100), "queued", 0),
        (build_token(100), "retrying", 1),
        (build_token(100), "unreachable", 2),
        (PHONE, "queued", 0),
        (PHONE, "accepted", 1),
    ]
    assert (ride["state"], ride["events"][-1]["evidence"]) == ("delivered", True)
    assert [(change["category"], change["source"]) for change in timeline["consent"]] == [("*", "test")]
    assert {item["channel"]: item["marks"] for item in timeline["addresses"]} == {
        "email": ["unsubscribed"],
        "sms": [],
        "push": ["dead"],
    }
    for query in ({"email": EMAIL.upper()}, {"phone": "+1 415 555 0123"}, {"token": build_token(100)}):
        assert (await api.post("/v1/timeline", json=query)).json() == timeline


async def test_the_timeline_of_an_address_without_a_user(system, api):
    await send_and_get_outcome(system, {"email": EMAIL}, "transactional")
    [sent] = (await get_timeline(system.backend, TimelineQuery(email=EMAIL))).notifications
    assert (sent.user, sent.state) == (None, "accepted")

    user = await system.create_user(phone=PHONE)
    await send_and_get_outcome(system, user, "otp")
    await send_inbound_sms(system, "STOP")
    await erase_user(system.backend, user)
    timeline = await get_timeline(system.backend, TimelineQuery(phone=PHONE))
    assert (timeline.users, timeline.notifications, timeline.addresses[0].marks) == ([], [], ["stopped"])
    assert [(change.category, change.enabled) for change in timeline.consent] == [("all", False)]


async def test_campaigns_and_single_sends_are_paginated_together(idle_system):
    system, db = idle_system, idle_system.backend.general_pool
    await system.create_users(6)
    expected = []
    for number, groups in enumerate([[[1, 2], [3, 4]], [[1, 5]], [[1, 3, 6], [2, 4]], [[3]]]):
        campaign = await db.fetchval(
            """INSERT INTO campaigns (name, template, category, channels, state)
               VALUES ($1, 'social', 'social', '{push}', 'running') RETURNING key""",
            f"blast{number}",
        )
        for keys in groups:
            slice_id = await db.fetchval("SELECT next_id_block()")
            slice = NewSlice(slice_id, 0, None, campaign, 1, *[False] * 4, "social", "social", ["push"], keys)
            await db.execute("SELECT add_slices($1)", [slice])
            if 3 in keys:
                expected.append((slice_id + keys.index(3), f"blast{number}"))
        expected.append((await system.send_notification("c3", "social", params={"text": str(number)}), None))

    actual, before = [], None
    for _ in range(3):
        page = await get_timeline(system.backend, TimelineQuery(user="c3", limit=3, before=before))
        actual += [(int(item.id), item.campaign) for item in page.notifications if item.user == "c3"]
        before = page.next
    assert (actual, before) == (expected[::-1], None)


async def test_unauthorized_and_invalid_queries_are_rejected(api, public_api, idle_system):
    send_only_headers = {
        "Authorization": f"Bearer {await create_key(idle_system.backend, 'sender', ['send'])}"
    }
    assert (await public_api.get("/v1/users/u1/timeline")).status_code == 401
    assert (await api.post("/v1/timeline", json={"user": "u1"}, headers=send_only_headers)).status_code == 403
    assert (await api.get("/v1/users/u1/timeline?limit=0")).status_code == 422
    for status, query in [
        (404, {"user": "nobody"}),
        (404, {"email": EMAIL}),
        (404, {"token": "abc"}),
        (422, {}),
        (422, {"user": "u1", "email": EMAIL}),
        (422, {"phone": "soon"}),
        (422, {"token": "\0"}),
        (422, {"user": "u1", "before": "-1"}),
    ]:
        assert (await api.post("/v1/timeline", json=query)).status_code == status, query


async def test_why_command(system, tmp_path):
    await send_and_get_outcome(system, await system.create_user(), "social")
    url = system.settings.database_url.get_secret_value()
    (tmp_path / "notify.toml").write_text(f'simulate = true\ndatabase_url = "{url}"\n')

    async def run_cli(*arguments):
        command = sys.executable, "-c", "from ray_notify.cli.main import main; main()", "why", *arguments
        process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, stdout=PIPE, stderr=PIPE)
        stdout, stderr = await process.communicate()
        return process.returncode, (stdout + stderr).decode()

    exit_code, text = await run_cli("u1")
    assert exit_code == 0 and "Unreachable: the user has no live address" in text
    exit_code, text = await run_cli()
    assert exit_code == 1 and text.endswith("give exactly one of user, email, phone and token\n")
