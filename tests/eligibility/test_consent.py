"""A preference applies to an address, regardless of its owner and of how a send identifies the recipient."""

import re

import pytest

from tests.support import (
    CATEGORIES,
    EMAIL,
    ONE_CLICK_FORM,
    PHONE,
    build_form,
    get_final_state,
    get_unsubscribe_link,
    save_preference_page,
    send_notification,
    set_choice,
)

ADDRESS_ONLY = {"email": EMAIL}


@pytest.fixture
def overrides():
    return {"categories": CATEGORIES}


async def get_states(system, api, template, *recipients):
    return [await get_final_state(system, api, to, template) for to in recipients]


async def test_a_user_opt_out_suppresses_sends_by_address(system, api):
    user = await system.create_user(email=EMAIL)
    await set_choice(api, user, "email", "offers", False)
    recipients = ADDRESS_ONLY, {"email": EMAIL.upper()}, {"id": "someone", "email": EMAIL}
    assert await get_states(system, api, "offers", *recipients) == ["suppressed"] * 3
    assert await get_states(system, api, "news", ADDRESS_ONLY) == ["accepted"]


async def test_a_page_opt_out_for_an_address_suppresses_sends_by_user_id(system, api):
    user = await system.create_user(email=EMAIL)
    await save_preference_page(
        api, await get_unsubscribe_link(system, api, ADDRESS_ONLY), uncheck=["email:offers"]
    )
    assert await get_states(system, api, "offers", user, ADDRESS_ONLY) == ["suppressed"] * 2
    assert not (await api.get(f"/v1/users/{user}/preferences")).json()["allowed"]["email"]["offers"]


@pytest.mark.parametrize("recipient", ["u1", ADDRESS_ONLY])
async def test_the_latest_preference_applies_to_sends_by_id_and_by_address(system, api, recipient):
    user = await system.create_user(email=EMAIL)
    link = await get_unsubscribe_link(system, api, recipient)
    await api.post(link, data=ONE_CLICK_FORM)
    await save_preference_page(api, link, check=["email:offers"])
    assert await get_states(system, api, "offers", user, ADDRESS_ONLY) == ["accepted"] * 2
    await set_choice(api, user, "email", "*", False)
    assert await get_states(system, api, "offers", user, ADDRESS_ONLY) == ["suppressed"] * 2


async def test_the_page_is_accurate_for_each_owner_of_a_shared_address(system, api):
    first, second = await system.create_user(email=EMAIL), await system.create_user(email=EMAIL)
    link = await get_unsubscribe_link(system, api, first)
    await api.post(link, data=ONE_CLICK_FORM)
    await set_choice(api, second, "email", "*", True)
    assert "You are unsubscribed" not in (await api.get(link)).text
    assert await get_states(system, api, "offers", first, second) == ["accepted"] * 2


async def test_page_forms_redirect_so_that_a_reload_does_not_repeat_an_opt_in(system, api):
    user = await system.create_user(email=EMAIL)
    link = await get_unsubscribe_link(system, api, user)
    await set_choice(api, user, "email", "offers", False)
    page = (await api.get(link)).text
    unsubscribe_action, save_action = re.findall(r'<form method="post" action="(.*?)"', page)
    save_response = await api.post(link + save_action, data=build_form(page, check=["email:offers"]))
    assert save_response.status_code == 303
    assert (await api.post(link, data=ONE_CLICK_FORM)).status_code == 200
    assert "You are unsubscribed" in (await api.send(save_response.next_request)).text
    assert await get_states(system, api, "offers", user) == ["suppressed"]
    assert (await api.post(link + unsubscribe_action, data=ONE_CLICK_FORM)).status_code == 303


async def test_an_erased_owners_opt_out_remains_for_its_category_only(system, api):
    erased_user, other_user = await system.create_user(email=EMAIL), await system.create_user(email=EMAIL)
    await set_choice(api, erased_user, "email", "offers", False)
    await api.delete(f"/v1/users/{erased_user}")
    assert await get_states(system, api, "offers", other_user) == ["suppressed"]
    assert await get_states(system, api, "news", other_user) == ["accepted"]


async def test_preferences_apply_to_a_new_address_without_removing_its_opt_outs(system, api):
    user = await system.create_user(email=EMAIL)
    other_user = await system.create_user(email="used@example.com")
    await set_choice(api, other_user, "email", "offers", False)
    await set_choice(api, user, "email", "*", False)
    await set_choice(api, user, "email", "offers", True)
    await api.put(f"/v1/users/{user}", json={"email": "new@example.com"})
    recipients = user, {"email": "new@example.com"}, ADDRESS_ONLY
    assert await get_states(system, api, "news", *recipients) == ["suppressed"] * 3
    assert await get_states(system, api, "offers", user) == ["accepted"]
    await api.put(f"/v1/users/{user}", json={"email": "used@example.com"})
    assert await get_states(system, api, "offers", user, other_user) == ["suppressed"] * 2


async def test_a_user_without_a_stored_address_can_unsubscribe_and_opt_in_again(system, api):
    to = {"id": await system.create_user(), "email": EMAIL}
    link = await get_unsubscribe_link(system, api, to)
    await api.post(link, data=ONE_CLICK_FORM)
    recipients = to, to | {"email": "other@example.com"}
    assert await get_states(system, api, "offers", *recipients) == ["suppressed"] * 2
    await save_preference_page(api, link, check=["email:offers"])
    assert await get_states(system, api, "offers", to) == ["accepted"]


@pytest.mark.settings(allow_list=["u1"])
async def test_an_allowed_id_covers_only_that_users_addresses(system, api):
    user = await system.create_user(email=EMAIL)
    recipients = {"id": user, "email": "customer@example.com"}, {"id": user, "email": EMAIL}, user
    assert await get_states(system, api, "news", *recipients) == ["suppressed", "accepted", "accepted"]
    assert (await api.get("/v1/status")).json()["allow_list"] is True


@pytest.mark.settings(allow_list=["+1 415 555 0123", "ann@münchen.de", "@Köln.de"])
async def test_allow_list_entries_are_normalized_like_addresses(system, api):
    recipients = {"phone": PHONE}, {"email": "Ann@münchen.de"}, {"email": "bo@köln.de"}, ADDRESS_ONLY
    assert await get_states(system, api, "ride", *recipients) == ["accepted"] * 3 + ["suppressed"]


async def test_an_opt_out_by_id_suppresses_a_send_made_before_the_user_existed(system, api):
    id = await send_notification(api, {"id": "new1", "email": EMAIL}, "marketing", delay="1h")
    await set_choice(api, "new1", "email", "*", False)
    await system.make_rows_due()
    assert (await system.wait_until_ended(id))["state"] == "suppressed"
