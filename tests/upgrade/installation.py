"""A project directory that runs a release first and the checkout afterwards."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

import httpx
import psutil
import psycopg

from tests.live import RAY_NOTIFY_EXECUTABLE, LiveSystem
from tests.upgrade.releases import CHECKOUT, run_command

TIMEOUT_SECONDS = 120
SCRIPTS_DIRECTORY = Path(__file__).with_name("scripts")
TEMPLATES = {path.stem: path.read_text() for path in Path(__file__).with_name("templates").glob("*.toml")}
SETTINGS_TOML = Path(__file__).with_name("settings.toml").read_text()
# Shared, because creating a client loads the CA bundle. Without keep-alive, no connection outlives a server.
HTTP_CLIENT = httpx.Client(timeout=TIMEOUT_SECONDS, limits=httpx.Limits(max_keepalive_connections=0))


def wait_for_value(read_value, expected):
    """Poll until `read_value()` equals `expected`. On timeout, fail with the last value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (actual := read_value()) != expected:
        assert time.monotonic() < deadline, (
            f"expected {expected!r} within {TIMEOUT_SECONDS} s, got {actual!r}"
        )
        time.sleep(0.1)


def execute_sql(database_url, statement, parameters=None):
    """Return the first column of the first row, or None if `statement` has no result set."""
    with psycopg.connect(database_url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchone()[0] if cursor.description else None


def create_database(server_url):
    """Return the URL of a new, empty database."""
    name, server = f"upgrade_{uuid4().hex}", urlsplit(server_url)
    execute_sql(server_url, f"CREATE DATABASE {name}")
    return f"{server.scheme}://{server.netloc}/{name}?{server.query}"


class Installation(LiveSystem):
    """Runs the commands of `release` until `switch_to_checkout` is called."""

    def __init__(self, directory, release, outbox_url):
        self.directory, self.outbox_url = directory, outbox_url
        self.state_directory = directory / ".ray-notify" / "simulated"
        self.executable, self.environment = release.bin_directory / "ray-notify", release.environment
        self.python = release.bin_directory / "python"
        outbox_table = f"[outboxes.shop]\ndatabase_url = {json.dumps(outbox_url)}"
        super().__init__(directory, f"{SETTINGS_TOML}\n{outbox_table}", TEMPLATES)

    def create_starter(self):
        self.run_command("init")

    def switch_to_checkout(self):
        self.log_path.rename(self.directory / "released-up.log")
        self.executable, self.environment, self.python = RAY_NOTIFY_EXECUTABLE, None, sys.executable

    @property
    def database_url(self):
        """From the documented runtime.json, because the checkout may name the socket differently."""
        return json.loads((self.state_directory / "runtime.json").read_text())["database_url"]

    def run_python(self, *arguments):
        """Run the active version's interpreter as its commands are run, and parse stdout as JSON."""
        return json.loads(run_command(self.python, *arguments, cwd=self.directory, env=self.environment))

    def run_script(self, name, *arguments):
        return self.run_python(SCRIPTS_DIRECTORY / f"{name}.py", *arguments)

    def call_simulator(self, method, *arguments, **options):
        """Use the active version's client, because the simulator's control protocol is private."""
        call = json.dumps([method, arguments, options])
        return self.run_script("call_simulator", self.state_directory / "simulator", call)

    def find_checkout_paths(self):
        """Return the paths in the checkout that the running system has loaded or could import from."""
        paths = self.run_python(
            "-c", "import json, sys, ray_notify; print(json.dumps([ray_notify.__file__, *sys.path]))"
        )
        up = psutil.Process(self.up_process.pid)
        for process in (up, *up.children(recursive=True)):
            # Postgres runs as another user under root, and its backends come and go.
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                paths += [process.cwd(), *process.environ().get("PYTHONPATH", "").split(":")]
                paths += [region.path for region in process.memory_maps()]
        return {path for path in paths if Path(path).is_relative_to(CHECKOUT)}

    def send_request(self, method, path, body=None, *, key=None, headers=None):
        return HTTP_CLIENT.request(
            method,
            self.url + path,
            json=body,
            headers={"Authorization": f"Bearer {key or self.api_key}"} | (headers or {}),
        )

    def call_api(self, method, path, body=None):
        """Return the JSON body, if any, of a request that must succeed."""
        response = self.send_request(method, path, body)
        assert response.is_success, f"{method} {path} returned {response.status_code}: {response.text}"
        return response.json() if response.content else None

    def create_user(self, user_id, **profile):
        """The email address defaults to USER_ID@example.com."""
        self.call_api("PUT", f"/v1/users/{user_id}", {"email": f"{user_id}@example.com"} | profile)

    def add_device(self, user_id, gateway, token):
        self.call_api("POST", f"/v1/users/{user_id}/devices", {"gateway": gateway, "token": token})

    def send_notification(self, to, template, **fields):
        """With a new idempotency key: without one, an equal earlier request's id would be returned."""
        body = {"to": to, "template": template, "idempotency_key": uuid4().hex} | fields
        return self.call_api("POST", "/v1/notifications", body)["id"]

    def get_state(self, notification_id):
        """Return "state", or "state:reason" if there is a reason."""
        status = self.call_api("GET", f"/v1/notifications/{notification_id}")
        return ":".join(filter(None, (status["state"], status["reason"])))

    def wait_for_state(self, notification_id, expected):
        wait_for_value(lambda: self.get_state(notification_id), expected)

    def get_notifications(self, user_id):
        """Return the user's timeline, newest first."""
        return self.call_api("GET", f"/v1/users/{user_id}/timeline")["notifications"]

    def get_campaign(self, name):
        return self.call_api("GET", f"/v1/campaigns/{name}")

    def get_report(self, query):
        """Return the totals of a report, once it includes every earlier event."""
        report = {}

        def read_lag():
            report.update(self.call_api("GET", f"/v1/reports?{query}"))
            return report["behind_seconds"], report["problem"]

        wait_for_value(read_lag, (0, None))
        return report["total"]
