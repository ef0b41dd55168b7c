"""Declares each channel and lane once. Their numbers are stored, so the order never changes.

Other code reads a channel's traits and never compares its name or number.
"""

from dataclasses import dataclass
from typing import Literal

Channel = Literal["push", "email", "sms"]
# A token belongs to one device and one gateway. The other kinds are contacts: each is named after the user field
# that holds it, any gateway of the channel can use it, and consent is stored with the address.
AddressKind = Literal["token", "email", "phone"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ChannelTraits:
    name: Channel
    number: int
    address_kind: AddressKind
    # What a gateway's rate, daily limit and cost count.
    unit: Literal["message", "segment"] = "message"
    # The receiver shows a repeated message once, so an attempt with an unknown result is retried like a failure.
    receiver_drops_repeats: bool = False
    # `sending` and the daily usage are committed before each write, so recovery knows what may have been sent.
    commits_sending: bool = False
    # A missing receipt means that the message did not arrive, so acceptance alone does not stop escalation.
    silence_is_evidence: bool = False
    # The marketing lane needs an explicit opt-in for the address.
    needs_opt_in: bool = False
    # Messages outside the transactional lane carry an unsubscribe link.
    has_unsubscribe_link: bool = False
    # Messages outside the transactional lane can carry an open pixel and signed links.
    has_tracking: bool = False
    # The content has a `collapse_id`, and a newer message replaces an older one with the same id.
    can_collapse: bool = False
    # Another gateway of the channel can take over the messages of one that is down.
    can_fail_over: bool = False
    # A campaign is paused when a larger fraction of its messages bounce. None: the channel has no bounces.
    max_bounce_rate: float | None = None

    @property
    def uses_devices(self) -> bool:
        return self.address_kind == "token"


PUSH = ChannelTraits(
    name="push",
    number=0,
    address_kind="token",
    receiver_drops_repeats=True,
    silence_is_evidence=True,
    can_collapse=True,
)
EMAIL = ChannelTraits(
    name="email",
    number=1,
    address_kind="email",
    commits_sending=True,
    has_unsubscribe_link=True,
    has_tracking=True,
    can_fail_over=True,
    max_bounce_rate=0.05,
)
SMS = ChannelTraits(
    name="sms",
    number=2,
    address_kind="phone",
    unit="segment",
    commits_sending=True,
    needs_opt_in=True,
    can_fail_over=True,
    max_bounce_rate=0.10,
)
CHANNEL_TRAITS = (PUSH, EMAIL, SMS)  # indexed by number

CHANNELS: tuple[Channel, ...] = tuple(traits.name for traits in CHANNEL_TRAITS)
DEVICE_CHANNELS = tuple(traits for traits in CHANNEL_TRAITS if traits.uses_devices)
# For each kind of contact, the first channel that uses it. An address of that kind is stored with its number.
CONTACT_CHANNELS: dict[AddressKind, ChannelTraits] = {
    traits.address_kind: next(first for first in CHANNEL_TRAITS if first.address_kind == traits.address_kind)
    for traits in CHANNEL_TRAITS
    if not traits.uses_devices
}
_TRAITS_BY_NAME_OR_NUMBER = {key: traits for traits in CHANNEL_TRAITS for key in (traits.name, traits.number)}

Lane = Literal["transactional", "social", "marketing"]
LANES: tuple[Lane, ...] = ("transactional", "social", "marketing")
URGENT_LANE = LANES.index("transactional")  # the others are the bulk lanes


def get_traits(channel: Channel | int) -> ChannelTraits:
    """Look a channel up by its name or its stored number."""
    return _TRAITS_BY_NAME_OR_NUMBER[channel]
