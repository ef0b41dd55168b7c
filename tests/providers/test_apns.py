import ssl
import time
from types import SimpleNamespace

import aioapns
import jwt
import orjson
import pytest
from aioapns.connection import APNsProductionClientProtocol
from cryptography.hazmat.primitives.asymmetric import ec

from ray_notify.channels.push import Push
from ray_notify.model.errors import InvalidError, UnavailableError
from ray_notify.model.gateways import ApnsSettings
from ray_notify.model.messages import ACCEPTED, SendResult, SendResultKind
from ray_notify.providers import apns
from ray_notify.providers.apns import Apns, classify_response
from ray_notify.providers.push_size import measure_push_size
from ray_notify.providers.transport.http2.connection import ErrorResponse
from tests.providers.transport.pools import find_free_port
from tests.providers.transport.scripted_server import ReceivedRequest, run_http2_server
from tests.providers.transport.support import (
    FakeGateway,
    count_kinds,
    create_server_context,
    encode_private_key,
    get_certificate_pair,
    make_message,
    make_messages,
    run_provider,
)

SIGNING_KEY = ec.generate_private_key(ec.SECP256R1())
RICH_PUSH = Push("Olá 👋", 'A "line"\n', "app://o/1", "https://example.com/a.png", 0, "ding", {"order": "7"})


def make_settings(server=None, **overrides):
    table = {"provider": "apns", "topic": "com.example.app", "max_in_flight": 1}
    table |= {"team_id": "TEAM", "key_id": "KEY", "key_file": encode_private_key(SIGNING_KEY)}
    return ApnsSettings(**table | (server.gateway_settings if server else {}) | overrides)


@pytest.fixture
async def server():
    async with run_http2_server() as running:
        yield running


@pytest.fixture
async def gateway(server):
    async with run_provider(Apns, make_settings(server)) as running:
        yield running


def get_bearer_token(request):
    return request.headers["authorization"].removeprefix("bearer ")


@pytest.mark.parametrize(
    ("push", "urgent", "payload", "options"),
    [
        (
            RICH_PUSH,
            True,
            {
                "aps": {
                    "alert": {"title": "Olá 👋", "body": 'A "line"\n'},
                    "badge": 0,
                    "sound": "ding",
                    "mutable-content": 1,
                },
                "link": "app://o/1",
                "image": "https://example.com/a.png",
                "order": "7",
            },
            {"priority": 10, "collapse_key": "9", "push_type": aioapns.PushType.ALERT},
        ),
        (
            Push(body="Hi", collapse_id="score"),
            False,
            {"aps": {"alert": {"body": "Hi"}, "mutable-content": 1}},
            {"priority": 5, "collapse_key": "score", "push_type": aioapns.PushType.ALERT},
        ),
        (
            Push("unseen", badge=1, sound="ding", silent=True),
            True,
            {"aps": {"content-available": 1}},
            {"priority": 5, "collapse_key": "9", "push_type": aioapns.PushType.BACKGROUND},
        ),
    ],
)
async def test_request_equals_that_of_aioapns(server, gateway, monkeypatch, push, urgent, payload, options):
    message = make_message(9, push, urgent=urgent, ttl=600)
    assert await gateway.deliver_message(message) == ACCEPTED

    monkeypatch.setattr(APNsProductionClientProtocol, "APNS_SERVER", "127.0.0.1")
    monkeypatch.setattr(APNsProductionClientProtocol, "APNS_PORT", server.port)
    server.on_request = lambda request: request.send_response(
        headers=[("apns-id", request.headers["apns-id"])]
    )
    tls = ssl.create_default_context(cadata=get_certificate_pair("server")[0])
    client = aioapns.APNs(
        key=encode_private_key(SIGNING_KEY),
        key_id="KEY",
        team_id="TEAM",
        topic="com.example.app",
        ssl_context=tls,
    )
    payload = payload | {"nid": "9", "ref": "ref9"}
    await client.send_notification(
        aioapns.NotificationRequest(message.address, payload, time_to_live=600, **options)
    )
    client.pool.close()

    def normalize_request(request):
        token = jwt.decode_complete(
            get_bearer_token(request), jwt.Key.load(SIGNING_KEY.public_key(), "ES256")
        )
        times = [token["payload"].pop("iat"), int(request.headers["apns-expiration"])]
        ignored_headers = {"authorization", "apns-expiration", "apns-id", "host", ":authority"}
        headers = {name: value for name, value in request.headers.items() if name not in ignored_headers}
        return (headers, request.json, token["header"], token["payload"]), times

    (actual, actual_times), (expected, expected_times) = map(normalize_request, server.requests)
    assert actual == expected
    assert actual_times == pytest.approx(expected_times, abs=10)


async def test_data_cannot_override_reserved_keys(server, gateway):
    await gateway.deliver_message(
        make_message(1, Push("Hi", data=dict.fromkeys(["nid", "ref", "link", "aps"], "x")))
    )
    aps = {"alert": {"title": "Hi"}, "mutable-content": 1}
    assert server.requests[0].json == {"aps": aps, "nid": "1", "ref": "ref1"}


