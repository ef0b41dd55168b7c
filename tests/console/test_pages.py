import asyncio
import csv
import io
import threading

import pytest

from ray_notify.console import rendering
from ray_notify.console.formats import format_percent, format_seconds
from ray_notify.intake import relay
from ray_notify.simulator import Simulator
from ray_notify.users.repository import put_user
from tests.campaigns.support import run_campaign
from tests.console.support import INJECTION_MARKUP
from tests.system import wait_until

SINGLE_ATTEMPT = pytest.mark.settings(categories={"social": {"attempts": 1}, "otp": {"attempts": 1}})


def list_dead_letter_paths(page):
    links = page.list_attribute_values("href")
    return [link.removeprefix("/console") for link in links if "/dead-letters/" in link]


async def test_a_paused_lane_sends_nothing_and_the_page_counts_its_backlog(system, admin):
    page = await admin.submit_form(await admin.get_page("/live"), "/brakes/lane/social/pause")
    assert "Social paused" in page.text
    await system.send_notifications(await system.create_users(3), "social")
    page = await admin.get_page("/live")
    assert '"social": 3' in page.list_attribute_values("data-readings")[0] and system.simulator.count() == 0
    await admin.submit_form(page, "/brakes/lane/social/resume")

    async def has_sent_count():
        return '"ios": [3, 1' in (await admin.get_page("/live")).list_attribute_values("data-readings")[0]

    await wait_until(has_sent_count)


@pytest.mark.settings(outboxes={name: {"database_url": "postgres:///unused"} for name in ("a", "b", "c")})
async def test_the_live_page_shows_each_outbox_as_the_relay_last_reported_it(idle_system, admin):
    for status in (("a", 1234, 0, 90.0, None), ("b", None, None, None, INJECTION_MARKUP)):
        await idle_system.backend.general_pool.execute(relay.sql.upsert_status, *status, ["a", "b", "c"])
    page = await admin.get_page("/live")
    assert (
        f"Outbox State Rows Lag a ready 1,234 {format_seconds(90)} b stalled {INJECTION_MARKUP} – –"
        in page.text
    )
    assert "c stalled the relay is not running – –" in page.text
    assert "injected" not in page.list_attribute_values("id")


@SINGLE_ATTEMPT
async def test_a_replay_affects_only_its_group_and_only_the_inbox_shows_a_login_code(system, admin):
    ios_user = await system.create_user("ios")
    android_user = await system.create_user("android")
    sms_user = await system.create_user(phone="+12025550143")
    await system.send_notification(sms_user, "login_code", params={"code": "715204"})
    for gateway in ("ios", "android"):
        system.simulator.configure(gateway, fail=1)
    await system.send_notifications([ios_user, android_user], "social", params={"text": "a new follower"})
    await system.send_notification(ios_user, "login_code", params={"code": "715204"})
    await system.wait_until_idle()
    system.simulator.configure(None, fail=0)

    list_page = await admin.get_page("/dead-letters")
    previews = [await admin.get_page(path) for path in list_dead_letter_paths(list_page)]
    assert sorted("a new follower" in page.text for page in previews) == [False, True, True]
    assert all(("/dead-letters/replay" in page.forms) == ("a new follower" in page.text) for page in previews)
    timelines = [await admin.get_page("/users", id=user) for user in (ios_user, sms_user)]
    assert "715204" not in "".join(page.html for page in (list_page, *previews, *timelines))
    assert "715204 is your login code" in (await admin.get_page("/inbox", user=sms_user)).text
    assert "715204" not in (await admin.get_page("/inbox", user=ios_user)).text

    replayed = await admin.submit_form(
        await admin.get_page("/dead-letters", origin="android"), "/dead-letters/replay"
    )
    assert "Replayed 1." in replayed.text and "Replayed" not in (await admin.get_page("/dead-letters")).text
    await system.wait_until_idle()
    assert (system.simulator.count("android"), system.simulator.count("ios")) == (1, 0)


