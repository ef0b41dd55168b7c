"""A campaign's Ray job: `python -m ray_notify.cluster.blast_job NAME`, for a campaign that is already stored.

The job only starts the campaign and reports on it. Postgres holds the work, so killing the job loses nothing.
"""

import asyncio
import atexit
import gc
import signal
import sys
from functools import partial

from ray_notify.campaigns import control
from ray_notify.campaigns.launch import snapshot_next_range
from ray_notify.campaigns.status import format_progress, watch_campaign
from ray_notify.cluster.actor_registry import fetch_deployed_settings
from ray_notify.model.errors import NotifyError
from ray_notify.store.backend import Backend, open_backend, retry_while_unavailable


async def run_campaign_job(backend: Backend, name: str) -> None:
    """Start or resume the campaign, and watch it until it ends. SIGTERM, which `ray job stop` sends, pauses it."""
    watch_task = asyncio.create_task(_resume_and_watch(backend, name))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, watch_task.cancel)
    await asyncio.wait([watch_task])
    if watch_task.cancelled():
        await control.pause_campaign(backend, name, "job", "a resume: its Ray job was stopped")
        print(f"Paused {name}. The same command resumes it.", flush=True)
    else:
        watch_task.result()


async def _resume_and_watch(backend: Backend, name: str) -> None:
    await control.resume_campaign(backend, name, by_job=True)
    while await retry_while_unavailable("the job", partial(snapshot_next_range, backend, name)):
        pass
    previous_line = ""
    async for status in watch_campaign(backend, name):
        if (line := format_progress(status)) != previous_line:
            print(line, flush=True)
            previous_line = line


async def _connect_and_run(name: str) -> None:
    async with open_backend(fetch_deployed_settings()) as backend:
        await run_campaign_job(backend, name)


if __name__ == "__main__":
    atexit.register(gc.freeze)  # skips the final garbage collection, so the process exits sooner
    try:
        asyncio.run(_connect_and_run(sys.argv[1]))
    except NotifyError as error:
        sys.exit(f"error: {error}")
