"""Applies the workbook number formats that change a number's meaning: leading zeros and percentages."""

import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache

_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[[^\[\]]*\]|[_*].|(.)')
_FRACTION_DIGITS = re.compile(r"\.(0{0,30})([#?]{0,30})")
_UPPER_BOUND = re.compile(r"\[<=(\d+)\]")


def is_significant_format(format_code: str) -> bool:
    return _is_percentage(format_code) or any(map(_parse_padding, format_code.split(";")))


def apply_format(number: float, format_code: str) -> float | str:
    """Return text such as `02134` or `15%`, or `number` itself if the format does not change its meaning."""
    if _is_percentage(format_code):
        return _format_percentage(number, format_code)
    if number < 0 or number != int(number):
        return number
    sections = format_code.split(";")
    bound = _UPPER_BOUND.match(format_code)
    pattern = _parse_padding(sections[-1] if bound and number > int(bound[1]) else sections[0])
    if not pattern:
        return number
    digit_count = pattern.count(None)
    text = str(int(number)).zfill(digit_count)
    # The first placeholder takes all extra digits.
    digits = [text[: 1 - digit_count], *text[1 - digit_count :]]
    return "".join(digits.pop(0) if part is None else part for part in pattern)


def _format_percentage(number: float, format_code: str) -> str:
    """Round as the spreadsheet displays the cell, because a template cannot round text."""
    match = _FRACTION_DIGITS.search(_extract_symbols(format_code))
    required, optional = match.groups() if match else ("", "")
    with localcontext(rounding=ROUND_HALF_UP):
        text = f"{Decimal(str(number)).scaleb(2):z.{len(required + optional)}f}"
    integer_part, _, fraction = text.partition(".")
    return f"{integer_part}.{fraction.rstrip('0').ljust(len(required), '0')}".removesuffix(".") + "%"


def _is_percentage(format_code: str) -> bool:
    return "%" in _extract_symbols(format_code)


@lru_cache(maxsize=256)
def _extract_symbols(format_code: str) -> str:
    """Remove literal text: a quoted or escaped percent sign does not multiply by 100."""
    return "".join(symbol for _, _, symbol in _TOKEN.findall(format_code))


@lru_cache(maxsize=256)
def _parse_padding(section: str) -> list[str | None]:
    """Return the literal parts, with None for each digit. Empty unless `section` pads an integer to 2+ digits."""
    parts: list[str | None] = []
    for quoted, escaped, symbol in _TOKEN.findall(section):
        if symbol and symbol in ".,%#?E/":
            return []
        parts.append(None if symbol == "0" else quoted or escaped or symbol)
    return parts if parts.count(None) > 1 else []
