"""Inbound SMS: opt-outs, webhook events, export, erasure and retention."""

import asyncio

import pytest
from twilio.request_validator import RequestValidator

from ray_notify.feedback.webhooks import register_webhooks
from ray_notify.operations.retention import remove_old_rows
from tests.feedback.receiver import SECRET, start_webhooks, wait_until_drained
from tests.feedback.support import send_inbound_sms
from tests.support import PHONE, get_final_state, set_choice

OTHER_PHONE = "+14155550124"


@pytest.fixture
def overrides(receiver):
    return {
        "webhooks": {"crm": {"url": f"{receiver.url}/crm", "secret": SECRET}},
        "categories": {"promo": {"lane": "marketing", "channels": ["sms"]}, "marketing": {"budget": "none"}},
    }


def list_inbound_events(receiver):
    return [event for event in receiver.accepted_events if event["type"] == "inbound"]


async def set_phone(api, user_id, phone):
    (await api.put(f"/v1/users/{user_id}", json={"phone": phone})).raise_for_status()


async def export_inbound_texts(api, user_id):
    export = (await api.get(f"/v1/users/{user_id}/export")).raise_for_status().json()
    return [message["text"] for message in export["inbound_messages"]]


async def test_an_opt_out_without_a_keyword_stops_bulk_sms_but_not_login_codes(system, api, receiver):
    user = await system.create_user(phone=PHONE)
    await set_choice(api, user, "sms", "promo", True)
    await start_webhooks(system)
    assert await send_inbound_sms(system, "I'll stop by the store") == 200
    assert await get_final_state(system, api, user, "promo") == "accepted"
    assert await send_inbound_sms(system, "please stop texting me") == 200
    for to in user, {"phone": PHONE}:
        assert await get_final_state(system, api, to, "promo") == "suppressed"
    assert await get_final_state(system, api, user, "otp") == "accepted"
    await wait_until_drained(system)
    (change,) = (event for event in receiver.accepted_events if event["type"] == "consent")
    assert [change[name] for name in ("user", "category", "enabled", "source")] == [user, "*", False, "sms"]


async def test_every_text_reaches_a_webhook_that_starts_later(idle_system, api, receiver):
    user = await idle_system.create_user(phone=PHONE)
    await register_webhooks(idle_system.backend)
    intents = {
        "¿Dónde está? 📦": None,
        "": None,
        "HELP": "help",
        "no more texts": "unsubscribe",
        "Stop": "stop",
    }
    for text in intents:
        assert await send_inbound_sms(idle_system, text) == 200
    assert await send_inbound_sms(idle_system, "a\0b", OTHER_PHONE) == 200
    await start_webhooks(idle_system)
    await wait_until_drained(idle_system)
    assert [(e["from"], e["users"], e["text"], e["intent"]) for e in list_inbound_events(receiver)] == [
        *((PHONE, [user], text, intent) for text, intent in intents.items()),
        (OTHER_PHONE, [], "a\N{REPLACEMENT CHARACTER}b", None),
    ]


async def test_a_repeated_callback_is_one_event_with_its_media(idle_system, api, receiver):
    await start_webhooks(idle_system)
    url = f"{idle_system.settings.base_url}/v1/callbacks/sms"
    form = {"MessageSid": "MM1", "SmsStatus": "received", "From": f"rcs:{PHONE}", "To": "12345", "Body": "Hi"}
    form |= {"NumMedia": "1", "MediaUrl0": "https://media.example.com/1"}
    token = idle_system.settings.gateways["sms"].auth_token.get_secret_value()
    headers = {"X-Twilio-Signature": RequestValidator(token).compute_signature(url, form)}
    for response in await asyncio.gather(*(api.post(url, data=form, headers=headers) for _ in range(3))):
        response.raise_for_status()
    await wait_until_drained(idle_system)
    (event,) = list_inbound_events(receiver)
    assert event == {
        "id": "i1",
        "type": "inbound",
        "at": event["at"],
        "channel": "sms",
        "gateway": "sms",
        "provider_id": "MM1",
        "users": [],
        "from": PHONE,
        "to": "12345",
        "text": "Hi",
        "intent": None,
        "media_urls": ["https://media.example.com/1"],
    }


async def test_texts_are_exported_and_erased_with_the_user_who_sent_them(idle_system, api, receiver):
    await register_webhooks(idle_system.backend)
    await set_phone(api, "ann", PHONE)
    await send_inbound_sms(idle_system, "from ann")
    await set_phone(api, "ann", "+14155550125")
    await set_phone(api, "bob", PHONE)
    await send_inbound_sms(idle_system, "from bob")
    await send_inbound_sms(idle_system, "from a guest", OTHER_PHONE)
    assert [await export_inbound_texts(api, user_id) for user_id in ("ann", "bob")] == [
        ["from ann"],
        ["from bob"],
    ]
    export = (await api.post("/v1/addresses/export", json={"address": OTHER_PHONE})).json()
    assert [message["text"] for message in export["inbound_messages"]] == ["from a guest"]

    assert (await api.delete("/v1/users/ann")).json()["inbound_messages"] == 1
    erasure = (await api.post("/v1/addresses/erase", json={"address": OTHER_PHONE})).json()
    assert erasure["inbound_messages"] == 1
    await start_webhooks(idle_system)
    await wait_until_drained(idle_system)
    assert [event["text"] for event in list_inbound_events(receiver)] == ["from bob"]


async def test_retention_removes_an_old_text_once_the_webhooks_have_it(idle_system, api):
    backend, count_query = idle_system.backend, "SELECT count(*) FROM inbound_messages"
    await register_webhooks(backend)
    await send_inbound_sms(idle_system, "old")
    await backend.general_pool.execute("UPDATE inbound_messages SET at = at - interval '31 days'")
    await send_inbound_sms(idle_system, "new")
    await remove_old_rows(backend)
    assert await backend.general_pool.fetchval(count_query) == 2
    await start_webhooks(idle_system)
    await wait_until_drained(idle_system)
    await remove_old_rows(backend)
    assert await backend.general_pool.fetchval(count_query) == 1
