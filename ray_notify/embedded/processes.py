"""Finds and terminates the processes that we started. They are identified by an environment marker, never by name."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

MARKER_VARIABLE = "RAY_NOTIFY_OWNER"


def is_alive(process: psutil.Process) -> bool:
    """A zombie counts as dead, because a container's init process may never reap it."""
    try:
        # The main thread becomes a zombie while the other threads still hold the files and ports.
        is_active = process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        return bool(is_active and process.is_running())
    except psutil.NoSuchProcess:
        return False


def find_processes(predicate: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
    matches = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid != os.getpid() and predicate(process):
                matches.append(process)
    return matches


def has_marker(process: psutil.Process, marker: str) -> bool:
    """Return whether the process inherited `marker`, or a marker of the form `marker/...`."""
    return f"{process.environ().get(MARKER_VARIABLE)}/".startswith(f"{marker}/")


def list_open_files(marker: str) -> set[Path]:
    paths: set[Path] = set()
    for process in find_processes(lambda process: has_marker(process, marker)):
        with suppress(psutil.Error):
            paths.update(Path(file.path) for file in process.open_files())
    return paths


def has_open_file(pid: int, path: Path) -> bool:
    try:
        return str(path.resolve()) in {file.path for file in psutil.Process(pid).open_files()}
    except psutil.Error:
        return False


def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def terminate_processes(processes: Iterable[psutil.Process], signal_number: int, timeout: float) -> None:
    """Signal `processes`, and wait up to `timeout` seconds for them to exit."""
    targets = list(processes)
    for process in targets:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
    wait_until(lambda: not any(map(is_alive, targets)), timeout)
