import asyncio
import random
from itertools import pairwise

import pytest
from hypothesis import given, strategies as st

from ray_notify.model.messages import ACCEPTED, SendResult, SendResultKind
from ray_notify.providers.transport.http2.pool import (
    MAX_BACKOFF_SECONDS,
    TICK_SECONDS,
    compute_reconnect_delay,
)
from tests.providers.transport.pools import find_free_port, run_pool
from tests.providers.transport.scripted_server import run_http2_server
from tests.providers.transport.support import count_kinds, create_server_context, make_messages, wait_until


async def test_idle_pool_keeps_two_connections_and_uses_both():
    async with run_http2_server() as server, run_pool(server.port, max_in_flight=4000) as gateway:
        assert (gateway.sender.fault, gateway.sender.get_capacity()) == (None, 0)
        await wait_until(lambda: len(gateway.sender._active) == 2)
        for _ in range(10):
            await gateway.deliver_message()
            await asyncio.sleep(TICK_SECONDS / 2)
        assert {request.peer for request in server.requests} == set(server.peers)
        assert len(server.peers) == 2


async def test_pool_grows_gradually_until_its_windows_hold_5000_per_second_at_150_ms():
    connect_times = []
    async with (
        run_http2_server() as server,
        run_pool(server.port, max_in_flight=2000, body_size=1500) as gateway,
    ):
        server.on_connect = lambda peer: connect_times.append(asyncio.get_running_loop().time())
        server.on_data = lambda peer, event: None
        server.withhold_responses()
        # Twice the requests in flight at that rate: many servers update a window only when half is used.
        await gateway.write_messages(make_messages(1500))
        await wait_until(lambda: len(server.requests) == 1500)
        assert (
            sum(later - earlier for earlier, later in pairwise(connect_times))
            > TICK_SECONDS * len(connect_times) / 2
        )
    assert count_kinds(gateway.results.values()) == {SendResultKind.UNKNOWN: 1500}


async def test_pool_stops_growing_at_max_in_flight():
    async with (
        run_http2_server(max_streams=100) as server,
        run_pool(server.port, max_in_flight=300) as gateway,
    ):
        server.withhold_responses()
        await gateway.write_messages(make_messages(300))
        await asyncio.sleep(4 * TICK_SECONDS)
        assert len(server.peers) <= 4


async def test_unavailable_server_is_a_fault_until_it_recovers():
    port = find_free_port()
    async with run_pool(port) as gateway:
        assert await gateway.wait_for_fault() == SendResult(SendResultKind.RETRY, "connect_failed")
        async with run_http2_server(port=port):
            assert await gateway.deliver_message() == ACCEPTED
            assert gateway.sender.fault is None
        assert (await gateway.wait_for_fault()).kind is SendResultKind.RETRY


async def test_server_that_sends_no_settings_frame_is_a_timeout():
    writers = []
    listener = await asyncio.start_server(
        lambda _, writer: writers.append(writer), "127.0.0.1", ssl=create_server_context()
    )
    async with run_pool(listener.sockets[0].getsockname()[1], timeout=0.3) as gateway:
        assert await gateway.wait_for_fault() == SendResult(SendResultKind.RETRY, "connect_timeout")
    listener.close()
    for writer in writers:
        writer.transport.abort()


async def test_reconnects_back_off_if_the_server_closes_immediately():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        server.on_connect = lambda peer: asyncio.get_running_loop().call_later(0.02, peer.send_goaway, 0)
        assert await gateway.wait_for_fault() == SendResult(SendResultKind.RETRY, "connection_closed")
        assert len(server.peers) == 3


@pytest.mark.parametrize(
    ("options", "trusted_name", "reason"),
    [
        ({}, "untrusted", "server_certificate_not_trusted"),
        ({"tls": create_server_context(alpn=["http/1.1"])}, "server", "http2_not_offered"),
        ({"header_table_size": 0}, "server", "header_table_size_below_4096"),
    ],
)
async def test_permanent_connect_error_is_a_config_fault_with_a_reason(options, trusted_name, reason):
    async with (
        run_http2_server(**options) as server,
        run_pool(server.port, trusted_name=trusted_name) as gateway,
    ):
        assert await gateway.wait_for_fault() == SendResult(SendResultKind.CONFIG, reason)


async def test_closing_leaves_no_task_or_connection():
    initial_tasks = asyncio.all_tasks()
    async with run_http2_server() as server:
        async with run_pool(server.port, max_in_flight=10) as gateway:
            await gateway.deliver_message()
        await wait_until(
            lambda: all(peer.closed for peer in server.peers) and asyncio.all_tasks() == initial_tasks
        )
        assert gateway.sender.get_capacity() == gateway.sender.send_messages(make_messages(1)) == 0


@given(st.integers(1, 10_000), st.integers())
def test_backoff_is_bounded_and_never_near_zero(failure_count, seed):
    delay = compute_reconnect_delay(failure_count, random.Random(seed))
    assert (MAX_BACKOFF_SECONDS / 2 if failure_count > 6 else 0.1) <= delay <= MAX_BACKOFF_SECONDS
