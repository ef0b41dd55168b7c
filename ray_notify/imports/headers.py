"""Finds a table's header row and derives the column names from it. An invalid header raises ValueError."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from ray_notify.imports.cells import convert_cell, reject_unreadable_cells
from ray_notify.users.attribute_paths import normalise_header

MAX_COLUMNS = 1000
HEADER_SEARCH_ROWS = 50


def _expand_symbols(header: str) -> str:
    """Convert `Discount %` to `Discount PERCENT`."""
    return "".join(
        f" {unicodedata.name(c).removesuffix(' SIGN')} "
        if c in "%#" or unicodedata.category(c) in ("Sc", "Sm")
        else c
        for c in header
    )


def derive_column_names(header: Iterable[Any], key_column: str) -> list[str]:
    """Normalize each header. Symbols are dropped, unless two headers differ only by symbols."""
    texts = list(map(str, header))
    names = list(map(normalise_header, texts))
    counts = Counter(names)
    names = [
        normalise_header(_expand_symbols(text)) if name and counts[name] > 1 else name
        for name, text in zip(names, texts, strict=True)
    ]
    if key_column not in names:
        key_aliases = f"user_{key_column}", f"user{key_column}"
        names = [key_column if name in key_aliases else name for name in names]
    return names


def check_columns(header: Sequence[Any], key_column: str) -> list[str]:
    """Validate `header` and return the column names. A column without a header gets an empty name."""
    reject_unreadable_cells(
        {f"the header's cell {number}": convert_cell(cell) for number, cell in enumerate(header, 1)}
    )
    if len(header) > MAX_COLUMNS:
        raise ValueError(f"it has over {MAX_COLUMNS:,} columns")
    columns = derive_column_names(header, key_column)
    if key_column not in columns:
        raise ValueError(f"no column is named {key_column!r}: the file needs a header row that has one")
    for name, count in Counter(filter(None, columns)).items():
        if count > 1:
            texts = [str(text) for text, column in zip(header, columns, strict=True) if column == name]
            duplicates = " and ".join(repr(text[:60]) for text in texts[:5])
            raise ValueError(f"the headers {duplicates} name the same column, {name!r}: rename one")
    return columns


def find_header(rows: Iterable[Sequence[Any]], key_column: str) -> tuple[int, Sequence[Any]] | None:
    """Return the index and cells of the first row that has `key_column`. Title rows may precede it."""
    for index, cells in enumerate(islice(rows, HEADER_SEARCH_ROWS)):
        if key_column in derive_column_names(cells, key_column):
            return index, cells
    return None
