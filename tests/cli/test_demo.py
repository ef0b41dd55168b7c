import json
import os
import signal
import subprocess
from itertools import takewhile

import httpx
import psutil
import pytest

from ray_notify.embedded.processes import is_alive
from tests.live import RAY_NOTIFY_EXECUTABLE


def read_json_object(lines):
    return json.loads("".join(takewhile(lambda line: line != "}\n", lines)) + "}")


@pytest.mark.timeout(300)
def test_the_demo_verifies_its_totals_keeps_running_and_cleans_up(tmp_path):
    command = [RAY_NOTIFY_EXECUTABLE, "demo", "--users", "1000", "--keep", "--json"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as demo:
        try:
            result, details = read_json_object(demo.stdout), read_json_object(demo.stdout)
            child_processes = psutil.Process(demo.pid).children(recursive=True)
            headers = {"Authorization": f"Bearer {details['api_key']}"}
            campaign = httpx.get(f"{details['api']}/v1/campaigns/demo", headers=headers).json()
        finally:
            demo.send_signal(signal.SIGINT)
    counts = {check["check"]: check["counted"] for check in result["checks"]}
    assert (campaign["state"], campaign["audience"]) == ("finished", 1000)
    assert campaign["counts"]["suppressed"] == counts["users who had opted out"] > 0
    assert counts["addresses that providers saw"] > 1000 and counts["login codes that providers saw"] > 0
    assert demo.returncode == 0
    assert not any(map(is_alive, child_processes)) and not list(tmp_path.glob("ray-notify-demo-*"))
