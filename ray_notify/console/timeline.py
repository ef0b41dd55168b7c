"""The page that shows what a user was or was not sent, and why."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from ray_notify.console.rendering import USERS, build_error_context, render_page
from ray_notify.console.sessions import ConsoleRequest, drop_blank_fields, require_session
from ray_notify.model.errors import NotifyError
from ray_notify.model.timeline import TimelineQuery
from ray_notify.operations.timeline import get_timeline

router = APIRouter()


@router.api_route(USERS.path, methods=["GET", "POST"])
async def show_timeline(
    request: Request, session: Annotated[ConsoleRequest, require_session(*USERS.scopes)], id: str = ""
) -> Response:
    """The search is a POST, so that addresses stay out of URLs."""
    form = drop_blank_fields({"by": "user", "text": id} | session.form)
    context: dict[str, Any] = {"form": form, "timeline": None}
    if "text" in form:
        query = TimelineQuery.model_validate(
            {form.get("by", "user"): form["text"], "before": form.get("before")}
        )
        try:
            context["timeline"] = await get_timeline(session.services.backend, query)
        except NotifyError as error:
            context |= build_error_context(error)
    return await render_page(request, "timeline", **context)
