"""Claims loopback ports with file locks, so that instances that start concurrently choose different ones."""

import socket
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import islice

from filelock import FileLock, Timeout

from ray_notify.embedded.directories import get_user_directory
from ray_notify.model.errors import UnavailableError

LOOPBACK = "127.0.0.1"
PORT_BLOCK_SIZE = 400
PORT_BLOCK_STARTS = range(12000, 32000, PORT_BLOCK_SIZE)  # below the kernel's ephemeral ports
# For an API whose port is chosen before Ray starts. Ray could take an ephemeral port in the meantime.
API_PORTS = range(PORT_BLOCK_STARTS.stop, 32768)


def claim_ports(candidates: Iterable[int], claims: ExitStack, port_count: int = 1) -> int:
    """Return the first candidate that starts `port_count` free ports. It stays claimed until `claims` closes."""
    for first_port in candidates:
        lock = FileLock(get_user_directory() / f"port-{first_port}", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        if all(
            _is_port_free(port, reuse_address=True) for port in range(first_port, first_port + port_count)
        ):
            claims.callback(lock.release)
            return first_port
        lock.release()
    raise UnavailableError(f"no free ports between {PORT_BLOCK_STARTS.start} and {API_PORTS.stop}")


def find_unused_ports(candidates: Iterable[int], port_count: int) -> list[int]:
    """Return ports without connections in TIME_WAIT, for servers that bind without SO_REUSEADDR."""
    return list(islice((port for port in candidates if _is_port_free(port, reuse_address=False)), port_count))


def _is_port_free(port: int, *, reuse_address: bool) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse_address)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
        return True
