"""Encodes an application's values as JSON, for the client and the outbox."""

import dataclasses
import json
import re
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID, uuid4

from pydantic import BaseModel

from ray_notify_client.model.errors import InvalidError

_LONG_DIGIT_RUN = re.compile("[0-9]{19}")
# The standard encoder cannot emit a Decimal. It emits a marked string, which `encode_json` then unquotes.
_DECIMAL_MARKER = uuid4().hex
_MARKED_DECIMAL = re.compile(f'"{_DECIMAL_MARKER}([^"]+)"')


def encode_json(value: Any) -> bytes:
    try:
        text = _ENCODER.encode(value)
        if _LONG_DIGIT_RUN.search(text):
            json.loads(text, parse_int=_check_integer)
        if _DECIMAL_MARKER in text:
            text = _MARKED_DECIMAL.sub(r"\1", text)
        return text.encode()
    except UnicodeError:
        raise InvalidError("a request must be JSON: a string holds half of a surrogate pair") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidError(f"a request must be JSON: {error}") from None


def drop_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def encode_delay(delay: timedelta | float | str | None) -> float | str | None:
    return delay.total_seconds() if isinstance(delay, timedelta) else delay


def _check_integer(digits: str) -> None:
    """The server rejects integers over 64 bits, but would see an outbox row only after the caller's commit."""
    if not -(2**63) <= int(digits) < 2**64:
        raise ValueError("an integer exceeds 64 bits")


def _convert_value(value: Any) -> Any:
    """The server hashes these forms for idempotency, so changing one makes a retry across an upgrade fail."""
    match value:
        case Decimal() if value.is_finite():
            return int(value) if value == int(value) else f"{_DECIMAL_MARKER}{value}"
        case date() | time():
            return value.isoformat()
        case UUID():
            return str(value)
        case Enum():
            return value.value
        case Mapping():
            return dict(value)
        case BaseModel():
            return value.model_dump(exclude_unset=True)
        case Decimal():
            raise ValueError("a Decimal is not finite")
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if not name.startswith("_")}
    raise TypeError(f"the type {type(value).__name__} has no JSON form")


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_convert_value
)
