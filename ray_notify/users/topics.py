"""Subscribes users to topics, and unsubscribes them."""

from collections.abc import Sequence
from typing import Any

from ray_notify.model.errors import InvalidError
from ray_notify.model.users import MAX_MEMBERS_PER_REQUEST
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection, fetch_dict
from ray_notify.store.queries import Queries
from ray_notify.users.fields import check_topic, check_user_id, convert_value_errors
from ray_notify.users.repository import find_user, run_in_transaction

sql = Queries("topics")


async def subscribe_users(backend: Backend, topic: str, user_ids: Sequence[str]) -> dict[str, Any]:
    """Return the number of users `changed`, and the `unknown` ids."""
    return await _change_subscriptions(backend, sql.subscribe_users, topic, user_ids)


async def unsubscribe_users(backend: Backend, topic: str, user_ids: Sequence[str]) -> dict[str, Any]:
    """Return the number of users `changed`, and the `unknown` ids."""
    return await _change_subscriptions(backend, sql.unsubscribe_users, topic, user_ids)


async def _change_subscriptions(
    backend: Backend, query: str, topic: str, user_ids: Sequence[str]
) -> dict[str, Any]:
    if len(user_ids) > MAX_MEMBERS_PER_REQUEST:
        raise InvalidError(f"one call takes up to {MAX_MEMBERS_PER_REQUEST:,} users")
    with convert_value_errors():
        check_topic(topic)
        unique_ids = list(dict.fromkeys(map(check_user_id, user_ids)))

    async def write_subscriptions(db: Connection) -> dict[str, Any]:
        keys_by_id = await fetch_dict(db, sql.lock_users, unique_ids)
        changed = await db.fetch(query, topic, list(keys_by_id.values()))
        unknown_ids = [user_id for user_id in unique_ids if user_id not in keys_by_id]
        return {"changed": len(changed), "unknown": unknown_ids}

    return await run_in_transaction(backend, write_subscriptions)


async def list_user_topics(backend: Backend, user_id: str) -> list[str]:
    user = await find_user(backend.general_pool, user_id)
    return [row["topic"] for row in await backend.general_pool.fetch(sql.list_user_topics, user["key"])]


async def count_subscribers(backend: Backend, topic: str) -> int:
    return int(await backend.general_pool.fetchval(sql.count_subscribers, topic))
