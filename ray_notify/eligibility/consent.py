"""Checks one recipient against opt-outs, the allow list and quiet hours. This is where an opt-out stops a message."""

import math
from functools import lru_cache

from ray_notify.eligibility.recipients import Recipient
from ray_notify.model.channels import Channel, get_traits
from ray_notify.model.field_types import DailyInterval, parse_daily_interval
from ray_notify.model.settings import Settings
from ray_notify.model.states import State
from ray_notify.policy.allow_list import parse_allow_list
from ray_notify.policy.consent import AddressFlag, ConsentState, get_suppression_reason
from ray_notify.policy.quiet_hours import SendWindow, find_send_window
from ray_notify.policy.transitions import GateRejection

ADDRESS_REMOVED = GateRejection(State.UNREACHABLE, "address_removed")
_ADDRESS_DEAD = GateRejection(State.UNREACHABLE, "address_dead")
_NOT_ON_ALLOW_LIST = GateRejection(State.SUPPRESSED, "allow_list")
_DEAD_FLAG = int(AddressFlag.DEAD)
# A message that is written this close to the start of quiet hours would arrive during them.
_QUIET_HOURS_MARGIN_SECONDS = 5
_WINDOW_CACHE_SECONDS = 3600

# A rejection, or the Unix time at which quiet hours begin: the provider must not deliver the message after it.
type Decision = GateRejection | float
type _Zones = str | tuple[str, ...] | None  # a user's zone, a phone number's possible zones, or unknown


class ConsentEvaluator:
    """For one category and channel, at the time `now`."""

    def __init__(self, settings: Settings, category: str, channel: Channel, now: float) -> None:
        self._settings, self._channel, self._now = settings, channel, now
        self._category_name = category if category in settings.categories else "marketing"
        self._category = settings.get_category(category)
        self._default_rejection = self._check_choices(ConsentState())  # for a recipient with nothing stored
        self._infers_zones = bool(self._category.quiet_hours) and get_traits(channel).address_kind == "phone"
        self._allow_list = (
            None
            if settings.allow_list is None
            else parse_allow_list(settings.allow_list, settings.default_country)
        )
        self._decisions: dict[tuple[_Zones, str | None], Decision] = {}  # by zones and the user's quiet hours

    def check_recipient(self, recipient: Recipient, is_test: bool = False) -> Decision:
        """A test send ignores quiet hours, and nothing else."""
        if recipient.user_key is None or recipient.address is None:
            return ADDRESS_REMOVED
        flags, rejection = recipient.flags, self._default_rejection
        if flags or recipient.user_choices or recipient.address_choices:
            if flags & _DEAD_FLAG:
                return _ADDRESS_DEAD
            owns_address = recipient.fingerprint is not None and not recipient.is_foreign
            rejection = self._check_choices(
                ConsentState(flags, recipient.address_choices, recipient.user_choices, owns_address)
            )
        if rejection:
            return rejection
        if self._allow_list:
            owner_id = None if recipient.is_foreign else recipient.user_id
            if not self._allow_list.is_address_allowed(recipient.address, owner_id):
                return _NOT_ON_ALLOW_LIST
        if is_test:
            return math.inf
        zones: _Zones = recipient.timezone
        if zones is None and self._infers_zones:
            zones = _find_number_zones(recipient.address)
        user_hours = recipient.quiet_hours
        return self._decisions.get((zones, user_hours)) or self.check_quiet_hours(zones, user_hours)

    def check_quiet_hours(self, zones: _Zones, user_hours: str | None) -> Decision:
        if (zones, user_hours) not in self._decisions:
            self._decisions[zones, user_hours] = self._evaluate_quiet_hours(zones, user_hours)
        return self._decisions[zones, user_hours]

    def _check_choices(self, state: ConsentState) -> GateRejection | None:
        reason = get_suppression_reason(self._channel, self._category_name, self._category.lane, state)
        return GateRejection(State.SUPPRESSED, reason) if reason else None

    def _evaluate_quiet_hours(self, zones: _Zones, user_hours: str | None) -> Decision:
        hours, now = self._category.quiet_hours, self._now
        # A user's hours replace the category's, but never hold a category that has none, such as login codes.
        if hours and user_hours:
            hours = None if user_hours == "none" else parse_daily_interval(user_hours)
        if hours is None:
            return math.inf
        default_zones = (self._settings.default_timezone,)
        zones = (zones,) if isinstance(zones, str) else zones or default_zones
        window = _get_send_window(hours, zones, now) or _get_send_window(hours, default_zones, now)
        assert window  # a single zone always has one
        if window.closes_at - now < _QUIET_HOURS_MARGIN_SECONDS:
            window = _get_send_window(hours, zones, window.closes_at) or window
        return (
            window.closes_at if window.opens_at <= now else GateRejection(State.HELD, "quiet_hours", window)
        )


_find_cached_send_window = lru_cache(maxsize=8192)(find_send_window)


def _get_send_window(hours: DailyInterval, zones: tuple[str, ...], now: float) -> SendWindow | None:
    """Searches from the start of the hour, so that the result can be cached: each chunk of a blast has every zone."""
    window = _find_cached_send_window(hours, zones, now // _WINDOW_CACHE_SECONDS * _WINDOW_CACHE_SECONDS)
    while window and window.closes_at <= now:
        window = _find_cached_send_window(hours, zones, window.closes_at)
    return window


def _find_number_zones(number: str) -> tuple[str, ...]:
    import phonenumbers.timezone  # large, and needed only by SMS gateways

    zones = phonenumbers.timezone.time_zones_for_number(phonenumbers.parse(number))
    return tuple(zone for zone in zones if zone != phonenumbers.timezone.UNKNOWN_TIMEZONE)
