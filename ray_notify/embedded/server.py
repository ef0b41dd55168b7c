"""The base class of the embedded servers. Each has a directory, a log file and a set of processes."""

import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import psutil

from ray_notify.embedded import processes
from ray_notify.embedded.directories import create_private_directory, create_short_symlink, get_short_path
from ray_notify.host.open_files import raise_open_file_limit
from ray_notify.model.errors import UnavailableError

_KILL_TIMEOUT_SECONDS = 10


class Server(ABC):
    name: ClassVar[str]
    start_timeout_seconds: ClassVar[float] = 60

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.log_path = self.directory / f"{self.name}.log"
        self._short_path = get_short_path(self.directory)
        self._marker = str(self._short_path)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        if self._process is None:
            raise UnavailableError(f"{self.name} has not been started")
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start_server(self) -> None:
        """Kill any process that an earlier run left in this directory, start the server, and wait until it is ready."""
        if self.is_running:
            return
        self.stop_server()
        raise_open_file_limit()
        create_private_directory(self.directory)
        self.create_symlink()
        if self.log_path.exists():
            self.log_path.replace(self.log_path.with_suffix(".previous.log"))
        try:
            child = self._process = self._launch_process()
            processes.wait_until(
                lambda: child.poll() is not None or self._is_ready(), self.start_timeout_seconds
            )
            if child.poll() is not None or not self._is_ready():
                raise self._build_start_error()
        except BaseException:
            self.stop_server()
            raise

    def stop_server(self) -> None:
        """Terminate every process of this directory's server, even if another process started it."""
        self._stop_gracefully()
        while survivors := self.list_processes():  # repeated for processes that were forked meanwhile
            processes.terminate_processes(survivors, signal.SIGKILL, _KILL_TIMEOUT_SECONDS)
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        self._short_path.unlink(missing_ok=True)

    def create_symlink(self) -> None:
        """Create the directory's short path. Call this periodically, because a /tmp cleaner may remove it."""
        create_short_symlink(self.directory)

    def list_processes(self) -> list[psutil.Process]:
        return processes.find_processes(self._is_own_process)

    def __enter__(self) -> Self:
        self.start_server()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_server()

    @abstractmethod
    def _launch_process(self) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def _is_ready(self) -> bool: ...

    def _stop_gracefully(self) -> None:  # noqa: B027
        """Stop gracefully, if the server has anything to save."""

    def _is_own_process(self, process: psutil.Process) -> bool:
        return processes.has_marker(process, self._marker)

    def _spawn_process(
        self, command: Sequence[str | Path], env: Mapping[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                command,
                env={**env, processes.MARKER_VARIABLE: self._marker},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must not stop the servers during a drain
                **options,
            )

    def _build_start_error(self) -> UnavailableError:
        last_lines = self.log_path.read_text(errors="replace").strip().splitlines()[-3:]
        cause = " ".join(" ".join(last_lines).split())
        return UnavailableError(f"{self.name} did not start: {cause} (see {self.log_path})")
