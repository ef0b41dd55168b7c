"""Keeps every digit of a number in JSON, which parsers and encoders would otherwise round to a float.

A number is an int, a float if its shortest form is the text that was given, or else a Decimal.
"""

import json
from decimal import Decimal, InvalidOperation
from typing import Any


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, with a Decimal for each number that a float would change."""
    return _DECODER.decode(text if isinstance(text, str) else text.decode(json.detect_encoding(text)))


def parse_fraction(text: str) -> float | Decimal:
    number = float(text)
    try:
        return number if repr(number) == text else Decimal(text)
    except InvalidOperation:  # the exponent exceeds the range of Decimal
        return float("nan")


_DECODER = json.JSONDecoder(parse_float=parse_fraction)  # `json.loads` would build one for each call


def encode_decimal(value: object) -> str:
    """A Decimal as stored params hold it: a string that `parse_number` reads back. Raises TypeError otherwise."""
    if not isinstance(value, Decimal):
        raise TypeError(f"the type {type(value).__name__} has no JSON form")
    # Without the exponent, 1.250 could also mean 1250.
    return f"{value}E0" if value.as_tuple().exponent == -3 else str(value)


def convert_decimals(value: Any) -> Any:
    """A JSON value with each Decimal as a number, or as a string if no int or float has its value."""
    if isinstance(value, dict):
        return {key: convert_decimals(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(convert_decimals, value))
    if not isinstance(value, Decimal):
        return value
    if value.as_tuple().exponent == 0 and abs(value) < 2**63:
        return int(value)
    return float(value) if Decimal(repr(float(value))) == value else str(value)
