"""Every call of both clients, against the real API."""

import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from ray_notify.client import (
    AccessError,
    Address,
    Audience,
    Broadcast,
    CampaignSpec,
    Client,
    ConflictError,
    InvalidError,
    LetterFilter,
    LetterPage,
    NotFoundError,
    Notification,
    PurgeRequest,
    ReplayRequest,
)
from ray_notify.store.keys import create_key
from tests.system import build_token, wait_until

PHONE = "+14155550123"


async def check_user_calls(client, system, transport):
    await client.put_user("ann", email="ann@example.com", phone=PHONE, attributes={"name": "Ann"})
    ann = await client.put_user("ann", phone=None, locale="en_us")
    assert (ann.email, ann.phone, ann.locale) == ("ann@example.com", None, "en-US")
    for user, number in ("bob", 1), ("bob", 2), ("eve", 3):
        token = build_token(number)
        assert (await client.add_device(user, gateway="ios", token=token)).token == token
    assert await client.remove_device("bob", build_token(2)) is None
    assert [device.token for device in (await client.user("bob")).devices] == [build_token(1)]

    await client.set_preference("eve", "push", "*", enabled=False)
    assert (await client.preferences("eve")).allowed["push"]["marketing"] is False
    assert [event.enabled for event in await client.consent_history("eve")] == [False]
    assert await client.revive_address("ann@example.com") is False

    await client.subscribe("ann", "news")
    assert (await client.subscribe_many(["bob", "eve", "nobody"], "news")).unknown == ["nobody"]
    assert (await client.unsubscribe_many(("eve",), "news")).changed == 1
    await client.unsubscribe("ann", "news")
    assert (await client.topics_of("bob"), (await client.topic("news")).subscribers) == (["news"], 1)

    assert (await client.export_user("eve")).model_dump() == transport.responses[-1].json()
    assert (await client.erase_user("eve")).users == ["eve"]
    await client.put_user("fay", email="fay@example.com")
    assert [export.user.id for export in (await client.export_address("Fay@example.com")).users] == ["fay"]
    assert (await client.erase_address("fay@example.com")).users == ["fay"]
    with pytest.raises(NotFoundError, match="no user has the id 'eve'"):
        await client.user("eve")


async def check_notification_calls(client, system, transport):
    receipt = {"to": "ann", "template": "receipt", "params": {"amount": Decimal("42.50")}}
    sent, repeated = [await client.send(**receipt, idempotency_key="paid é") for _ in range(2)]
    assert (sent.replayed, repeated.replayed, repeated.id) == (False, True, sent.id)
    await system.wait_until_ended(sent.id)
    deliveries = (await client.notification(sent.id)).deliveries
    assert [(delivery.channel, delivery.state) for delivery in deliveries] == [("email", "accepted")]
    assert "$42.50" in system.simulator.messages("ann@example.com")[0].text
    for timeline in (
        await client.timeline("ann", limit=1),
        await client.address_timeline(email="ann@example.com"),
    ):
        assert [item.id for item in timeline.notifications] == [sent.id]

    scheduled = await client.send(to="bob", template="ride", send_at=datetime.now(UTC) + timedelta(1))
    assert (await client.cancel(scheduled.id)).state == "cancelled"
    reminder = await client.send(to="bob", template="ride", delay=timedelta(hours=1), cancel_key="a&b=c/#")
    assert await client.cancel_by_key("a&b=c/#") == [reminder.id]

    like = Notification(to="bob", template="new_likes", params={"name": "Ana"}, digest_key="post")
    code = {"to": Address(phone=PHONE), "template": "login_code", "params": {"code": "123456"}}
    results = await client.send_batch([like, like, code, {"to": "bob", "template": "absent"}])
    assert [(result.status, result.replayed) for result in results] == [(202, False)] * 3 + [(422, None)]
    assert results[0].id == results[1].id and "absent" in results[3].detail
    await client.cancel(results[0].id)

    assert {summary.name: summary.category for summary in await client.templates()}["login_code"] == "otp"
    assert "Hi Ann" in (await client.preview("offer", user="ann")).email.text
    preview = await client.preview("ride", params={"text": "Привет"})
    assert (preview.sms.encoding, preview.push.body) == ("UCS-2", "Привет")
    assert preview.model_dump(exclude_unset=True) == transport.responses[-1].json()


async def check_campaign_calls(client, system, transport):
    async def wait_for_campaign_end(name):
        async def get_status_if_ended():
            status = await client.campaign(name)
            return status.ended and status

        return await wait_until(get_status_if_ended)

    file = system.settings.folder / "May.TSV"
    file.write_text("id\tpercent\nbob\t35\n" + "nobody\t5\n" * 10_000)  # several chunks
    upload = await client.upload_audience(file, template="offer")
    assert (upload.users, upload.rejected) == (1, 10_000)
    spec = CampaignSpec(name="may", template="offer", audience=Audience(upload=upload.id), canary=0.001)
    assert (await client.dry_run(spec, sample=100)).by_channel == {"push": 1}
    (test_send_id,) = await client.test_campaign(spec, to=[{"email": "me@example.com"}])
    assert (await system.wait_until_ended(test_send_id))["state"] == "accepted"

    assert (await client.launch_campaign(spec)).audience == 1
    assert (await client.pause_campaign("may")).state == "paused"
    assert [campaign.name for campaign in await client.campaigns(state="paused")] == ["may"]
    assert (await client.resume_campaign("may")).state == "running"
    system.simulator.configure("ios", answers={build_token(1): ["PayloadEmpty"]})
    await client.approve_campaign("may")
    assert (await wait_for_campaign_end("may")).counts == {"failed": 1}
    assert await client.resend_campaign("may") == 1
    await system.wait_until_idle()
    assert "35% off" in system.simulator.messages(build_token(1))[0].body
    with pytest.raises(ConflictError, match="other canary"):
        await client.launch_campaign(spec.model_copy(update={"canary": 1}))

    message = Broadcast(template="social", start_at=datetime.now(UTC) + timedelta(1))
    first, second = [await client.notify_topic("news", message, idempotency_key="k") for _ in range(2)]
    assert (first.name, first.audience, first.state) == (second.name, None, "scheduled")
    assert (await client.cancel_campaign(first.name)).state == "cancelled"