@SINGLE_ATTEMPT
async def test_user_text_is_escaped_and_pages_obey_the_content_security_policy(system, admin):
    await put_user(
        system.backend,
        INJECTION_MARKUP,
        {"email": "ada@example.com", "attributes": {"name": INJECTION_MARKUP}},
    )
    await system.send_notification(INJECTION_MARKUP, "offer")
    system.simulator.configure("android", fail=1)
    await system.send_notification(
        await system.create_user("ios", "android"), "social", params={"text": INJECTION_MARKUP}
    )
    await system.wait_until_idle()
    (letter_path,) = list_dead_letter_paths(await admin.get_page("/dead-letters"))
    draft = {"template": "marketing", "name": "spring", "audience": "all", "param.text": INJECTION_MARKUP}
    pages = [
        await admin.get_page("/inbox"),
        await admin.get_page(letter_path),
        await admin.get_page("/users", id=INJECTION_MARKUP),
        await admin.post_form("/users", by="email", text="Ada@example.com"),
        await admin.post_form("/templates/offer", user=INJECTION_MARKUP),
        await admin.post_form("/new-campaign/review", **draft, where=f"name!={INJECTION_MARKUP}"),
        await admin.get_page("/reports", campaign=INJECTION_MARKUP),
    ]
    for page in pages:
        assert INJECTION_MARKUP in page.text and "injected" not in page.list_attribute_values("id"), page.path
        assert "script-src 'self';" in page.headers["content-security-policy"]
        assert all(source.startswith("/console/") for source in page.list_attribute_values("src"))
        assert [tag for tag, _ in page.tags].count("script") == 1 and not page.list_attribute_values("style")


async def test_template_previews_timeline_pagination_and_error_pages(system, admin):
    links = (await admin.get_page("/templates")).list_attribute_values("href")
    assert "/console/templates/offer?locale=de" in links
    assert "Sparen Sie 20" in (await admin.get_page("/templates/offer", locale="de")).text
    assert "Take 5% off" in (await admin.post_form("/templates/offer", **{"param.percent": "5"})).text
    assert "1 segment" in (await admin.get_page("/templates/login_code")).text

    user = await system.create_user("ios")
    ids = [await system.send_notification(user, "transactional", params={"text": str(n)}) for n in range(21)]
    first_page = await admin.get_page("/users", id=user)
    assert str(ids[-1]) in first_page.text and str(ids[0]) not in first_page.text
    second_page = await admin.post_form(
        "/users", text=user, before=first_page.list_attribute_values("value")[-1]
    )
    assert str(ids[0]) in second_page.text

    for path in (
        "/templates/nothing",
        "/campaigns/nothing",
        "/users?id=nobody",
        "/inbox?user=nobody",
        "/nothing",
    ):
        page = await admin.get_page(path)
        assert page.status == 404 and "text/html" in page.headers["content-type"], path
    for path in ("/reports?since=never", "/dead-letters?before=x", "/campaigns/%00", "/users?id=%00"):
        assert (await admin.get_page(path)).status == 422, path


async def test_a_report_and_its_export_agree_with_what_was_sent(system, admin):
    await system.create_users(7)
    await system.create_user()
    await run_campaign(system)
    page = await admin.get_page("/reports", by="campaign", since="", category="")
    assert "Total 8 Sent 7" in page.text and "Unreachable: the user has no live address" in page.text
    (export_url,) = (href for href in page.list_attribute_values("href") if ".csv" in href)
    (row,) = csv.DictReader(io.StringIO((await admin.client.get(export_url)).content.decode("utf-8-sig")))
    assert (row["campaign"], row["funnel.total"], row["funnel.sent"]) == ("spring", "8", "7")


@pytest.mark.parametrize(
    ("owner", "method_name"),
    [(Simulator, "messages"), (rendering._environment, "get_template")],
    ids=["simulator", "page"],
)
async def test_a_login_code_is_accepted_while_the_console_is_blocked(
    idle_system, admin, api, monkeypatch, owner, method_name
):
    blocked, released, wait_results = threading.Event(), threading.Event(), []
    original_method = getattr(owner, method_name)

    def block_then_call(*arguments, **options):
        blocked.set()
        wait_results.append(released.wait(3))
        return original_method(*arguments, **options)

    body = {"to": await idle_system.create_user("ios"), "template": "login_code", "params": {"code": "1"}}
    monkeypatch.setattr(owner, method_name, block_then_call)
    page = asyncio.create_task(admin.get_page("/inbox"))
    await wait_until(blocked.is_set)
    assert (await api.post("/v1/notifications", json=body)).status_code == 202
    released.set()
    assert (await page).status == 200 and all(wait_results)


def test_a_fraction_is_never_rounded_to_0_or_100_percent():
    fractions = (None, 0, 0.0001, 0.25, 0.9999, 1)
    assert list(map(format_percent, fractions)) == ["–", "0%", "<0.1%", "25%", ">99.9%", "100%"]
