import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ray_notify.embedded.processes import wait_until
from tests.live import RAY_NOTIFY_EXECUTABLE, LiveSystem

USER_COUNT = 4000
SETTINGS_TOML = """
categories.marketing.quiet_hours = "none"
[gateways.ios]
provider = "apns"
topic = "com.example.app"
rate = 300
"""
BLAST_ARGUMENTS = ("offer", "--name", "spring", "--audience", "all", "-p", "percent=4242")
BLAST_SCRIPT = Path(__file__).parents[2] / "jobs" / "blast.py"


@pytest.mark.timeout(400)
def test_stopping_the_job_pauses_but_killing_it_does_not_and_nothing_is_sent_twice(tmp_path):
    (tmp_path / "users.csv").write_text(
        "id,token\n" + "".join(f"u{index},{index:064x}\n" for index in range(USER_COUNT))
    )
    with LiveSystem(tmp_path, SETTINGS_TOML) as live:

        def run_ray_job_command(*arguments):
            command = [Path(sys.executable).with_name("ray"), "job", *arguments]
            env = os.environ | live.runtime.ray_env
            return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

        def wait_for_state(state):
            return wait_until(lambda: live.fetch_value("SELECT state FROM campaigns") == state, 60)

        live.run_command("users", "import", "users.csv")
        assert live.run_json_command("blast", *BLAST_ARGUMENTS, "--dry-run")["reach"] == USER_COUNT
        declined = subprocess.run(
            [RAY_NOTIFY_EXECUTABLE, "blast", *BLAST_ARGUMENTS],
            cwd=tmp_path,
            input=b"n\n",
            capture_output=True,
        )
        assert declined.returncode and b"4,000 (push 4,000)" in declined.stderr
        assert live.run_json_command("campaigns", "list") == []

        live.simulator.configure("ios", latency=2)  # keeps the campaign running during the steps below
        job = live.run_json_command("blast", *BLAST_ARGUMENTS, "--yes", "--no-wait")["job"]
        live.simulator.wait_for(1, timeout=60)
        run_ray_job_command("stop", job)
        assert wait_for_state("paused")
        assert "job was stopped" in live.run_json_command("campaigns", "show", "spring")["waiting_for"]
        job_list = run_ray_job_command("list")
        assert job in job_list and "percent" not in job_list

        run_ray_job_command(
            "submit", "--no-wait", "--", "exec", sys.executable, str(BLAST_SCRIPT), *BLAST_ARGUMENTS
        )
        assert wait_for_state("running")
        (driver,) = [
            process for process in live.list_processes() if str(BLAST_SCRIPT) in get_cmdline(process)
        ]
        driver.kill()
        live.simulator.wait_for(live.simulator.count() + 200)
        assert live.fetch_value("SELECT state FROM campaigns") == "running"

        live.simulator.configure("ios", latency=0)
        status = json.loads(live.run_command("blast", *BLAST_ARGUMENTS, "--json"))
        assert (status["state"], status["counts"]) == ("finished", {"accepted": USER_COUNT})
        # The campaign runs without its job, so it can finish before the job has printed anything.
        assert wait_until(lambda: "spring is " in run_ray_job_command("logs", status["job"]), 60)
        assert live.run_json_command("blast", *BLAST_ARGUMENTS)["job"] is None
        summary = live.simulator.summary()["ios"]
        assert summary.requests == summary.addresses == USER_COUNT


def get_cmdline(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
