"""Shared with applications, so defined in the client package."""

from ray_notify_client.model.dead_letters import *
