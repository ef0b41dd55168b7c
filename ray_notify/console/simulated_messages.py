"""The page of messages that the simulated providers accepted. It shows login codes, so it requires `admin`."""

import asyncio
from heapq import nlargest
from itertools import chain
from typing import Annotated

from fastapi import APIRouter, Request, Response

from ray_notify.console.rendering import INBOX, render_page
from ray_notify.console.sessions import ConsoleRequest, require_session
from ray_notify.model.channels import Channel
from ray_notify.model.errors import NotFoundError
from ray_notify.model.settings import Settings
from ray_notify.model.timeline import TimelineAddress, TimelineQuery
from ray_notify.operations.timeline import get_timeline
from ray_notify.simulator import Simulator
from ray_notify.simulator.results import Shown

router = APIRouter()
_MAX_MESSAGES_BY_CHANNEL: dict[Channel, int] = {"push": 12, "sms": 12, "email": 6}


@router.get(INBOX.path)
async def show_simulated_messages(
    request: Request, session: Annotated[ConsoleRequest, require_session(*INBOX.scopes)], user: str = ""
) -> Response:
    backend, user = session.services.backend, user.strip()
    if not backend.settings.simulate:
        raise NotFoundError("there is an inbox only while providers are simulated")
    addresses = (await get_timeline(backend, TimelineQuery(user=user, limit=1))).addresses if user else None
    messages = await asyncio.to_thread(_list_latest_messages, backend.settings, addresses)
    return await render_page(request, "inbox", messages=messages, user=user)


def _list_latest_messages(
    settings: Settings, addresses: list[TimelineAddress] | None
) -> dict[Channel, list[Shown]]:
    """List the newest messages of each channel to `addresses`, or to anyone if `addresses` is None."""
    simulator = Simulator(settings.state_dir / "simulator")
    latest = {}
    for channel, limit in _MAX_MESSAGES_BY_CHANNEL.items():
        if addresses is None:
            batches = [
                simulator.messages(gateway=name, limit=limit) for name in settings.list_gateways(channel)
            ]
        else:
            batches = [
                simulator.messages(row.address, limit=limit) for row in addresses if row.channel == channel
            ]
        latest[channel] = nlargest(limit, chain.from_iterable(batches), key=lambda message: message.at)
    return latest
