"""The consent rule. The gate, the dry run, the API and the preference page all use `get_suppression_reason`."""

from collections.abc import Mapping
from enum import IntFlag
from typing import NamedTuple

from ray_notify.model.channels import Channel, Lane, get_traits
from ray_notify.model.settings import Settings

ALL_BULK = "*"  # as a category: every one outside the transactional lane, future ones included

type Choices = Mapping[str, bool]  # by "channel:category"


class AddressFlag(IntFlag):
    """What is known of an email address or number, whoever owns it."""

    DEAD = 1
    STOPPED = 2  # replied STOP: no SMS at all
    UNSUBSCRIBED = 4  # the address's choice for ALL_BULK is false
    OPTED_IN = 8  # to marketing SMS


class ConsentState(NamedTuple):
    """What is stored about one user at one address."""

    flags: int = 0
    address_choices: Choices | None = None
    user_choices: Choices | None = None
    owns_address: bool = False  # the user has this email address or number. Always false for a device


def get_suppression_reason(channel: Channel, category: str, lane: Lane, state: ConsentState) -> str | None:
    """Return why a message may not be sent, or None if it may.

    An owner's choices are written to the address, which therefore has the latest choice of all its owners and
    decides alone. At a device, or at an address that is not the user's, the user's own choices apply as well.
    """
    if state.flags & AddressFlag.STOPPED:
        return "stopped"
    address_choice = _find_choice(state.address_choices, channel, category, lane)
    if address_choice is None and lane != "transactional" and state.flags & AddressFlag.UNSUBSCRIBED:
        return "unsubscribed"
    if address_choice is False:
        return "opted_out"
    if not state.owns_address and _find_choice(state.user_choices, channel, category, lane) is False:
        return "opted_out"
    if lane == "marketing" and get_traits(channel).needs_opt_in and not state.flags & AddressFlag.OPTED_IN:
        return "no_opt_in"
    return None


def _find_choice(choices: Choices | None, channel: str, category: str, lane: Lane) -> bool | None:
    """Outside the transactional lane the narrowest choice counts: the category's, its lane's, then ALL_BULK."""
    if choices:
        for scope in (category,) if lane == "transactional" else (category, lane, ALL_BULK):
            if (choice := choices.get(f"{channel}:{scope}")) is not None:
                return choice
    return None


def apply_choice(
    settings: Settings, choices: Choices | None, channel: str, category: str, enabled: bool
) -> dict[str, bool]:
    updated = dict(choices or {})
    if category == ALL_BULK and not enabled:
        # The narrowest choice counts, so an earlier opt-in would override this opt-out.
        for key, was_enabled in list(updated.items()):
            key_channel, _, key_category = key.partition(":")
            if was_enabled and key_channel == channel and not settings.get_category(key_category).is_urgent:
                del updated[key]
    return updated | {f"{channel}:{category}": enabled}


def intersect_choices(settings: Settings, channel: str, first: Choices, second: Choices) -> dict[str, bool]:
    """The choices for `channel` that allow a category only if both `first` and `second` allow it."""

    def is_allowed(choices: Choices, category: str) -> bool:
        if category == ALL_BULK:
            return choices.get(f"{channel}:{ALL_BULK}", True)
        return _find_choice(choices, channel, category, settings.get_category(category).lane) is not False

    prefix = f"{channel}:"
    return {
        key: all(is_allowed(choices, key.removeprefix(prefix)) for choices in (first, second))
        for key in (*first, *second)
        if key.startswith(prefix)
    }
