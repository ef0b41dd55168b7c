"""Reads and locks a campaign's row. The record has every column of `campaigns`, and the database's `now`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ray_notify.model.errors import NotFoundError
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection, Executor, Record, fetch_one
from ray_notify.store.queries import Queries

sql = Queries("campaigns")


async def fetch_campaign(db: Executor, name: str, *, lock: bool = False) -> Record:
    if campaign := await db.fetchrow(sql.lock_campaign if lock else sql.find_campaign, name):
        return campaign
    raise NotFoundError(f"no campaign is named {name[:100]!r}")


@asynccontextmanager
async def lock_campaign(backend: Backend, name: str) -> AsyncIterator[tuple[Connection, Record]]:
    """Lock the row in a new transaction. This never blocks sends, which read the row without a lock."""
    async with backend.general_pool.acquire() as db, db.transaction():
        yield db, await fetch_campaign(db, name, lock=True)


async def fetch_state_counts(db: Executor, campaign: Record) -> tuple[list[int], bool]:
    """Return the number of users in each `State`, and whether any of the campaign's slices is still open."""
    state_counts, is_open = await fetch_one(db, sql.get_campaign_counts, campaign["key"])
    return state_counts, is_open


def is_snapshot_complete(campaign: Record) -> bool:
    return campaign["last_user"] is not None and campaign["frozen_to"] >= campaign["last_user"]
