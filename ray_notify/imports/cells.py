"""Converts a table's cells to JSON values."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

from ray_notify_client.values.dates import parse_date
from ray_notify_client.values.decimals import convert_decimals
from ray_notify_client.values.text import clean_text

# Common spellings of a missing value. MySQL exports a zero date instead of NULL.
_BLANK_VALUES = frozenset(
    {"", "NULL", "\\N", "N/A", "0000-00-00", "0000-00-00 00:00:00", "0000-00-00 00:00:00.000000"}
)
_FORMULA_ERRORS = frozenset(
    {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#ERROR!", "#SPILL!", "#CALC!"}
    | {"#BLOCKED!", "#BUSY!", "#CONNECT!", "#FIELD!", "#GETTING_DATA", "#PYTHON!", "#UNKNOWN!"}
)
# Exports write ="0042" or '0042 so that a spreadsheet does not convert the digits to a number.
_ESCAPED_TEXT = re.compile(r"""="([^"]*)"|'(\+?[0-9]{3,})""")
SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?[Ee]\+\d\d")
_ROUNDED_NUMBER = re.compile(rf"{SCIENTIFIC_NOTATION.pattern}|\d+\.0")
_UNIX_TIME = re.compile(r"(\d{10})(?:\d{3})?(?:\.\d+)?")  # in seconds or milliseconds
EXACT_FLOAT_LIMIT = 1e15  # spreadsheets keep 15 significant digits
LOST_DIGITS_MESSAGE = "was saved as a number and may have lost digits: store the column as text"


@dataclass(frozen=True)
class UnreadableCell:
    """A cell without a usable value. Treated as text it would be sent, and as a blank it could hide an opt-out."""

    text: str
    cause: str

    def __str__(self) -> str:
        return self.text

    @classmethod
    def from_formula_error(cls, text: str) -> UnreadableCell:
        return cls(text, f"{text} is a spreadsheet's error: correct its formula")


def convert_cells(columns: Iterable[str], cells: Iterable[Any]) -> dict[str, Any]:
    """Return the converted cells by column name, omitting blank cells and unnamed columns."""
    values = {}
    for name, cell in zip(columns, cells, strict=False):
        if type(cell) is str:
            if (text := cell.strip()) in _BLANK_VALUES:
                continue
            if text.isascii() and text[0] not in "#='":  # fast path for nearly every cell
                values[name] = text
                continue
        if (value := convert_cell(cell)) is not None:
            values[name] = value
    values.pop("", None)
    return values


def convert_text_cells(columns: Iterable[str], cells: Sequence[str]) -> dict[str, Any]:
    """A faster `convert_cells` for text, which checks the whole row once instead of each cell."""
    row_text = "".join(cells)
    if not row_text.isascii() or "#" in row_text or "=" in row_text or "'" in row_text:
        return convert_cells(columns, cells)
    return {
        name: text
        for name, text in zip(columns, map(str.strip, cells), strict=False)
        if name and text not in _BLANK_VALUES
    }


def convert_cell(cell: Any) -> Any:
    """Return a JSON value, an UnreadableCell, or None if `cell` is blank."""
    match cell:
        case str() if cell.strip() in _FORMULA_ERRORS:
            return UnreadableCell.from_formula_error(cell.strip())
        case UnreadableCell():
            return cell
    return _convert_value(cell)


def _convert_value(value: Any) -> Any:
    match value:
        case str():
            text = clean_text(value)
            if match := _ESCAPED_TEXT.fullmatch(text):
                text = match[2] or match[1].strip()
            return None if text in _BLANK_VALUES else text
        case None:
            return None
        case int():
            return value if -(2**63) <= value < 2**64 else str(value)
        case float():
            # Spreadsheets and data frames store integers as floats.
            if value.is_integer() and abs(value) < EXACT_FLOAT_LIMIT:
                return int(value)
            return value if math.isfinite(value) else None
        case Decimal():
            return _convert_value(convert_decimals(value))
        case datetime() | date() | time():
            return value.isoformat()
        case bytes():
            return _convert_value(value.decode(errors="backslashreplace"))
        case list() | tuple():
            return [_convert_value(item) for item in value]
        case dict():
            return {name: _convert_value(item) for name, item in value.items()}
    return str(value)


def reject_unreadable_cells(cells: dict[str, Any]) -> None:
    """Raise ValueError if any of `cells` is an UnreadableCell."""
    if UnreadableCell in map(type, cells.values()):
        name = next(name for name, cell in cells.items() if type(cell) is UnreadableCell)
        raise ValueError(f"{name}: {cells[name].cause}")


def get_exact_text(values: dict[str, Any], column: str) -> str:
    """Return the text of a cell, such as an id, that must not have been rounded. Raises ValueError."""
    value = values.get(column)
    if type(value) is str and not (value[0].isdigit() and _ROUNDED_NUMBER.fullmatch(value)):
        return value
    if type(value) is int:
        return str(value)
    reject_unreadable_cells({column: value})
    if isinstance(value, str | float):
        raise ValueError(f"{column}: {value} {LOST_DIGITS_MESSAGE}")
    raise ValueError(f"{column}: {'missing' if value is None else 'expected text'}")


def parse_timestamp(cell: Any, day_first: bool | None = None) -> int:
    """Parse a date or a Unix time as Unix seconds. A time without an offset is in UTC. Raises ValueError."""
    if match := _UNIX_TIME.fullmatch(text := str(cell)):
        return int(match[1])
    parsed = parse_date(text, day_first)
    instant = parsed if isinstance(parsed, datetime) else datetime.combine(parsed, time())
    return math.floor(instant.replace(tzinfo=instant.tzinfo or UTC).timestamp())
