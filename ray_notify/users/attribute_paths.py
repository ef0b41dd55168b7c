"""Normalizes column and attribute names, and addresses nested attribute values by dotted paths."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson

from ray_notify_client.values.text import clean_text


@lru_cache(maxsize=4096)
def normalise_header(header: str) -> str:
    """Convert `First Name` to `first_name`. Combining marks are kept: they are vowels in Indic scripts."""
    text = unicodedata.normalize("NFC", clean_text(header)).replace("İ", "i").lower()
    words = "".join(c if c.isalnum() or c == "_" or _is_combining_mark(c) else " " for c in text).split()
    return "_".join(words).strip("_")


def _is_combining_mark(character: str) -> bool:
    is_variation_selector = "\ufe00" <= character <= "\ufe0f"
    return unicodedata.category(character) in ("Mn", "Mc") and not is_variation_selector


def iterate_leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each scalar in `value` with its path, such as `address.country`. List items have the list's path."""
    if type(value) is str and value.startswith("{"):  # a database's JSON column, exported as CSV
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(value)
    if isinstance(value, dict):
        for name, item in value.items():
            yield from iterate_leaves(f"{path}.{normalise_header(name)}", item)
    elif isinstance(value, list):
        for item in value:
            yield from iterate_leaves(path, item)
    else:
        yield path, value


def is_nested(value: Any) -> bool:
    return value.startswith("{") if type(value) is str else type(value) in (dict, list)


def list_aliases(path: str) -> set[str]:
    """Return the names that select `path`: each contiguous range of its segments, joined with underscores."""
    segments = path.split(".")
    return {"_".join(segments[start:end]) for end in range(1, len(segments) + 1) for start in range(end)}
