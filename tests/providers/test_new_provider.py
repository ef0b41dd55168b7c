"""Adds a second SMS provider with one file and one registry line, and sends through the whole system."""

import hmac
import json

import pytest

from ray_notify.model.errors import InvalidError
from ray_notify.model.gateways import SETTINGS_BY_PROVIDER
from ray_notify.model.settings import load_settings
from ray_notify.providers.registry import check_providers
from ray_notify.store.backend import open_backend
from tests.providers.example_sms import ExampleSmsSettings
from tests.providers.mail_harness import build_response, run_http_server
from tests.system import System, find_free_port

US_NUMBER = "+14155550123"
GB_NUMBER = "+447400123456"
API_KEY = "example-key"
SETTINGS_TOML = """
database_url = "{database_url}"
redis_url = "{redis_url}"
public_url = "http://127.0.0.1:{api_port}"
default_timezone = "UTC"
api.port = {api_port}

[gateways.twilio]
provider = "twilio"
account_sid = "replaced by the simulator"
auth_token = "replaced by the simulator"
sender = "+15005550006"
countries = ["US"]
rate = 100
daily_spend = 5

[gateways.example]
provider = "example_sms"
endpoint = "{endpoint}"
api_key = "{api_key}"
sender = "Example"
countries = {countries}
rate = 100
daily_spend = 5
"""


@pytest.fixture
def countries():
    """The countries of the example gateway."""
    return ["GB"]


@pytest.fixture
async def example_server():
    async with run_http_server(build_response(202)) as server:
        yield server


@pytest.fixture
async def settings(
    monkeypatch, tmp_path, database_factory, redis_server, shared_simulator, example_server, countries
):
    monkeypatch.setitem(SETTINGS_BY_PROVIDER, "example_sms", ExampleSmsSettings)  # the registry line
    text = SETTINGS_TOML.format(
        database_url=await database_factory(),
        redis_url=redis_server.url,
        api_port=find_free_port(),
        endpoint=example_server.url,
        api_key=API_KEY,
        countries=json.dumps(countries),
    )
    (tmp_path / "notify.toml").write_text(text)
    settings = load_settings(tmp_path / "notify.toml")
    # The simulator implements only the built-in providers.
    shared_simulator.reset()
    built_in_settings = settings.model_copy(update={"gateways": {"twilio": settings.gateways["twilio"]}})
    simulated_gateways = shared_simulator.simulated(built_in_settings).gateways
    return settings.model_copy(update={"gateways": settings.gateways | simulated_gateways})


@pytest.fixture
async def idle_system(settings, shared_simulator):
    """Overrides the fixture under `system` and `api`, which passes every gateway to the simulator."""
    async with open_backend(settings, run_migrations=True) as backend:
        system = System(backend, shared_simulator)
        await system.publish_templates()
        yield system
        for name in list(system.tasks):
            await system.kill_task(name)


async def send_sms(system, number):
    user_id = await system.create_user(phone=number)
    return await system.send_notification(user_id, "ride", params={"text": "Hello"})


async def get_deliveries(system, notification_id):
    status = await system.wait_until_ended(notification_id)
    return [(delivery["gateway"], delivery["state"]) for delivery in status["deliveries"]]


async def post_status(api, url, status, key=API_KEY):
    body = json.dumps({"status": status}).encode()
    signature = hmac.new(key.encode(), url.encode() + body, "sha256").hexdigest()
    return (await api.post(url, content=body, headers={"X-Signature": signature})).status_code


async def test_each_number_is_routed_to_the_gateway_of_its_country(system, example_server):
    assert await get_deliveries(system, await send_sms(system, GB_NUMBER)) == [("example", "accepted")]
    assert await get_deliveries(system, await send_sms(system, US_NUMBER)) == [("twilio", "accepted")]
    [request] = example_server.requests
    assert (request.path, request.headers["authorization"]) == ("/messages", f"Bearer {API_KEY}")
    payload = json.loads(request.body)
    assert (payload["from"], payload["to"], payload["text"]) == ("Example", GB_NUMBER, "Hello")
    assert [received.address for received in system.simulator.received("twilio")] == [US_NUMBER]


@pytest.mark.parametrize(
    ("status", "expected_state"), [("delivered", "delivered"), ("undelivered", "failed")]
)
async def test_only_a_signed_callback_sets_the_state(system, api, example_server, status, expected_state):
    notification_id = await send_sms(system, GB_NUMBER)
    await system.wait_for_state(notification_id, "accepted")
    callback_url = json.loads(example_server.requests[0].body)["callback_url"]

    assert await post_status(api, callback_url, status, key="wrong-key") == 403
    assert (await system.get_status(notification_id))["state"] == "accepted"
    assert await post_status(api, callback_url, status) == 200
    await system.wait_for_state(notification_id, expected_state)


@pytest.mark.parametrize("countries", [["US", "GB"]])
async def test_new_provider_takes_over_from_a_gateway_that_is_down(system, example_server):
    assert await get_deliveries(system, await send_sms(system, US_NUMBER)) == [("twilio", "accepted")]

    system.simulator.configure("twilio", revoked=True)
    notification_id = await send_sms(system, "+14155550124")
    assert await get_deliveries(system, notification_id) == [("example", "accepted")]
    assert [json.loads(request.body)["to"] for request in example_server.requests] == ["+14155550124"]
    assert system.simulator.count("twilio") == 1


async def test_check_verifies_the_credentials_of_the_new_provider(settings, example_server):
    assert (await check_providers(settings))["example"] == "Example SMS accepted api_key"
    example_server.script = build_response(401)
    assert isinstance((await check_providers(settings))["example"], InvalidError)
