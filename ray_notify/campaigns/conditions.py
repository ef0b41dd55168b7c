"""Evaluates an audience's conditions against users' attribute values."""

import operator
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple, cast

import orjson
from babel.core import get_global

from ray_notify.model.countries import parse_country
from ray_notify.model.locales import parse_locale
from ray_notify.model.zones import parse_zone
from ray_notify_client.model.conditions import parse_bound, parse_condition
from ray_notify_client.values.booleans import parse_boolean
from ray_notify_client.values.dates import parse_date
from ray_notify_client.values.numbers import AmbiguousNumberError, parse_number
from ray_notify_client.values.text import clean_text

type _Parser = Callable[[Any], Hashable]

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# Other spellings of a boolean are also ordinary values: `ja` is a language, and `F` a grade.
_BOOLEAN_OPERANDS = ("true", "false", "yes", "no")
# With a leading zero or plus sign, digits are an identifier such as a postal code or a phone number.
_IDENTIFIER_PATTERN = re.compile(r"[0+][0-9]")


class UnreadableValue(NamedTuple):
    """A value that a condition cannot compare."""

    condition: str
    value: Any
    cause: str


class Selection(NamedTuple):
    """The result of the conditions for some users."""

    keys: list[int]
    unreadable_values: list[UnreadableValue]  # one for each user who is excluded for an unreadable value


class ConditionMatcher:
    """One condition. A missing or blank value meets none, and a list meets `=` if any of its items does."""

    def __init__(self, text: str) -> None:
        self.text, condition = text.strip(), parse_condition(text)
        self.attribute, self._operator, operands = condition
        self._bound = parse_bound(operands[0]) if condition.is_range else None
        self.operands = [] if condition.is_range else operands
        # For each parser, the operands' texts by their parsed value.
        self._operands_by_parser: dict[_Parser, dict[Hashable, list[str]]] = {}
        for operand in self.operands:
            for parser in self._list_parsers(operand):
                with suppress(ValueError):
                    parsed = parser(operand)
                    self._operands_by_parser.setdefault(parser, {}).setdefault(parsed, []).append(operand)

    def _list_parsers(self, operand: str) -> list[_Parser]:
        if parser := _PARSERS_BY_ATTRIBUTE.get(self.attribute):
            return [_fold_text, parser]
        if operand.lower() in _BOOLEAN_OPERANDS:
            return [_fold_text, parse_boolean]
        return [_fold_text, _parse_quantity, _parse_day]

    @property
    def can_be_unreadable(self) -> bool:
        return self._bound is not None or _parse_quantity in self._operands_by_parser

    def matches_value(self, value: Any) -> bool:
        """Raises ValueError if `value` is ambiguous, or cannot be compared with the condition's bound."""
        if is_blank(value):
            return False
        if self._bound is None:
            return bool(self.find_equal_operands(value)) == (self._operator == "=")
        parser = _parse_day if isinstance(self._bound, date) else parse_number
        return bool(_COMPARISONS[self._operator](parser(value), self._bound))

    def find_equal_operands(self, value: Any) -> set[str]:
        """Raises AmbiguousNumberError if `value` equals an operand under only one decimal separator."""
        if isinstance(value, list):
            return set().union(*map(self.find_equal_operands, value))
        equal_operands: set[str] = set()
        for parser, operands in self._operands_by_parser.items():
            try:
                equal_operands.update(
                    operands.get(parser(value if parser in _TYPED_PARSERS else str(value)), ())
                )
            except AmbiguousNumberError:
                if not equal_operands and (
                    parse_number(value, ".") in operands or parse_number(value, ",") in operands
                ):
                    raise
            except ValueError:
                continue
        return equal_operands


def evaluate_conditions(
    matchers: Sequence[ConditionMatcher], keys: Sequence[int], columns: Sequence[str]
) -> Selection:
    """Select the `keys` that meet every condition.

    `columns` has one string for each of `matchers`, which contains one line of JSON for each of `keys`.
    An unreadable value is reported only for a user who meets every other condition.
    """
    indexes: Sequence[int] = range(len(keys))
    unreadable_by_index: dict[int, UnreadableValue] = {}
    for matcher, column in zip(matchers, columns, strict=False):  # no columns if there are no keys
        lines = column.split("\n")
        failing_lines, unreadable_by_line = set(), {}
        for line in set(map(lines.__getitem__, indexes)):
            value = orjson.loads(line)
            try:
                if not matcher.matches_value(value):
                    failing_lines.add(line)
            except ValueError as error:
                unreadable_by_line[line] = UnreadableValue(matcher.text, value, str(error))
        indexes = [index for index in indexes if lines[index] not in failing_lines]
        if unreadable_by_line:
            unreadable_by_index |= {
                index: unreadable for index in indexes if (unreadable := unreadable_by_line.get(lines[index]))
            }
    return Selection(
        [keys[index] for index in indexes if index not in unreadable_by_index],
        [unreadable_by_index[index] for index in indexes if index in unreadable_by_index],
    )


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not clean_text(value))


def _fold_text(text: str) -> str:
    return unicodedata.normalize("NFC", clean_text(text)).casefold()


def _parse_quantity(value: Any) -> Hashable:
    if isinstance(value, str) and _IDENTIFIER_PATTERN.match(value):
        raise ValueError("must not begin with a zero or a plus sign")
    return int(value) if isinstance(value, bool) else parse_number(value)


def _parse_day(value: Any) -> date:
    """Return the date as written, ignoring the time and the UTC offset."""
    parsed = parse_date(value)
    return parsed.date() if isinstance(parsed, datetime) else parsed


def _parse_canonical_zone(text: str) -> str:
    """Devices report the same zone as Asia/Kolkata and as Asia/Calcutta."""
    zone = parse_zone(text)
    return cast("dict[str, str]", get_global("zone_aliases")).get(zone, zone)


_PARSERS_BY_ATTRIBUTE: dict[str, _Parser] = {
    "country": parse_country,
    "locale": parse_locale,
    "timezone": _parse_canonical_zone,
}
# Accept JSON values of any type; the other parsers take `str`.
_TYPED_PARSERS = (parse_boolean, _parse_quantity)
