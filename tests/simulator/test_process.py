import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from ray_notify.model.errors import InvalidError, NotFoundError, UnavailableError
from ray_notify.simulator import Simulator
from tests.sdk_clients import create_ssl_context
from tests.simulator.helpers import build_settings, create_apns_http_client, send_push


def test_settings_stay_valid_across_restarts(tmp_path):
    pids = []
    simulator = Simulator(tmp_path, keep=2, on_spawn=pids.append)
    settings = simulator.simulated(build_settings())
    assert not simulator.running
    assert all(not gateway.list_missing_keys() for gateway in settings.gateways.values())
    for _ in range(2):
        with simulator, create_apns_http_client(settings.gateways["ios"]) as client:
            assert all(send_push(client, nid=nid).is_success for nid in "123")
            observer = Simulator(tmp_path)
            assert (observer.pid, observer.count()) == (pids[-1], 3)
            assert [message.nid for message in observer.messages()] == ["3", "2"]
            assert observer.simulated(build_settings()) == settings
            assert psutil.Process(observer.pid).children() == []
    assert not any(map(psutil.pid_exists, pids))
    with pytest.raises(UnavailableError, match="does not answer"):
        observer.count()


def test_the_process_exits_when_its_parent_is_killed(tmp_path):
    script = (
        "import sys; from ray_notify.simulator import Simulator\n"
        "heavy_modules = {'granian', 'boto3', 'twilio', 'firebase_admin', 'duckdb', 'ray'} & set(sys.modules)\n"
        "print(Simulator(sys.argv[1]).start().pid, *heavy_modules, flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        pid, *heavy_modules = parent.stdout.readline().split()
        parent.kill()
    assert heavy_modules == []
    with Simulator(tmp_path) as successor:  # starts only after the directory's lock is released
        assert successor.pid != int(pid)


def test_a_second_process_in_the_same_directory_fails_without_affecting_the_first(simulator, gateways):
    with create_apns_http_client(gateways["ios"]) as client:
        send_push(client)
    with pytest.raises(UnavailableError, match="already running"):
        Simulator(simulator.folder).start()
    assert len(simulator.received()) == 1


def test_a_port_in_use_is_named_in_the_error(tmp_path):
    simulator = Simulator(tmp_path)
    simulator.simulated(build_settings())
    port = urlsplit(simulator.endpoint).port
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(UnavailableError, match=f"port {port} is in use"),
    ):
        simulator.start()


def test_control_commands_require_the_secret(simulator, gateways):
    with create_apns_http_client(gateways["ios"]) as client:
        send_push(client)
    url = f"{simulator.endpoint}/control/reset"
    response = httpx.post(url, json={}, verify=create_ssl_context(gateways["ios"]), trust_env=False)
    assert response.status_code == 403
    assert simulator.count() == 1


def test_an_unknown_provider_is_named_and_no_account_is_saved(simulator, gateways):
    registry_path = simulator.folder / "registry.json"
    registry = registry_path.read_text()
    unknown = gateways["sms"].model_copy(update={"provider": "acme"})
    settings = build_settings().model_copy(update={"gateways": {"new": gateways["sms"], "texts": unknown}})
    with pytest.raises(InvalidError, match=r"gateways.texts: .* provider 'acme'. It implements apns, fcm"):
        simulator.simulated(settings)
    assert registry_path.read_text() == registry


def test_a_command_that_the_provider_does_not_support_is_rejected(simulator, gateways):
    with pytest.raises(NotFoundError, match="'ios' does not receive SMS"):
        simulator.inbound_sms("ios", "+14155550100", "STOP")
    with pytest.raises(NotFoundError, match="'relay' has no subscription"):
        simulator.subscribe("relay")
