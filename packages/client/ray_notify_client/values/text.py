"""Removes the invisible characters that copying and pasting adds, and normalizes digits."""

import re
import unicodedata

# Soft hyphen, zero-width space, word joiner, invisible operators, byte-order mark and direction marks.
_INVISIBLE = re.compile("[\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]")
_JOINERS = re.compile("[\u200c\u200d]+")
_FIRST_JOINING_CHARACTER = "\u0600"  # Arabic. No script below it uses joiners.
_VIRAMA_COMBINING_CLASS = 9


def clean_text(text: str) -> str:
    """Remove invisible characters and outer whitespace."""
    return (text if text.isascii() else remove_invisible_characters(text)).strip()


def remove_invisible_characters(text: str) -> str:
    """Drop zero-width characters and direction marks.

    A joiner stays where it changes the spelling: in Persian and Indic words, and in emoji sequences.
    """
    return text if text.isascii() else _JOINERS.sub(_filter_joiner, _INVISIBLE.sub("", text))


def _filter_joiner(match: re.Match[str]) -> str:
    before = match.string[match.start() - 1 : match.start()]
    after = match.string[match.end() : match.end() + 1]
    follows_virama = before and unicodedata.combining(before) == _VIRAMA_COMBINING_CLASS
    return match[0] if follows_virama or min(before, after) >= _FIRST_JOINING_CHARACTER else ""


def normalise_digits(text: str) -> str:
    """`clean_text`, with the digits of every script and full-width punctuation in ASCII."""
    if text.isascii():
        return text.strip()
    return "".join(map(_convert_to_ascii, clean_text(text)))


def _convert_to_ascii(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    if character.isspace() or "\uff01" <= character <= "\uff5e":
        return unicodedata.normalize("NFKC", character)
    return character
