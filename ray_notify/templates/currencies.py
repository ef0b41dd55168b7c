"""Finds the currency sign that a template shows with a param, and removes it from imported values."""

import re
import unicodedata
from collections.abc import Iterable


def list_currency_signs(text: str) -> list[str]:
    return [character for character in text if unicodedata.category(character) == "Sc"]


def remove_currency_sign(text: str, sign: str) -> str:
    """Remove `sign` from an amount such as `-$5`, `($5)` or `5 $`. A sign between digits is kept."""
    return re.sub(rf"^([-+−(]?){re.escape(sign)}\s?|\s?{re.escape(sign)}(\)?)$", r"\1\2", text, count=1)


def find_currency_sign(messages: Iterable[str], name: str) -> str | None:
    """Return the sign beside the param `name` or in its `::currency` style, if `messages` have exactly one."""
    from babel.numbers import get_currency_symbol

    argument = re.compile(rf"(\S?)\s?\{{\s*{re.escape(name)}\s*(?:,([^{{}}]*))?\}}(?=\s?(\S?))")
    signs = set()
    for message in messages:
        for before, style, after in argument.findall(message):
            code = re.search(r"currency/([A-Z]{3})", style)
            signs.update(list_currency_signs(get_currency_symbol(code[1], "en") if code else before + after))
    return signs.pop() if len(signs) == 1 else None
