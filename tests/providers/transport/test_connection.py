import asyncio
import socket
import time

import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import DataFrame, HeadersFrame, PingFrame, RstStreamFrame, WindowUpdateFrame

from ray_notify.model.messages import ACCEPTED, SendResult, SendResultKind
from ray_notify.providers.transport.http2 import connection
from tests.providers.transport.pools import run_pool
from tests.providers.transport.scripted_server import ReceivedRequest, run_http2_server
from tests.providers.transport.support import count_kinds, make_message, make_messages, wait_until

HOST_HEADER = (b"host", b"127.0.0.1")


async def send_pending_requests(server, gateway, count):
    server.withhold_responses()
    await gateway.write_messages(make_messages(count))
    await wait_until(lambda: len(server.requests) == count)
    server.on_request = ReceivedRequest.send_response
    return list(server.requests)


async def collect_results(gateway, count):
    await gateway.wait_until(lambda: len(gateway.results) == count)
    return [gateway.results.pop(number) for number in sorted(gateway.results)]


async def test_batch_is_one_write_and_its_results_are_one_batch():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        await gateway.wait_until(gateway.sender.get_capacity)
        active_connection, writes = gateway.sender._active[0], []

        class RecordingTransport:
            wrapped = active_connection._transport
            is_closing, abort = wrapped.is_closing, wrapped.abort

            def write(self, data):
                writes.append(data)
                self.wrapped.write(data)

        active_connection._transport = RecordingTransport()
        assert gateway.sender.send_messages(make_messages(50)) == 50
        assert len(writes) == 1
        assert await collect_results(gateway, 50) == [ACCEPTED] * 50
        assert gateway.batch_count == 1


async def test_capacity_follows_a_stream_limit_that_changes_with_requests_in_flight():
    async with run_http2_server(max_streams=1) as server, run_pool(server.port) as gateway:
        pool = gateway.sender
        await gateway.wait_until(pool.get_capacity)
        assert pool.get_capacity() == 1
        assert pool.send_messages(make_messages(5)) == 1
        await collect_results(gateway, 1)
        server.requests.clear()
        server.peers[0].limit_streams(1000)
        await gateway.wait_until(lambda: pool.get_capacity() > 1)

        requests = await send_pending_requests(server, gateway, 10)
        server.peers[0].limit_streams(1)
        for request in requests[:5]:
            request.send_response()
        for request in requests[5:9]:
            request.reset_stream(ErrorCodes.REFUSED_STREAM)
        assert count_kinds(await collect_results(gateway, 9)) == {
            SendResultKind.OK: 5,
            SendResultKind.UNSENT: 4,
        }
        assert pool.get_capacity() == pool.send_messages(make_messages(1, 50)) == 0
        requests[9].send_response()
        assert await collect_results(gateway, 1) == [ACCEPTED]
        assert pool.get_capacity() == 1


async def test_reset_other_than_refused_stream_is_unknown():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        server.on_request = lambda request: request.reset_stream(ErrorCodes.INTERNAL_ERROR)
        assert await gateway.deliver_message() == SendResult(SendResultKind.UNKNOWN, "reset")


async def test_exceeding_zttps_reset_limit_loses_no_result():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        server.on_request = lambda request: request.reset_stream(ErrorCodes.REFUSED_STREAM)
        assert count_kinds(await gateway.deliver_messages(make_messages(450))) == {SendResultKind.UNSENT: 450}
        await wait_until(lambda: server.peers[0].closed)


async def test_at_most_200_streams_share_a_connection():
    async with run_http2_server() as server, run_pool(server.port, body_size=10) as gateway:
        await gateway.wait_until(gateway.sender.get_capacity)
        assert gateway.sender.send_messages(make_messages(500)) == 200


async def test_graceful_goaway_drains_the_streams_that_the_server_accepted():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        requests = await send_pending_requests(server, gateway, 6)
        peer = server.peers[0]
        peer.send_goaway(2**31 - 1)
        peer.send_goaway(requests[3].stream_id)
        assert await collect_results(gateway, 2) == [SendResult(SendResultKind.UNSENT, "goaway")] * 2
        assert await gateway.deliver_message(make_message(7)) == ACCEPTED
        assert server.requests[-1].peer is not peer
        for request in requests[:4]:
            request.send_response()
        assert await collect_results(gateway, 4) == [ACCEPTED] * 4
        await wait_until(lambda: peer.closed)


