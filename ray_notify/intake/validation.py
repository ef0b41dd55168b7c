"""Checks a request against its template and category, and plans how it will be sent."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from ray_notify.catalog.template import Template
from ray_notify.model.addresses import normalise_email, normalise_phone
from ray_notify.model.channels import CONTACT_CHANNELS, LANES, Channel, ChannelTraits
from ray_notify.model.errors import InvalidError
from ray_notify.model.locales import parse_locale
from ray_notify.model.requests import Address, Notification
from ray_notify.model.settings import Settings
from ray_notify.model.validation import format_suggestion
from ray_notify_client.templates.schema import get_requested_channels


class DirectAddress(NamedTuple):
    """An address given in the request."""

    channel: ChannelTraits
    value: str
    country: str | None
    locale: str | None


class SendPlan(NamedTuple):
    template: Template
    category: str
    fallback_channels: tuple[Channel, ...]
    params: dict[str, Any]
    due_at: float
    direct_address: DirectAddress | None


@dataclass(slots=True, eq=False)
class NewRequest:
    """A valid request that repeats no earlier one. Storing it sets `address_id` and `id`."""

    request: Notification
    plan: SendPlan
    requested_at: float | None
    is_test: bool
    user_key: int | None
    address_id: int | None = None
    id: int = 0


class SendPlanner:
    """Plans one batch. Its requests mostly share a category and fallback channels, so both choices are cached."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._choose_category = cache(partial(choose_category, settings))
        self._choose_fallback_channels = cache(partial(choose_fallback_channels, settings))

    def plan_send(self, template: Template, request: Notification, requested_at: float) -> SendPlan:
        category = self._choose_category(template, request.category)
        address = None if isinstance(request.to, str) else _parse_direct_address(self._settings, request.to)
        channels = self._choose_fallback_channels(template, category, get_requested_channels(request))
        due_at = template.compute_due_time(request, requested_at)
        return SendPlan(template, category, channels, template.check_params(request.params), due_at, address)


def is_secret(settings: Settings, template: Template, category: str) -> bool:
    """Whether a notification's params are encrypted, erased when it ends, and never shown or replayed."""
    return template.has_secrets or settings.has_secret_category(category, template.category)


def choose_category(settings: Settings, template: Template, requested: str | None) -> str:
    """Return the template's category, or `requested` if that has a less urgent lane and drops no limit."""
    default_name = template.category if template.category in settings.categories else "marketing"
    if requested is None or requested == default_name:
        return default_name
    name = requested if requested in settings.categories else "marketing"
    old, new = settings.categories[default_name], settings.categories[name]
    keeps_limits = (new.budget or not old.budget) and (new.quiet_hours or not old.quiet_hours)
    if name != default_name and not (LANES.index(new.lane) > LANES.index(old.lane) and keeps_limits):
        hint = "" if requested in settings.categories else format_suggestion(requested, settings.categories)
        raise InvalidError(
            f"category {requested!r}{hint} is not stricter than {default_name!r}, the template's"
        )
    return name


def choose_fallback_channels(
    settings: Settings, template: Template, category: str, requested: tuple[Channel, ...] | None
) -> tuple[Channel, ...]:
    template.check_channels(requested)
    channels = dict.fromkeys(requested or settings.get_category(category).channels)
    fallback_channels = tuple(channel for channel in channels if channel in template.channels)
    if not fallback_channels:
        raise InvalidError(
            f"the template {template.name} has no text for {' or '.join(channels)}, the channels of {category}"
        )
    return fallback_channels


def _parse_direct_address(settings: Settings, to: Address) -> DirectAddress:
    try:
        locale = parse_locale(to.locale) if to.locale else None
        if to.email is not None:
            return DirectAddress(CONTACT_CHANNELS["email"], normalise_email(to.email), None, locale)
        number, country = normalise_phone(to.phone or "", settings.default_country)
        return DirectAddress(CONTACT_CHANNELS["phone"], number, country, locale)
    except ValueError as error:
        raise InvalidError(f"to: {error}") from None
