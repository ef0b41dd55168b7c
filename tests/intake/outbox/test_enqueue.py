import asyncio
import json
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import asyncpg
import django
import psycopg
import pytest
import sqlalchemy
from django.conf import settings as django_settings
from django.db import connection, transaction
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from ray_notify import outbox
from ray_notify.model.errors import InvalidError

SPECIAL_CHARACTERS = "100% :name $1 'é' \\u0000"


def enqueue_row(connection, user_id):
    params = {"text": SPECIAL_CHARACTERS, "amount": Decimal("12.50")}
    return outbox.enqueue(connection, to=user_id, template="note", params=params, delay=timedelta(minutes=1))


async def assert_only_committed_row_exists(app):
    rows = [json.loads(row[0]) for row in await app.db.fetch("SELECT notification FROM notify_outbox")]
    assert rows == [
        {
            "to": "commit",
            "template": "note",
            "params": {"text": SPECIAL_CHARACTERS, "amount": 12.5},
            "delay": 60,
        }
    ]


async def test_asyncpg_connection_with_a_json_codec(app):
    async with asyncpg.create_pool(app.url, min_size=1) as pool, pool.acquire() as db:
        await db.set_type_codec("jsonb", schema="pg_catalog", encoder=json.dumps, decoder=json.loads)
        for action in ("commit", "rollback"):
            await db.execute("BEGIN")
            await enqueue_row(db, action)
            await db.execute(action)
        with pytest.raises(InvalidError, match="holds your transaction"):
            enqueue_row(pool, "pool")
    await assert_only_committed_row_exists(app)


@pytest.mark.parametrize("kind", ["psycopg", "connection", "session"])
async def test_sync_connections(app, kind):
    engine = sqlalchemy.create_engine(app.url.replace("://", "+psycopg://"), poolclass=sqlalchemy.NullPool)
    connectors = {"psycopg": lambda: psycopg.connect(app.url), "connection": engine.connect}
    with connectors.get(kind, lambda: Session(engine))() as db:
        for action in ("commit", "rollback"):
            enqueue_row(db, action)
            getattr(db, action)()
    await assert_only_committed_row_exists(app)


@pytest.mark.parametrize("kind", ["psycopg", "connection", "session"])
async def test_async_connections(app, kind):
    engine = create_async_engine(app.url.replace("://", "+asyncpg://"), poolclass=sqlalchemy.NullPool)
    if kind == "psycopg":
        context_manager = await psycopg.AsyncConnection.connect(app.url)
    else:
        context_manager = engine.connect() if kind == "connection" else AsyncSession(engine)
    async with context_manager as db:
        for action in ("commit", "rollback"):
            await enqueue_row(db, action)
            await getattr(db, action)()
    await assert_only_committed_row_exists(app)


async def test_django_connection(app):
    parts = psycopg.conninfo.conninfo_to_dict(app.url)
    database = {"NAME": parts["dbname"], "USER": parts["user"], "HOST": parts["host"]}
    django_settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})
    django.setup()

    def run_transactions():
        for action in ("commit", "rollback"):
            with transaction.atomic():
                enqueue_row(connection, action)
                transaction.set_rollback(action == "rollback")
        connection.close()

    await asyncio.to_thread(run_transactions)
    await assert_only_committed_row_exists(app)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"to": ""}, "to.user id"),
        ({"params": {"text": "a\0b"}}, "NUL"),
        ({"params": {"text": "\ud800"}}, "must be JSON"),
        ({"params": {"text": object()}}, "must be JSON"),
        ({"params": {"amount": float("nan")}}, "must be JSON"),
        ({"params": {"text": json.loads("[" * 900 + "]" * 900)}}, "recursion limit"),
        ({"params": {"text": "x" * 140_000}}, "over 131,072"),
        ({"send_at": "2030-01-01T00:00:00"}, "timezone"),
    ],
)
async def test_invalid_input_is_rejected_without_aborting_the_transaction(app, fields, cause):
    async with app.db.transaction():
        with pytest.raises(InvalidError, match=cause):
            await outbox.enqueue(app.db, **{"to": "u1", "template": "note"} | fields)
        assert await app.count_outbox_rows() == 0


def test_importing_outbox_loads_no_server_module_or_sdk():
    code = "import sys, ray_notify.outbox; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[1] for name in loaded if name.startswith("ray_notify.")} == {"outbox"}
    assert not {
        "ray",
        "boto3",
        "twilio",
        "firebase_admin",
        "aioapns",
        "asyncpg",
        "sqlalchemy",
        "httpx",
    } & set(loaded)


async def test_the_payment_example(system, app, start_relay):
    example = Path(__file__).parents[3] / "examples" / "payment.py"
    await asyncio.to_thread(subprocess.run, [sys.executable, example, app.url, "ana@example.com"], check=True)
    start_relay()
    await app.wait_until_drained()
    await system.wait_until_idle()
    (message,) = system.simulator.messages()
    assert message.address == "ana@example.com" and "$42.50" in message.text
