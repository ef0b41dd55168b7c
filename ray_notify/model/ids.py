"""Notification ids: Snowflakes whose low ten bits are a position in a slice."""

from ray_notify.model.errors import NotFoundError

SLICE_SIZE = 1024


def split_notification_id(notification_id: int) -> tuple[int, int]:
    """Return the slice id and the position in that slice."""
    position = notification_id % SLICE_SIZE
    return notification_id - position, position


def parse_notification_id(text: str) -> int:
    if text.isascii() and text.isdigit() and len(text) <= 19 and int(text) < 2**63:
        return int(text)
    raise NotFoundError(f"no notification {text[:40]!r}: an id is a string of up to 19 digits")
