"""Parses booleans in the forms that people, databases and spreadsheets write."""

from decimal import Decimal

from ray_notify_client.values.text import normalise_digits

# A spreadsheet saves TRUE and FALSE in the language of its user interface.
_TRUE_WORDS = "true t yes y on 1 1.0 x ✓ ✔ wahr vrai verdadero verdadeiro vero waar ja oui sí si sim"
_FALSE_WORDS = "false f no n off 0 0.0 falsch faux falso onwaar nein nee non não"
_BOOLEANS = dict.fromkeys(_TRUE_WORDS.split(), True) | dict.fromkeys(_FALSE_WORDS.split(), False)


def parse_boolean(value: object) -> bool:
    """Parse a spelling of true or false, or raise ValueError."""
    if isinstance(value, int | float | Decimal) and value in (0, 1):
        return bool(value)
    if isinstance(value, str) and (result := _BOOLEANS.get(normalise_digits(value).lower())) is not None:
        return result
    raise ValueError("must be true or false, or yes or no")
