"""SES, SMTP and Twilio against the simulator, which checks signatures and shares no code with them."""

import asyncio

import pytest

from ray_notify.model.errors import NotifyError
from ray_notify.model.messages import ACCEPTED, SendResultKind
from ray_notify.model.settings import Settings
from ray_notify.providers.ses import Ses
from ray_notify.providers.smtp import Smtp
from ray_notify.providers.sns import SnsCallbackParser
from ray_notify.providers.twilio import Twilio, TwilioCallbackParser
from ray_notify.simulator import Simulator
from tests.conftest import GATEWAYS
from tests.providers.mail_harness import ProviderDriver, build_response, make_email, make_sms, run_http_server

PROVIDERS = {"email": (Ses, make_email), "relay": (Smtp, make_email), "sms": (Twilio, make_sms)}
GATEWAY_SETTINGS = {
    "email": GATEWAYS["email"],
    "relay": {"provider": "smtp", "sender": "hello@example.com"},
    "sms": GATEWAYS["sms"],
}


@pytest.fixture(scope="module")
def simulator_process(tmp_path_factory):
    with Simulator(tmp_path_factory.mktemp("simulator")) as started:
        yield started


@pytest.fixture
def simulator(simulator_process):
    simulator_process.reset()
    return simulator_process


def create_driver(simulator, name, tmp_path, public_url=None, **overrides):
    table = {
        "folder": tmp_path,
        "simulate": True,
        "gateways": {name: GATEWAY_SETTINGS[name]},
        "public_url": public_url,
    }
    settings = simulator.simulated(Settings.model_validate(table), feedback=bool(public_url))
    gateway = settings.gateways[name].model_copy(update=overrides)
    return ProviderDriver(PROVIDERS[name][0], gateway, f"{settings.base_url}/v1/callbacks/{name}"), gateway


@pytest.mark.parametrize("name", PROVIDERS)
async def test_each_message_arrives_once(simulator, tmp_path, name):
    if name == "sms":
        messages = [make_sms(f"+1415555{n:04}", "Grüße 😀", reference=f"r{n}") for n in range(200)]
    else:
        messages = [
            make_email(f"u{n}@example.org", "Grüße 😀", html="<p>é", reference=f"r{n}") for n in range(200)
        ]
    async with create_driver(simulator, name, tmp_path)[0] as gateway:
        assert "accepted" in await gateway.provider.check_credentials()
        assert await gateway.deliver_messages(messages) == [ACCEPTED] * 200
    assert sorted(request.address for request in simulator.received(name)) == sorted(
        m.address for m in messages
    )
    [received] = simulator.messages(messages[0].address)
    assert (received.subject or received.body) == "Grüße 😀"
    assert name == "relay" or received.reference == "r0"


@pytest.mark.parametrize(
    ("name", "behaviour", "kind"),
    [
        *((name, {"throttle": 1}, SendResultKind.THROTTLE) for name in PROVIDERS),
        ("email", {"wrong_environment": True}, SendResultKind.CONFIG),
        ("relay", {"wrong_environment": True}, SendResultKind.SUSPECT),
        ("sms", {"wrong_environment": True}, SendResultKind.CONFIG),
        *((name, {"disconnect": 1}, SendResultKind.UNKNOWN) for name in PROVIDERS),
        *((name, {"drop": 1}, SendResultKind.UNKNOWN) for name in PROVIDERS),
        ("email", {"fail": 1}, SendResultKind.RETRY),
        ("relay", {"fail": 1}, SendResultKind.RETRY),
        ("sms", {"fail": 1}, SendResultKind.UNKNOWN),
        ("email", {"answers": {"ada@example.org": "quota"}}, SendResultKind.THROTTLE),
    ],
)
async def test_faults_are_classified(simulator, tmp_path, name, behaviour, kind):
    gateway, _ = create_driver(simulator, name, tmp_path, timeout=1 if "drop" in behaviour else 10)
    async with gateway:
        simulator.configure(name, **behaviour)
        assert (await gateway.deliver_message(PROVIDERS[name][1]())).kind is kind
    assert simulator.count(name, accepted=False) == 1


@pytest.mark.parametrize("name", PROVIDERS)
async def test_check_detects_a_revoked_credential(simulator, tmp_path, name):
    gateway, _ = create_driver(simulator, name, tmp_path)
    simulator.configure(name, revoked=True)
    with pytest.raises(NotifyError, match="refused"):
        await gateway.provider.check_credentials()


async def test_ses_events_are_verified_and_parsed(simulator, tmp_path):
    events = asyncio.Queue()

    async def receive_callback(request, writer):
        for event in await parser.parse_callback("", request.headers, request.body):
            events.put_nowait(event)
        writer.write(build_response(200))

    async with run_http_server(receive_callback) as api_server, asyncio.timeout(20):
        gateway, settings = create_driver(simulator, "email", tmp_path, api_server.url)
        parser = SnsCallbackParser(settings, f"{api_server.url}/v1/callbacks/email")
        async with gateway:
            for mailbox, kind in [("success", "delivered"), ("bounce", "dead"), ("complaint", "complaint")]:
                address = f"{mailbox}@simulator.amazonses.com"
                await gateway.deliver_message(make_email(address, reference=mailbox))
                while (event := await events.get()).kind != kind:
                    pass
                assert (event.reference, event.address) == (mailbox, address)


async def test_twilio_statuses_and_stop_are_verified_and_parsed(simulator, tmp_path):
    events = asyncio.Queue()

    async def receive_callback(request, writer):
        url_suffix = request.path.removeprefix("/v1/callbacks/sms")
        [event] = await parser.parse_callback(url_suffix, request.headers, request.body)
        events.put_nowait(event)
        writer.write(build_response(200))

    async with run_http_server(receive_callback) as api_server, asyncio.timeout(20):
        gateway, settings = create_driver(simulator, "sms", tmp_path, api_server.url)
        parser = TwilioCallbackParser(settings, f"{api_server.url}/v1/callbacks/sms")
        async with gateway:
            await gateway.deliver_message(make_sms())
            assert {(await events.get())[:2] for _ in range(2)} == {("sent", "ref-1"), ("delivered", "ref-1")}
            await asyncio.to_thread(simulator.inbound_sms, "sms", "+14155550123", "STOP")
            assert (await events.get())[:3] == ("stop", None, "+14155550123")
            assert (await gateway.deliver_message(make_sms())).kind is SendResultKind.OPTED_OUT