@pytest.mark.parametrize("token", ["", "..", "ab/../cd", "ab?x=1", "ab cd", "ab\n", "é", "\ud800", "a" * 513])
async def test_malformed_token_is_not_sent_and_does_not_fail_its_batch(server, gateway, token):
    results = await gateway.deliver_messages(
        [make_message(1), make_message(2, address=token), make_message(3)]
    )
    assert results == [ACCEPTED, SendResult(SendResultKind.PERM, "malformed_token"), ACCEPTED]
    assert len(server.requests) == 2


async def test_invalid_unicode_fails_only_its_message(gateway):
    results = await gateway.deliver_messages([make_message(1, Push("\ud800")), make_message(2)])
    assert results == [SendResult(SendResultKind.PERM, "invalid_payload"), ACCEPTED]


async def test_collapse_id_that_is_not_a_valid_header_is_hashed(server, gateway):
    ids = ["é" * 9, "é" * 9, "x" * 65, " a\r\n"]
    await gateway.deliver_messages(
        [make_message(n, Push("Hi", collapse_id=text)) for n, text in enumerate(ids)]
    )
    sent_ids = [request.headers["apns-collapse-id"] for request in server.requests]
    assert sent_ids[0] == sent_ids[1]
    assert len(set(sent_ids)) == 3
    assert all(len(text) == 64 and text.isalnum() for text in sent_ids)


async def test_size_limit_is_exact_and_matches_measure_push_size(server, gateway):
    free_bytes = 4096 - measure_push_size(Push(body="é"))
    batch = [make_message(2**63 - 1 - n, Push(body="é" + "x" * (free_bytes + n))) for n in (0, 1)]
    for message in batch:
        message.reference = "r" * 44
    assert await gateway.deliver_messages(batch) == [ACCEPTED, ACCEPTED]
    assert [len(request.body) for request in server.requests] == [4096, 4096]
    assert sorted("…".encode() in request.body for request in server.requests) == [False, True]


async def test_data_that_leaves_no_bytes_for_text_is_too_large(gateway):
    push = Push(body="x" * 100, data={"a": "x" * 4000})
    assert await gateway.deliver_messages([make_message(1, push)]) == [
        SendResult(SendResultKind.PERM, "payload_too_large")
    ]


@pytest.mark.parametrize(
    ("status", "reasons", "expected"),
    [
        (
            410,
            "Unregistered ExpiredToken",
            SendResult(SendResultKind.DEAD, scope="address", dead_since=1_700_000_000.5),
        ),
        (400, "BadDeviceToken DeviceTokenNotForTopic", SendResult(SendResultKind.SUSPECT, scope="address")),
        (
            400,
            "BadCollapseId BadExpirationDate BadPriority InvalidPushType PayloadEmpty",
            SendResult(SendResultKind.PERM),
        ),
        (404, "BadPath", SendResult(SendResultKind.PERM)),
        (405, "MethodNotAllowed", SendResult(SendResultKind.PERM)),
        (413, "PayloadTooLarge", SendResult(SendResultKind.PERM)),
        (400, "BadTopic MissingTopic TopicDisallowed", SendResult(SendResultKind.CONFIG)),
        (
            403,
            "BadCertificate Forbidden InvalidProviderToken BadEnvironmentKeyIdInToken",
            SendResult(SendResultKind.CONFIG),
        ),
        (403, "UnrelatedKeyIdInToken", SendResult(SendResultKind.RETRY, scope="connection")),
        (400, "IdleTimeout", SendResult(SendResultKind.RETRY, scope="connection")),
        (429, "TooManyRequests", SendResult(SendResultKind.THROTTLE, scope="address")),
        (429, "TooManyProviderTokenUpdates", SendResult(SendResultKind.THROTTLE, scope="connection")),
        (500, "InternalServerError", SendResult(SendResultKind.RETRY, recommended_delay=900)),
        (503, "ServiceUnavailable Shutdown", SendResult(SendResultKind.RETRY, recommended_delay=900)),
    ],
)
def test_responses_are_classified(status, reasons, expected):
    for reason in reasons.split():
        body = orjson.dumps({"reason": reason, "timestamp": 1_700_000_000_500})
        assert classify_response(ErrorResponse(status, [], body, False)) == expected._replace(reason=reason)


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"reason": 5}', b'{"reason": "no user@example.com"}'])
@pytest.mark.parametrize("status", [400, 404, 410])
def test_rejection_without_an_apns_reason_is_a_config_error(status, body):
    assert classify_response(ErrorResponse(status, [], body, False)) == SendResult(
        SendResultKind.CONFIG, f"http_{status}"
    )


async def test_connection_scoped_result_replaces_the_connection_and_keeps_the_token(server, gateway):
    server.on_request = lambda request: request.send_response(429, {"reason": "TooManyProviderTokenUpdates"})
    await gateway.deliver_message()
    await gateway.deliver_message()
    first, second = server.requests
    assert first.peer is not second.peer
    assert get_bearer_token(first) == get_bearer_token(second)


