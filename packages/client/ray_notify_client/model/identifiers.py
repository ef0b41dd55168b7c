"""Validates the identifiers in a request's path. Each function raises ValueError."""

import re

from ray_notify_client.values.text import remove_invisible_characters

_USER_ID = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,255}")
_TOPIC = re.compile(r"\w[\w.:@+-]{0,199}")


def check_user_id(user_id: str) -> str:
    """Returns the id without invisible characters. Its case and spaces are significant."""
    user_id = remove_invisible_characters(user_id)
    if not _USER_ID.fullmatch(user_id):
        raise ValueError("id: expected 1 to 255 printable characters")
    return user_id


def check_topic(topic: str) -> str:
    if not _TOPIC.fullmatch(topic):
        raise ValueError(f"a topic is up to 200 letters, digits and _ . : @ + -, got {topic[:40]!r}")
    return topic
