"""Jinja filters that format numbers, times and reasons."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from ray_notify.campaigns.status import get_display_state
from ray_notify.model.durations import format_duration, format_duration_text
from ray_notify.operations.descriptions import describe_reason

_EMPTY_PLACEHOLDER = "–"


def format_number(value: float | None) -> str:
    return _EMPTY_PLACEHOLDER if value is None else f"{value:,.0f}"


def format_percent(fraction: float | None) -> str:
    """A `fraction` strictly between 0 and 1 is never rounded to 0% or 100%."""
    if fraction is None:
        return _EMPTY_PLACEHOLDER
    if 0 < fraction < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < fraction < 1 else f"{round(fraction * 100, 1):g}%"


def format_money(dollars: float) -> str:
    return "<$0.01" if 0 < dollars < 0.005 else f"${dollars:,.2f}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return _EMPTY_PLACEHOLDER
    if seconds >= 60:
        return format_duration_text(seconds)
    return f"{seconds * 1000:.0f}ms" if 0 < seconds < 1 else format_duration(seconds)


def format_timestamp(timestamp: str | float | datetime, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    if not isinstance(timestamp, datetime):
        timestamp = datetime.fromtimestamp(timestamp, UTC)
    return timestamp.astimezone(UTC).strftime(pattern)


def capitalize_sentence(text: str) -> str:
    """Capitalize the first word, unless it is not alphabetic, such as a file name or a user id."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].rstrip(":").isalpha() else text


FILTERS: dict[str, Callable[..., Any]] = {
    "format_number": format_number,
    "format_percent": format_percent,
    "format_money": format_money,
    "format_seconds": format_seconds,
    "format_timestamp": format_timestamp,
    "capitalize_sentence": capitalize_sentence,
    "describe_reason": describe_reason,
    "get_display_state": get_display_state,
}
