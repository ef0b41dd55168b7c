"""The HTTP clients: `Client`, and `AsyncClient`, which has the same methods as coroutines."""

from ray_notify_client.calls.campaigns import CampaignCalls
from ray_notify_client.calls.notifications import NotificationCalls
from ray_notify_client.calls.operations import OperationCalls
from ray_notify_client.calls.users import UserCalls
from ray_notify_client.drivers import AsyncDriver, SyncDriver


class Client(SyncDriver, NotificationCalls, UserCalls, CampaignCalls, OperationCalls):
    """The blocking client. Reuse one instance: it pools connections and is thread-safe."""


class AsyncClient(AsyncDriver, NotificationCalls, UserCalls, CampaignCalls, OperationCalls):
    """The asyncio client. Reuse one instance for each event loop: it pools connections."""
