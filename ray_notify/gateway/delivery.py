"""A delivery that has passed the gate."""

from ray_notify.eligibility.recipients import Recipient
from ray_notify.model.messages import Message
from ray_notify.queue.rows import SendRow


class Delivery(Message):
    """A provider's `Message`, with what the gateway needs to record its result."""

    __slots__ = ("gated_at", "index", "recipient", "row", "units")

    row: SendRow
    index: int  # of its item in `row`
    recipient: Recipient
    units: int
    gated_at: float  # Unix time

    @property
    def address_key(self) -> int:
        return self.recipient.address_key
