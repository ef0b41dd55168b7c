"""The same objects as `ray_notify_client`."""

from ray_notify_client import *
from ray_notify_client import __all__ as __all__
