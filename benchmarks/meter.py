"""Measures the CPU time and peak memory of every process of a running system, by component."""

import re
import resource
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLE_INTERVAL_SECONDS = 0.25
# The first key that is a substring of a process's title decides its component.
_COMPONENTS_BY_TITLE = {
    "GatewayActor": "gateways",
    "DispatcherActor": "dispatcher",
    "BackgroundActor": "chores",
    "ServeReplica": "api",
    "postgres": "postgres",
    "redis-server": "redis",
    "haproxy": "haproxy",
    "fan-out": "fan-out",
    "ray::IDLE": "fan-out",
    "blast_job": "job",
    "JobSupervisor": "job",
}
_DEFAULT_COMPONENT = "ray"
# A Ray worker sets its title only after it has started, so a process in one of these is classified again.
_PROVISIONAL_COMPONENTS = (_DEFAULT_COMPONENT, "fan-out")
_MEMORY_COMPONENTS = ("gateways", "fan-out", "dispatcher", "chores", "api")


def _get_component(process):
    title = " ".join(process.cmdline()[:4])
    matches = (component for substring, component in _COMPONENTS_BY_TITLE.items() if substring in title)
    return next(matches, _DEFAULT_COMPONENT)


def _read_peak_rss_bytes(process):
    match = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) << 10 if match else 0


def _get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class ResourceMeter:
    """A context manager that samples the system's processes. One that exits is counted up to its last sample.

    With `include_commands`, the CLI commands that this process runs to completion are counted too, as "cli".
    """

    def __init__(self, live, include_commands=True):
        self._live, self._include_commands = live, include_commands
        self._cpu_by_pid, self._rss_by_pid, self._component_by_pid = {}, defaultdict(int), {}
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._sample_periodically)

    def __enter__(self):
        for process in self._live.list_processes():
            with suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak RSS (VmHWM)
        self._sample_processes()
        self._initial_cpu_by_pid, self._idle_rss_by_pid = dict(self._cpu_by_pid), dict(self._rss_by_pid)
        self._initial_child_cpu, self.started_at = _get_child_cpu_seconds(), time.time()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.elapsed_seconds = time.time() - self.started_at
        self._stop_event.set()
        self._thread.join()
        self._sample_processes()
        command_cpu = _get_child_cpu_seconds() - self._initial_child_cpu if self._include_commands else 0.0
        self.cpu_seconds = Counter(cli=command_cpu)
        self.peak_mb, self.growth_mb = Counter(), Counter()
        for pid, component in self._component_by_pid.items():
            self.cpu_seconds[component] += self._cpu_by_pid[pid] - self._initial_cpu_by_pid.get(pid, 0)
            if pid in self._idle_rss_by_pid and component in _MEMORY_COMPONENTS:
                peak_bytes = self._rss_by_pid[pid]
                growth_bytes = peak_bytes - self._idle_rss_by_pid[pid]
                self.peak_mb[component] = max(self.peak_mb[component], peak_bytes >> 20)
                self.growth_mb[component] = max(self.growth_mb[component], growth_bytes >> 20)

    def get_cpu_micros(self, item_count):
        return self.cpu_seconds.total() / item_count * 1e6

    def get_cpu_profile(self, item_count):
        return {name: round(cpu / item_count * 1e6, 1) for name, cpu in self.cpu_seconds.most_common()}

    def _sample_periodically(self):
        while not self._stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            self._sample_processes()

    def _sample_processes(self):
        for process in self._live.list_processes():
            with suppress(psutil.Error, OSError), process.oneshot():
                cpu, rss, pid = sum(process.cpu_times()[:2]), _read_peak_rss_bytes(process), process.pid
                if self._component_by_pid.get(pid, _DEFAULT_COMPONENT) in _PROVISIONAL_COMPONENTS:
                    self._component_by_pid[pid] = _get_component(process)
                self._cpu_by_pid[pid], self._rss_by_pid[pid] = cpu, max(rss, self._rss_by_pid[pid])
