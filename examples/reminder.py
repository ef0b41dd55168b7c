"""Schedules a payment reminder with `delay`, and cancels it by its `cancel_key` when the order is paid.

With invoice_due.toml copied into templates/ and published, and a key of scope `send` in NOTIFY_KEY:

    python examples/reminder.py http://127.0.0.1:8000 ana@example.com
"""

import os
import sys
from datetime import timedelta

from ray_notify_client import Client


def on_order(notify: Client, order: str, email: str) -> str:
    return notify.send(
        to={"email": email},
        template="invoice_due",
        params={"order": order},
        delay=timedelta(days=3),
        cancel_key=f"remind-{order}",
    ).id


def on_payment(notify: Client, order: str) -> None:
    notify.cancel_by_key(f"remind-{order}")


def main(url: str, email: str) -> None:
    with Client(url, os.environ["NOTIFY_KEY"]) as notify:
        reminders = {order: on_order(notify, order, email) for order in ("A-1", "A-2")}
        on_payment(notify, "A-1")
        for order, id in reminders.items():
            print(f"The reminder for {order} is {notify.notification(id).state}.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