async def test_token_is_renewed_after_40_minutes_on_the_same_connection(server, gateway, monkeypatch):
    for minutes in (0, 39, 41, 42):
        monkeypatch.setattr(apns, "time", SimpleNamespace(time=lambda m=minutes: time.time() + m * 60))
        await gateway.deliver_message()
    first, at_39_minutes, at_41_minutes, at_42_minutes = map(get_bearer_token, server.requests)
    assert first == at_39_minutes != at_41_minutes == at_42_minutes
    assert len(server.peers) == 1


async def test_expired_token_is_renewed_once_and_is_then_a_config_error(server, gateway):
    server.on_request = lambda request: request.send_response(403, {"reason": "ExpiredProviderToken"})
    results = await gateway.deliver_messages(make_messages(20))
    assert results == [SendResult(SendResultKind.UNSENT, "ExpiredProviderToken")] * 20
    assert count_kinds(await gateway.deliver_messages(make_messages(20))) == {SendResultKind.CONFIG: 20}
    server.on_request = ReceivedRequest.send_response
    assert await gateway.deliver_message() == ACCEPTED
    # A token younger than MIN_TOKEN_LIFETIME_SECONDS may be changed only on a new connection.
    assert len({get_bearer_token(request) for request in server.requests}) == 2
    peer_token_pairs = {(request.peer, get_bearer_token(request)) for request in server.requests}
    assert len(peer_token_pairs) == len(server.peers) == 2


async def test_a_certificate_replaces_the_token():
    tls = create_server_context(client_certificate=get_certificate_pair("app")[0])
    async with run_http2_server(tls=tls) as server:
        settings = make_settings(server, certificate_file="".join(get_certificate_pair("app")))
        async with run_provider(Apns, settings) as gateway:
            assert await gateway.deliver_message() == ACCEPTED
        assert "authorization" not in server.requests[0].headers
        settings = make_settings(server, certificate_file="".join(get_certificate_pair("other")))
        async with run_provider(Apns, settings) as gateway:
            # RETRY if the connection closes before the TLS alert arrives.
            assert (await gateway.wait_for_fault()).kind in (SendResultKind.CONFIG, SendResultKind.RETRY)


async def test_goaway_with_a_certificate_reason_is_a_config_fault(server):
    reason = b'{"reason":"BadCertificateEnvironment"}'
    server.on_connect = lambda peer: peer.send_goaway(0, debug=reason)
    async with run_provider(Apns, make_settings(server)) as gateway:
        assert await gateway.wait_for_fault() == SendResult(
            SendResultKind.CONFIG, "BadCertificateEnvironment"
        )


@pytest.mark.parametrize(
    ("invalid_settings", "reason", "expected_key"),
    [
        ({"key_file": "nonsense"}, "bad_key_file", "key_file"),
        ({"key_file": ""}, "bad_key_file", "key_file"),
        (
            {"key_file": encode_private_key(ec.generate_private_key(ec.SECP384R1()))},
            "bad_key_file",
            "key_file",
        ),
        ({"team_id": None}, "missing_credentials", "team_id"),
        ({"certificate_file": get_certificate_pair("app")[0]}, "bad_certificate_file", "certificate_file"),
        ({"ca_file": "nonsense"}, "bad_ca_file", "ca_file"),
        ({"endpoint": "http://127.0.0.1:1"}, "bad_endpoint", "endpoint"),
        ({"endpoint": "https://127.0.0.1:port"}, "bad_endpoint", "endpoint"),
    ],
)
async def test_invalid_setting_is_a_fault_and_check_names_its_key(
    server, invalid_settings, reason, expected_key
):
    async with run_provider(Apns, make_settings(server, **invalid_settings)) as gateway:
        assert await gateway.wait_for_fault() == SendResult(SendResultKind.CONFIG, reason)
        assert gateway.sender.send_messages(make_messages(1)) == 0
        with pytest.raises(InvalidError, match=f"^{expected_key}: "):
            await gateway.sender.check_credentials()


@pytest.mark.parametrize(
    ("environment", "host"), [("production", "api.push.apple.com"), ("sandbox", "api.sandbox.push.apple.com")]
)
async def test_environment_selects_the_host(environment, host):
    origin = Apns(make_settings(environment=environment), FakeGateway().callbacks)._origin  # never started
    assert (origin.host, origin.port) == (host, 443)


async def test_check_sends_one_silent_push_to_an_invalid_token(server):
    provider = Apns(make_settings(server), FakeGateway().callbacks)
    server.on_request = lambda request: request.send_response(400, {"reason": "BadDeviceToken"})
    assert await provider.check_credentials() == "APNs (production) accepts key KEY"
    [request] = server.requests
    assert request.headers[":path"] == "/3/device/" + "0" * 64
    assert request.json["aps"] == {"content-available": 1}

    server.on_request = lambda request: request.send_response(403, {"reason": "InvalidProviderToken"})
    with pytest.raises(InvalidError, match="InvalidProviderToken"):
        await provider.check_credentials()
    settings = make_settings(endpoint=f"https://127.0.0.1:{find_free_port()}")
    with pytest.raises(UnavailableError, match="connect_failed"):
        await Apns(settings, FakeGateway().callbacks).check_credentials()
