"""Formats numbers, dates and lists for a locale, and selects plural forms."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone as fixed_timezone
from decimal import MAX_PREC, Context, Decimal
from functools import cache, lru_cache
from typing import Any

from icu4py.messageformat import MessageFormat

from ray_notify.model.validation import format_suggestion
from ray_notify.model.zones import load_zone
from ray_notify.templates.errors import RenderError
from ray_notify.templates.locales import list_fallback_locales
from ray_notify.templates.syntax import Argument

# A string holds the digits of a Decimal. As cache keys, the Decimals 1.5 and 1.50 would be equal.
type Number = int | float | str

_NUMBER_STYLES = ("integer", "percent", "currency")
_DATE_STYLES = ("short", "medium", "long", "full")
# The skeleton stems that set a precision, in long or concise form. Without one, ICU rounds to six decimals.
_PRECISION_STEM = re.compile(r"(?:^::|\s)(?:[.@K]|precision-|currency/|compact-)")
_ZONE_NAME_STYLE = re.compile(r"long|full|[zvV]")
_QUOTED_TEXT = re.compile(r"'[^']*'")
_TIME_FIELD = re.compile(r"[aAbBChHjJkKmsS]")
_DEFAULT_SKELETON = "::group-on-aligned"  # ICU's default format, without its rounding to three decimals
_ISO_DATE_LENGTH = len("2030-09-25")
_EXACT_CONTEXT = Context(prec=MAX_PREC)


@lru_cache(maxsize=4096)
def _compile_pattern(pattern: str, locale: str) -> MessageFormat:
    return MessageFormat(pattern, locale)


def _subtract_offset(value: Number, offset: int) -> int | Decimal:
    return value - offset if isinstance(value, int) else _EXACT_CONTEXT.subtract(Decimal(str(value)), offset)


def _count_fraction_digits(number: int | Decimal) -> int:
    return 0 if isinstance(number, int) or number == int(number) else -int(number.as_tuple().exponent)


def _check_style(node: Argument) -> None:
    """ICU treats a misspelt style as a custom pattern: `{n, number, integr}` gives "integr12"."""
    style = node.style
    if node.format == "number":
        if style == "currency":
            raise ValueError(
                f"`currency` would follow the reader's country: write {{{node.name}, number, ::currency/USD}}"
            )
        if style and not re.search(r"^::|[0#@]", style) and style not in _NUMBER_STYLES:
            raise ValueError(f"unknown number style {style!r}{format_suggestion(style, _NUMBER_STYLES)}")
    elif node.format in ("date", "time"):
        is_word = re.fullmatch(r"[A-Za-z]{4,}", style) and len(set(style)) > 3 and style != "yyyyMMdd"
        if is_word and style not in _DATE_STYLES:
            raise ValueError(f"unknown {node.format} style {style!r}{format_suggestion(style, _DATE_STYLES)}")


def _build_pattern(format_name: str, style: str) -> str:
    return f"{{v,{format_name},{style}}}" if style else f"{{v,{format_name}}}"


def create_number_formatter(node: Argument, locale: str) -> Callable[[Number], str]:
    """Raises ValueError if the style of `node` is invalid."""
    _check_style(node)
    return _create_number_formatter(node.format or "number", node.style, node.offset or 0, locale)


@lru_cache(maxsize=2048)
def _create_number_formatter(
    format_name: str, style: str, offset: int, locale: str
) -> Callable[[Number], str]:
    shows_every_digit = format_name == "number" and not style
    if shows_every_digit:
        style = _DEFAULT_SKELETON
    if format_name == "number" and style.startswith("::") and not _PRECISION_STEM.search(style):
        style += " precision-unlimited"
    message = MessageFormat(_build_pattern(format_name, style), locale)

    @lru_cache(maxsize=128)
    def format_number(value: Number) -> str:
        number = _subtract_offset(value, offset) if offset or isinstance(value, str) else value
        if format_name == "duration" and number < 0:  # ICU's rules put a sign on each field: -44:-01:00
            return "-" + message.format({"v": -number})
        if shows_every_digit and isinstance(number, Decimal):  # keep its trailing zeros
            pattern = f"{{v,number,{_DEFAULT_SKELETON} .{'0' * _count_fraction_digits(number)}}}"
            return _compile_pattern(pattern, locale).format({"v": number})
        text = message.format({"v": number})
        if format_name == "number" and number <= 0 and text == message.format({"v": -0.0}):
            return message.format({"v": 0})  # ICU keeps the sign of a number that rounds to zero: -$0.00
        return text

    return format_number


@lru_cache(maxsize=2048)
def create_branch_selector(
    kind: str, offset: int, keys: tuple[str, ...], locale: str
) -> Callable[[Number], str]:
    """Return a function that maps a number to the branch that it selects among a plural's `keys`."""
    exact_keys: dict[int | Decimal, str] = {
        Decimal(key[1:]): key for key in reversed(keys) if key.startswith("=")
    }
    forms = [key for key in keys if not key.startswith("=")]

    @cache
    def compile_selector(fraction_digits: int) -> MessageFormat:
        # ICU selects by the number as the `other` branch shows it, or else rounded to three decimals.
        argument = f" {{v,number,{0:.{fraction_digits}f}}}" if fraction_digits else ""
        branches = " ".join(f"{form}{{{form}{argument}}}" for form in forms)
        return MessageFormat(f"{{v,{kind},{branches}}}", locale)

    @lru_cache(maxsize=128)
    def select_branch(value: Number) -> str:
        if key := exact_keys.get(value if isinstance(value, int) else Decimal(str(value))):
            return key
        number = _subtract_offset(value, offset)
        return compile_selector(_count_fraction_digits(number)).format({"v": number}).partition(" ")[0]

    return select_branch


