"""Parses locales into BCP 47 tags of a language, an optional script and an optional region."""

import re
from functools import cache, lru_cache

from babel.core import Locale, get_global

from ray_notify_client.values.text import clean_text

_TAG = re.compile(
    r"(?P<language>[a-z]{2,3})(?:-(?P<script>[a-z]{4}))?(?:-(?P<region>[a-z]{2}|[0-9]{3}))?"
    # Variants, extensions and POSIX's encoding select no text: ca-ES-valencia, en-US-u-hc-h23, de_DE.UTF-8
    r"(?:-[a-z0-9]{5,8}|-[0-9][a-z0-9]{3})*(?:-[a-z](?:-[a-z0-9]{1,8})+)*(?:[.@][a-z0-9.@=;-]+)?"
)
# Each rewrites one platform's format to BCP 47. They apply to lower-case text with "-" for "_".
_PLATFORM_FORMATS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(\w+)-(\w*)(?:-\w+)?-#([a-z]{4})\b.*", r"\1-\3-\2"),  # Java with a script: zh_CN_#Hans, sr__#Latn
        (r"^(\w+)-(\w*)(?:-\w+)?-#[a-z]-.*", r"\1-\2"),  # Java with an extension: en_US_#u-fw-mon
        (r"^([a-z]{2,3})-r([a-z]{2})$", r"\1-\2"),  # Android resource qualifier: pt-rBR
        (r"^(\w+)([^@]*)@latin$", r"\1-latn\2"),  # POSIX: sr_RS@latin
        (r"^(\w+)([^@]*)@cyrillic$", r"\1-cyrl\2"),
        (r"^zh-chs$", "zh-hans"),  # .NET
        (r"^zh-cht$", "zh-hant"),
        (r"^zh-(cmn|yue)\b", r"\1"),  # BCP 47 extended language subtag: zh-cmn-Hans
        (r"^([a-z]{2,3})-([a-z]{2})-([a-z]{4})$", r"\1-\3-\2"),  # script after region: zh-CN-Hans
        (r"-$", ""),  # the empty region of Java's format
    )
]


@lru_cache(maxsize=4096)
def parse_locale(text: str) -> str:
    """`pt-BR` for `pt_br`, `zh-Hans-CN` for `zh_CN_#Hans` and `de` for `German`. Raises ValueError."""
    if len(text) <= 80:
        cleaned = clean_text(text).lower()
        if locale := _parse_tag(cleaned) or _parse_tag(_index_language_names().get(cleaned, "")):
            return locale
    raise ValueError(f'{text[:40]!r} is not a locale: expected a code such as "en" or "pt-BR"')


def _parse_tag(text: str) -> str | None:
    tag = text.replace("_", "-")
    for pattern, replacement in _PLATFORM_FORMATS:
        tag = pattern.sub(replacement, tag)
    if not (match := _TAG.fullmatch(tag)):
        return None
    # Android and Java still report retired codes, such as iw for he. An alias can imply a script: sh is sr_Latn.
    canonical = get_global("language_aliases").get(match["language"], match["language"])
    language, _, implied = canonical.partition("_")
    if language == "und" or language not in get_global("likely_subtags"):
        return None
    script = (match["script"] or (implied if len(implied) == 4 else "")).title()
    region = (match["region"] or (implied if len(implied) == 2 else "")).upper()
    if len(successors := get_global("territory_aliases").get(region, ())) == 1:
        region = successors[0]  # en-UK is en-GB
    return "-".join(filter(None, (language, script, region)))


@cache
def _index_language_names() -> dict[str, str]:
    return {name.lower(): tag.lower() for tag, name in Locale("en").languages.items()}
