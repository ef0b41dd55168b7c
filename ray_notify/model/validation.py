"""Shared with applications, so defined in the client package."""

from ray_notify_client.model.validation import *
