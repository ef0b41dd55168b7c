"""Lists the definition of each channel."""

from typing import Any

from ray_notify.channels.base import ChannelDefinition
from ray_notify.channels.email import EmailChannel
from ray_notify.channels.push import PushChannel
from ray_notify.channels.sms import SmsChannel
from ray_notify.model.channels import Channel

# In the order of the channels' numbers, which is also the order of previews and lint findings.
_DEFINITIONS: tuple[ChannelDefinition[Any], ...] = (
    PushChannel(),
    EmailChannel(),
    SmsChannel(),
)

CHANNEL_DEFINITIONS: dict[Channel, ChannelDefinition[Any]] = {
    definition.traits.name: definition for definition in _DEFINITIONS
}
