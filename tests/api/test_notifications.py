import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from ray_notify.outcomes import expiry
from tests.system import wait_until

URL = "/v1/notifications"
RECEIPT = {"to": "u1", "template": "receipt", "params": {"amount": 12}}
STORED_ROW_COUNT_QUERY = (
    "SELECT (SELECT count(*) FROM notifications) + (SELECT count(*) FROM requests) + count(*) FROM queue"
)


async def post_notification(api, template, to="u1", **fields):
    response = await api.post(URL, json={"to": to, "template": template} | fields)
    assert response.status_code == 202, response.text
    return response.json()["id"]


async def test_a_send_is_committed_before_its_response_and_has_a_status(idle_system, api):
    await idle_system.create_user("ios")
    id = await post_notification(api, **RECEIPT)
    assert (await api.get(f"{URL}/{id}")).json()["state"] == "queued"
    await idle_system.start_tasks()
    await idle_system.wait_for_state(id, "accepted")
    assert (await api.get(f"{URL}/{id}")).json()["deliveries"] == [
        {"channel": "push", "gateway": "ios", "state": "accepted", "reason": None, "attempts": 1}
    ]


async def test_concurrent_requests_with_one_key_get_the_same_id(idle_system, api):
    await idle_system.create_user("ios")
    key = {"Idempotency-Key": "paid-1"}
    responses = await asyncio.gather(*(api.post(URL, json=RECEIPT, headers=key) for _ in range(20)))
    assert len({response.json()["id"] for response in responses}) == 1
    assert sum("Idempotent-Replayed" not in response.headers for response in responses) == 1
    conflict = await api.post(URL, json=RECEIPT | {"params": {"amount": 13}}, headers=key)
    assert conflict.status_code == 422 and "different request" in conflict.text
    assert await post_notification(api, **RECEIPT, idempotency_key="paid-2") != responses[0].json()["id"]


async def test_separate_transactions_that_race_for_a_key_store_it_once(idle_system):
    user = await idle_system.create_user("ios")
    ids = await asyncio.gather(
        *(idle_system.send_notification(user, "social", idempotency_key="k") for _ in range(16))
    )
    assert len(set(ids)) == 1 and await idle_system.get_state_counts() == {"queued": 1}


async def test_invalid_input_reports_its_cause_and_stores_nothing(idle_system, api):
    await idle_system.create_user("ios")
    bodies = [
        (400, "not JSON", b"{"),
        (400, "not JSON", b'{"to": "\xff"}'),
        (400, "not JSON", b'{"to": "\\ud800"}'),
        (400, "not JSON", b"[" * 100_000),
        (422, "JSON object", b"[]"),
        (413, "4 MiB", b" " * (5 << 20)),
        (
            422,
            "params must be JSON",
            b'{"to":"u1","template":"otp","params":{"text":%s}}' % (b"[" * 500 + b"]" * 500),
        ),
    ]
    changes = [
        ("unknown user", {"to": "nobody"}),
        ("to.user id", {"to": "u\0"}),
        ("to.user id", {"to": 1.5}),
        ("either email or phone", {"to": {}}),
        ("not an email address", {"to": {"email": "a\0@example.com"}}),
        ("not a phone number", {"to": {"phone": "12"}}),
        ("locale", {"to": {"email": "a@example.com", "locale": "\0"}}),
        ("did you mean 'receipt'", {"template": "reciept"}),
        ("unknown template", {"template": "\0"}),
        ("did you mean 'params'", {"parms": {}}),
        ("missing param 'amount'", {"params": {}}),
        ("must be a number", {"params": {"amount": "twelve"}}),
        ("64 bits", {"params": {"amount": 10**30}}),
        ("NUL", {"params": {"amount": 1, "order": "\0"}}),
        ("too long", {"params": {"amount": 1, "order": "x" * 100_000}}),
        ("not stricter", {"category": "otp"}),
        ("channels", {"channels": ["fax"]}),
        ("timezone", {"send_at": "2030-01-01T00:00:00"}),
        ("a year ahead", {"send_at": "9999-12-31T23:59:59-12:00"}),
        ("duration", {"delay": "soon"}),
        ("delay", {"delay": -1}),
        ("digest_key needs", {"digest_key": "k"}),
        ("idempotency_key", {"idempotency_key": "k" * 256}),
    ]
    responses = [(status, cause, await api.post(URL, content=body)) for status, cause, body in bodies]
    responses += [(422, cause, await api.post(URL, json=RECEIPT | change)) for cause, change in changes]
    for id in ("abc", "-1", "0", "9" * 19, "9" * 400, "١٢"):
        responses += [
            (404, "no notification", await api.request(method, f"{URL}/{id}")) for method in ("GET", "DELETE")
        ]
    responses.append(
        (422, "1 to 1000", await api.post(f"{URL}/batch", json={"notifications": [RECEIPT] * 1001}))
    )
    responses.append(
        (401, "Bearer", await api.post(URL, json=RECEIPT, headers={"Authorization": "Bearer no"}))
    )
    for status, cause, response in responses:
        content_type = response.headers["content-type"]
        assert (response.status_code, content_type) == (status, "application/problem+json"), cause
        assert cause in response.json()["detail"]
    assert await idle_system.backend.general_pool.fetchval(STORED_ROW_COUNT_QUERY) == 0


async def test_a_batch_has_a_result_for_each_request(idle_system, api):
    await idle_system.create_user("ios")
    keyed = RECEIPT | {"idempotency_key": "k"}
    batch = [keyed, 7, RECEIPT | {"to": "nobody"}, keyed, keyed | {"params": {"amount": 1}}]
    results = (await api.post(f"{URL}/batch", json={"notifications": batch})).json()["results"]
    assert [result["status"] for result in results] == [202, 422, 422, 202, 422]
    assert results[3] == results[0] | {"replayed": True}
    assert (await api.post(f"{URL}/batch", json={"notifications": [7]})).json()["results"][0]["status"] == 422
    assert await idle_system.get_state_counts() == {"queued": 1}


