"""The console's sessions. Only the hashes of their cookies are stored."""

import secrets

from ray_notify.store.backend import Backend
from ray_notify.store.keys import ApiKey, hash_key
from ray_notify.store.queries import Queries

sql = Queries("sessions")

SESSION_TTL_SECONDS = 12 * 3600


async def open_session(backend: Backend, secret: str) -> str | None:
    """Create a session and return its cookie, or None if `secret` is not an API key."""
    cookie = secrets.token_urlsafe(32)
    is_inserted = await backend.general_pool.fetchval(
        sql.insert_session_if_key_exists, hash_key(cookie), hash_key(secret), SESSION_TTL_SECONDS
    )
    return cookie if is_inserted else None


async def find_session_key(backend: Backend, cookie: str) -> ApiKey | None:
    record = await backend.general_pool.fetchrow(sql.find_session_key, hash_key(cookie))
    return ApiKey.from_record(record) if record else None


async def end_session(backend: Backend, cookie: str) -> None:
    await backend.general_pool.execute(sql.delete_session, hash_key(cookie))
