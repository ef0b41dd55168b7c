"""The server hashes a request's JSON values, so each type must encode as the released client's orjson did."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, StrEnum
from types import MappingProxyType
from uuid import UUID
from zoneinfo import ZoneInfo

import orjson
import pytest

from ray_notify_client import Address, InvalidError
from ray_notify_client.encoding import encode_json


class Plan(StrEnum):
    PRO = "pro"


class Size(Enum):
    LARGE = 3


@dataclass
class Order:
    placed_on: date
    _cache: str = "private"


@pytest.mark.parametrize(
    "value",
    [
        datetime(2027, 3, 14, 9, 30, tzinfo=UTC),
        datetime(2027, 3, 14, 9, 30, 0, 1500, tzinfo=ZoneInfo("Asia/Kolkata")),
        datetime(2027, 3, 14, 9, 30, tzinfo=timezone(-timedelta(hours=3, minutes=30))),
        datetime(2027, 3, 14),
        date(2027, 3, 14),
        time(9, 30),
        UUID(int=7),
        Plan.PRO,
        Size.LARGE,
        Order(date(2027, 3, 14)),
        ('żółć 🎉 \u2028 " \\ \n', 0.1, 2**64 - 1, -(2**63), "9" * 30, None, True),
    ],
    ids=repr,
)
def test_a_value_encodes_as_orjson_does(value):
    assert encode_json({"value": value}) == orjson.dumps({"value": value})


def test_decimals_mappings_and_models_encode_as_plain_values():
    values = [Decimal("42.50"), Decimal("12.00"), MappingProxyType({"a": 1}), Address(email="a@example.com")]
    assert encode_json(values) == b'[42.50,12,{"a":1},{"email":"a@example.com"}]'


def build_cycle():
    cycle = []
    cycle.append(cycle)
    return cycle


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (float("nan"), "float"),
        (Decimal("Infinity"), "not finite"),
        (2**64, "64 bits"),
        (-(2**63) - 1, "64 bits"),
        (Decimal("1e400"), "64 bits"),
        ({1, 2}, "the type set"),
        (b"bytes", "the type bytes"),
        (Order, "the type type"),
        ("secret \ud800", "surrogate"),
        (build_cycle(), "Circular"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_without_a_json_form_is_rejected_with_its_cause(value, cause):
    with pytest.raises(InvalidError, match=f"must be JSON: .*{cause}"):
        encode_json({"value": value})
