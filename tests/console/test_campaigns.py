import csv
import io
from base64 import b64decode
from datetime import UTC, datetime, timedelta

import openpyxl
import pytest

from ray_notify.campaigns.launch import register_campaign
from ray_notify.campaigns.repository import fetch_campaign
from ray_notify.campaigns.status import list_campaigns
from ray_notify.console import drafts
from ray_notify.users.preferences import set_preference
from tests.campaigns.support import build_spec, run_campaign, wait_until_ended
from tests.system import build_template_source, build_token

VOUCHER_TEMPLATE = """
[params]
code = "secret"
amount = "integer"
shop = "string"
[locales.en]
push.body = "{shop}: {amount} off with {code}"
"""
UPLOAD_PATH, LAUNCH_PATH = "/new-campaign/upload", "/new-campaign/launch"


async def submit_draft(console, template="marketing", file=None, **fields):
    form = await console.get_page("/new-campaign", template=template)
    fields = {"name": "spring", "audience": "file" if file else "all"} | fields
    return await console.submit_form(form, UPLOAD_PATH, file or ("", b""), **fields)


async def test_a_file_is_validated_tested_and_sent_and_no_page_shows_its_secrets(system, console):
    await system.create_users(5)
    await system.publish_templates(voucher=build_template_source("marketing", VOUCHER_TEMPLATE))
    await console.sign_in("campaigns")
    file = "may.csv", b"ID;Code;Amount;Notes\nc1;SECRET1;5;x\nc2;SECRET2;10\nc3;SECRET3;ten\n=1+1;SECRET4;1\n"
    incomplete = await submit_draft(console, "voucher", file)
    assert incomplete.status == 422 and "Missing param 'shop'" in incomplete.text
    assert "may.csv is uploaded" in incomplete.text and "param.code" not in incomplete.forms[UPLOAD_PATH]
    completed = await console.submit_form(incomplete, UPLOAD_PATH, **{"param.shop": "Acme"})
    assert "Reach 2 of 2" in completed.text

    page = await submit_draft(console, "voucher", file, **{"param.shop": "Acme"})
    for expected_text in (
        "Read 4 rows",
        "Ignored columns: notes",
        "Rows left out: 2",
        "Acme: 5 off with 123456",
    ):
        assert expected_text in page.text
    (link,) = (href for href in page.list_attribute_values("href") if href.startswith("data:text/csv"))
    rejects = b64decode(link.partition(",")[2]).decode("utf-8-sig")
    assert [row[:2] for row in csv.reader(io.StringIO(rejects))][1:] == [["4", "c3"], ["5", "'=1+1"]]

    unknown = await console.submit_form(page, "/new-campaign/test", test_to="nobody")
    assert unknown.status >= 400 and LAUNCH_PATH in unknown.forms
    tested = await console.submit_form(unknown, "/new-campaign/test", test_to="c5")
    assert "Test to c5: The provider accepted it (push). The file has no usable row" in tested.text
    assert await list_campaigns(system.backend) == []

    for _ in range(2):  # a double click
        assert (await console.submit_form(tested, LAUNCH_PATH)).path == "/campaigns/spring"
    await wait_until_ended(system)
    bodies = {message.body for message in system.simulator.messages()}
    assert bodies == {"Acme: 5 off with 123456", "Acme: 5 off with SECRET1", "Acme: 10 off with SECRET2"}
    assert system.simulator.count() == 3
    results = await console.get_page("/campaigns/spring")
    assert "Total 2 Sent 2" in results.text
    assert "SECRET" not in incomplete.html + page.html + tested.html + results.html + rejects


async def test_the_review_shows_defaults_blocked_tests_and_postponed_users(system, admin):
    await system.create_users(2, timezone="'Asia/Tokyo'")
    await set_preference(system.backend, "c1", "push", "marketing", False, "api")
    page = await submit_draft(admin, file=("a.csv", b"id,text\nc1,one\nc1,one\nc2,\n"))
    assert "Read 3 rows: 2 users, 1 repeat and 0 left out" in page.text
    assert "The column 'text' is blank for 1 user" in page.text
    assert "note good" not in page.list_attribute_values("class")
    page = await admin.submit_form(page, "/new-campaign/test", test_to="c1")
    assert "Test to c1: Not sent: the user opted out" in page.text
    assert "note good" not in page.list_attribute_values("class")
    assert "1 user would get the template's default for 'text'" in page.text

    past_start = {"start": "local", "time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M}"}
    assert "local time is past for 1" in (await submit_draft(admin, **past_start)).text
    assert "local time is past" not in (await submit_draft(admin, send_late="true", **past_start)).text
    page = await submit_draft(admin, where="plan=pro", allow_unknown="true")
    assert (await admin.submit_form(page, LAUNCH_PATH)).path == "/campaigns/spring"


