"""The page with the live status of lanes and gateways, and its pause buttons."""

from typing import Annotated

from fastapi import APIRouter, Request, Response

from ray_notify.api.actions import PAUSE_ACTIONS, PauseAction
from ray_notify.campaigns.status import list_campaigns
from ray_notify.console.rendering import LIVE, build_redirect, render_page
from ray_notify.console.sessions import ConsoleRequest, require_session
from ray_notify.model.operations import PauseScope
from ray_notify.operations.status import get_system_status

router = APIRouter()
_MAX_LISTED_CAMPAIGNS = 5


@router.get("/live")
async def show_live_status(
    request: Request, session: Annotated[ConsoleRequest, require_session(*LIVE.scopes)]
) -> Response:
    backend = session.services.backend
    system = await get_system_status(backend)
    # The data points of the two charts, by the chart's `data-chart` attribute and the name of the series.
    readings = {
        "sent": {
            gateway["gateway"]: (gateway["outcomes"].get("accepted", 0), gateway["reported_at"])
            for gateway in system["gateways"]
        },
        "waiting": {
            lane["lane"]: lane["waiting"] + lane["in_campaigns"] + lane["leased"] for lane in system["lanes"]
        },
    }
    campaigns = await list_campaigns(backend, "running", _MAX_LISTED_CAMPAIGNS)
    return await render_page(request, "live", system=system, readings=readings, campaigns=campaigns)


@router.post("/brakes/{scope}/{name}/{action}")
async def submit_pause_action(
    scope: PauseScope,
    name: str,
    action: PauseAction,
    session: Annotated[ConsoleRequest, require_session("admin")],
) -> Response:
    await PAUSE_ACTIONS[action](session.services.backend, scope, name)
    return build_redirect(LIVE.path)
