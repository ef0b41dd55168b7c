"""Parses TOML, and names a pasted character that makes it invalid."""

import tomllib
import unicodedata
from collections.abc import Callable
from typing import Any

_TYPOGRAPHIC_QUOTES = "‘’‚“”„«»"


def parse_toml(text: str, parse_float: Callable[[str], object] = float) -> dict[str, Any]:
    """Raise ValueError that names a pasted character: tomllib gives only its position, and it may be invisible."""
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except tomllib.TOMLDecodeError as error:
        character = error.doc[error.pos : error.pos + 1]
        if not (fix := _suggest_fix(character)):
            raise
        name = unicodedata.name(character, "character").lower()
        raise ValueError(
            f"line {error.lineno}, column {error.colno}: TOML does not allow the {name} "
            f"(U+{ord(character):04X}) here: {fix}"
        ) from None


def _suggest_fix(character: str) -> str | None:
    if character == "`":
        return "delete the Markdown code fence, and quote text with straight quotes"
    if character.isascii():
        return None
    if character.isspace():
        return "replace it with an ordinary space"
    if not character.isprintable():
        return "delete this invisible character"
    if character in _TYPOGRAPHIC_QUOTES:
        return 'replace it with a straight quote (")'
    return None