async def test_the_resend_button_requeues_failed_users_and_then_disappears(system, console):
    await system.create_user("ios")
    await system.create_user(("ios", build_token(7)))
    system.simulator.configure("ios", answers={build_token(7): ["PayloadEmpty"]})
    assert (await run_campaign(system)).counts == {"accepted": 1, "failed": 1}
    resend = "/campaigns/spring/resend"
    await console.sign_in("campaigns")
    page = await console.submit_form(await console.get_page("/campaigns/spring"), resend)
    assert page.path == "/campaigns/spring" and "Users queued again: 1." in page.text
    assert (await wait_until_ended(system)).counts == {"accepted": 2} and system.simulator.count() == 2
    page = await console.get_page("/campaigns/spring")
    assert resend not in page.forms and "Total 2 Sent 2" in page.text


async def test_invalid_input_keeps_the_draft_and_launches_nothing(idle_system, console):
    await idle_system.create_users(3)
    await console.sign_in("campaigns")
    invalid_inputs = [
        ({"audience": "file"}, "Choose the audience"),
        ({"audience": "topic"}, "Choose the audience"),
        ({"where": "plan"}, "expected a condition"),
        ({"where": "plna=pro"}, "no user has the attribute 'plna'"),
        ({"audience": "topic", "topic": "nwes"}, "No user follows the topic 'nwes'"),
        ({"start": "at"}, "date and time"),
        ({"start": "local", "time": "2001-01-01T09:00"}, "long past"),
        ({"holdout": "100"}, "less than 100"),
        ({"deadline": "soon"}, "expected a duration"),
        ({"param.percent": "ten"}, "'percent'"),
        ({"file": ("a.csv", b"name\nAda\n")}, "id"),
        ({"file": ("a.xlsx", b"not a workbook")}, "a.xlsx"),
    ]
    for fields, expected_text in invalid_inputs:
        page = await submit_draft(console, "offer", **fields)
        assert (page.status, page.forms[UPLOAD_PATH]["name"]) == (
            422,
            "spring",
        ) and expected_text in page.text, fields

    notice = await submit_draft(console, "transactional", service_notice="true")
    assert (await console.submit_form(notice, LAUNCH_PATH)).status == 403
    assert await list_campaigns(idle_system.backend) == []

    valid_draft = await submit_draft(console, file=("a.csv", b"id\nc1\n"))
    editing = await console.submit_form(valid_draft, "/new-campaign/edit")
    rejected = await console.submit_form(editing, UPLOAD_PATH, ("b.csv", b"id\nnobody\n"))
    assert "upload" not in rejected.forms[UPLOAD_PATH]
    await console.submit_form(valid_draft, LAUNCH_PATH)
    assert "choose a new name" in (await submit_draft(console)).text


@pytest.mark.settings(default_timezone="Asia/Tokyo")
async def test_every_option_is_stored_and_every_action_changes_the_state(idle_system, admin, monkeypatch):
    await idle_system.create_users(40, attributes="""'{"plan": "pro"}'""")
    monkeypatch.setattr(drafts, "FORECAST_SAMPLE_SIZE", 10)
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for cell in ("id", *(f"c{n}" for n in range(1, 31))):
        workbook.active.append([cell])
    workbook.save(buffer)
    day = (datetime.now(UTC) + timedelta(3)).date()
    options = {"rate": "50", "canary": "10", "holdout": "5", "deadline": "2h", "channel": "push"}
    options |= {"where": "plan=pro\r\n", "start": "at", "time": f"{day}T09:00", "param.percent": "35"}
    page = await submit_draft(admin, "offer", ("Spring.XLSX", buffer.getvalue()), **options)
    assert "estimated from a sample" in page.text and "Take 35% off" in page.text
    page = await admin.submit_form(page, "/new-campaign/review", exact="true", locale="de")
    assert "on today's data" in page.text and "Sparen Sie 35" in page.text

    page = await admin.submit_form(page, LAUNCH_PATH)
    spec = (await fetch_campaign(idle_system.backend.general_pool, "spring"))["spec"]
    assert [spec[name] for name in ("rate", "canary", "holdout", "deadline")] == [50, 10, 5, 7200]
    assert (spec["channels"], spec["audience"]["where"]) == (["push"], ["plan=pro"])
    assert f"Start {day} 00:00:00 UTC" in page.text and "when its audience is selected" in page.text
    for action, state in (
        ("pause", "paused"),
        ("approve", "paused"),
        ("resume", "scheduled"),
        ("cancel", "cancelled"),
    ):
        page = await admin.submit_form(page, f"/campaigns/spring/{action}")
        assert f"spring {state}" in page.text
    assert list(page.forms) == ["/sign-out"]
    assert "spring" in (await admin.get_page("/campaigns", state="cancelled")).text
    assert "spring" not in (await admin.get_page("/campaigns", state="running")).text


async def test_a_campaign_that_awaits_its_job_is_shown_as_starting(idle_system, admin):
    await register_campaign(idle_system.backend, build_spec(), for_job=True)
    for path in "/campaigns", "/campaigns/spring":
        assert "starting" in (await admin.get_page(path)).text
