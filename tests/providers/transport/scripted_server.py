"""An HTTP/2 server that each test scripts. The h2 library validates the client's framing, limits and windows."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

from tests.providers.transport.support import create_server_context, get_certificate_pair


@dataclass
class ReceivedRequest:
    peer: ServerConnection
    stream_id: int
    headers: dict
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    def send_response(self, status=200, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.peer.h2.send_headers(self.stream_id, [(":status", str(status)), *headers], end_stream=not body)
        if body:
            self.peer.h2.send_data(self.stream_id, body, end_stream=True)
        self.peer.schedule_flush()

    def reset_stream(self, code):
        self.peer.h2.reset_stream(self.stream_id, code)
        self.peer.schedule_flush()


class ServerConnection(asyncio.Protocol):
    def __init__(self, server):
        self.server = server
        self.h2 = H2Connection(H2Configuration(client_side=False, header_encoding="utf-8"))
        self.h2.local_settings = Settings(client=False, initial_values=server.settings)
        self.streams = {}
        self.reset_stream_ids = []
        self.ignores_input = self.closed = False

    def connection_made(self, transport):
        self.transport = transport
        self.server.peers.append(self)
        self.h2.initiate_connection()
        if self.server.extra_window:
            self.h2.increment_flow_control_window(self.server.extra_window)
        self.server.on_connect(self)
        self.flush_frames()

    def connection_lost(self, exc):
        self.closed = True

    def data_received(self, data):
        if self.ignores_input:
            return
        for event in self.h2.receive_data(data):
            if isinstance(event, events.RequestReceived):
                self.streams[event.stream_id] = ReceivedRequest(self, event.stream_id, dict(event.headers))
                self.server.on_headers(self.streams[event.stream_id])
            elif isinstance(event, events.DataReceived):
                self.streams[event.stream_id].body += event.data
                self.server.on_data(self, event)
            elif isinstance(event, events.StreamEnded):
                self.server.requests.append(self.streams.pop(event.stream_id))
                self.server.on_request(self.server.requests[-1])
            elif isinstance(event, events.StreamReset):
                self.reset_stream_ids.append(event.stream_id)
        self.flush_frames()

    def flush_frames(self):
        if (data := self.h2.data_to_send()) and not self.transport.is_closing():
            self.transport.write(data)

    def schedule_flush(self):
        asyncio.get_running_loop().call_soon(self.flush_frames)

    def acknowledge_data(self, event):
        self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        self.schedule_flush()

    def limit_streams(self, limit):
        self.h2.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: limit})
        self.schedule_flush()

    def send_frame(self, frame):
        """Bypass h2, for a frame that it would not send or would treat as the end of the connection."""
        self.flush_frames()
        self.transport.write(frame.serialize())

    def send_goaway(self, last_stream_id, code=0, debug=b""):
        self.send_frame(GoAwayFrame(0, last_stream_id, code, debug))


class ScriptedHttp2Server:
    def __init__(self, max_streams=1000, extra_window=0, **settings):
        self.settings = {SettingCodes[name.upper()]: value for name, value in settings.items()}
        self.settings[SettingCodes.MAX_CONCURRENT_STREAMS] = max_streams
        self.extra_window = extra_window
        self.peers, self.requests = [], []
        self.on_connect = self.on_headers = lambda _: None
        self.on_data = ServerConnection.acknowledge_data
        self.on_request = ReceivedRequest.send_response

    def withhold_responses(self):
        self.on_request = lambda request: None

    @property
    def gateway_settings(self):
        return {"endpoint": f"https://127.0.0.1:{self.port}", "ca_file": get_certificate_pair("server")[0]}


@asynccontextmanager
async def run_http2_server(*, tls=None, port=0, **options):
    server = ScriptedHttp2Server(**options)
    loop = asyncio.get_running_loop()
    listener = await loop.create_server(
        lambda: ServerConnection(server), "127.0.0.1", port, ssl=tls or create_server_context()
    )
    server.port = listener.sockets[0].getsockname()[1]
    try:
        yield server
    finally:
        listener.close()
        for peer in server.peers:
            peer.transport.abort()
