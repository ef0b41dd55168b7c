"""Pauses and resumes all sending, a lane, a gateway or a template."""

from ray_notify.model.channels import LANES
from ray_notify.model.errors import InvalidError
from ray_notify.model.operations import PauseScope
from ray_notify.model.validation import format_suggestion
from ray_notify.store.backend import Backend
from ray_notify.store.queries import Queries

sql = Queries("status")


async def pause_sending(backend: Backend, scope: PauseScope, name: str = "all") -> list[str]:
    """Return the pauses that are now active, each as `scope:name`."""
    templates = await backend.general_pool.fetchval(sql.list_template_names)
    names = {"all": ["all"], "lane": LANES, "gateway": backend.settings.gateways, "template": templates}
    if name not in names[scope]:
        raise InvalidError(f"unknown {scope} {name[:100]!r}{format_suggestion(name[:100], names[scope])}")
    await backend.general_pool.execute(sql.insert_pause_if_absent, scope, name)
    return list(await backend.general_pool.fetchval(sql.list_pauses))


async def resume_sending(backend: Backend, scope: PauseScope, name: str = "all") -> list[str]:
    """Remove only this pause, and return the pauses that are still active."""
    await backend.general_pool.execute(sql.delete_pause, scope, name)
    return list(await backend.general_pool.fetchval(sql.list_pauses))