async def check_operation_calls(client, system, transport):
    assert await client.pause("lane", "marketing") == ["lane:marketing"]
    assert len(await client.pause("all")) == 2 and await client.resume("all") == ["lane:marketing"]
    status = await client.status()
    assert status.model_dump() == transport.responses[-1].json()
    assert [lane.paused for lane in status.lanes] == [False, False, True]

    system.simulator.configure("ios", answers={build_token(1): ["fail", "fail"]})
    for text in "ab":
        await system.wait_until_ended(
            (await client.send(to="bob", template="ride", params={"text": text})).id
        )
    since = datetime.now(UTC) - timedelta(hours=1)
    assert [group.size for group in await client.dead_letter_groups(LetterFilter(since=since))] == [2]
    assert await client.dead_letter_groups(LetterFilter(origin="android")) == []
    newer, older = await client.dead_letters()
    assert await client.dead_letters(LetterPage(ids=[newer.id, older.id], before=newer.id)) == [older]
    assert (await client.dead_letter(older.id)).items[0].params == {"text": "a"}
    assert (await client.replay_dead_letters(ReplayRequest(ids=[]))).replayed == 0
    assert (await client.replay_dead_letters(ReplayRequest(ids=[older.id]))).replayed == 1
    assert await client.purge_dead_letters(PurgeRequest(everything=True)) == 1

    report = await client.report(by="campaign", campaign="may", since=date(2020, 1, 1))
    assert (report.query.since, report.total.funnel.sent) == (date(2020, 1, 1), 1)
    assert (await client.report_csv(by="channel")).decode("utf-8-sig").startswith("channel,")


@pytest.mark.settings(categories={"ride": {"attempts": 1}})
async def test_every_call_works_and_every_authenticated_route_has_one(system, api, client, transport):
    for check_calls in (
        check_user_calls,
        check_notification_calls,
        check_campaign_calls,
        check_operation_calls,
    ):
        await check_calls(client, system, transport)

    assert client.used_methods == {name for name in dir(Client) if not name.startswith("_")} - {"close"}
    paths = (await api.get("/openapi.json")).json()["paths"]
    authenticated_routes = {
        (method.upper(), path)
        for path in paths
        for method, operation in paths[path].items()
        if operation.get("security")
    }
    called_routes = {
        next(
            (method, path)
            for method, path in sorted(authenticated_routes)  # a literal segment sorts before "{"
            if method == response.request.method
            and re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", path), response.url.path)
        )
        for response in transport.responses
        if response.is_success
    }
    assert authenticated_routes == called_routes


@pytest.mark.parametrize("client_factory", [Client], indirect=True)
async def test_unusual_ids_stay_one_segment_and_rejections_name_the_cause(
    idle_system, api, client, client_factory, transport
):
    await client.add_device("a", gateway="android", token="b")
    unusual_ids = [
        "a/devices/b",
        ".",
        "..",
        "...",
        "../a",
        "a/",
        "a b",
        " a",
        "a%2Fb",
        "50%",
        "a?b#c",
        "a+b;c",
        "é/😀",
    ]
    for id in unusual_ids:
        assert (await client.put_user(id)).id == id
        assert (await client.timeline(id)).users == [id]
        await client.erase_user(id)
    for value in "x/y:z", "..", ".", "a%2F?#":
        await client.add_device("a", gateway="android", token=value)
        await client.remove_device("a", value)
    assert [device.token for device in (await client.user("a")).devices] == ["b"]
    assert await idle_system.backend.general_pool.fetchval("SELECT count(*) FROM users") == 1

    request_count = len(transport.responses)
    for invalid_call in (
        lambda: client.remove_device("a", ""),
        lambda: client.erase_user(None),
        lambda: client.user("\ud800"),
        lambda: client.user("a" * 70_000),
        lambda: client.send(to="a", template="ride", params={"text": object()}),
        lambda: client.dead_letters(LetterPage(ids=[])),
        lambda: client.notify_topic("news", Broadcast(template="social"), idempotency_key="a\nb"),
    ):
        with pytest.raises(InvalidError):
            await invalid_call()
    assert len(transport.responses) == request_count

    with pytest.raises(InvalidError, match="did you mean 'receipt'"):
        await client.send(to="a", template="reciept")
    with pytest.raises(InvalidError, match="timezone"):
        await client.send(to="a", template="ride", send_at=datetime(2030, 1, 1))
    with pytest.raises(InvalidError, match="over 4 MiB"):
        await client.send(to="a", template="ride", params={"text": "x" * 2**22})
    read_key = await create_key(idle_system.backend, "reader", ["read"])
    for key, message in (read_key + "\n", "lacks the scope send"), ("rn_wrong", "send a valid key"):
        with pytest.raises(AccessError, match=message):
            await client_factory(str(api.base_url), key, transport=transport).send(to="a", template="ride")
    assert len(transport.responses) == request_count + 5  # none was retried
