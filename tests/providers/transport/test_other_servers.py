"""Tests the pool against third-party HTTP/2 servers: Granian (hyper) and Hypercorn (h2)."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ray_notify.model.messages import ACCEPTED, SendResult, SendResultKind
from tests.providers.transport.pools import find_free_port, run_pool
from tests.providers.transport.support import get_certificate_pair, make_messages

COMMANDS = {
    "granian": "granian --interface asginl --port {port} --ssl-certificate {cert} --ssl-keyfile {key}",
    "hypercorn": "hypercorn --workers 0 --bind 127.0.0.1:{port} --certfile {cert} --keyfile {key}",
}


@pytest.mark.parametrize(("name", "count"), [("granian", 5000), ("hypercorn", 900)])
async def test_every_request_gets_its_own_response_and_a_killed_server_is_a_fault(name, count, tmp_path):
    port, cert, key = find_free_port(), tmp_path / "cert.pem", tmp_path / "key.pem"
    cert.write_text(get_certificate_pair("server")[0])
    key.write_text(get_certificate_pair("server")[1])
    arguments = [argument.format(port=port, cert=cert, key=key) for argument in COMMANDS[name].split()]
    command = [sys.executable, "-m", *arguments, "asgi_app:app"]
    server = psutil.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL)
    async with run_pool(port, max_in_flight=400, body_size=1500) as gateway:
        try:
            await gateway.wait_until(gateway.sender.get_capacity, timeout=60)
            results = await gateway.deliver_messages(make_messages(count))
        finally:
            for process in [server, *server.children(recursive=True)]:
                process.kill()
            server.wait()
        assert results == [
            ACCEPTED if n % 3 else SendResult(SendResultKind.PERM, f"410 /{n} 1500")
            for n in range(1, count + 1)
        ]
        assert (await gateway.wait_for_fault()).kind is SendResultKind.RETRY
