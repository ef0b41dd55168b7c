"""Lists the simulated providers. To add one, write a `Provider` subclass and add it to `PROVIDER_CLASSES`."""

from ray_notify.simulator.apns import Apns
from ray_notify.simulator.fcm import Fcm
from ray_notify.simulator.provider import Provider
from ray_notify.simulator.ses import Ses
from ray_notify.simulator.smtp import Smtp
from ray_notify.simulator.twilio import Twilio

# Keyed by the `provider` setting of a gateway.
PROVIDER_CLASSES: dict[str, type[Provider]] = {
    "apns": Apns,
    "fcm": Fcm,
    "ses": Ses,
    "smtp": Smtp,
    "twilio": Twilio,
}
