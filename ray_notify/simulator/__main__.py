"""The process that `Simulator.start` spawns. It prints one line: "ready", or the startup error."""

import asyncio
import fcntl
import gc
import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import IO

import uvloop

from ray_notify.model.errors import ConflictError, NotifyError
from ray_notify.simulator.server import SimulatorServer
from ray_notify.simulator.state_directory import StateDirectory

_LOCK_TIMEOUT_SECONDS = 2


def _acquire_process_lock(lock: IO[str], directory: StateDirectory) -> None:
    """Retries, because the simulator of a parent that was just killed holds the lock until its next poll."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        else:
            return
    raise ConflictError(f"another is already running in {directory.path}")


async def main(path: str, parent_pid: int, **options: int) -> None:
    logging.basicConfig(level=logging.ERROR)  # aiosmtpd logs addresses at lower levels
    os.umask(0o077)  # the request log may contain real addresses
    directory = StateDirectory(Path(path))
    with (directory.path / "process.lock").open("w") as lock:
        try:
            _acquire_process_lock(lock, directory)
            server = SimulatorServer(directory, **options)
            await server.start_listeners()
        except (NotifyError, OSError) as error:
            print(error, flush=True)
            os._exit(1)
        gc.freeze()
        print("ready", flush=True)
        while os.getppid() == parent_pid:
            await asyncio.sleep(0.1)
        os._exit(0)  # a normal exit would wait for requests whose reply is withheld


if __name__ == "__main__":
    uvloop.run(main(**json.loads(sys.argv[1])))
