"""Parses countries into ISO 3166 alpha-2 codes."""

import unicodedata
from collections import defaultdict
from functools import cache, lru_cache

from ray_notify_client.values.text import clean_text

# The languages in which CLDR's names are recognized. Loading all of its locales would take seconds.
_NAME_LANGUAGES = "ar cs da de el es fi fr he hu id it ja ko nb nl pl pt ro ru sv th tr uk vi zh zh_Hant"
# Common English names that Babel's subset of CLDR omits.
_EXTRA_COUNTRY_NAMES = {
    "AE": ("UAE",),
    "CD": ("Congo", "DR Congo", "Democratic Republic of the Congo"),
    "CG": ("Congo", "Republic of the Congo"),
    "CI": ("Ivory Coast",),
    "CZ": ("Czech Republic",),
    "GB": ("Great Britain", "England", "Scotland", "Wales", "Northern Ireland"),
    "HK": ("Hong Kong",),
    "KR": ("Republic of Korea", "Korea, Republic of"),
    "MM": ("Myanmar",),
    "MO": ("Macao", "Macau"),
    "NL": ("The Netherlands", "Holland"),
    "PS": ("Palestine",),
    "RU": ("Russian Federation",),
    "TR": ("Turkey",),
    "US": ("United States of America",),
}


@lru_cache(maxsize=4096)
def parse_country(text: str) -> str:
    """The alpha-2 code for an alpha-2 or alpha-3 code, or for a name. Raises ValueError."""
    from phonenumbers import SUPPORTED_REGIONS

    cleaned = unicodedata.normalize("NFKC", clean_text(text[:100]))
    code = cleaned.replace(".", "").upper()
    if code in SUPPORTED_REGIONS:
        return code
    name = _build_lookup_key(cleaned)
    matches = (
        _resolve_code_alias(code) or _index_names("en").get(name) or _index_names(_NAME_LANGUAGES).get(name)
    )
    countries = sorted(SUPPORTED_REGIONS.intersection(matches or ()))
    if len(countries) > 1:
        raise ValueError(f"the country {text[:40]!r} is ambiguous: it can mean {' or '.join(countries)}")
    if not countries:
        raise ValueError(f'unknown country {text[:40]!r}: expected a code such as "GB", or a name')
    return countries[0]


def _resolve_code_alias(code: str) -> list[str] | None:
    """CLDR maps alpha-3 codes and `UK`. Its numeric codes are skipped: 380 is Italy, and Ukraine's calling code."""
    from babel.core import get_global

    return get_global("territory_aliases").get(code) if code.isalpha() else None


def _build_lookup_key(name: str) -> str:
    """Ignores case, accents, spaces and punctuation."""
    decomposed = unicodedata.normalize("NFKD", name.casefold().replace("&", "and").replace("st. ", "saint "))
    return "".join(filter(str.isalnum, decomposed))


@cache
def _index_names(languages: str) -> dict[str, set[str]]:
    from babel import Locale

    index = defaultdict(set)
    for language in languages.split():
        for code, name in Locale.parse(language).territories.items():
            index[_build_lookup_key(name)].add(code)
    for code, names in _EXTRA_COUNTRY_NAMES.items():
        for name in names:
            index[_build_lookup_key(name)].add(code)
    return index
