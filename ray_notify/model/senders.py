"""Parses the `sender` setting of an email gateway."""

import re
from contextlib import suppress
from email.errors import HeaderParseError
from email.header import decode_header, make_header
from email.utils import unquote
from typing import NamedTuple

_NAME_AND_ADDRESS = re.compile(r'("(?:[^"\\]|\\.)*"\s*|[^<>]*)<([^<>]*)>', re.DOTALL)
_ENCODED_WORDS = re.compile(r"(?:=\?[^?\s]+\?[bq]\?[^?\s]*\?=\s*)+", re.IGNORECASE | re.ASCII)


class Sender(NamedTuple):
    name: str
    address: str


def parse_sender(text: str) -> Sender:
    """Parse `Name <address>`. Unlike `parseaddr`, this accepts an unquoted comma in the name."""
    if not (match := _NAME_AND_ADDRESS.fullmatch(text.strip())):
        return Sender("", text.strip())
    name = unquote(match[1].strip())
    if _ENCODED_WORDS.fullmatch(name):  # SES's documentation tells users to encode a name themselves
        with suppress(HeaderParseError, LookupError, UnicodeError):
            name = str(make_header(decode_header(name)))
    return Sender(name, match[2].strip())
