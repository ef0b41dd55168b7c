"""Counts the segments that an SMS is billed as, in the GSM 03.38 alphabet or in UCS-2."""

import re
from collections.abc import Iterable
from typing import Literal

from icu4py.breakers import CharacterBreaker

_ONE_SEPTET = (
    "\n\r !\"#$%&'()*+,-./0123456789:;<=>?@ABCDEFGHIJKLMNOPQRSTUVWXYZ_abcdefghijklmnopqrstuvwxyz"
    "¡£¤¥§¿ÄÅÆÇÉÑÖØÜßàäåæèéìñòöøùüΓΔΘΛΞΠΣΦΨΩ"
)
_TWO_SEPTETS = "\f[\\]^{|}~€"
_NON_GSM_CHARACTER = re.compile(f"[^{re.escape(_ONE_SEPTET + _TWO_SEPTETS)}]")
_ESCAPED_CHARACTER = re.compile(f"[{re.escape(_TWO_SEPTETS)}]")
# Each segment of a multipart SMS has a lower capacity, because it starts with a concatenation header.
_MAX_SINGLE_SEPTETS = 160
_MAX_MULTIPART_SEPTETS = 153
_MAX_SINGLE_UTF16_UNITS = 70
_MAX_MULTIPART_UTF16_UNITS = 67


def find_non_gsm_character(body: str) -> str | None:
    """Return the first character that forces the whole body into UCS-2."""
    match = _NON_GSM_CHARACTER.search(body)
    return match[0] if match else None


def detect_encoding(body: str) -> Literal["GSM-7", "UCS-2"]:
    return "UCS-2" if _NON_GSM_CHARACTER.search(body) else "GSM-7"


def count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def count_segments(body: str) -> int:
    if _NON_GSM_CHARACTER.search(body):
        if count_utf16_units(body) <= _MAX_SINGLE_UTF16_UNITS:
            return 1
        return _count_packed_segments(_iter_grapheme_sizes(body), _MAX_MULTIPART_UTF16_UNITS)
    if len(body) + len(_ESCAPED_CHARACTER.findall(body)) <= _MAX_SINGLE_SEPTETS:
        return 1
    sizes = (2 if character in _TWO_SEPTETS else 1 for character in body)
    return _count_packed_segments(sizes, _MAX_MULTIPART_SEPTETS)


def _iter_grapheme_sizes(body: str) -> Iterable[int]:
    """Yield the UTF-16 size of each grapheme, or of each of its characters if it exceeds a segment."""
    for grapheme in CharacterBreaker(body, "en"):
        size = count_utf16_units(grapheme)
        yield from (size,) if size <= _MAX_MULTIPART_UTF16_UNITS else map(count_utf16_units, grapheme)


def _count_packed_segments(sizes: Iterable[int], segment_capacity: int) -> int:
    """Dividing the total size would undercount, because an escape pair or a grapheme is never split."""
    segment_count, used_capacity = 1, 0
    for size in sizes:
        if used_capacity + size > segment_capacity:
            segment_count, used_capacity = segment_count + 1, 0
        used_capacity += size
    return segment_count
