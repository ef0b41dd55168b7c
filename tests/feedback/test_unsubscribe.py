import re
from base64 import b64encode
from hashlib import sha256

import pytest

from ray_notify.policy.outcome import ANNOTATION_STEP
from ray_notify.privacy.erasure import erase_user
from ray_notify.users.preferences import get_consent_history, get_preferences, set_preference
from ray_notify.users.repository import put_user
from tests.feedback.support import (
    fetch_feedback_events,
    list_altered_tokens,
    send_and_get_outcome,
    snapshot_tables,
)
from tests.support import EMAIL, ONE_CLICK_FORM, build_form


@pytest.fixture
def overrides():
    return {
        "categories": {"offers": {"lane": "marketing"}, "marketing": {"budget": "none"}},
        "gateways": {"email": {"sender": "Q&A Shop <hello@example.com>"}},
    }


@pytest.fixture
async def unsubscribe_url(system):
    """The link in an email to the user u1."""
    await send_and_get_outcome(system, await system.create_user(email=EMAIL), "marketing")
    [message] = system.simulator.messages()
    url = message.headers["list-unsubscribe"].strip("<>")
    assert url in message.text
    return url


async def get_allowed_bulk_categories(system, user):
    allowed = (await get_preferences(system.backend, user))["allowed"]["email"]
    return {name for name in ("marketing", "offers") if allowed[name]}


async def test_viewing_the_page_and_forged_tokens_change_nothing(system, public_api, unsubscribe_url):
    before = await snapshot_tables(system)
    page = await public_api.get(unsubscribe_url + "?save")
    assert (await public_api.head(unsubscribe_url)).status_code == page.status_code == 200
    url_prefix, _, token = unsubscribe_url.rpartition("/")
    for forged in (*list_altered_tokens(token), token[:-1], "é", system.simulator.received()[0].reference):
        assert (await public_api.post(f"{url_prefix}/{forged}", data=ONE_CLICK_FORM)).status_code == 404
    assert await snapshot_tables(system) == before

    assert "Q&amp;A Shop" in page.text and EMAIL not in page.text
    style = re.search("<style>(.*)</style>", page.text, re.DOTALL)[1]
    assert b64encode(sha256(style.encode()).digest()).decode() in page.headers["content-security-policy"]


@pytest.mark.parametrize(
    "body", [{"data": ONE_CLICK_FORM}, {"files": {"List-Unsubscribe": (None, "One-Click")}}]
)
async def test_one_click_stops_all_bulk_email_and_is_idempotent(system, public_api, unsubscribe_url, body):
    response = await public_api.post(unsubscribe_url, **body)
    assert response.status_code == 200 and "You are unsubscribed" in response.text
    assert await fetch_feedback_events(system) == [(ANNOTATION_STEP, 0, "unsubscribed")]
    assert [event["source"] for event in await get_consent_history(system.backend, "u1")] == ["link"]
    before = await snapshot_tables(system)
    await public_api.post(unsubscribe_url, **body)
    assert await snapshot_tables(system) == before
    states = [(await send_and_get_outcome(system, "u1", name))[0] for name in ("offers", "transactional")]
    assert states == ["suppressed", "accepted"]


async def test_a_link_works_after_its_user_is_erased(system, public_api, unsubscribe_url):
    await erase_user(system.backend, "u1")
    page = await public_api.get(unsubscribe_url)
    assert "Choose what you get" not in page.text
    assert (await public_api.post(unsubscribe_url + "?save", data={"on": "email:offers"})).status_code == 409
    assert "You are unsubscribed" in (await public_api.post(unsubscribe_url, data=ONE_CLICK_FORM)).text
    assert await system.backend.general_pool.fetchval("SELECT count(notification) FROM consent_events") == 0

    new_user = await system.create_user(email=EMAIL.upper())
    assert await send_and_get_outcome(system, new_user, "offers") == ("suppressed", "unsubscribed")
    page = await public_api.get(unsubscribe_url)
    await public_api.post(unsubscribe_url + "?save", data=build_form(page.text, check=["email:offers"]))
    assert await get_allowed_bulk_categories(system, new_user) == {"offers"}


async def test_a_former_address_gives_no_access_to_the_users_preferences(system, public_api, unsubscribe_url):
    await put_user(system.backend, "u1", {"email": "new@example.com"})
    before = await snapshot_tables(system)
    assert "n•••" not in (await public_api.get(unsubscribe_url)).text
    assert (await public_api.post(unsubscribe_url + "?save", data={"was": "push:social"})).status_code == 409
    assert await snapshot_tables(system) == before


async def test_the_page_saves_what_was_changed_and_nothing_else(system, public_api, unsubscribe_url):
    page = await public_api.get(unsubscribe_url)
    await set_preference(system.backend, "u1", "push", "social", False, "elsewhere")
    data = build_form(page.text, check=["sms:marketing"], uncheck=["email:marketing"])
    data["was"].append("email:otp")
    response = await public_api.post(unsubscribe_url + "?save", data=data, follow_redirects=True)
    assert "saved" in response.text
    assert await get_allowed_bulk_categories(system, "u1") == {"offers"}
    assert (await get_preferences(system.backend, "u1"))["chosen"] == {
        "push": {"social": False},
        "email": {"marketing": False, "offers": True},
        "sms": {},
    }

    page = await public_api.post(unsubscribe_url, data=ONE_CLICK_FORM)
    assert await get_allowed_bulk_categories(system, "u1") == set()
    await public_api.post(unsubscribe_url + "?save", data=build_form(page.text, check=["email:marketing"]))
    assert await get_allowed_bulk_categories(system, "u1") == {"marketing"}
