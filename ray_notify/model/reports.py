"""Re-exports the client package's module, which applications share with the server."""

from ray_notify_client.model.reports import *
