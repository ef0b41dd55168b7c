"""A project directory with a real `ray-notify up`, operated through the CLI. Tests and benchmarks share it."""

import asyncio
import json
import signal
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import asyncpg
import psutil

from ray_notify.cli.lifecycle import copy_starter
from ray_notify.embedded.postgres import Postgres
from ray_notify.embedded.processes import wait_until
from ray_notify.embedded.stack import read_runtime_info
from ray_notify.model.settings import load_settings
from ray_notify.simulator import Simulator
from tests.system import reserve_port

RAY_NOTIFY_EXECUTABLE = str(Path(sys.executable).with_name("ray-notify"))
# The starter's templates use this category.
ACCOUNT_CATEGORY_TOML = '[categories.account]\nlane = "transactional"\nchannels = ["email"]'


class LiveSystem:
    """`templates` are added to the starter's. If `simulator` is given, `settings_toml` must point to it."""

    executable = RAY_NOTIFY_EXECUTABLE
    environment = None  # of every command; None inherits this process's

    def __init__(self, directory, settings_toml, templates=None, simulator=None):
        self.directory, self.port, self._simulate = Path(directory), reserve_port(), simulator is None
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = self.directory / "up.log"
        self.create_starter()
        for name, text in (templates or {}).items():
            (self.directory / "templates" / f"{name}.toml").write_text(text)
        self.write_settings(settings_toml)
        self.simulator = simulator or Simulator(self.settings.state_dir / "simulator")
        self.up_process = None

    def create_starter(self):
        copy_starter(self.directory)

    def write_settings(self, settings_toml):
        (self.directory / "notify.toml").write_text(
            f"simulate = {json.dumps(self._simulate)}\napi.port = {self.port}\n{settings_toml}\n{ACCOUNT_CATEGORY_TOML}"
        )
        self.settings = load_settings(self.directory / "notify.toml")

    def __enter__(self):
        with self.log_path.open("w") as log:
            self.up_process = subprocess.Popen(
                [self.executable, "up"],
                cwd=self.directory,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            wait_until(
                lambda: self.up_process.poll() is not None or "Ready" in self.log_path.read_text(), 300
            )
            assert "Ready" in self.log_path.read_text(), self.log_path.read_text()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.up_process.send_signal(signal.SIGTERM)
        self.up_process.wait(200)

    @property
    def runtime(self):
        return read_runtime_info(self.settings)

    @cached_property
    def api_key(self):
        return self.run_command("keys", "create", "live", "--scope", "admin").strip()

    def run_command(self, *arguments, timeout=3600):
        result = subprocess.run(
            [self.executable, *arguments],
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def run_json_command(self, *arguments):
        return json.loads(self.run_command(*arguments, "--json"))

    @property
    def database_url(self):
        return Postgres(self.settings.state_dir / "postgres").url

    def fetch_value(self, query, *arguments):
        """Return the first column of the first row."""
        return asyncio.run(self._run_with_database(lambda db: db.fetchval(query, *arguments)))

    def execute_script(self, statements):
        asyncio.run(self._run_with_database(lambda db: db.execute(statements)))

    async def _run_with_database(self, operation):
        db = await asyncpg.connect(self.database_url)
        try:
            return await operation(db)
        finally:
            await db.close()

    def list_processes(self):
        """Return `up` and its descendants, except the simulator."""
        up = psutil.Process(self.up_process.pid)
        return [
            process for process in (up, *up.children(recursive=True)) if process.pid != self._simulator_pid
        ]

    @cached_property
    def _simulator_pid(self):
        return self.simulator.pid
