"""Routes for the open pixel and the links in tracked email. A signed token replaces the API key."""

import base64

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.background import BackgroundTask

from ray_notify.analytics.engagement import classify_open, record_engagement
from ray_notify.api.access import ServicesDependency
from ray_notify.channels.tracking import read_click_token, read_pixel_token

router = APIRouter(include_in_schema=False)

_TRANSPARENT_GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAAAAACH5BAEAAAAALAAAAAABAAEAAAICRAEAOw==")
_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}


@router.api_route("/o/{token}", methods=["GET", "HEAD"])
async def serve_pixel(token: str, request: Request, services: ServicesDependency) -> Response:
    backend = services.backend
    notification_id, address = read_pixel_token(backend.signer, token)
    response = Response(_TRANSPARENT_GIF, headers=_HEADERS, media_type="image/gif")
    if request.method == "GET" and backend.settings.analytics.track_opens:
        kind = classify_open(request.headers.get("user-agent", ""))
        response.background = BackgroundTask(record_engagement, backend, notification_id, address, kind)
    return response


@router.api_route("/c/{token}", methods=["GET", "HEAD"])
async def redirect_click(token: str, request: Request, services: ServicesDependency) -> Response:
    backend = services.backend
    notification_id, address, url = read_click_token(backend.signer, token)
    response = RedirectResponse(url, 302, _HEADERS)
    if request.method == "GET" and backend.settings.analytics.track_clicks:
        response.background = BackgroundTask(record_engagement, backend, notification_id, address, "clicked")
    return response
