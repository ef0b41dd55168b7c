"""Starts the simulator's process, and controls and queries it from any other process."""

import http.client
import json
import os
import select
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Self

from ray_notify.model.errors import InvalidError, NotFoundError, UnavailableError
from ray_notify.model.settings import Settings
from ray_notify.simulator import request_log
from ray_notify.simulator.results import FeedbackCounts, Received, Shown, Summary
from ray_notify.simulator.state_directory import HOST, StateDirectory

START_TIMEOUT_SECONDS = 60
MIN_TIMESTAMP = 1e9  # a smaller `since` is a number of requests to skip


class Simulator:
    """Simulated providers in a separate process. Without `start`, a client of the one running in `folder`.

    `keep` is the number of messages that each gateway retains for `messages`. `window` and `streams` are the
    HTTP/2 limits of a connection. `on_spawn` is called with the pid of every process that is started.
    """

    def __init__(
        self,
        folder: Path,
        *,
        keep: int = 1000,
        window: int = 2**20,
        streams: int = 1000,
        on_spawn: Callable[[int], object] | None = None,
    ) -> None:
        self.folder = Path(folder)
        self._directory = StateDirectory(self.folder)
        self._options = {"max_messages": keep, "window_size": window, "max_streams": streams}
        self._on_spawn = on_spawn
        self._process: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Spawn the process with an empty request log, and wait until it is ready. It exits with its parent."""
        if self._process and self._process.poll() is None:
            return self
        with self._directory.edit_registry():
            arguments = json.dumps(
                {"path": str(self._directory.path), "parent_pid": os.getpid(), **self._options}
            )
        with self._directory.log_path.open("a") as log:
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ray_notify.simulator", arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Ctrl-C must leave it running while the product drains
            )
        if self._on_spawn:
            self._on_spawn(process.pid)
        assert process.stdout
        with process.stdout as output:
            is_readable = select.select([output], [], [], START_TIMEOUT_SECONDS)[0]
            first_line = output.readline().strip() if is_readable else ""
        if first_line != "ready":
            self.stop()
            cause = first_line or f"see {self._directory.log_path}"
            raise UnavailableError(f"the simulator did not start: {cause}")
        return self

    def stop(self) -> None:
        """End the process, if this object started it."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    @property
    def pid(self) -> int | None:
        if self._process and self._process.poll() is None:
            return self._process.pid
        try:
            return int(self._send_command("pid"))
        except UnavailableError:
            return None

    @property
    def running(self) -> bool:
        return self.pid is not None

    @property
    def endpoint(self) -> str:
        return self._directory.load_registry().endpoint

    @property
    def ca_path(self) -> Path:
        """The certificate that a client must trust."""
        return self._directory.path / "ca.pem"

    def simulated(
        self, settings: Settings, *, feedback: bool = False, certificates: Collection[str] = ()
    ) -> Settings:
        """Return a copy of `settings` in which every gateway uses its own simulated account.

        `feedback` turns on callbacks, and receipts for urgent pushes. `certificates` names the APNs
        gateways that get a client certificate, as do those that already have one.
        Raises InvalidError for a gateway whose provider the simulator does not implement.
        """
        from ray_notify.simulator.accounts import register_accounts  # imports every provider

        simulated_settings = register_accounts(
            self._directory, settings, feedback=feedback, certificates=certificates
        )
        if self.running:
            self._send_command("reload")
        return simulated_settings

    def configure(self, gateway: str | None, **behaviour: Any) -> None:
        """Change the given fields of a gateway's `Behaviour`; None means every gateway."""
        self._send_command("configure", gateway=gateway, changes=behaviour)

    def reset(self) -> None:
        """Clear the request log, behaviours, opt-outs and pending feedback. Accounts are kept."""
        self._send_command("reset")

    def count(self, gateway: str | None = None, *, accepted: bool = True) -> int:
        """How many sends were accepted or, with `accepted=False`, requested."""
        return int(self._send_command("count", gateway=gateway, accepted=accepted))

    def wait_for(
        self, count: int, gateway: str | None = None, timeout: float = 30, *, accepted: bool = True
    ) -> int:
        """Wait until `count()` reaches `count`, and return it. Raises `TimeoutError`."""
        for _ in _iter_poll_attempts(timeout):
            if (actual := self.count(gateway, accepted=accepted)) >= count:
                return actual
        raise TimeoutError(f"the simulator had {actual} of {count} for {gateway or 'all'} after {timeout:g}s")

    def received(self, gateway: str | None = None, since: float = 0) -> list[Received]:
        """Requests in order of arrival. `since` is a Unix time, or how many to skip."""
        return list(self.stream(gateway, since))

    def stream(self, gateway: str | None = None, since: float = 0) -> Iterator[Received]:
        """Like `received`, but in constant memory."""
        row_count = self._send_command("flush", gateway=gateway)
        rows = request_log.read_requests(self._directory.request_log_path, row_count, gateway)
        if since < MIN_TIMESTAMP:
            return islice(rows, int(since), None)
        return (row for row in rows if row.at >= since)

    def summary(self) -> dict[str, Summary]:
        return {
            name: Summary(**totals) for name, totals in self._send_command("summary", timeout=600).items()
        }

    def messages(
        self, address: str | None = None, gateway: str | None = None, limit: int = 50
    ) -> list[Shown]:
        """The latest accepted messages, newest first."""
        messages = self._send_command("messages", address=address, gateway=gateway, limit=limit)
        return [
            Shown(**fields | {"attachments": tuple(fields.get("attachments", ()))}) for fields in messages
        ]

    def inbound_sms(self, gateway: str, from_: str, body: str) -> int:
        """Send an SMS to the gateway's number. Returns the product's HTTP status, or 0 without a response."""
        return int(self._send_command("inbound_sms", gateway=gateway, sender=from_, body=body))

    def subscribe(self, gateway: str) -> int:
        """Post SNS's subscription confirmation now. Returns as `inbound_sms` does."""
        return int(self._send_command("subscribe", gateway=gateway))

    def feedback(self) -> FeedbackCounts:
        return FeedbackCounts(**self._send_command("feedback"))

    def wait_for_feedback(self, timeout: float = 30) -> FeedbackCounts:
        """Wait until no callback or receipt is pending. Raises `TimeoutError`."""
        for _ in _iter_poll_attempts(timeout):
            if not (counts := self.feedback()).pending:
                return counts
        raise TimeoutError(f"the simulator had {counts.pending} calls pending after {timeout:g}s")

    def _send_command(self, command: str, timeout: float = 30, **arguments: Any) -> Any:
        registry = self._directory.load_registry()
        context = ssl.create_default_context(cafile=self.ca_path)
        connection = http.client.HTTPSConnection(HOST, registry.port, timeout=timeout, context=context)
        headers = {"authorization": f"Bearer {registry.secret}"}
        try:
            connection.request("POST", f"/control/{command}", json.dumps(arguments).encode(), headers)
            response = connection.getresponse()
            result = json.load(response)
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"the simulator in {self.folder} does not answer: {error}") from None
        finally:
            connection.close()
        if response.status != 200:
            raise {400: InvalidError, 404: NotFoundError}.get(response.status, UnavailableError)(result)
        return result


def _iter_poll_attempts(timeout: float) -> Iterator[None]:
    """Yield until `timeout`. The interval grows to 0.1 s, so that polling does not slow a long campaign."""
    start = time.monotonic()
    yield
    while (elapsed := time.monotonic() - start) < timeout:
        time.sleep(min(0.005 + elapsed / 20, 0.1))
        yield
