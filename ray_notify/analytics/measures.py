"""The encodings in `analytics_totals`, which parquet.sql writes and the reports read. They are stored."""

from enum import IntFlag

# The `channel` of the totals that count notifications. The totals of a real channel count deliveries.
NOTIFICATION_LEVEL = -1
# Bucket n of the measure `latency` ends at LATENCY_BUCKET_BASE ** n milliseconds.
LATENCY_BUCKET_BASE = 1.02


class Annotation(IntFlag):
    """The bits in a key of the measure `notes`. Each name, in lower case, is the reason of a ledger annotation."""

    OPENED = 1  # a push
    EMAIL_OPENED = 2
    EMAIL_PREFETCHED = 4
    CLICKED = 8
    OPTED_OUT = 16
    COMPLAINT = 32
    UNSUBSCRIBED = 64
