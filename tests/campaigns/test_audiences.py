"""Tests that a campaign reaches the intended users, at the intended time and with the intended params."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from typer.testing import CliRunner

from ray_notify.campaigns import control
from ray_notify.campaigns.audiences import AudienceSource, sql
from ray_notify.campaigns.launch import register_campaign
from ray_notify.cli.blast import app as blast_app
from ray_notify.model.campaigns import Audience
from ray_notify.users.topics import subscribe_users, unsubscribe_users
from tests.campaigns.support import build_spec, list_members
from tests.support import run_campaign, set_choice, wait_for_campaign
from tests.system import build_template_source

CAMPAIGN_BODY = {"name": "spring", "template": "marketing", "audience": "all"}
VOUCHER_TEMPLATE = """
[params]
code = { type = "secret" }
percent = { type = "integer", default = 10 }
shop = { type = "string", default = "Acme" }
[locales.en]
push.body = "{shop}: {percent} off with {code}"
"""
VOUCHER_CSV = "id,code,percent,shop_name\nc1,A,20,x\nc2,B,30,x\nc2,B,30,x\nc3,C,,x\nnobody,D,5,x\n"
TOKYO = ZoneInfo("Asia/Tokyo")
CURRENT_HOUR = datetime.now(UTC).hour


async def run_blast(system, tmp_path, template_name, *arguments):
    url = system.settings.database_url.get_secret_value()
    gateway = 'gateways.ios = { provider = "apns", topic = "com.example.app" }'
    (config := tmp_path / "notify.toml").write_text(f'simulate = true\ndatabase_url = "{url}"\n{gateway}\n')
    command = [template_name, "--name", "spring", "--config", str(config), *arguments]
    return await asyncio.to_thread(CliRunner().invoke, blast_app, command)


async def upload_vouchers(system, api):
    await system.publish_templates(voucher=build_template_source("marketing", VOUCHER_TEMPLATE))
    await system.create_users(4)
    upload = (await api.post("/v1/audiences/upload?template=voucher", content=VOUCHER_CSV)).json()
    return upload, CAMPAIGN_BODY | {"template": "voucher", "audience": {"upload": upload["id"]}}


async def make_campaign_due(system):
    await system.backend.general_pool.execute(
        "UPDATE campaigns SET start_at = now(), spec = spec || jsonb_build_object('start_at', now())"
    )
    await system.make_rows_due()


async def get_due_times(system, name="spring"):
    query = """SELECT u.id, q.due_at FROM queue q JOIN slices s ON s.base = q.slice
               JOIN campaigns c ON c.key = s.campaign JOIN users u ON u.key = ANY (s.user_keys) WHERE c.name = $1"""
    return dict(await system.backend.general_pool.fetch(query, name))


def get_tokyo_time(**offset):
    return (datetime.now(TOKYO) + timedelta(**offset)).replace(microsecond=0)


def format_local_time(time):
    return time.replace(tzinfo=None).isoformat()


async def test_a_scheduled_audience_is_selected_at_the_start(system, api):
    for _ in range(2):
        await system.create_user("ios", attributes={"last_order": "2026-11-01"})
    start_at = datetime.now(UTC) + timedelta(days=3)
    body = CAMPAIGN_BODY | {
        "audience": {"where": ["last_order<2026-12-01"]},
        "start_at": start_at.isoformat(),
    }
    (await api.post("/v1/campaigns", json=body)).raise_for_status()

    (await api.put("/v1/users/u1", json={"attributes": {"last_order": "2027-01-05"}})).raise_for_status()
    await system.create_user("ios", attributes={"last_order": "2026-10-01"})
    await system.create_user("ios", attributes={"last_order": "01/02/2026"})
    await make_campaign_due(system)

    assert await wait_for_campaign(api, "spring") == {"accepted": 2}
    assert await list_members(system) == ["u2", "u3"]
    assert (await api.get("/v1/campaigns/spring")).json()["unreadable_users"] == 1


async def test_a_scheduled_campaign_keeps_its_file_until_the_start(idle_system, api):
    system, db = idle_system, idle_system.backend.general_pool
    _, body = await upload_vouchers(system, api)
    await db.execute("UPDATE users SET locale = 'de'")
    body["audience"]["where"] = ["locale=de"]
    body["start_at"] = (datetime.now(UTC) + timedelta(days=3)).isoformat()
    (await api.post("/v1/campaigns", json=body)).raise_for_status()
    await db.execute("UPDATE uploads SET expires_at = now(); UPDATE users SET locale = 'fr' WHERE id = 'c1'")
    while await db.fetchval(sql.purge_expired_upload):
        pass
    await make_campaign_due(system)
    await system.start_tasks()

    assert await wait_for_campaign(api, "spring") == {"accepted": 2}
    assert {message.body for message in system.simulator.messages()} == {
        "Acme: 30 off with B",
        "Acme: 10 off with C",
    }


@pytest.mark.parametrize(("conditions", "accepted_count"), [(["orders<1"], 1), ([], 2)])
async def test_users_who_leave_the_audience_before_their_local_time_are_not_sent_to(
    idle_system, api, conditions, accepted_count
):
    system = idle_system
    users = [
        await system.create_user("ios", timezone="Asia/Tokyo", attributes={"orders": 0}) for _ in range(3)
    ]
    await subscribe_users(system.backend, "news", users)
    audience = {"topic": "news", "where": conditions}
    body = CAMPAIGN_BODY | {"audience": audience, "local_time": format_local_time(get_tokyo_time(hours=2))}
    assert (await api.post("/v1/campaigns", json=body)).json()["audience"] == 3

    await api.put("/v1/users/u1", json={"attributes": {"orders": 1}})
    await unsubscribe_users(system.backend, "news", ["u2"])
    await system.backend.general_pool.execute(
        "UPDATE slices SET due_at = now() + '60s'; UPDATE queue SET due_at = now() + '2s'"
    )
    await system.start_tasks()

    assert await wait_for_campaign(api, "spring") == {
        "accepted": accepted_count,
        "cancelled": 3 - accepted_count,
    }
    assert system.simulator.count() == accepted_count


@pytest.mark.settings(default_timezone="Asia/Tokyo")
async def test_users_whose_local_time_is_past_wait_for_the_next_day(idle_system, api):
    system = idle_system
    for zone in ("Asia/Tokyo", None, "UTC"):
        await system.create_user("ios", timezone=zone)
    local_time = get_tokyo_time(hours=-3)
    body = CAMPAIGN_BODY | {"local_time": format_local_time(local_time)}

    forecast = (await api.post("/v1/campaigns/dry-run", json=body)).json()
    (await api.post("/v1/campaigns", json=body)).raise_for_status()
    next_day, in_utc = local_time.timestamp() + 86400, local_time.replace(tzinfo=UTC).timestamp()
    assert await get_due_times(system) == {"u1": next_day, "u2": next_day, "u3": in_utc}
    assert forecast["postponed_to_next_day"] == 2
    assert datetime.fromisoformat(forecast["finish_at"]).timestamp() == next_day

    late_body = body | {"name": "late", "send_late": True}
    assert (await api.post("/v1/campaigns/dry-run", json=late_body)).json()["postponed_to_next_day"] == 0
    await api.post("/v1/campaigns", json=late_body)
    due_times = await get_due_times(system, "late")
    assert due_times["u1"] <= datetime.now(UTC).timestamp() and due_times["u3"] == in_utc


@pytest.mark.parametrize("action", ["approve", "resume"])
async def test_a_local_time_that_passes_before_an_approval_or_resume_moves_to_the_next_day(
    idle_system, api, action
):
    system, local_time = idle_system, get_tokyo_time(hours=1)
    await system.create_user("ios", timezone="Asia/Tokyo")
    await system.create_user("ios", timezone="UTC")
    body = CAMPAIGN_BODY | {
        "local_time": format_local_time(local_time),
        "canary": 1e-9 * (action == "approve"),
    }
    (await api.post("/v1/campaigns", json=body)).raise_for_status()
    if action == "resume":
        await api.post("/v1/campaigns/spring/pause")
    await system.backend.general_pool.execute(
        """UPDATE slices SET due_at = due_at - interval '4h'; UPDATE queue SET due_at = due_at - interval '4h';
           UPDATE campaigns SET paused_at = paused_at - interval '4h', stopped_at = stopped_at - interval '4h'"""
    )
    (await api.post(f"/v1/campaigns/spring/{action}")).raise_for_status()

    missed_at = local_time.timestamp() - 4 * 3600
    assert await get_due_times(system) == {"u1": missed_at + 86400, "u2": missed_at + 9 * 3600}


async def test_a_postponed_local_time_keeps_its_hour_across_a_clock_change(idle_system, api):
    system, london = idle_system, ZoneInfo("Europe/London")
    await system.create_user("ios", timezone="Europe/London")
    body = CAMPAIGN_BODY | {"local_time": format_local_time(get_tokyo_time(hours=1)), "canary": 1e-9}
    (await api.post("/v1/campaigns", json=body)).raise_for_status()
    noons = (datetime(2026, month, 1, 12, tzinfo=london) for month in (1, 7))
    missed_at = next(
        noon for noon in noons if noon.dst() != (datetime.now(london) + timedelta(hours=12)).dst()
    )
    await system.backend.general_pool.execute("UPDATE slices SET due_at = $1", missed_at.timestamp())
    (await api.post("/v1/campaigns/spring/approve")).raise_for_status()

    due_at = datetime.fromtimestamp((await get_due_times(system))["u1"], london)
    assert due_at.hour == 12 and due_at - datetime.now(london) < timedelta(days=1)


async def test_an_invalid_audience_is_rejected_with_its_cause(idle_system, api, tmp_path):
    system = idle_system
    await system.create_user(attributes={"plan": "free", "age": 30, "spend": "1,200", "seen": "01/02/2026"})
    await system.create_user(attributes={"plan": "pro", "age": 17, "points": "1.200", "spend": "5"})
    await system.create_user(attributes={"plan": "team", "score": "n/a"}, locale="de-DE")
    await subscribe_users(system.backend, "newsletter", ["u1"])
    unknown = {
        "plan!=fre": "no user's plan is 'fre' (did you mean 'free'?)",
        "plan=pro,taem": "(did you mean 'team'?)",
        "plna=pro": "no user has the attribute 'plna' (did you mean 'plan'?)",
        "aeg>=18": "(did you mean 'age'?)",
        "locale=de": "(did you mean 'de-DE'?)",
        "plan=pro or team": "no user's plan is 'pro or team'",
    }
    unreadable = {
        "plan=pro and age>=18": "more than one condition",
        "plan=pro,age!=18": "more than one condition",
        "age>=18 and plan=pro": "more than one condition",
        "spend>1000": "1 user: '1,200' is ambiguous",
        "spend!=1200": "'1,200' is ambiguous",
        "points>1000": "'1.200' is ambiguous",
        "age<1.200": "'1.200' is ambiguous",
        "seen>2026-01-15": "'01/02/2026' is ambiguous",
        "seen>2026-02-30": "a range needs a number, or a date",
        "score>1": "'n/a' must be a number",
    }
    cases = [({"where": [condition]}, cause) for condition, cause in (unknown | unreadable).items()]
    cases += [({"topic": "newsleter"}, "(did you mean 'newsletter'?)")]
    cases += [({"where": [text], "allow_unknown": True}, cause) for text, cause in unreadable.items()]
    for audience, cause in cases:
        for path in ("/v1/campaigns", "/v1/campaigns/dry-run"):
            response = await api.post(path, json=CAMPAIGN_BODY | {"audience": audience})
            assert response.status_code == 422 and cause in response.json()["detail"], audience
    assert (await api.get("/v1/campaigns")).json() == {"campaigns": []}

    allowed = [
        ({"where": ["plan=pro,enterprise"], "allow_unknown": True}, 1),
        ({"topic": "launch", "allow_unknown": True}, 0),
        ({"topic": "newsletter", "where": ["plan!=team"]}, 1),
        ({"where": ["spend>1", 'spend!="1,200"']}, 1),
    ]
    for index, (audience, user_count) in enumerate(allowed):
        response = await api.post(
            "/v1/campaigns", json=CAMPAIGN_BODY | {"name": f"c{index}", "audience": audience}
        )
        assert response.json()["audience"] == user_count, audience
    assert (await api.post("/v1/topics/post:1/notifications", json={"template": "social"})).status_code == 202

    arguments = "marketing", "--where", "plan!=fre", "--dry-run"
    assert "did you mean 'free'" in str((await run_blast(system, tmp_path, *arguments)).exception)
    assert (await run_blast(system, tmp_path, *arguments, "--allow-unknown")).exit_code == 0


@pytest.mark.settings(
    categories={"marketing": {"quiet_hours": f"{CURRENT_HOUR}:00-{(CURRENT_HOUR + 3) % 24}:00"}}
)
async def test_a_test_send_has_the_users_row_and_spends_no_budget(system, api):
    _, body = await upload_vouchers(system, api)
    for _ in range(3):  # the budget is two
        response = await api.post("/v1/campaigns/test", json={"campaign": body, "to": ["c2"]})
    assert [message.body for message in system.simulator.messages()] == ["Acme: 30 off with B"] * 3
    assert response.json()["outcomes"][0]["state"] == "accepted"

    await system.backend.general_pool.execute("UPDATE users SET quiet_hours = 'none'")
    assert await run_campaign(api, **body) == {"accepted": 3}


async def test_a_test_send_reports_its_outcome(system, api, tmp_path):
    _, body = await upload_vouchers(system, api)
    await set_choice(api, "c1", "push", "marketing", False)
    trial = {"campaign": body, "to": ["c1", "c4", "nobody"]}
    assert (await api.post("/v1/campaigns/test", json=trial)).status_code == 422
    assert await system.get_state_counts() == {}

    outcomes = (await api.post("/v1/campaigns/test", json=trial | {"to": ["c1", "c4"]})).json()["outcomes"]
    assert [
        (outcome["to"], outcome["state"], outcome["reason"], outcome["has_sample_params"])
        for outcome in outcomes
    ] == [
        ("c1", "suppressed", "opted_out", False),
        ("c4", "accepted", None, True),
    ]
    await set_choice(
        api, fallback_user := await system.create_user("ios", email="a@example.com"), "push", "*", False
    )
    arguments = "--audience", "all", "--test-to", "c1", "--test-to", fallback_user
    output = (await run_blast(system, tmp_path, "marketing", *arguments)).output
    assert "c1: Not sent: the user opted out" in output
    assert "u1: The provider accepted it (email)" in output or "u1: Delivery was confirmed (email)" in output


async def test_a_test_send_to_another_address_has_none_of_the_users_secrets(system, api):
    await system.publish_templates(
        voucher=build_template_source(
            "marketing", VOUCHER_TEMPLATE + 'email.subject = "{code}"\nemail.text = "x"'
        )
    )
    await system.create_users(1)
    upload = (await api.post("/v1/audiences/upload?template=voucher", content="id,code\nc1,S3CRET\n")).json()
    body = CAMPAIGN_BODY | {"template": "voucher", "audience": {"upload": upload["id"]}}
    await api.post(
        "/v1/campaigns/test", json={"campaign": body, "to": [{"id": "c1", "email": "b@example.com"}]}
    )
    await system.wait_until_idle()
    assert [message.subject for message in system.simulator.messages()] == ["123456"]


async def test_defaults_are_counted_before_the_launch(idle_system, api, tmp_path):
    upload, body = await upload_vouchers(idle_system, api)
    forecast = (await api.post("/v1/campaigns/dry-run", json=body)).json()
    assert "1 user would get the template's default for 'percent'" in "\n".join(forecast["warnings"])
    assert forecast["default_params"] == {"percent": 1, "shop": 3}
    assert [upload[name] for name in ("rows", "users", "repeats", "rejected")] == [5, 3, 1, 1]
    body["params"] = {"shop": "Acme"}
    assert (await api.post("/v1/campaigns/dry-run", json=body)).json()["default_params"] == {"percent": 1}

    (file := tmp_path / "vouchers.csv").write_text("id,text_line\nc1,a\nc1,a\nc2,\nnobody,b\n")
    output = (
        await run_blast(idle_system, tmp_path, "marketing", "--audience", f"file:{file}", "--dry-run")
    ).output
    assert "Read 4 rows: 2 users, 1 repeat and 1 left out" in output
    assert "warning: the param 'text' has no column, and the column 'text_line' is ignored" in output
    assert "warning: 2 users would get the template's default for 'text'" in output


async def test_the_dry_run_counts_attributes_that_the_template_cannot_read(system, api):
    text = """
    attributes.balance = 0
    [locales.en]
    push.body = "{user_balance, number, ::currency/EUR}"
    """
    await system.publish_templates(balance=build_template_source("marketing", text))
    for attributes in ({"balance": "1.250"}, {"balance": "n/a"}, {"balance": "12.5"}, {}):
        await system.create_user("ios", attributes=attributes)
    forecast = (await api.post("/v1/campaigns/dry-run", json=CAMPAIGN_BODY | {"template": "balance"})).json()
    assert forecast["counts"] == await run_campaign(api, "spring", "balance") == {"accepted": 2, "failed": 2}
    assert [(reason.endswith(":balance"), count) for reason, count in forecast["excluded"].items()] == [
        (True, 2)
    ]


async def test_a_job_clears_only_a_pause_that_a_job_set(idle_system, api):
    backend = idle_system.backend
    await idle_system.create_users(1)
    for name in ("paused", "resumed"):
        await register_campaign(backend, build_spec(name), for_job=True)
    await api.post("/v1/campaigns/paused/pause")
    await control.pause_campaign(backend, "paused", "job", "a resume: its Ray job was stopped")
    for name in ("paused", "resumed"):
        await control.resume_campaign(backend, name, by_job=True)

    states = {
        campaign["name"]: campaign["state"] == "paused"
        for campaign in (await api.get("/v1/campaigns")).json()["campaigns"]
    }
    assert states == {"paused": True, "resumed": False}


def test_a_missing_upload_does_not_select_all_users() -> None:
    with pytest.raises(AssertionError, match="is missing"):
        AudienceSource.from_audience(Audience(upload="a" * 32), None)
