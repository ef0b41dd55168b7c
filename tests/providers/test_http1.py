import asyncio
import ssl

import pytest
import uvloop

from ray_notify.model.errors import InvalidError
from ray_notify.model.messages import ACCEPTED, SendResult, SendResultKind
from ray_notify.providers.transport.errors import classify_pooled_connect_error
from ray_notify.providers.twilio import Twilio
from tests.providers.mail_harness import (
    ProviderDriver,
    ServerCertificate,
    build_response,
    make_sms,
    make_twilio_settings,
    run_http_server,
)

CREATED_RESPONSE = build_response(201, b'{"sid": "SM1"}')


def create_driver(server, **overrides):
    return ProviderDriver(Twilio, make_twilio_settings(endpoint=server.url, **overrides))


async def withhold_response(request, writer):
    pass


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_pool_grows_up_to_max_in_flight_and_reuses_connections(run, tmp_path):
    certificate = ServerCertificate(tmp_path)

    async def run_scenario():
        at_capacity = asyncio.Event()

        async def respond_at_capacity(request, writer):
            if len(server.requests) >= 30:
                at_capacity.set()
            await at_capacity.wait()
            writer.write(CREATED_RESPONSE)

        async with (
            run_http_server(respond_at_capacity, certificate.tls) as server,
            create_driver(server, ca_file=certificate.pem, max_in_flight=30) as gateway,
        ):
            assert (gateway.provider.get_capacity(), gateway.provider.fault) == (0, None)
            assert await gateway.deliver_messages([make_sms() for _ in range(300)]) == [ACCEPTED] * 300
            assert len(server.requests) == 300
            assert 30 <= len(server.writers) <= 32

    run(run_scenario())


@pytest.mark.parametrize(
    ("response", "then_close", "expected"),
    [
        (b"", True, SendResult(SendResultKind.UNKNOWN, "connection_lost")),
        (CREATED_RESPONSE[:-3], True, SendResult(SendResultKind.UNKNOWN, "connection_lost")),
        (b"", False, SendResult(SendResultKind.UNKNOWN, "timeout")),
        (b"nonsense\r\n\r\n", False, SendResult(SendResultKind.UNKNOWN, "bad_reply")),
        (build_response(201, b"x" * (2 << 20)), False, SendResult(SendResultKind.UNKNOWN, "bad_reply")),
        (build_response(200, b"<html>"), False, SendResult(SendResultKind.UNKNOWN, "bad_reply")),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + CREATED_RESPONSE, False, ACCEPTED),
        (b'HTTP/1.0 201 OK\r\n\r\n{"sid": "SM1"}', True, ACCEPTED),
        (
            b'HTTP/1.1 201 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\n{"sid":1}\r\n0\r\n\r\n',
            False,
            ACCEPTED,
        ),
        (build_response(201, b'{"sid": "SM1"}', Connection="close"), True, ACCEPTED),
        (CREATED_RESPONSE + build_response(400, b'{"code": 21211}'), False, ACCEPTED),
        (CREATED_RESPONSE + b"HTTP/1.1 40", False, ACCEPTED),
    ],
    ids=range(12),
)
async def test_unusual_response_causes_no_resend_and_does_not_affect_the_next_message(
    response, then_close, expected
):
    async def write_response(request, writer):
        writer.write(response)
        if then_close:
            writer.close()

    async with run_http_server(write_response) as server, create_driver(server, timeout=0.7) as gateway:
        assert await gateway.deliver_message(make_sms()) == expected
        server.script = CREATED_RESPONSE
        assert await gateway.deliver_message(make_sms()) == ACCEPTED
        assert len(server.requests) == 2


async def test_an_outage_is_a_fault_that_clears():
    async with run_http_server(CREATED_RESPONSE) as server:
        pass
    async with create_driver(server) as gateway:
        assert await gateway.wait_for_fault() == SendResult(SendResultKind.RETRY, "connect_failed")
        assert gateway.provider.send_messages([make_sms()]) == 0
        async with run_http_server(CREATED_RESPONSE, port=server.port):
            assert await gateway.deliver_message(make_sms()) == ACCEPTED
            assert gateway.provider.fault is None


async def test_untrusted_certificate_is_a_config_fault(tmp_path):
    async with (
        run_http_server(CREATED_RESPONSE, ServerCertificate(tmp_path).tls) as server,
        create_driver(server) as gateway,
    ):
        assert await gateway.wait_for_fault() == SendResult(SendResultKind.CONFIG, "tls_certificate")


@pytest.mark.parametrize("error", [ssl.SSLEOFError(), ssl.SSLZeroReturnError()])
def test_close_during_the_tls_handshake_is_not_a_config_fault(error):
    assert classify_pooled_connect_error(error) == SendResult(SendResultKind.RETRY, "connect_failed")


@pytest.mark.parametrize(
    ("invalid_settings", "expected_key"),
    [
        ({"ca_file": "junk"}, "ca_file"),
        ({"auth_token": None}, "auth_token"),
        ({"endpoint": "http://127.0.0.1:x"}, "endpoint"),
    ],
)
async def test_invalid_setting_is_a_fault_and_check_names_its_key(invalid_settings, expected_key):
    async with run_http_server(CREATED_RESPONSE) as server:
        async with ProviderDriver(
            Twilio, make_twilio_settings(**{"endpoint": server.url} | invalid_settings)
        ) as gateway:
            assert (await gateway.wait_for_fault()).kind is SendResultKind.CONFIG
            with pytest.raises(InvalidError, match=expected_key):
                await gateway.provider.check_credentials()
        assert not server.writers


async def test_idle_connections_are_replaced_before_they_expire():
    async with run_http_server(CREATED_RESPONSE) as server:
        gateway = create_driver(server)
        gateway.provider.max_idle_seconds = 0.4
        async with gateway:
            await gateway.wait_until(lambda: gateway.provider.get_capacity() == 2)
            capacities = []
            await gateway.wait_until(
                lambda: capacities.append(gateway.provider.get_capacity()) or len(server.writers) >= 6
            )
            assert min(capacities) >= 2
            assert all(writer.is_closing() for writer in server.writers[:2])


async def test_unsolicited_408_is_not_the_response_to_a_message():
    async with run_http_server(CREATED_RESPONSE) as server, create_driver(server) as gateway:
        await gateway.deliver_message(make_sms())
        await gateway.wait_until(lambda: gateway.provider.get_capacity() == len(server.writers))
        for writer in server.writers:
            writer.write(build_response(408))
        connection_count = len(server.writers)
        await gateway.wait_until(lambda: len(server.writers) > connection_count)
        assert await gateway.deliver_message(make_sms()) == ACCEPTED


async def test_closing_reports_in_flight_messages_as_unknown_and_leaves_no_task():
    async with run_http_server(withhold_response) as server:
        async with create_driver(server) as gateway:
            await gateway.write_messages([message := make_sms()])
            await server.request_received.wait()
        assert gateway.results[message][0].kind is SendResultKind.UNKNOWN
        assert gateway.provider.get_capacity() == 0
        assert not [task for task in asyncio.all_tasks() if "Provider" in task.get_coro().__qualname__]
