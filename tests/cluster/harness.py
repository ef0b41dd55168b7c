"""A Ray cluster on this machine, and a project directory whose live settings point at the simulator."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from ray_notify.cli.lifecycle import copy_starter
from ray_notify.cluster.deploy_request import PACKAGE_DIRECTORIES
from ray_notify.embedded.processes import wait_until
from ray_notify.embedded.programs import install_package
from ray_notify.model.channels import PUSH
from ray_notify.model.settings import Settings
from tests.embedded.support import fetch_value
from tests.live import ACCOUNT_CATEGORY_TOML, RAY_NOTIFY_EXECUTABLE
from tests.system import TEXT_TEMPLATE, find_free_port, reserve_port

ROOT = Path(__file__).parents[2]
SMS_GATEWAY = {
    "provider": "twilio",
    "sender": "+15005550006",
    "rate": 100,
    "countries": ["US"],
    "daily_spend": 500,
}
SETTINGS_TEMPLATE = """
public_url = "https://notify.example.com"
default_timezone = "UTC"
database_url = "${{DATABASE_URL}}"
redis_url = "{redis}"
api.port = {port}
limits.lease = "2s"
outboxes.shop.database_url = "${{DATABASE_URL}}"
categories.marketing = {{ quiet_hours = "none", budget = "none" }}
[gateways.android]
provider = "fcm"
credentials_file = "account.json"
endpoint = "{endpoint}"
ca_file = "{ca}"
ramp = 0
max_in_flight = {slots}
rate = {rate}
actors = {actors}
[gateways.sms]
provider = "twilio"
account_sid = "{sid}"
auth_token = "{token}"
endpoint = "{endpoint}"
ca_file = "{ca}"
sender = "+15005550006"
rate = 100
countries = ["US"]
daily_spend = 500
"""


def build_add_users_sql(user_count):
    """The users are u1, u2 and so on, and each has one device at the gateway `android`."""
    return f"""
    WITH inserted AS (INSERT INTO users (id) SELECT 'u' || n FROM generate_series(1, {user_count}) n RETURNING key)
    INSERT INTO addresses (user_key, channel, gateway, value)
    SELECT key, {PUSH.number}, 'android', 'device-token-' || key FROM inserted
    """


def wait_for_result(probe, timeout=90):
    """Return the first true result of `probe`."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline
        time.sleep(0.25)
    return result


class Cluster:
    def __init__(self, app_directory, head, simulator, database_url, redis_url):
        self.directory, self.head = app_directory, head
        self.simulator, self.database_url = simulator, database_url
        self.port = reserve_port()
        self.extra_toml = ""  # appended to the settings
        copy_starter(app_directory)
        (app_directory / "templates/news.toml").write_text(f'category = "marketing"\n{TEXT_TEMPLATE}')
        # The copy of the code that commands run from, which a test may change.
        self.code_directory = app_directory / "code"
        for directory in PACKAGE_DIRECTORIES:
            shutil.copytree(directory, self.code_directory / directory.name)
        settings = Settings(simulate=True, gateways={"android": {"provider": "fcm"}, "sms": SMS_GATEWAY})
        android, sms = simulator.simulated(settings).gateways.values()
        self.service_account_json = android.credentials_file.get_secret_value()
        self.twilio_token = sms.auth_token.get_secret_value()
        (app_directory / "account.json").write_text(self.service_account_json)
        self._settings_values = {"redis": redis_url, "port": self.port, "sid": sms.account_sid}
        self._settings_values |= {"endpoint": simulator.endpoint, "ca": simulator.ca_path}

    def write_settings(self, **values):
        self._settings_values |= values
        (self.directory / "notify.toml").write_text(
            SETTINGS_TEMPLATE.format(**self._settings_values) + ACCOUNT_CATEGORY_TOML + self.extra_toml
        )

    def run_command(self, *arguments, release=None, **env):
        """Run the CLI of `release`, or of the checkout, as on a machine outside the cluster."""
        if release:
            executable, base_env = release.bin_directory / "ray-notify", release.environment
        else:
            executable = RAY_NOTIFY_EXECUTABLE
            base_env = os.environ | {"PYTHONPATH": str(self.code_directory)}
        env = base_env | self.head.get_client_env() | env | {"DATABASE_URL": self.database_url}
        env |= dict.fromkeys(("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"), "nowhere://")
        return subprocess.run(
            [executable, *arguments], cwd=self.directory, env=env, capture_output=True, text=True
        )

    def run_json_command(self, *arguments, release=None):
        result = self.run_command(*arguments, "--json", release=release)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def run_deploy(self, *options, release=None):
        """Return the steps that the deploy reported."""
        arguments = "deploy", "--address", self.head.dashboard_url, *options
        return self.run_json_command(*arguments, release=release)["steps"]

    def run_ray_command(self, *arguments):
        command = [Path(sys.executable).with_name("ray"), *arguments]
        subprocess.run(command, env=os.environ | self.head.get_client_env(), capture_output=True, check=True)

    def fetch_value(self, query):
        return fetch_value(self.database_url, query)

    def query_dashboard(self, path):
        token = Path(self.head.get_client_env()["RAY_AUTH_TOKEN_PATH"]).read_text()
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.get(self.head.dashboard_url + path, headers=headers, timeout=30).raise_for_status()

    def list_resources(self, resource_type):
        response = self.query_dashboard(f"/api/v0/{resource_type}?detail=1&limit=10000")
        return response.json()["data"]["result"]["result"]

    def get_live_actors(self):
        actors = (actor for actor in self.list_resources("actors") if actor["ray_namespace"] == "ray-notify")
        return {actor["name"]: actor for actor in actors if actor["state"] == "ALIVE"}

    def get_actor_pids(self):
        return {name: actor["pid"] for name, actor in self.get_live_actors().items()}

    def read_logs(self, pattern="*"):
        paths = (
            path for path in self.head.directory.rglob(pattern) if "logs" in path.parts and path.is_file()
        )
        return "".join(path.read_text(errors="replace") for path in paths)


@contextmanager
def run_prometheus(directory, head):
    """Run Prometheus on the shipped configuration with shorter intervals. Yields a function that calls its API."""
    directory.mkdir()
    (directory / "ray").symlink_to(head.directory)
    shutil.copy(ROOT / "deploy/alerts.yml", directory)
    (directory / "prometheus.yml").write_text(
        (ROOT / "deploy/prometheus.yml").read_text().replace("15s", "2s")
    )
    address = f"127.0.0.1:{find_free_port()}"
    command = [install_package("prometheus=2") / "bin/prometheus", f"--web.listen-address={address}"]
    log_path = directory / "log"

    def query_api(path, **params):
        response = httpx.get(f"http://{address}/api/v1/{path}", params=params, trust_env=False).json()
        assert response["status"] == "success", (params, response)
        return response["data"]

    with log_path.open("w") as output, subprocess.Popen(command, cwd=directory, stderr=output) as process:
        try:
            assert wait_until(lambda: "Server is ready" in log_path.read_text(), 30), log_path.read_text()
            yield query_api
        finally:
            process.kill()
