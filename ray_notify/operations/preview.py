"""Renders a template with a user's locale, time zone and attributes."""

from typing import Any

from ray_notify.catalog.template import PROFILE_FIELDS, Template
from ray_notify.store.backend import Backend
from ray_notify.users.repository import get_user


async def render_user_preview(
    backend: Backend, template: Template, params: dict[str, Any], locale: str | None, user: str | None
) -> dict[str, Any]:
    profile = await get_user(backend, user) if user is not None else {}
    zone = profile.get("timezone") or backend.settings.default_timezone
    fields = {name: profile[name] for name in PROFILE_FIELDS if profile.get(name)}
    attributes = fields | profile["attributes"] if profile else None
    return template.render_preview(locale or profile.get("locale"), params, attributes, zone)
