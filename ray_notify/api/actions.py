"""Maps the action names in URLs and commands to the functions that perform them."""

from collections.abc import Awaitable, Callable
from typing import Literal

from ray_notify.campaigns import control
from ray_notify.model.operations import PauseScope
from ray_notify.operations import pauses
from ray_notify.store.backend import Backend

CampaignAction = Literal["pause", "resume", "cancel", "approve"]
CAMPAIGN_ACTIONS: dict[CampaignAction, Callable[[Backend, str], Awaitable[None]]] = {
    "pause": control.pause_campaign,
    "resume": control.resume_campaign,
    "cancel": control.cancel_campaign,
    "approve": control.approve_campaign,
}

PauseAction = Literal["pause", "resume"]
PAUSE_ACTIONS: dict[PauseAction, Callable[[Backend, PauseScope, str], Awaitable[list[str]]]] = {
    "pause": pauses.pause_sending,
    "resume": pauses.resume_sending,
}
