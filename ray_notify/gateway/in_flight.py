"""The count of messages that are in flight."""

from dataclasses import dataclass

from ray_notify.model.gateways import GatewaySettings


@dataclass
class InFlightCounter:
    """The sender adds each message that it writes, and the recorder subtracts it when its result is committed.

    The limit therefore bounds how many messages a crash can cause to be sent again.
    """

    settings: GatewaySettings
    count: int = 0

    def get_limit(self, urgent: bool) -> int:
        limit = self.settings.in_flight_limit
        return limit if urgent else self.settings.compute_bulk_limit(limit)

    def get_capacity(self, urgent: bool) -> int:
        return self.get_limit(urgent) - self.count