def _has_time_field(node: Argument) -> bool:
    if node.style.lower() in ("", *_DATE_STYLES):
        return node.format == "time"
    return _TIME_FIELD.search(_QUOTED_TEXT.sub("", node.style)) is not None


def create_date_formatter(node: Argument, locale: str, timezone: str) -> Callable[[str], str]:
    """Returns a function of an ISO 8601 date or time. Raises ValueError if the style of `node` is invalid."""
    _check_style(node)
    day_pattern = _build_pattern(node.format, node.style) if node.format else "{v,date,medium}"
    time_pattern = day_pattern if node.format else "{v,date,::yMMMdjm}"
    zone, shows_zone_name = load_zone(timezone), bool(_ZONE_NAME_STYLE.search(node.style))
    shows_time_of_day = _has_time_field(node)

    def format_in_zone(pattern: str, local_time: datetime) -> str:
        # ICU bundles zone rules of its own, which may be outdated, so it gets the UTC offset from tzdata.
        # It gets the zone's name, to show as "PST", only where that gives the same offset.
        values: dict[str, Any] = {"v": local_time}
        if (
            shows_zone_name
            and _compile_in_zone("{v,date,Z}", "en", timezone).format(values) == f"{local_time:%z}"
        ):
            return _compile_in_zone(pattern, locale, timezone).format(values)
        return _compile_in_zone(pattern, locale, local_time.utcoffset()).format(values)

    @lru_cache(maxsize=16)
    def format_date(value: str) -> str:
        if len(value) > _ISO_DATE_LENGTH:
            return format_in_zone(time_pattern, datetime.fromisoformat(value).astimezone(zone))
        if shows_time_of_day:
            name = node.name.removeprefix("user_")
            reason = f"bad_param:{name}" if name == node.name else f"bad_attribute:{name}"
            detail = f"{reason}: the value is a date without a time, and the text shows its time"
            raise RenderError(reason, False, detail)
        # A date without a time is formatted at local noon, so that it is the same day in every zone.
        return format_in_zone(day_pattern, datetime.combine(date.fromisoformat(value), time(12), zone))

    _compile_pattern(time_pattern, locale)  # so that an invalid pattern fails at compile time
    return format_date


@lru_cache(maxsize=4096)
def _compile_in_zone(pattern: str, locale: str, zone: str | timedelta) -> MessageFormat:
    """`zone` is a name or a UTC offset. Without the keyword, ICU shows every time in this machine's zone."""
    icu_zone = zone if isinstance(zone, str) else f"GMT{time(tzinfo=fixed_timezone(zone)):%z}"
    return MessageFormat(pattern, f"{locale}@timezone={icu_zone}")


def create_list_formatter(locale: str) -> Callable[[list[str]], str]:
    from babel import Locale, lists, localedata

    names = (name.replace("-", "_") for name in list_fallback_locales(locale))
    babel_locale = Locale.parse(next(filter(localedata.exists, names), "root"))
    return lambda items: lists.format_list(items, locale=babel_locale)
