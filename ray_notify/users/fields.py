"""Validates and normalizes a user's fields and device tokens. Invalid input raises ValueError."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from ray_notify.model.addresses import normalise_email, normalise_phone
from ray_notify.model.channels import DEVICE_CHANNELS
from ray_notify.model.errors import InvalidError
from ray_notify.model.field_types import parse_daily_interval
from ray_notify.model.locales import parse_locale
from ray_notify.model.settings import Settings
from ray_notify.model.validation import format_suggestion
from ray_notify.model.zones import parse_zone
from ray_notify_client.model.identifiers import check_topic as check_topic, check_user_id as check_user_id

PROFILE_FIELDS = ("locale", "timezone", "quiet_hours")  # columns of `users`
TEXT_FIELDS = ("email", "phone", *PROFILE_FIELDS)
MAX_DEVICES = 50
MAX_ATTRIBUTES = 200
MAX_ATTRIBUTE_BYTES = 16 * 1024
_MAX_PROFILE_FIELD_LENGTH = 100
_DEVICE_CHANNEL_NAMES = frozenset(traits.name for traits in DEVICE_CHANNELS)


class Contact(NamedTuple):
    """An email address, or a phone number with its country."""

    value: str
    country: str | None = None


@contextmanager
def convert_value_errors() -> Iterator[None]:
    """Re-raise a ValueError as InvalidError."""
    try:
        yield
    except ValueError as error:
        raise InvalidError(str(error)) from None


def clean_field(
    name: str, text: str, country: str | None, *, is_recipient_country: bool = False
) -> Contact | str:
    """Normalize one of TEXT_FIELDS. `country` and `is_recipient_country` are passed to `normalise_phone`."""
    try:
        if name == "email":
            return Contact(normalise_email(text))
        if name == "phone":
            return Contact(*normalise_phone(text, country, is_recipient_country=is_recipient_country))
        if len(text) > _MAX_PROFILE_FIELD_LENGTH:
            raise ValueError("too long")
        return _clean_profile_field(name, text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


@lru_cache(maxsize=4096)
def _clean_profile_field(name: str, text: str) -> str:
    text = text.strip()
    if name == "locale":
        return parse_locale(text)
    if name == "quiet_hours":
        return "none" if text.lower() == "none" else str(parse_daily_interval(text))
    return parse_zone(text)


def clean_changes(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize each field except `phone`, whose country may be in the user's stored attributes."""
    cleaned = dict(changes)
    for name, value in changes.items():
        if name == "attributes":
            if not isinstance(value, dict | None):
                raise ValueError("attributes: expected an object")
        elif name not in TEXT_FIELDS:
            suggestion = format_suggestion(name[:80], (*TEXT_FIELDS, "attributes"))
            raise ValueError(f"unknown field {name[:80]!r}{suggestion}")
        elif isinstance(value, str):
            cleaned[name] = value if name == "phone" else clean_field(name, value, None)
        elif value is not None:
            raise ValueError(f"{name}: expected text or null")
    return cleaned


def check_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    if len(attributes) > MAX_ATTRIBUTES:
        raise ValueError(f"attributes: a user has at most {MAX_ATTRIBUTES}")
    try:
        encoded = orjson.dumps(attributes)
    except TypeError as error:
        raise ValueError(f"attributes: {error}") from None
    if len(encoded) > MAX_ATTRIBUTE_BYTES:
        raise ValueError(f"attributes: a user has at most {MAX_ATTRIBUTE_BYTES // 1024} KB")
    # jsonb cannot store NUL. The second test excludes an escaped backslash that is followed by "u0000".
    if b"\\u0000" in encoded and b"\\u0000" in encoded.replace(b"\\\\", b""):
        raise ValueError("attributes: text may not hold a NUL character")
    return attributes


def list_device_gateways(settings: Settings) -> list[str]:
    return [name for name, gateway in settings.gateways.items() if gateway.traits.uses_devices]


def clean_token(settings: Settings, gateway: str, token: str) -> str:
    gateway_settings = settings.gateways.get(gateway)
    if gateway_settings is None or gateway_settings.channel not in _DEVICE_CHANNEL_NAMES:
        names = ", ".join(list_device_gateways(settings)) or "none"
        raise ValueError(f"gateway: {gateway[:80]!r} is not a push gateway (the settings have {names})")
    token = gateway_settings.normalize_token(token)
    gateway_settings.check_token(gateway, token)
    return token
