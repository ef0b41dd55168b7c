"""Durations: parsing, which the client package shares, and formatting."""

from ray_notify_client.model.durations import (
    SECONDS_PER_UNIT,
    Duration as Duration,
    PositiveDuration as PositiveDuration,
    parse_duration as parse_duration,
)


def format_duration(seconds: float) -> str:
    for unit in "dhm":
        if seconds >= SECONDS_PER_UNIT[unit] * (2 if unit == "d" else 1):
            return f"{round(seconds / SECONDS_PER_UNIT[unit], 1):g}{unit}"
    return f"{round(seconds, 1):g}s"


def format_duration_text(seconds: float) -> str:
    """Format a delay or an estimate for reading, as in `1 min 6 s`. `format_duration` gives a setting's syntax."""
    rounded = round(seconds)
    if rounded < 60:
        return "under 1 s" if 0 < seconds < 1 else f"{rounded} s"
    if rounded < 600:
        parts = zip(divmod(rounded, 60), ("min", "s"), strict=True)
    elif rounded < 2 * SECONDS_PER_UNIT["d"]:
        parts = zip(divmod(round(rounded / 60), 60), ("h", "min"), strict=True)
    else:
        parts = zip(divmod(round(rounded / 3600), 24), ("days", "h"), strict=True)
    return " ".join(f"{count} {unit}" for count, unit in parts if count)
