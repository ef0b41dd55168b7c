"""Application code that runs unchanged with each version of the Python client. Arguments: URL API_KEY."""

import json
import sys
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

from ray_notify.client import Client

issued = datetime(2026, 3, 14, 9, 30, 15, 250000, tzinfo=timezone(timedelta(hours=1)))
params = {
    "amount": Decimal("1234.50"),
    "tax": Decimal("20.00"),
    "issued": issued,
    "due": date(2026, 4, 1),
    "customer": "Müller & Söhne",
}
schedules = {"immediate": {}, "send-at": {"send_at": issued}, "delay": {"delay": timedelta(milliseconds=500)}}
with Client(*sys.argv[1:], timeout=120) as client:
    results = [
        client.send(to="client", template="invoice", params=params, idempotency_key=key, **schedule)
        for key, schedule in schedules.items()
    ]
print(json.dumps([{"id": result.id, "replayed": result.replayed} for result in results]))
