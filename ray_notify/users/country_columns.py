"""Finds the country in a user's attributes or import row, and parses national phone numbers with it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ray_notify.model.addresses import normalise_phone
from ray_notify.model.countries import parse_country
from ray_notify.users.attribute_paths import is_nested, iterate_leaves, normalise_header
from ray_notify.users.fields import Contact, clean_field

# In order of precedence: the first pattern whose columns have a value in a row decides.
_COLUMN_PATTERNS = (
    re.compile(r"phone_?(country(_?code)?|cc)|(phone_)?(dial|dialing|dialling|calling)_?code"),
    re.compile(r"country"),
    re.compile(r"\w*country(_?(code|name|iso(_?code)?\d?|region))?|land|pays|pa[ií]s|paese"),
    re.compile(r"(\w+_)?(nation|cn?try)(_?(code|name))?|country_?of_?residence"),
    re.compile(r"cc"),  # Mailchimp's name
)
# Columns such as `birth_country`, which do not give the country of the user's phone number.
_UNRELATED_NAME = re.compile(
    r"birth|nationality|citizen|passport|origin|favou?rite|destination|travel|visit|login|cross"
)
_NUMERIC_CODE = re.compile(r"\+?[0-9]{1,3}")


def parse_user_phone(text: str, default_country: str | None, *sources: Mapping[str, Any]) -> Contact | str:
    """Parse `text` in the country of the first of `sources` that names one. Raises ValueError."""
    if "+" not in text:
        for source in sources:
            if country_cells := find_country_cells(source):
                return _parse_phone_in_country(text, country_cells)
    return clean_field("phone", text, default_country)


def find_country_cells(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the cells of a row, or the attributes, that name the user's country, keyed by dotted path."""
    candidates = []
    for name, value in values.items():
        if (rank := _get_column_rank(name)) is not None:
            candidates.append(((0, rank), name, value))
        elif is_nested(value):  # nested cells rank below all top-level ones
            candidates += [
                ((1, rank), path, leaf)
                for path, leaf in iterate_leaves(name, value)
                if (rank := _get_column_rank(path)) is not None
            ]
    cells_by_precedence: dict[tuple[int, int], dict[str, Any]] = {}
    for precedence, path, cell in candidates:
        # A `cc` column that holds an email address is a carbon copy, not a country code.
        if cell and cell is not True and (text := str(cell).strip()) and "@" not in text:
            group = cells_by_precedence.setdefault(precedence, {})
            group[f"{path}[{len(group)}]" if path in group else path] = text
    return cells_by_precedence[min(cells_by_precedence)] if cells_by_precedence else {}


@lru_cache(maxsize=4096)
def _get_column_rank(path: str) -> int | None:
    """Return the index of the first of _COLUMN_PATTERNS that matches the last segment of `path`."""
    if _UNRELATED_NAME.search(path.lower()):
        return None
    name = normalise_header(path.rpartition(".")[2])
    return next((index for index, pattern in enumerate(_COLUMN_PATTERNS) if pattern.fullmatch(name)), None)


def _parse_phone_in_country(text: str, country_cells: dict[str, Any]) -> Contact | str:
    """Raises ValueError. The default country is never used, even if `country_cells` are invalid."""
    try:
        countries = {
            country for path, cell in country_cells.items() for country in _list_countries(path.lower(), cell)
        }
        if len(countries) > 1:
            return _parse_phone_in_any_country(text, sorted(countries))
    except ValueError as error:
        if not text.startswith("00"):
            raise ValueError(f"phone: it needs + and a calling code, or a country: {error}") from None
        return clean_field("phone", text, None)
    return clean_field("phone", text, countries.pop(), is_recipient_country=True)


def _parse_phone_in_any_country(text: str, countries: Sequence[str]) -> Contact:
    """Raises ValueError unless `countries` give exactly one valid number."""
    contacts = set()
    for country in countries:
        with suppress(ValueError):
            number, region = normalise_phone(text, country, is_recipient_country=True)
            if region in countries:  # a US number is also valid in the Bahamas, which shares its calling code
                contacts.add(Contact(number, region))
    if len(contacts) != 1:
        raise ValueError(f"the country can be {' or '.join(countries)}")
    return contacts.pop()


def _list_countries(column: str, cell: Any) -> list[str]:
    """Return the countries that `cell` can mean. Raises ValueError.

    A spreadsheet saves +44 as 44, which in a `country_code` column is also the ISO 3166 code of the Bahamas.
    """
    from babel.core import get_global
    from phonenumbers import COUNTRY_CODE_TO_REGION_CODE

    text = str(cell)
    countries: list[str] = []
    # Unless the column name contains "code", digits may be a foreign key to a table of countries.
    if _NUMERIC_CODE.fullmatch(text) and (text.startswith("+") or "code" in column):
        countries += COUNTRY_CODE_TO_REGION_CODE.get(int(text), ())[:1]
        if "country" in column:
            countries += get_global("territory_aliases").get(text.zfill(3), ())
    return countries or [parse_country(text)]
