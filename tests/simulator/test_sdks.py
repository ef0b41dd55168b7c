"""Tests each simulated provider with that provider's own SDK as the client."""

import asyncio
import json
import smtplib
import ssl
import time
from email.message import EmailMessage

import httpx
import pytest
from aioapns import NotificationRequest, PushType
from botocore.exceptions import ClientError
from firebase_admin import exceptions, messaging
from google.auth.exceptions import RefreshError
from pydantic import SecretStr
from twilio.base.exceptions import TwilioRestException

from tests.sdk_clients import (
    create_ssl_context,
    open_apns_client,
    open_firebase_app,
    open_ses_client,
    open_twilio_async_client,
    open_twilio_client,
    write_temporary_file,
)
from tests.simulator.helpers import (
    PHONE,
    SENDER,
    TOKEN,
    build_authorization,
    create_apns_http_client,
    send_email,
    send_push,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # raised by the SDKs
ALERT_PAYLOAD = {"aps": {"alert": {"title": "Été", "body": "Hi"}}, "nid": "7", "ref": "r7"}


def build_email(to="ada@example.com"):
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "hello@example.com", to, "Réservé"
    message.set_content("Bonjour à vous")
    message.add_alternative("<p>Bonjour</p>", subtype="html")
    message.add_attachment(b"%PDF", maintype="application", subtype="pdf", filename="bill.pdf")
    return message


@pytest.mark.parametrize("name", ["ios", "ios2", "legacy", "legacy2"])
async def test_apns_distinguishes_gateways_with_the_same_topic(simulator, gateways, name):
    before = time.time()
    async with open_apns_client(gateways[name]) as client:
        result = await client.send_notification(NotificationRequest(TOKEN, ALERT_PAYLOAD, collapse_key="c"))
    assert result.is_successful
    (request,) = simulator.received()
    assert (request.gateway, request.address, request.nid, request.reference, request.accepted) == (
        name,
        TOKEN,
        "7",
        "r7",
        True,
    )
    assert before <= request.at <= time.time()
    (message,) = simulator.messages(TOKEN)
    assert (message.title, message.body, message.headers["apns-collapse-id"]) == ("Été", "Hi", "c")
    assert "authorization" not in message.headers


async def test_apns_rejections(simulator, gateways):
    def build_payload(size):
        return {"x": "a" * (size - len(json.dumps({"x": ""})))}

    cases = [
        (NotificationRequest(TOKEN, build_payload(4096)), "200", None),
        (NotificationRequest(TOKEN, build_payload(4097)), "413", "PayloadTooLarge"),
        (NotificationRequest("dead" + TOKEN[4:], ALERT_PAYLOAD), "410", "Unregistered"),
        (NotificationRequest("bad0" + TOKEN[4:], ALERT_PAYLOAD), "400", "BadDeviceToken"),
        (NotificationRequest("not-hex", ALERT_PAYLOAD), "400", "BadDeviceToken"),
        (NotificationRequest(TOKEN, {}), "400", "PayloadEmpty"),
        (NotificationRequest(TOKEN, ALERT_PAYLOAD, collapse_key="c" * 64), "200", None),
        (NotificationRequest(TOKEN, ALERT_PAYLOAD, collapse_key="c" * 65), "400", "BadCollapseId"),
        (NotificationRequest(TOKEN, ALERT_PAYLOAD, priority=7), "400", "BadPriority"),
        (NotificationRequest(TOKEN, ALERT_PAYLOAD, push_type=PushType.BACKGROUND), "400", "BadPriority"),
        (NotificationRequest(TOKEN, ALERT_PAYLOAD, apns_topic="com.other"), "400", "TopicDisallowed"),
        (NotificationRequest(TOKEN, ALERT_PAYLOAD, notification_id="seven"), "400", "BadMessageId"),
    ]
    async with open_apns_client(gateways["ios"]) as client:
        results = [await client.send_notification(request) for request, *_ in cases]
    assert [(result.status, result.description) for result in results] == [case[1:] for case in cases]
    assert [row.status for row in simulator.received()] == [int(status) for _, status, _ in cases]


def test_apns_checks_the_provider_token(simulator, gateways):
    ios = gateways["ios"]
    forged = (
        build_authorization(ios).rpartition(".")[0]
        + "."
        + build_authorization(ios, age_seconds=5).rpartition(".")[2]
    )
    reasons = {
        "": "MissingProviderToken",
        forged: "InvalidProviderToken",
        build_authorization(ios, iss="OTHERTEAM1"): "InvalidProviderToken",
        build_authorization(ios, age_seconds=3601): "ExpiredProviderToken",
    }
    with create_apns_http_client(ios) as client:
        for authorization, reason in reasons.items():
            response = send_push(client, headers={"authorization": authorization})
            assert (response.status_code, response.json()) == (403, {"reason": reason})
        assert abs(send_push(client, "dead00").json()["timestamp"] / 1000 - time.time()) < 5
    assert simulator.count() == 0


@pytest.mark.parametrize("certificate_owner", [None, "legacy2"])
def test_apns_requires_the_gateways_own_certificate(simulator, gateways, certificate_owner):
    context = create_ssl_context(gateways["legacy"])
    if certificate_owner:
        with write_temporary_file(gateways[certificate_owner].certificate_file) as path:
            context.load_cert_chain(path)
    with (
        httpx.Client(verify=context, http2=True, trust_env=False) as client,
        pytest.raises((httpx.TransportError, ssl.SSLError)),
    ):
        client.post(f"{gateways['legacy'].endpoint}/3/device/{TOKEN}", json=ALERT_PAYLOAD)
    assert simulator.received() == []


def build_fcm_message(token="token-1", **fields):
    defaults = {"notification": messaging.Notification("Été", "Hi"), "data": {"nid": "7", "ref": "r7"}}
    return messaging.Message(token=token, **defaults | fields)


def test_fcm_accepts_sync_and_async_sends_and_does_not_record_dry_runs(simulator, gateways):
    config = messaging.AndroidConfig(
        priority="high", ttl=1.5, notification=messaging.AndroidNotification(tag="7")
    )
    with open_firebase_app(gateways["android2"]) as app:
        assert messaging.send(build_fcm_message(android=config), app=app).startswith(
            f"projects/{app.project_id}/messages/"
        )
        messaging.send(build_fcm_message(), dry_run=True, app=app)

    async def send_async():
        batch = await messaging.send_each_async(
            [build_fcm_message("token-2"), build_fcm_message("dead-1")], app=app
        )
        await messaging._get_messaging_service(app)._async_client.aclose()
        return batch

    with open_firebase_app(gateways["android2"]) as app:
        assert [response.success for response in asyncio.run(send_async()).responses] == [True, False]
    assert {
        (row.gateway, row.address, row.nid, row.reference, row.status) for row in simulator.received()
    } == {
        ("android2", "token-1", "7", "r7", 200),
        ("android2", "token-2", "7", "r7", 200),
        ("android2", "dead-1", "7", "r7", 404),
    }
    assert [(message.title, message.body) for message in simulator.messages("token-1")] == [("Été", "Hi")]


def test_fcm_rejections(simulator, gateways):
    simulator.configure(
        "android", answers={"busy": "QUOTA_EXCEEDED", "ios": "THIRD_PARTY_AUTH_ERROR", "x": "throttle"}
    )
    cases = [
        (build_fcm_message("dead-1"), messaging.UnregisteredError),
        (build_fcm_message("bad0-1"), exceptions.InvalidArgumentError),
        (build_fcm_message("bad1-1"), messaging.SenderIdMismatchError),
        (build_fcm_message("busy"), messaging.QuotaExceededError),
        (build_fcm_message("x"), exceptions.ResourceExhaustedError),
        (build_fcm_message("ios"), messaging.ThirdPartyAuthError),
        (build_fcm_message(data={"x": "é" * 2048}), exceptions.InvalidArgumentError),
        (build_fcm_message(data={"google.x": "1"}), exceptions.InvalidArgumentError),
        (build_fcm_message(android=messaging.AndroidConfig(ttl=29 * 86400)), exceptions.InvalidArgumentError),
    ]
    with open_firebase_app(gateways["android"]) as app:
        for message, error in cases:
            with pytest.raises(error):
                messaging.send(message, app=app)
        service = messaging._get_messaging_service(app)
        post, url = service._client.session.post, service._fcm_url
        for body in (
            {"message": {"token": "t", "data": {"n": 1}}},
            {"message": {"token": "t", "tll": 1}},
            [],
            {},
        ):
            assert post(url, json=body).json()["error"]["status"] == "INVALID_ARGUMENT"
        assert post(url.replace(app.project_id, "other"), json={"message": {"token": "t"}}).status_code == 403
        altered = {"authorization": f"Bearer {service._credential.token[:-1]}x"}
        context = create_ssl_context(gateways["android"])
        assert httpx.post(url, headers=altered, verify=context, trust_env=False).status_code == 401
        simulator.configure("android", revoked=True)
        with pytest.raises(RefreshError, match="invalid_grant"):
            messaging.send(build_fcm_message(), app=app)
    assert simulator.count() == 0


def test_fcm_rejects_a_token_request_signed_with_another_key(simulator, gateways):
    account = json.loads(gateways["android"].credentials_file.get_secret_value())
    account["private_key"] = (simulator.folder / "sns.key").read_text()
    gateway = gateways["android"].model_copy(update={"credentials_file": SecretStr(json.dumps(account))})
    with open_firebase_app(gateway) as app, pytest.raises(RefreshError, match="invalid_grant"):
        messaging.send(build_fcm_message(), app=app)


def test_ses_accepts_simple_and_raw_mail(simulator, gateways):
    with open_ses_client(gateways["email"]) as client:
        assert send_email(client, Headers=[{"Name": "List-Unsubscribe", "Value": "<https://x>"}])["MessageId"]
        for _ in range(2):  # each has different MIME boundaries
            client.send_email(
                Destination={"ToAddresses": ["bob@example.com"]},
                Content={"Raw": {"Data": build_email().as_bytes()}},
            )
        quota = client.get_account()["SendQuota"]
    assert quota == {"Max24HourSend": -1, "MaxSendRate": 70, "SentLast24Hours": 3}
    raw, _, simple = simulator.messages()
    assert (simple.subject, simple.text, simple.reference) == ("Réservé", "Hello", "r1")
    assert simple.headers == {"list-unsubscribe": "<https://x>"}
    assert (raw.subject, raw.text, raw.html) == ("Réservé", "Bonjour à vous\n", "<p>Bonjour</p>\n")
    assert raw.attachments == ("bill.pdf",)
    totals = simulator.summary()["email"]
    assert (totals.accepted, totals.addresses, totals.repeats, totals.shown_repeats) == (3, 2, 1, 1)


def test_ses_rejections(simulator, gateways):
    def capture_error(client, **fields):
        with pytest.raises(ClientError) as caught:
            send_email(client, **fields)
        return "{Code}: {Message}".format(**caught.value.response["Error"])

    for change, code in [
        ({"secret_access_key": SecretStr("wrong")}, "InvalidSignatureException"),
        ({"region": "us-east-1"}, "InvalidSignatureException"),
        ({"access_key_id": "AKIAUNKNOWN"}, "UnrecognizedClientException"),
    ]:
        with open_ses_client(gateways["email"].model_copy(update=change)) as client:
            assert capture_error(client).startswith(code)
    with open_ses_client(gateways["email"]) as client:
        for fields in (
            {"to": "zoë@example.com"},
            {"ref": "a.b"},
            {"Headers": [{"Name": "X", "Value": "é"}]},
            {"Headers": [{"Name": "Message-ID", "Value": "<a@b>"}]},
        ):
            assert capture_error(client, **fields).startswith("BadRequestException")
        simulator.configure("email", rate=0.01, daily=2)
        send_email(client)
        assert capture_error(client) == "TooManyRequestsException: Maximum sending rate exceeded."
        simulator.configure("email", rate=50)
        send_email(client)
        assert capture_error(client) == "TooManyRequestsException: Daily message quota exceeded."
        assert client.get_account()["SendQuota"] == {
            "Max24HourSend": 2,
            "MaxSendRate": 50,
            "SentLast24Hours": 2,
        }


@pytest.mark.parametrize(
    ("body", "sender", "count"),
    [
        ("a" * 160, SENDER, 1),
        ("a" * 159 + "€", SENDER, 2),
        ("a" * 306, SENDER, 2),
        ("a" * 306, "+18005550100", 3),
        ("a" * 152 + "€" + "a" * 152, SENDER, 3),
        ("ç" * 70, SENDER, 1),
        ("`" + "a" * 70, SENDER, 2),
        ("a" * 66 + "😀" + "a" * 66, SENDER, 3),
    ],
    ids=range(8),
)
async def test_twilio_counts_segments(simulator, gateways, body, sender, count):
    async with open_twilio_async_client(gateways["sms"]) as client:
        message = await client.messages.create_async(to=PHONE, from_=sender, body=body)
    assert (message.status, message.num_segments) == ("queued", str(count))
    assert [row.units for row in simulator.received("sms")] == [count]
    assert simulator.messages(PHONE)[0].body == body


def test_twilio_rejections(simulator, gateways):
    def capture_error(client, **fields):
        with pytest.raises(TwilioRestException) as caught:
            client.messages.create(**{"to": PHONE, "from_": SENDER, "body": "Hi"} | fields)
        return caught.value.status, caught.value.code

    with open_twilio_client(gateways["sms"]) as client:
        assert client.api.v2010.accounts(client.account_sid).fetch().status == "active"
        assert (
            capture_error(client, to="+15005550001") == capture_error(client, to="4155550100") == (400, 21211)
        )
        assert capture_error(client, to="+15005550004") == (400, 21610)
        assert capture_error(client, from_="+15005550008") == (429, 21611)
        assert capture_error(client, body="a" * 1601) == (400, 21617)
        assert capture_error(client, validity_period=36_001) == (400, 21626)
        assert capture_error(client, status_callback="http://a_b/x") == (400, 21609)
    with open_twilio_client(gateways["sms"].model_copy(update={"auth_token": SecretStr("wrong")})) as client:
        assert capture_error(client) == (401, 20003)
    assert simulator.count() == 0


def test_smtp_requires_tls_and_a_password(simulator, gateways):
    relay = gateways["relay"]
    simulator.configure("relay", answers={"full@example.com": "fail", "cut@example.com": "disconnect"})
    with smtplib.SMTP(relay.host, relay.port, "localhost", timeout=5) as client:
        with pytest.raises(smtplib.SMTPException):
            client.send_message(build_email())
        client.starttls(context=create_ssl_context(relay))
        with pytest.raises(smtplib.SMTPSenderRefused):
            client.send_message(build_email())
        with pytest.raises(smtplib.SMTPAuthenticationError):
            client.login(relay.username, "wrong")
        client.login(relay.username, relay.password.get_secret_value())
        client.send_message(build_email())
        with pytest.raises(smtplib.SMTPRecipientsRefused):
            client.send_message(build_email("bounce+1@simulator.amazonses.com"))
        with pytest.raises(smtplib.SMTPDataError):
            client.send_message(build_email("full@example.com"))
        with pytest.raises(smtplib.SMTPServerDisconnected):
            client.send_message(build_email("cut@example.com"))
    assert [(row.status, row.accepted, row.dropped) for row in simulator.received("relay")] == [
        (250, True, False),
        (550, False, False),
        (451, False, False),
        (250, True, True),
    ]
    assert simulator.messages("ada@example.com")[0].text == "Bonjour à vous\n"
