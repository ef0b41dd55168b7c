"""Pages that list and preview templates, and the frame in which every page shows an email."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from ray_notify.api import templates as api
from ray_notify.api.access import Services
from ray_notify.campaigns.planning import get_secret_params
from ray_notify.catalog.template import Template
from ray_notify.console.rendering import HEADERS, TEMPLATES, build_error_context, render_page
from ray_notify.console.sessions import ConsoleRequest, drop_blank_fields, require_session
from ray_notify.model.errors import NotifyError
from ray_notify.model.previews import PreviewRequest

router = APIRouter()
ReadSession = Annotated[ConsoleRequest, require_session(*TEMPLATES.scopes)]

# An email needs inline styles, which the console's Content Security Policy forbids, so it inherits _FRAME_POLICY
# from this frame. That policy blocks scripts and remote images, so viewing a message is never counted as an open.
_FRAME_HTML = """<!doctype html><title>Email</title>
<style>html, body, iframe { display: block; width: 100%; height: 100%; margin: 0; border: 0 }</style>
<iframe title="Email" sandbox="allow-popups allow-popups-to-escape-sandbox"></iframe>"""
_FRAME_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'none'; "
    "frame-ancestors 'self'; base-uri 'none'"
)


async def list_published_templates(services: Services) -> list[Template]:
    await services.catalog.refresh_templates()
    return [template for _, template in sorted(services.catalog.templates.items())]


def parse_form_params(template: Template, form: Mapping[str, str]) -> dict[str, Any]:
    params = {name.removeprefix("param."): text for name, text in form.items() if name.startswith("param.")}
    return template.check_params(params, from_text=True, partial=True)


@router.get("/frame")
async def serve_email_frame() -> Response:
    return HTMLResponse(_FRAME_HTML, headers=HEADERS | {"Content-Security-Policy": _FRAME_POLICY})


@router.get("/templates")
async def show_templates(request: Request, session: ReadSession) -> Response:
    return await render_page(request, "templates", templates=await list_published_templates(session.services))


@router.api_route("/templates/{name}", methods=["GET", "POST"])
async def show_template(
    name: str, request: Request, session: ReadSession, locale: str | None = None
) -> Response:
    template = await api.fetch_published_template(session.services, name)
    form = drop_blank_fields({"locale": locale or ""} | session.form)
    secret_params = get_secret_params(session.services.backend.settings, template, template.category)
    context: dict[str, Any] = {"template": template, "form": form, "secret_params": secret_params}
    try:
        form_params = parse_form_params(template, form)
        params = {key: value for key, value in form_params.items() if key not in secret_params}
        body = PreviewRequest(locale=form.get("locale"), user=form.get("user"), params=params)
        context["preview"] = await api.preview_template(name, body, session.services, session.key)
    except NotifyError as error:
        context |= {"preview": {}, **build_error_context(error)}
    return await render_page(request, "template", **context)
