"""Params, profile fields and long text, from the request to what the provider receives."""

import json
import re
from decimal import Decimal

import orjson
import pytest

from ray_notify_client import AsyncClient, InvalidError, outbox
from ray_notify_client.testing import FakeServer
from tests.intake.outbox.conftest import app as app, start_relay as start_relay
from tests.support import EMAIL, PHONE, send_notification, wait_for_campaign
from tests.system import build_template_source, wait_until

AMOUNT = "0.123456789012345678"
PAYMENT_TEMPLATE = """
[params]
amount = "number"
order = { type = "string", default = "-" }
[locales.en]
push.body = "{order} {amount}"
"""
JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture
def overrides(app):
    return {"outboxes": {"shop": {"database_url": app.url}}}


def create_client(api):
    return AsyncClient(str(api.base_url), api.headers["authorization"].removeprefix("Bearer "))


async def wait_for_bodies(system, count):
    await wait_until(lambda: len(system.simulator.messages()) >= count, 5)
    return sorted(message.body for message in system.simulator.messages())


async def test_a_decimal_keeps_every_digit_through_each_interface(system, api, app, start_relay):
    secret_payment = PAYMENT_TEMPLATE.replace('"number"', '{ type = "number", secret = true }')
    await system.publish_templates(
        payment=build_template_source("transactional", PAYMENT_TEMPLATE),
        secret=build_template_source("transactional", secret_payment),
        offer=build_template_source("marketing", PAYMENT_TEMPLATE),
        balance=build_template_source("transactional", 'push.body = "attribute {user_balance, number}"'),
    )
    user, amount = await system.create_user("ios"), Decimal(AMOUNT)
    async with create_client(api) as client:
        await client.send(to=user, template="payment", params={"order": "client", "amount": amount})
        await client.send(to=user, template="secret", params={"order": "secret", "amount": amount})
        await client.put_user(user, attributes={"balance": amount})
        await client.send(to=user, template="balance")
    await outbox.enqueue(app.db, to=user, template="payment", params={"order": "outbox", "amount": amount})
    start_relay()
    spec = '{"name":"c","template":"offer","audience":"all","params":{"order":"campaign","amount":AMOUNT}}'
    response = await api.post("/v1/campaigns", content=spec.replace("AMOUNT", AMOUNT), headers=JSON_HEADERS)
    response.raise_for_status()
    await wait_for_campaign(api, "c")
    sources = "attribute", "campaign", "client", "outbox", "secret"
    assert await wait_for_bodies(system, 5) == [f"{source} {AMOUNT}" for source in sources]


async def test_a_request_with_a_decimal_keeps_the_hash_of_its_float(idle_system, api):
    await idle_system.publish_templates(payment=build_template_source("transactional", PAYMENT_TEMPLATE))
    user = await idle_system.create_user("ios")
    for digits in AMOUNT, "31.50", "12.00":
        text = f'{{"to":"{user}","template":"payment","params":{{"amount":{digits}}},"delay":1.50}}'
        response = await api.post("/v1/notifications", content=text, headers={"Idempotency-Key": digits})
        content = user, "payment", {"amount": float(digits)}, None, None, None, 1.5, None, None
        expected_hash = idle_system.backend.signer.compute_hmac("request", orjson.dumps(content))
        query = "SELECT body FROM requests WHERE notification = $1"
        stored_hash = await idle_system.backend.general_pool.fetchval(query, int(response.json()["id"]))
        assert stored_hash == expected_hash


async def test_the_api_and_the_outbox_convert_values_losslessly(system, api, app, start_relay):
    await system.publish_templates(payment=build_template_source("transactional", PAYMENT_TEMPLATE))
    (await api.put("/v1/users/777", json={})).raise_for_status()
    (await api.post("/v1/users/777/devices", json={"gateway": "ios", "token": "ab" * 32})).raise_for_status()
    await send_notification(api, 777, "payment", params={"order": 1042, "amount": "31.50"}, cancel_key=1042)
    await app.insert_rows('{"to": 777, "template": "payment", "params": {"order": 1.10, "amount": 1.250}}')
    start_relay()
    assert await wait_for_bodies(system, 2) == ["1.10 1.250", "1042 31.50"]
    body = {"to": 777, "template": "payment", "params": {"amount": "1,250"}}
    response = await api.post("/v1/notifications", json=body)
    assert (response.status_code, "ambiguous" in response.text) == (422, True)


def test_the_fake_converts_values_as_the_server_does(tmp_path):
    (tmp_path / "payment.toml").write_text(f'category = "transactional"\n{PAYMENT_TEMPLATE}')
    fake = FakeServer(tmp_path)
    client = fake.create_client()
    client.send(to=777, template="payment", params={"order": 1042, "amount": "31.50"})
    client.send(to=777, template="payment", params={"amount": Decimal(AMOUNT)})
    assert (fake.notifications[1].to, fake.notifications[1].params) == ("777", {"amount": Decimal(AMOUNT)})
    for to, amount in (True, 1), (7.5, 1), (777, "1.250"), (777, True):
        with pytest.raises(InvalidError):
            client.send(to=to, template="payment", params={"amount": amount})


async def test_a_template_reads_the_fields_of_the_profile(system, api):
    text = 'push.body = "{user_id} {user_email} {user_phone} {user_locale} {user_timezone}"'
    await system.publish_templates(profile=build_template_source("transactional", text))
    user = await system.create_user("ios", email=EMAIL, phone=PHONE, locale="fr", timezone="Europe/Paris")
    expected = f"{user} {EMAIL} {PHONE} fr Europe/Paris"
    status = await system.wait_until_ended(await send_notification(api, user, "profile"))
    assert status["state"] == "accepted"
    assert await wait_for_bodies(system, 1) == [expected]
    preview = await api.post("/v1/templates/profile/preview", json={"user": user})
    assert preview.json()["push"]["body"] == expected


async def test_the_dry_run_counts_unparsable_attributes(system, api):
    text = 'attributes.balance = 0\npush.body = "{user_balance, number, ::currency/EUR}"'
    await system.publish_templates(balance=build_template_source("marketing", text))
    for balance in "1.250", "unknown", "12.5", None:
        await system.create_user("ios", attributes={"balance": balance})
    spec = {"name": "c", "template": "balance", "audience": "all"}
    forecast = (await api.post("/v1/campaigns/dry-run", json=spec)).raise_for_status().json()
    assert forecast["excluded"] == {"bad_attribute:balance": 2}


async def test_a_long_push_is_shortened_between_graphemes(system, api):
    text = """
    params = { title = "string", comment = "string" }
    push = { title = "{title}", body = "{comment}", link = "app://posts/7", data.post = "7" }
    """
    await system.publish_templates(comment=build_template_source("transactional", text))
    user = await system.create_user("ios", "android")
    for title_count, grapheme, count in (
        (1, "漢", 1500),
        (1, "👨‍👩‍👧", 400),
        (1, '"é', 1024),
        (1500, "漢", 1500),
    ):
        params = {"title": "題" * title_count, "comment": grapheme * count}
        await system.wait_until_ended(await send_notification(api, user, "comment", params=params))
        messages = system.simulator.messages(limit=2)
        assert {message.gateway for message in messages} == {"ios", "android"}
        for message in messages:
            assert re.fullmatch(f'(?:{grapheme})+"?…', message.body)
            assert (message.title == params["title"]) == (title_count == 1)
            payload = json.loads(message.raw)
            data = payload["message"]["data"] if message.gateway == "android" else payload
            assert (data["link"], data["post"]) == ("app://posts/7", "7")
            assert len(message.raw.encode()) > 3500
