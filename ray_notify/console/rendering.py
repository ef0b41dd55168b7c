"""Renders pages and builds redirects, with the console's security headers."""

import asyncio
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic import ValidationError

from ray_notify.api.access import get_services
from ray_notify.api.problems import get_http_status
from ray_notify.console.formats import FILTERS
from ray_notify.console.sessions import SESSION_COOKIE, compute_csrf_token
from ray_notify.model.errors import InvalidError, NotifyError
from ray_notify.model.settings import Settings
from ray_notify.model.validation import format_validation_error
from ray_notify.store.keys import ApiKey, ApiScope

ROOT_PATH = "/console"
STATIC_DIRECTORY = Path(__file__).with_name("static")
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "frame-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NOTICE_COOKIE = "ray_notify_notice"
_NOTICE_TTL_SECONDS = 30


class Section(NamedTuple):
    path: str
    title: str
    scopes: tuple[ApiScope, ...]  # a key needs one of them, as in the API


LIVE = Section("/live", "Live", ("read",))
CAMPAIGNS = Section("/campaigns", "Campaigns", ("campaigns", "read"))
REPORTS = Section("/reports", "Reports", ("read", "campaigns"))
USERS = Section("/users", "Users", ("users", "read"))
TEMPLATES = Section("/templates", "Templates", ("read", "send", "campaigns"))
DEAD_LETTERS = Section("/dead-letters", "Dead letters", ("read",))
INBOX = Section("/inbox", "Inbox", ("admin",))

_environment = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("pages")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= FILTERS
# Do not sort JSON keys: the colour of a chart's series depends on its index.
_environment.policies["json.dumps_kwargs"] = {}
# Appended to the URLs of static files, so that an upgrade invalidates the browser's cache.
_environment.globals["static_hash"] = sha256(
    b"".join(map(Path.read_bytes, sorted(STATIC_DIRECTORY.iterdir())))
).hexdigest()[:8]


def list_allowed_sections(key: ApiKey, settings: Settings) -> list[Section]:
    sections = [LIVE, CAMPAIGNS, REPORTS, USERS, TEMPLATES, DEAD_LETTERS, *[INBOX] * settings.simulate]
    return [section for section in sections if key.has_scope(*section.scopes)]


async def render_page(request: Request, page_name: str, /, *, status: int = 200, **context: Any) -> Response:
    """Render pages/`page_name`.html in a thread, because this event loop also accepts login codes."""
    backend = get_services(request).backend
    key: ApiKey | None = getattr(request.state, "key", None)
    base_context = {
        "key": key,
        "settings": backend.settings,
        "sections": list_allowed_sections(key, backend.settings) if key else [],
        "path": request.url.path.removeprefix(ROOT_PATH),
        "csrf": compute_csrf_token(backend.signer, request.cookies.get(SESSION_COOKIE, "")),
        "notice": None,
        "error": None,
    }
    signed_notice = request.cookies.get(_NOTICE_COOKIE, "")
    with suppress(InvalidError):
        base_context["notice"] = backend.signer.verify_token("notice", signed_notice).decode()
    html = await asyncio.to_thread(
        lambda: _environment.get_template(f"{page_name}.html").render(base_context | context)
    )
    response = HTMLResponse(html.encode(errors="replace"), status, HEADERS)
    if _NOTICE_COOKIE in request.cookies:
        response.delete_cookie(_NOTICE_COOKIE, path=ROOT_PATH)
    return response


def build_error_context(error: NotifyError | ValidationError) -> dict[str, Any]:
    """Build the arguments with which `render_page` shows `error` and returns its HTTP status."""
    if isinstance(error, ValidationError):
        return {"status": 422, "error": format_validation_error(error)}
    return {"status": get_http_status(error), "error": str(error)}


def build_redirect(path: str) -> Response:
    return RedirectResponse(ROOT_PATH + path, 303, HEADERS)


def redirect_with_notice(request: Request, path: str, notice: str) -> Response:
    """Redirect to `path`, which shows `notice` once."""
    response = build_redirect(path)
    signed_notice = get_services(request).backend.signer.sign_token("notice", notice.encode())
    response.set_cookie(
        _NOTICE_COOKIE, signed_notice, max_age=_NOTICE_TTL_SECONDS, path=ROOT_PATH, httponly=True
    )
    return response