async def test_ten_equal_requests_send_one_email_and_record_the_repeats(system, api):
    await system.create_user(email="a@example.com")
    (id,) = {await post_notification(api, **RECEIPT) for _ in range(10)}
    await system.wait_until_idle()
    annotation_count = await system.backend.general_pool.fetchval(
        "SELECT count(*) FROM ledger WHERE reason = 'repeat'"
    )
    assert (system.simulator.count(), annotation_count) == (1, 9)
    await system.backend.general_pool.execute("UPDATE requests SET expires_at = now()")
    assert await post_notification(api, **RECEIPT) != id


async def test_a_request_that_ended_unsent_can_be_repeated_immediately(system, api):
    await system.create_user()
    first = await post_notification(api, **RECEIPT)
    await system.wait_for_state(first, "unreachable")
    assert await post_notification(api, **RECEIPT) != first


@pytest.mark.settings(categories={"ride": {"throttle": "2/hour"}}, limits={"fuse": ["8/2d"]})
@pytest.mark.parametrize(
    ("template", "sent_count", "reason"), [("ride", 2, "throttled"), ("transactional", 8, "fuse")]
)
async def test_limits_stop_repeated_sends_with_different_params(system, api, template, sent_count, reason):
    await system.create_user("ios")
    ids = [await post_notification(api, template, params={"text": str(n)}) for n in range(sent_count + 4)]
    await system.wait_until_idle()
    reasons = [(await system.get_status(id))["reason"] for id in ids]
    assert (system.simulator.count(), reasons.count(reason)) == (sent_count, 4)


async def test_a_send_to_a_direct_address_does_not_change_the_user(system, api):
    await system.create_user("ios", email="old@example.com")
    await system.wait_until_ended(
        await post_notification(api, **RECEIPT | {"to": {"id": "u1", "email": "new@example.com"}})
    )
    assert [message.address for message in system.simulator.messages()] == ["new@example.com"]
    assert (await api.get("/v1/users/u1")).json()["email"] == "old@example.com"


async def test_schedule_and_cancel(system, api):
    await system.create_user("ios")
    send_at = datetime.now(UTC) + timedelta(seconds=0.7)
    scheduled_id = await post_notification(api, "ride", send_at=send_at.isoformat())
    by_id = await post_notification(api, "ride", delay="1h")
    by_key = await post_notification(api, "ride", delay=3600, cancel_key="k")
    assert (await api.delete(f"{URL}/{by_id}")).json()["state"] == "cancelled"
    assert (await api.delete(URL, params={"cancel_key": "k"})).json()["cancelled"] == [by_key]
    await system.wait_for_state(scheduled_id, "accepted")
    assert system.simulator.received()[0].at >= send_at.timestamp()
    assert (await api.delete(f"{URL}/{scheduled_id}")).json()["state"] == "accepted"

    later_id = await post_notification(api, "ride", delay=3600, cancel_key="k")
    await system.make_rows_due()
    await system.wait_for_state(later_id, "accepted")
    await system.wait_until_idle()
    assert system.simulator.count() == 2


@pytest.mark.settings(limits={"backlog": 100})
async def test_overload_rejects_and_sheds_by_lane(idle_system, api):
    system = idle_system
    users = await system.create_users(150)
    await system.send_notifications(users, "social", delay="1h")  # scheduled, so not in the backlog
    for template, size in ("marketing", 60), ("social", 45), ("ride", 55):
        await system.send_notifications(users[:size], template, params={"text": "first"})

    async def post_to_each_lane():
        bodies = [{"to": "c150", "template": name} for name in ("ride", "social", "marketing")]
        return [await api.post(URL, json=body) for body in bodies]

    await expiry.shed_excess_backlog(system.backend, system.rng)
    shed_query = "SELECT array_agg(template) FROM slices WHERE counts[6] > 0"
    assert await system.backend.general_pool.fetchval(shed_query) == ["marketing"]
    responses = await post_to_each_lane()
    assert [response.status_code for response in responses] == [202, 429, 429] and responses[1].headers[
        "Retry-After"
    ]

    await system.send_notifications(users, "transactional")
    await expiry.shed_excess_backlog(system.backend, system.rng)
    assert await system.get_state_counts() == {"shed": 105, "queued": 150 + 55 + 1 + 150}
    await system.start_tasks()

    async def is_every_lane_accepting():
        return [response.status_code for response in await post_to_each_lane()] == [202] * 3

    await wait_until(is_every_lane_accepting)


@pytest.mark.settings(limits={"backlog": 10})
async def test_rows_that_a_crashed_gateway_may_have_sent_are_not_shed(idle_system):
    system = idle_system
    users = await system.create_users(20)
    await system.send_notifications(users[:12], "marketing")
    await system.backend.general_pool.execute("UPDATE queue SET crashes = 1")
    await system.send_notifications(users[12:], "marketing")
    await expiry.shed_excess_backlog(system.backend, system.rng)
    assert await system.get_state_counts() == {"queued": 12, "shed": 8}


async def test_a_row_that_expires_in_the_queue_is_recorded(idle_system, api):
    await idle_system.create_user("ios")
    id = await post_notification(api, "ride")
    await idle_system.backend.general_pool.execute("UPDATE queue SET expires_at = now()")
    assert await expiry.expire_rows(idle_system.backend, idle_system.rng) == 1
    status = await idle_system.wait_until_ended(id)
    assert (status["state"], status["reason"]) == ("expired", "ttl")
