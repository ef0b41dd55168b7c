"""Parses and hashes the JSON of requests, whose numbers may be Decimals."""

from contextlib import suppress
from typing import Any

import orjson

from ray_notify_client.values.decimals import parse_json


def parse_request_json(text: str | bytes) -> Any:
    """Keeps every digit. Raises orjson.JSONDecodeError."""
    value = orjson.loads(text)
    # orjson is faster and stricter, but rounds. It accepts deeper nesting than any request may have.
    with suppress(RecursionError):
        if _contains_float(value):
            return parse_json(text)
    return value


def serialize_for_hash(content: Any) -> bytes:
    """Stored hashes cover each fraction as a float, so a Decimal is hashed as one. Raises TypeError."""
    return orjson.dumps(content, default=float, option=orjson.OPT_SORT_KEYS)


def _contains_float(value: Any) -> bool:
    for item in value.values() if type(value) is dict else value if type(value) is list else ():
        if type(item) is not str and (type(item) is float or _contains_float(item)):
            return True
    return False