async def test_an_abrupt_goaway_splits_unknown_from_unsent():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        requests = await send_pending_requests(server, gateway, 4)
        requests[0].send_response()
        server.peers[0].send_goaway(requests[1].stream_id, ErrorCodes.INTERNAL_ERROR)
        server.peers[0].transport.close()
        results = [result.kind for result in await collect_results(gateway, 4)]
        assert results == [
            SendResultKind.OK,
            SendResultKind.UNKNOWN,
            SendResultKind.UNSENT,
            SendResultKind.UNSENT,
        ]


@pytest.mark.parametrize("ending", ["close", "abort", "nonsense"])
async def test_a_broken_connection_leaves_its_requests_unknown_and_is_replaced(ending):
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        await send_pending_requests(server, gateway, 3)
        if ending == "nonsense":
            server.peers[0].transport.write(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
        else:
            getattr(server.peers[0].transport, ending)()
        assert count_kinds(await collect_results(gateway, 3)) == {SendResultKind.UNKNOWN: 3}
        assert await gateway.deliver_message() == ACCEPTED


async def test_an_idle_connection_that_the_server_closes_is_replaced_without_a_fault():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        await gateway.deliver_message()
        server.peers[0].transport.close()
        await wait_until(lambda: len(server.peers) == 2 or gateway.sender.fault)
        assert gateway.sender.fault is None
        assert await gateway.deliver_message() == ACCEPTED


async def test_unresponsive_connection_times_out_and_is_replaced():
    async with run_http2_server() as server, run_pool(server.port, timeout=0.5) as gateway:
        await gateway.deliver_message()
        server.peers[0].ignores_input = True
        started_at = time.monotonic()
        results = await gateway.deliver_messages(make_messages(3))
        assert results == [SendResult(SendResultKind.UNKNOWN, "timeout")] * 3
        assert time.monotonic() - started_at > 0.4
        assert await gateway.deliver_message() == ACCEPTED
        await wait_until(lambda: server.peers[0].closed)


async def test_tcp_keepalive_and_user_timeout_are_set():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        await gateway.wait_until(gateway.sender.get_capacity)
        tcp_socket = gateway.sender._active[0]._transport.get_extra_info("socket")
        assert tcp_socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            assert tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 6000


async def test_timed_out_request_is_reset_and_its_late_response_is_ignored():
    async with run_http2_server() as server, run_pool(server.port, timeout=0.5) as gateway:
        pending_request, other_request = await send_pending_requests(server, gateway, 2)
        other_request.send_response()
        assert await collect_results(gateway, 2) == [SendResult(SendResultKind.UNKNOWN, "timeout"), ACCEPTED]
        await wait_until(lambda: pending_request.peer.reset_stream_ids == [pending_request.stream_id])
        pending_request.peer.send_frame(
            HeadersFrame(pending_request.stream_id, b"\x88", flags=["END_HEADERS"])
        )
        pending_request.peer.send_frame(DataFrame(pending_request.stream_id, b"late", flags=["END_STREAM"]))
        assert await gateway.deliver_message(make_message(3)) == ACCEPTED
        assert not gateway.results
        assert len(server.peers) == 1


async def test_capacity_follows_the_connection_window():
    async with run_http2_server() as server, run_pool(server.port, body_size=1500) as gateway:
        server.on_data = lambda peer, event: None
        server.withhold_responses()
        pool = gateway.sender
        await gateway.wait_until(pool.get_capacity)
        assert pool.send_messages(make_messages(100)) == 65_535 // 1500
        assert pool.get_capacity() == 0
        await wait_until(lambda: len(server.requests) == 43)
        server.peers[0].h2.increment_flow_control_window(3000)
        server.peers[0].flush_frames()
        await gateway.wait_until(pool.get_capacity)
        assert pool.get_capacity() == pool.send_messages(make_messages(100, 44)) == 2


async def test_body_larger_than_the_stream_window_is_sent_alone_and_intact():
    async with (
        run_http2_server(initial_window_size=100) as server,
        run_pool(server.port, body_size=1500) as gateway,
    ):
        await gateway.wait_until(gateway.sender.get_capacity)
        assert gateway.sender.send_messages(make_messages(5)) == 1
        assert gateway.sender.get_capacity() == 0
        await collect_results(gateway, 1)
        assert await gateway.deliver_messages(make_messages(10)) == [ACCEPTED] * 10
        assert {len(request.body) for request in server.requests} == {1500}


async def test_server_that_updates_only_an_exhausted_window_does_not_block_sends():
    def refill_window(peer, event):
        if peer.h2.inbound_flow_control_window == 0:
            peer.h2.increment_flow_control_window(65_535)

    async with run_http2_server() as server, run_pool(server.port, body_size=4000) as gateway:
        server.on_data = refill_window
        assert await gateway.deliver_messages(make_messages(50)) == [ACCEPTED] * 50


async def test_body_blocked_by_flow_control_until_the_timeout_is_unsent():
    async with (
        run_http2_server(initial_window_size=10) as server,
        run_pool(server.port, timeout=0.3) as gateway,
    ):
        server.on_data = lambda peer, event: None
        assert await gateway.deliver_message() == SendResult(SendResultKind.UNSENT, "timeout")
        assert not server.requests


async def test_request_with_a_response_before_its_body_ends_is_reset():
    async with run_http2_server(initial_window_size=10) as server, run_pool(server.port) as gateway:
        server.on_data = lambda peer, event: None
        server.on_headers = lambda request: request.send_response(413, b"big")
        results = await gateway.deliver_messages(make_messages(3))
        assert results == [SendResult(SendResultKind.PERM, "413 big")] * 3
        await wait_until(lambda: server.peers[0].reset_stream_ids == [1, 3, 5])


async def test_connection_that_never_has_capacity_is_replaced():
    async with run_http2_server(max_streams=0) as server, run_pool(server.port, timeout=0.3) as gateway:
        await wait_until(lambda: server.peers)
        server.settings = {}
        assert await gateway.deliver_message() == ACCEPTED


async def test_each_of_3000_error_bodies_is_matched_to_its_request():
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        server.on_request = lambda request: request.send_response(
            410, request.headers[":path"].encode().ljust(60)
        )
        results = await gateway.deliver_messages(make_messages(3000))
        assert [result.reason.rstrip() for result in results] == [f"410 /{n}" for n in range(1, 3001)]
        assert len(server.peers) == 1


async def test_finished_streams_are_freed_under_a_large_window_without_sending_a_reset():
    async with run_http2_server(extra_window=2**30) as server, run_pool(server.port) as gateway:
        server.on_data = lambda peer, event: None
        assert count_kinds(await gateway.deliver_messages(make_messages(600))) == {SendResultKind.OK: 600}
        h2_state, peer = gateway.sender._active[0]._h2, server.peers[0]
        assert {h2_state.stream(request.stream_id).send_window for request in server.requests} == {None}

        late_frames = [WindowUpdateFrame(1, 5), RstStreamFrame(3, 0), PingFrame(0, b"12345678")]
        for frame in late_frames:
            peer.send_frame(frame)
        frames = []
        peer.h2._receive_frame = lambda frame, receive_frame=peer.h2._receive_frame: (
            frames.append(frame) or receive_frame(frame)
        )
        await gateway.deliver_message()
        await gateway.deliver_message()
        assert {type(frame) for frame in frames} == {HeadersFrame, DataFrame, PingFrame}
        assert len(server.peers) == 1


async def test_invalid_header_or_encoding_failure_fails_only_its_request():
    def encode_request(message):
        if message.id == 3:
            return SendResult(SendResultKind.PERM, "no")
        return b"/", [HOST_HEADER, (b"note", b"a\r\nb" if message.id == 2 else b"a")], b"{}"

    async with run_http2_server() as server, run_pool(server.port, encode=encode_request) as gateway:
        results = await gateway.deliver_messages(make_messages(4))
        assert [result.reason for result in results] == ["", "invalid_header", "no", ""]
        assert len(server.requests) == 2


async def test_a_connection_is_replaced_before_its_stream_ids_run_out(monkeypatch):
    monkeypatch.setattr(connection, "MAX_STREAM_ID", 100)
    async with run_http2_server() as server, run_pool(server.port) as gateway:
        assert count_kinds(await gateway.deliver_messages(make_messages(200))) == {SendResultKind.OK: 200}
        assert len(server.peers) > 1


async def test_capacity_is_zero_while_the_server_does_not_read():
    options = {"extra_window": 2**30, "initial_window_size": 2**30}
    async with run_http2_server(**options) as server, run_pool(server.port, body_size=200_000) as gateway:
        server.on_data = lambda peer, event: None
        await gateway.deliver_message()
        server.peers[0].transport.pause_reading()
        taken_count = 0
        while gateway.sender.send_messages([make_message(taken_count)]):
            taken_count += 1
            await asyncio.sleep(0)
        assert taken_count < 200
        assert gateway.sender.get_capacity() == 0
        server.peers[0].transport.resume_reading()
        assert count_kinds(await collect_results(gateway, taken_count)) == {SendResultKind.OK: taken_count}
        assert gateway.sender.get_capacity()
