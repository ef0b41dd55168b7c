"""The process that starts one Ray node, and exits when any of the node's processes does.

It replaces `ray start`, which always opens a Ray Client port, cannot join a node on loopback, and cannot give the
workers another HOME than the head's.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from ray_notify import ray_internals
from ray_notify.embedded import processes
from ray_notify.embedded.ray_logs import trim_logs

_TRIM_INTERVAL_SECONDS = 600


def run_node(ready_path: Path, parameters: dict[str, Any]) -> None:
    node = ray_internals.start_node(parameters)
    ready_path.touch()
    next_trim_at = time.monotonic() + _TRIM_INTERVAL_SECONDS
    while not (dead_processes := ray_internals.list_dead_processes(node)):
        time.sleep(0.5)
        if time.monotonic() > next_trim_at:
            next_trim_at = time.monotonic() + _TRIM_INTERVAL_SECONDS
            open_paths = processes.list_open_files(os.environ[processes.MARKER_VARIABLE])
            trim_logs(Path(ray_internals.get_log_directory(node)), open_paths)
    sys.exit(f"exited: {', '.join(dead_processes)}")


if __name__ == "__main__":
    run_node(Path(sys.argv[1]), json.loads(sys.argv[2]))
