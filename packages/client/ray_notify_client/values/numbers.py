"""Parses numbers in the forms that people and programs write, without rounding."""

import re
import unicodedata
from decimal import Decimal
from typing import Literal

from ray_notify_client.values.text import normalise_digits

type DecimalSeparator = Literal[".", ","]

_MAX_LENGTH = 100
_MAX_EXPONENT = 100
# The minus sign, the en dash, Switzerland's apostrophe and the Arabic separators.
_SYMBOLS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u066c": "'", "\u066b": "."})
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:\(([^()]+)\)|([^-]+)-)$")  # (19.99) and 19.99-
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
# Groups have three digits, or in India two before the last three.
_NUMBER = re.compile(
    r"(?P<sign>[+-]?)(?=[.,]?[0-9])"
    r"(?P<integer>[0-9]*|[1-9][0-9]{0,2}(?P<group>[., '])(?:(?:[0-9]{3}(?P=group))*|(?:(?<=,)[0-9]{2},)+)[0-9]{3})"
    r"(?:(?!(?P=group))(?P<point>[.,])(?P<fraction>[0-9]*))?(?P<exponent>[eE][+-]?[0-9]{1,3})?"
)


class AmbiguousNumberError(ValueError):
    """The only separator may mark thousands or decimals, as in 1,200 and 1.200."""


def parse_number(value: object, decimal_separator: DecimalSeparator | None = None) -> int | Decimal:
    """An int if `value` has no fraction or exponent, or else a Decimal. Raises ValueError.

    `decimal_separator` applies only to ambiguous text, which is rejected if it is None.
    """
    if isinstance(value, str):
        return _parse_text(_normalise_number(value), decimal_separator)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError(f"must be a number, not {type(value).__name__}")
    if isinstance(value, int):
        return value
    return _check_range(Decimal(str(value)))


def find_decimal_separator(text: str) -> DecimalSeparator | None:
    """Infer the decimal separator from `text`: a comma for 1234,50 and 1.234.567, and None if ambiguous."""
    if len(text) > _MAX_LENGTH:
        return None
    text = _normalise_number(text)
    if _AMBIGUOUS.fullmatch(text) or not (match := _NUMBER.fullmatch(text)):
        return None
    if match["fraction"]:
        return "." if match["point"] == "." else ","
    return "," if match["group"] == "." else "." if match["group"] == "," else None


def _normalise_number(text: str) -> str:
    text = text.strip() if text.isascii() else normalise_digits(text).translate(_SYMBOLS)
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"must be a number of at most {_MAX_LENGTH} characters")
    return _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text) if text.endswith((")", "-")) else text


def _parse_text(text: str, decimal_separator: DecimalSeparator | None) -> int | Decimal:
    if match := _AMBIGUOUS.fullmatch(text):
        if decimal_separator is None:
            raise AmbiguousNumberError(
                f"is ambiguous: {match[1]!r} before three digits may separate thousands or decimals; "
                "write 1234 for thousands, or 1.2340 for a fraction"
            )
        if match[1] != decimal_separator:
            return int(text.replace(match[1], ""))
    if not (match := _NUMBER.fullmatch(text)):
        raise ValueError(_describe_syntax_error(text))
    digits = match["integer"].replace(match["group"], "") if match["group"] else match["integer"]
    integer_part = match["sign"] + digits
    if not match["fraction"] and not match["exponent"]:
        return int(integer_part)
    return _check_range(Decimal(f"{integer_part}.{match['fraction'] or ''}{match['exponent'] or ''}"))


def _check_range(number: Decimal) -> Decimal:
    if not number.is_finite() or abs(number.adjusted()) > _MAX_EXPONENT:
        raise ValueError(f"must be a finite number with an exponent of at most {_MAX_EXPONENT}")
    return number


def _describe_syntax_error(text: str) -> str:
    if "%" in text:
        return "is formatted as a percentage, with %: write the number that the template expects, such as 15 or 0.15"
    if any(unicodedata.category(character) == "Sc" for character in text):
        return "must be a number without a currency sign"
    return "must be a number such as 1234.5"
