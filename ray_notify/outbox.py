"""The same objects as `ray_notify_client.outbox`."""

from ray_notify_client.outbox import *
