"""The field types of `notify.toml`."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo

from ray_notify.model.countries import parse_country
from ray_notify.model.durations import parse_duration
from ray_notify.model.locales import parse_locale
from ray_notify.model.zones import parse_zone

_MAX_WINDOW_COUNT = 5000
_MINUTES_PER_DAY = 24 * 60


class WindowLimit(NamedTuple):
    """At most `max_count` notifications in any `window` seconds."""

    max_count: int
    window: float


def _parse_window_limit(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    count, slash, window = value.partition("/")
    if not slash or not count.strip().isdecimal() or not 0 < int(count) <= _MAX_WINDOW_COUNT:
        raise ValueError(
            f'expected 1 to {_MAX_WINDOW_COUNT} in a window, such as "2/week" or "5/10m", got {value[:40]!r}'
        )
    limit = WindowLimit(int(count), parse_duration(window))
    if limit.window < 1:
        raise ValueError(f"the window of {value!r} is under a second")
    return limit


class DailyInterval(NamedTuple):
    """A daily span of local time in minutes after midnight. It may cross midnight."""

    start: int
    end: int

    def __str__(self) -> str:
        return "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in self)


def parse_daily_interval(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    time_pattern = r"\s*([01]?\d|2[0-4]):([0-5]\d)\s*"
    if not (match := re.fullmatch(f"{time_pattern}[-–]{time_pattern}", value)):
        raise ValueError(f'expected hours such as "21:00-08:00", or "none", got {value[:40]!r}')
    interval = DailyInterval(*((int(match[i]) * 60 + int(match[i + 1])) % _MINUTES_PER_DAY for i in (1, 3)))
    if interval.start == interval.end:
        raise ValueError(f"{value!r} starts when it ends")
    return interval


def _parse_none_keyword(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("none", "never") else value


def _read_file(name: Any, info: ValidationInfo) -> Any:
    if not info.context or not isinstance(name, str):
        return name
    path = info.context["directory"] / Path(name).expanduser()
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {path} as text: {getattr(error, 'strerror', error)}") from None


NoneKeyword = BeforeValidator(_parse_none_keyword)
LimitField = Annotated[WindowLimit, BeforeValidator(_parse_window_limit)]
QuietHours = Annotated[Annotated[DailyInterval, BeforeValidator(parse_daily_interval)] | None, NoneKeyword]
ZoneName = Annotated[str, AfterValidator(parse_zone)]
CountryCode = Annotated[str, AfterValidator(parse_country)]
LocaleTag = Annotated[str, AfterValidator(parse_locale)]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/]+(/\S*)?$")]
# A path in notify.toml. Loading replaces it with the file's text, because other nodes do not have the file.
FileText = Annotated[SecretStr, BeforeValidator(_read_file)]
