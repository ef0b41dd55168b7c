"""A receipt that is sent if, and only if, its payment commits.

With `[outboxes.shop]` in notify.toml naming the same database, and `ray-notify up` running:

    python examples/payment.py postgresql://localhost/shop ana@example.com
"""

import asyncio
import sys
from decimal import Decimal

import asyncpg

from ray_notify_client import outbox

PAYMENTS_SCHEMA = """
CREATE TABLE IF NOT EXISTS payments (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    email text NOT NULL,
    amount numeric NOT NULL
)"""
CARD_LIMIT = 1000


class DeclinedError(Exception):
    pass


async def record_payment(connection: asyncpg.Connection, email: str, amount: Decimal) -> None:
    async with connection.transaction():
        payment_id = await connection.fetchval(
            "INSERT INTO payments (email, amount) VALUES ($1, $2) RETURNING id", email, amount
        )
        await outbox.enqueue(
            connection,
            to={"email": email},
            template="receipt",
            params={"amount": amount, "order": str(payment_id)},
        )
        if amount > CARD_LIMIT:
            raise DeclinedError


async def main(database_url: str, email: str) -> None:
    connection = await asyncpg.connect(database_url)
    await connection.execute(outbox.SCHEMA + PAYMENTS_SCHEMA)
    for amount in Decimal("42.50"), Decimal(5000):
        try:
            await record_payment(connection, email, amount)
            print(f"Paid {amount}: the receipt is on its way.")
        except DeclinedError:
            print(f"Declined {amount}: rolled back, with its receipt.")
    await connection.close()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
