"""Inserts outbox rows in one transaction. Arguments: DATABASE_URL '[fields of enqueue, ...]'."""

import asyncio
import json
import sys

import asyncpg

from ray_notify import outbox


async def enqueue_rows(database_url, rows):
    connection = await asyncpg.connect(database_url)
    async with connection.transaction():
        for fields in rows:
            await outbox.enqueue(connection, **fields)
    await connection.close()
    print(len(rows))


asyncio.run(enqueue_rows(sys.argv[1], json.loads(sys.argv[2])))
