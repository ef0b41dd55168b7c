"""Runs Granian with a callback handler. All code that depends on Granian's internals is in this file."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from granian.constants import SSLProtocols
from granian.http import HTTP2Settings
from granian.rsgi import HTTPProtocol, Scope, impl
from granian.server.embed.asyncio import Server

from ray_notify.model.errors import UnavailableError
from ray_notify.simulator.state_directory import HOST, StateDirectory, is_port_free

type Handler = Callable[[HTTPProtocol, Scope, bytes], None]  # called on Granian's thread


class _CallbackApp(impl.AsyncIORSGIApp):
    """Granian's own adapter spends a task and two wake-ups of the event loop on each request."""

    def on_request(self, proto: HTTPProtocol, scope: Scope) -> None:
        proto.read(partial(self._inner, proto, scope), proto.close)


async def start_listener(
    handler: Handler,
    directory: StateDirectory,
    port: int,
    http2: HTTP2Settings,
    client_ca: Path | None = None,
) -> asyncio.Task[Any]:
    """Serve HTTP/2 and HTTP/1.1 over TLS until the process ends."""
    if not is_port_free(port):  # Granian would silently share the port with another Granian server
        raise UnavailableError(
            f"port {port} is in use: free it, or delete {directory.path} to choose another"
        )
    impl.AsyncIORSGIApp = _CallbackApp  # type: ignore[misc]
    logging.getLogger("_granian").setLevel(logging.ERROR)
    server = Server(
        handler,
        address=HOST,
        port=port,
        websockets=False,
        backlog=4096,
        backpressure=1_000_000,
        http2_settings=http2,
        log_enabled=False,
        ssl_cert=directory.path / "tls.pem",
        ssl_key=directory.path / "tls.key",
        ssl_protocol_min=SSLProtocols.tls12,
        ssl_ca=client_ca,
        ssl_client_verify=client_ca is not None,
    )
    task = asyncio.create_task(server.serve())
    while not task.done():
        try:
            _, writer = await asyncio.open_connection(HOST, port)
        except ConnectionError:
            await asyncio.sleep(0.005)
        else:
            writer.close()
            return task
    raise UnavailableError(f"cannot listen on port {port}: {task.exception()}")


def withhold_reply(proto: HTTPProtocol) -> None:
    """Send no reply. The watcher keeps `proto` alive, because Granian replies 500 once it is released."""
    proto.watch(proto.close)


def close_connection(scope: Scope) -> None:
    """Close a request's connection. Granian has no API for this, so search the process's file descriptors."""
    for descriptor in os.listdir("/dev/fd"):
        with (
            suppress(OSError),
            socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as connection,
        ):
            endpoints = (connection.getpeername(), connection.getsockname())
            if [":".join(map(str, endpoint)) for endpoint in endpoints] == [scope.client, scope.server]:
                connection.shutdown(socket.SHUT_RDWR)
