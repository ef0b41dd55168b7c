"""Pages that list, preview and replay dead letters."""

from typing import Annotated

from fastapi import APIRouter, Request, Response

from ray_notify.api import dead_letters as api
from ray_notify.console.rendering import DEAD_LETTERS, redirect_with_notice, render_page
from ray_notify.console.sessions import ConsoleRequest, require_session
from ray_notify.model.dead_letters import DEFAULT_REPLAY_RATE, LetterPage, ReplayRequest
from ray_notify.operations import dead_letters

router = APIRouter(prefix=DEAD_LETTERS.path)
AdminSession = Annotated[ConsoleRequest, require_session("admin")]
_FILTER_FIELDS = ("source", "origin", "cause", "template", "campaign")


@router.get("")
async def show_dead_letters(
    request: Request, session: Annotated[ConsoleRequest, require_session(*DEAD_LETTERS.scopes)]
) -> Response:
    backend, query = session.services.backend, request.query_params
    filters = {name: query[name] for name in _FILTER_FIELDS if name in query}
    page = LetterPage.model_validate(filters | {"before": query.get("before")})
    groups = await dead_letters.fetch_dead_letter_groups(backend, page)
    letters = await dead_letters.fetch_dead_letters(backend, page)
    return await render_page(
        request,
        "dead_letters",
        filters=filters,
        groups=groups,
        letters=letters,
        limit=page.limit,
        rate=DEFAULT_REPLAY_RATE,
    )


@router.get("/{id}")
async def show_dead_letter(id: int, request: Request, session: AdminSession) -> Response:
    letter = await api.preview_dead_letter(id, session.services)
    return await render_page(request, "dead_letter", letter=letter)


@router.post("/replay")
async def submit_replay(request: Request, session: AdminSession) -> Response:
    ids = [session.form.pop("id")] if "id" in session.form else None
    replay_request = ReplayRequest.model_validate(session.form | {"ids": ids})
    result = await api.replay_dead_letters(replay_request, session.services)
    notice = f"Replayed {result.replayed:,}."
    if result.skipped:
        notice += f" Removed {result.skipped:,} that had arrived or were cancelled."
    if result.kept:
        notice += f" Kept {result.kept:,}: secret, still invalid, or trying another channel."
    return redirect_with_notice(request, DEAD_LETTERS.path, notice)
