"""Parses dates and date-times in the forms that people and programs write."""

import re
from contextlib import suppress
from datetime import date, datetime, time

from ray_notify_client.values.text import normalise_digits

_MAX_LENGTH = 80
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>[0-9]{4})"
_TIME = (
    r"(?:(?:t|,? +(?:at )?)(?P<hour>[0-9]{1,2})(?P<minutes>:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)"
    r" *(?:(?P<period>[ap])\.?m\.?)? *(?P<utc>z|utc|gmt)?(?P<offset>[+-][0-9]{2}(?::?[0-9]{2})?)?)?"
)
_NUMERIC_YEAR_LAST = (
    rf"(?P<first>[0-9]{{1,2}})(?P<separator>[-/.]) ?(?P<second>[0-9]{{1,2}})(?P=separator) ?{_YEAR}"
)
_FORMATS = [
    re.compile(_WEEKDAY + pattern + _TIME)
    for pattern in (
        _NUMERIC_YEAR_LAST,
        rf"{_YEAR}[-/.年년] ?(?P<month>[0-9]{{1,2}}|[a-z]+)[-/.月월] ?{_DAY}[.日일]?",
        rf"{_DAY}\.?(?: of)?[-/ ]?(?P<month>[a-z]+)[.,]?[-/ ]?{_YEAR}",
        rf"(?P<month>[a-z]+)\.?[- ]{_DAY}(?:, ?|[- ]){_YEAR}",
    )
]
_TWO_DIGIT_YEAR = re.compile(r"[0-9]{1,2}([-/. ])\w{1,9}\1[0-9]{2}\b")
_ISO_8601 = re.compile(r"[0-9]{4}[-0-9W]{3,6}(?:[T ].+)?")
_EXPECTED_FORMAT = "must be a date such as 2027-03-14 or 14 Mar 2027, or a time such as 2027-03-14T09:30:00Z"


class AmbiguousDateError(ValueError):
    """The day and the month can be exchanged, as in 01/02/2027."""


def parse_date(value: object, day_first: bool | None = None) -> date | datetime:
    """A datetime if `value` has a time of day, naive unless it has an offset. Raises ValueError.

    `day_first` applies only to ambiguous text, which is rejected if it is None.
    """
    if isinstance(value, date):
        return value
    if not isinstance(value, str) or len(value) > _MAX_LENGTH:
        raise ValueError(_EXPECTED_FORMAT)
    text = normalise_digits(value)
    if _ISO_8601.fullmatch(text):
        with suppress(ValueError):
            return date.fromisoformat(text) if len(text) <= 10 else datetime.fromisoformat(text)
    if not (match := _match_format(text)):
        if _TWO_DIGIT_YEAR.match(text):
            raise ValueError("is ambiguous: its year has two digits; write it as 2027-03-14 or 14 Mar 2027")
        raise ValueError(_EXPECTED_FORMAT)
    month, day = _parse_month_and_day(match, day_first)
    try:
        result = date(int(match["year"]), month, day)
        return datetime.combine(result, _parse_time(match)) if match["hour"] else result
    except ValueError:
        raise ValueError("must be a date that exists: its month, day or time is out of range") from None


def find_day_first(text: str) -> bool | None:
    """Infer `day_first` from `text`: True for 14/03/2027, False for 03/14/2027, and None for any other form."""
    if len(text) > _MAX_LENGTH or not (match := _FORMATS[0].fullmatch(normalise_digits(text).lower())):
        return None
    first, second = int(match["first"]), int(match["second"])
    return first > 12 if 0 < min(first, second) <= 12 < max(first, second) <= 31 else None


def _match_format(text: str) -> re.Match[str] | None:
    text = " ".join(text.lower().split())
    return next(filter(None, (pattern.fullmatch(text) for pattern in _FORMATS)), None)


def _parse_month_and_day(match: re.Match[str], day_first: bool | None) -> tuple[int, int]:
    if match.re is not _FORMATS[0]:
        month = match["month"]
        if not month.isdigit() and month not in _MONTHS:
            raise ValueError(_EXPECTED_FORMAT)
        return _MONTHS.get(month) or int(month), int(match["day"])
    first, second = int(match["first"]), int(match["second"])
    if match["separator"] == ".":  # with points, the convention is day first
        return second, first
    if max(first, second) > 12 or first == second:
        return min(first, second), max(first, second)
    if day_first is None:
        raise AmbiguousDateError(
            "is ambiguous: the day and the month can be exchanged; write it as 2027-03-14 or 14 Mar 2027"
        )
    return (second, first) if day_first else (first, second)


def _parse_time(match: re.Match[str]) -> time:
    hour = int(match["hour"])
    if match["period"]:
        if not 1 <= hour <= 12:
            raise ValueError("the hour of a 12-hour time is 1 to 12")
        hour = hour % 12 + 12 * (match["period"] == "p")
    offset = match["offset"] or ("Z" if match["utc"] else "")
    return time.fromisoformat(f"{hour:02}{match['minutes']}{offset}")
