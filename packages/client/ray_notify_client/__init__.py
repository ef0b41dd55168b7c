"""ray-notify for applications: the HTTP clients here, the outbox in `outbox`, and a fake server in `testing`."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "AccessError",
    "Address",
    "AsyncClient",
    "Audience",
    "Broadcast",
    "CampaignSpec",
    "Client",
    "ConflictError",
    "InDoubtError",
    "InvalidError",
    "LetterFilter",
    "LetterPage",
    "NotFoundError",
    "Notification",
    "NotifyError",
    "OverloadedError",
    "PurgeRequest",
    "ReplayRequest",
    "UnavailableError",
]

if TYPE_CHECKING:
    from ray_notify_client.clients import AsyncClient, Client
    from ray_notify_client.model.campaigns import Audience, Broadcast, CampaignSpec
    from ray_notify_client.model.dead_letters import LetterFilter, LetterPage, PurgeRequest, ReplayRequest
    from ray_notify_client.model.errors import (
        AccessError,
        ConflictError,
        InDoubtError,
        InvalidError,
        NotFoundError,
        NotifyError,
        OverloadedError,
        UnavailableError,
    )
    from ray_notify_client.model.requests import Address, Notification
else:
    _MODULES = ("model.errors", "model.requests", "model.campaigns", "model.dead_letters", "clients")

    def __getattr__(name: str) -> object:
        """Import `name` on first use, so that importing a submodule loads neither httpx nor every model."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = (import_module(f"{__name__}.{module}") for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
