"""Matches a reader's locale to the locales that a template has text for."""

from functools import lru_cache, partial
from typing import NamedTuple

from babel.core import get_global

# From CLDR's languageInfo.xml, which Babel does not include: the closest languages, and the preferred regions.
_RELATED_LANGUAGES = {
    "nb": ("no", "nn"),
    "no": ("nb", "nn"),
    "nn": ("no", "nb"),
    "gsw": ("de",),
    "lb": ("de",),
    "yue": ("zh",),
}
_PARADIGM_LOCALES = ("en-GB", "es-419", "pt-PT")


class _Subtags(NamedTuple):
    language: str
    script: str
    region: str


@lru_cache(maxsize=4096)
def _add_likely_subtags(locale: str) -> _Subtags:
    language, *subtags = locale.split("-")
    script = next((subtag for subtag in subtags if len(subtag) == 4), None)
    region = next((subtag for subtag in subtags if len(subtag) < 4), None)
    likely = get_global("likely_subtags")
    likely_locale = likely.get(f"{language}_{script or region}") or likely[language]
    _, likely_script, likely_region = likely_locale.split("_")
    return _Subtags(language, script or likely_script, region or likely_region)


@lru_cache(maxsize=4096)
def list_fallback_locales(locale: str) -> tuple[str, ...]:
    """List `locale` and its less specific forms, most specific first. For `zh-TW`, `zh-Hant` precedes `zh`."""
    language, script, likely_region = _add_likely_subtags(locale)
    region = likely_region if locale.endswith(f"-{likely_region}") else None
    combinations = (language, script, region), (language, region), (language, script), (language,)
    fallbacks = ("-".join(map(str, subtags)) for subtags in combinations if all(subtags))
    return tuple(dict.fromkeys([locale, *fallbacks]))


@lru_cache(maxsize=16_384)
def match_locale(requested: str, available: tuple[str, ...]) -> str | None:
    """Return the closest of `available` to `requested`, by CLDR's likely subtags and parents, or None."""
    if requested in available:
        return requested
    language = requested.partition("-")[0]
    for candidate_language in language, *_RELATED_LANGUAGES.get(language, ()):
        reader = _add_likely_subtags(requested)._replace(language=candidate_language)
        if candidates := [locale for locale in available if _add_likely_subtags(locale)[:2] == reader[:2]]:
            return min(candidates, key=partial(_rank_candidate, reader))
    # CLDR's matching separates the scripts of every language but Serbian. A bare language matches every script.
    other_scripts = (
        locale
        for locale in available
        if locale == language or (language == "sr" and locale.startswith("sr-"))
    )
    return min(other_scripts, default=None)


def has_compatible_formats(reader_locale: str, text_locale: str) -> bool:
    """Whether the plural rules and formats of `reader_locale` apply to text in `text_locale`."""
    return (
        text_locale in list_fallback_locales(reader_locale)
        or _add_likely_subtags(reader_locale)[:2] == _add_likely_subtags(text_locale)[:2]
    )


def _rank_candidate(reader: _Subtags, locale: str) -> tuple[int, bool, int, str]:
    """Sort key: the reader's region, then its parents (es-419 for es-MX), their other children, and the rest."""
    candidate = _add_likely_subtags(locale)
    parents = _list_parent_regions(reader)
    if candidate.region == reader.region:
        return 0, not locale.endswith(reader.region), -len(locale), locale
    if candidate.region in parents:
        distance = 1 + parents.index(candidate.region)
    else:
        distance = 10 if _list_parent_regions(candidate)[-1:] == parents[-1:] else 20
    is_main_region = candidate.region == _add_likely_subtags(f"{reader.language}-{reader.script}").region
    return distance, not (is_main_region or locale in _PARADIGM_LOCALES), len(locale), locale


def _list_parent_regions(subtags: _Subtags) -> list[str]:
    """`150` and `001` for en-DE. Empty for a locale that inherits from its language directly."""
    parents, regions = get_global("parent_exceptions"), []
    name = parents.get("_".join(subtags)) or parents.get(f"{subtags.language}_{subtags.region}")
    while name and name.startswith(f"{subtags.language}_"):
        regions.append(name.rpartition("_")[2])
        name = parents.get(name)
    return regions
