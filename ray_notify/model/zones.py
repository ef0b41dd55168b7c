"""Time zones. All rules come from the `tzdata` package, so that every node computes the same local time."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.resources import files
from zoneinfo import ZoneInfo

from ray_notify_client.model.validation import format_suggestion
from ray_notify_client.values.text import clean_text

_UTC_OFFSET = re.compile(r"(?:utc|gmt)?_?[+−-]?[0-9]{1,2}(?:[:.]?[0-9]{1,2})?")
# In the IANA database these two have no daylight saving time, unlike the regions that they usually stand for.
_AMBIGUOUS_ABBREVIATIONS = {
    "est": '"America/New_York", or "America/Panama" for no daylight saving time',
    "mst": '"America/Denver", or "America/Phoenix" for no daylight saving time',
}


class _PackagedZone(ZoneInfo):
    def __reduce__(self) -> tuple[Callable[[str], ZoneInfo], tuple[str]]:
        """`ZoneInfo` cannot pickle or copy an instance that was read from a file."""
        return load_zone, (self.key,)


@cache
def list_zone_names() -> frozenset[str]:
    return frozenset(files("tzdata").joinpath("zones").read_text(encoding="ascii").split()) - {"Factory"}


@cache
def load_zone(name: str) -> ZoneInfo:
    """Takes an exact IANA name, and raises ValueError for any other. `ZoneInfo(name)` prefers the system's rules."""
    if name not in list_zone_names():
        raise ValueError(_describe_unknown_zone(name))
    with files("tzdata").joinpath("zoneinfo", name).open("rb") as file:
        return _PackagedZone.from_file(file, key=name)


@lru_cache(maxsize=4096)
def parse_zone(text: str) -> str:
    """The IANA name for an IANA or Windows name in any case. Raises ValueError."""
    key = _build_lookup_key(clean_text(text))
    if key in _AMBIGUOUS_ABBREVIATIONS:
        raise ValueError(f"the time zone {text!r} is ambiguous: use {_AMBIGUOUS_ABBREVIATIONS[key]}")
    if name := _index_zone_names().get(key):
        return name
    if _UTC_OFFSET.fullmatch(key):
        raise ValueError(
            f"{text!r} is a UTC offset, which has no daylight saving rules: "
            'expected a time zone name such as "Europe/Paris"'
        )
    raise ValueError(_describe_unknown_zone(text))


def _build_lookup_key(name: str) -> str:
    return "_".join(name.lower().split())


@cache
def _index_zone_names() -> dict[str, str]:
    from babel.core import get_global

    names = {**get_global("windows_zone_mapping"), **{name: name for name in list_zone_names()}}
    return {_build_lookup_key(spelling): name for spelling, name in names.items()}


@lru_cache(maxsize=256)
def _describe_unknown_zone(text: str) -> str:
    """Cached because the search for a suggestion takes milliseconds, and an import may repeat one bad value."""
    hint = format_suggestion(text[:60], list_zone_names(), cutoff=0.7)
    return f'unknown time zone {text[:60]!r}{hint}: expected a name such as "Europe/Paris"'
