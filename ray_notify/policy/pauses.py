"""Matches work against the active pauses. Each pause is written "scope:name", and holds work without changing it."""

from collections.abc import Collection

_TEMPLATE_PREFIX = "template:"


def is_paused(
    pauses: Collection[str], lane: str | None = None, gateway: str | None = None, template: str | None = None
) -> bool:
    names = {"all": "all", "lane": lane, "gateway": gateway, "template": template}
    return bool(pauses) and any(name and f"{scope}:{name}" in pauses for scope, name in names.items())


def list_paused_templates(pauses: Collection[str]) -> list[str]:
    return [pause.removeprefix(_TEMPLATE_PREFIX) for pause in pauses if pause.startswith(_TEMPLATE_PREFIX)]
