"""Send a notification if, and only if, your own transaction commits.

`enqueue` and `cancel` take a connection of asyncpg, psycopg 3, SQLAlchemy (or its session) or Django. Await them if
the connection is async.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel

from ray_notify_client.encoding import drop_none, encode_delay, encode_json
from ray_notify_client.model.channels import Channel
from ray_notify_client.model.errors import InvalidError
from ray_notify_client.model.requests import MAX_OUTBOX_ROW_LENGTH, Address, Cancellation, Notification
from ray_notify_client.model.validation import convert_validation_errors

__all__ = ["SCHEMA", "cancel", "enqueue"]

SCHEMA = """\
CREATE TABLE IF NOT EXISTS notify_outbox (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    retry_at timestamptz,  -- set by the relay on a row that has to wait
    notification jsonb NOT NULL,
    template text COLLATE "C" NOT NULL
        GENERATED ALWAYS AS (coalesce(nullif(left(notification ->> 'template', 100), ''), '-')) STORED
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS notify_outbox_fresh ON notify_outbox (template, created_at) WHERE retry_at IS NULL;
CREATE INDEX IF NOT EXISTS notify_outbox_waiting ON notify_outbox (retry_at) WHERE retry_at IS NOT NULL;
"""
# The value is cast through text, so that a JSON codec on the caller's connection does not encode it again.
_INSERT_SQL = "INSERT INTO notify_outbox (notification) VALUES (CAST(CAST({} AS text) AS jsonb))"


def enqueue(
    connection: Any,
    *,
    to: str | int | Address | Mapping[str, str | int],
    template: str,
    params: Mapping[str, Any] | None = None,
    category: str | None = None,
    channels: Sequence[Channel] | None = None,
    send_at: datetime | str | None = None,
    delay: timedelta | float | str | None = None,
    cancel_key: str | None = None,
    digest_key: str | None = None,
    idempotency_key: str | None = None,
) -> Any:
    """Add a notification to the connection's transaction. The relay checks params against the template."""
    fields = {
        "to": to,
        "template": template,
        "params": params,
        "category": category,
        "channels": channels,
        "send_at": send_at,
        "delay": encode_delay(delay),
        "cancel_key": cancel_key,
        "digest_key": digest_key,
        "idempotency_key": idempotency_key,
    }
    return _insert_row(connection, _encode_row(Notification, fields))


def cancel(connection: Any, key: str | None = None, *, id: str | None = None) -> Any:
    """Cancel the unsent notifications whose `cancel_key` is `key`, or the one with this `id`."""
    return _insert_row(connection, _encode_row(Cancellation, {"cancel": key, "cancel_id": id}))


def _encode_row(model: type[BaseModel], fields: dict[str, Any]) -> str:
    """Validate and encode a row. If Postgres rejected the value, it would abort the caller's transaction."""
    text = encode_json(drop_none(fields)).decode()
    with convert_validation_errors():
        model.model_validate_json(text)  # its parser also bounds the nesting depth
    if "\\u0000" in text.replace("\\\\", ""):
        raise InvalidError("text may not hold a NUL character")
    if len(text) > MAX_OUTBOX_ROW_LENGTH:
        raise InvalidError(f"the notification is over {MAX_OUTBOX_ROW_LENGTH:,} characters")
    return text


def _insert_row(connection: Any, row_json: str) -> Any:
    classes = type(connection).__mro__
    libraries = {cls.__module__.partition(".")[0] for cls in classes}
    # A pool or an engine would insert in a transaction of its own.
    if not any(cls.__name__.endswith(("Pool", "Engine")) for cls in classes):
        if "asyncpg" in libraries:
            return connection.execute(_INSERT_SQL.format("$1"), row_json)
        if "psycopg" in libraries:
            return connection.execute(_INSERT_SQL.format("%s"), [row_json])
        if "sqlalchemy" in libraries:
            import sqlalchemy

            return connection.execute(sqlalchemy.text(_INSERT_SQL.format(":row")), {"row": row_json})
        if "django" in libraries:
            with connection.cursor() as cursor:
                return cursor.execute(_INSERT_SQL.format("%s"), [row_json])
    raise InvalidError(
        "the outbox needs the connection that holds your transaction, from asyncpg, psycopg 3, SQLAlchemy or "
        f"Django, not {type(connection).__module__}.{type(connection).__name__}"
    )
