"""`ray-notify campaigns`: lists, shows and controls campaigns."""

from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from ray_notify.cli.common import DEFAULT_CONFIG, AsJson, Config, print_result, run_with_backend
from ray_notify.model.errors import InvalidError

if TYPE_CHECKING:
    from ray_notify.api.actions import CampaignAction
    from ray_notify.model.campaigns import CampaignStatus
    from ray_notify.store.backend import Backend

app = typer.Typer(name="campaigns", help="Inspect and control campaigns.", no_args_is_help=True)

_LIST_COLUMNS = ("name", "state", "template", "audience", "done", "created_at", "waiting_for")
_ACTION_HELP: dict[CampaignAction, str] = {
    "pause": "Stop sending, queued messages included.",
    "resume": "Continue a paused campaign.",
    "cancel": "Stop permanently.",
    "approve": "Send to the users outside the canary.",
}


def _serialize_status(status: CampaignStatus, as_json: bool) -> dict[str, Any]:
    from ray_notify.campaigns.status import get_display_state

    return status.model_dump() | ({} if as_json else {"state": get_display_state(status)})


@app.command("list")
def print_campaigns(
    state: Annotated[str | None, typer.Option(help="Only campaigns in this state.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 50,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """List the newest campaigns."""
    from ray_notify.campaigns.status import list_campaigns
    from ray_notify.model.campaigns import CampaignState

    state_filter: Any = state
    if state and state not in get_args(CampaignState):
        raise InvalidError(f"--state is one of {', '.join(get_args(CampaignState))}")
    statuses = run_with_backend(config, lambda backend: list_campaigns(backend, state_filter, limit))
    rows = [_serialize_status(status, as_json) for status in statuses]
    print_result(rows if as_json else [{key: row[key] for key in _LIST_COLUMNS} for row in rows], as_json)


@app.command("show")
def print_campaign(name: str, config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show a campaign's progress, and what it is waiting for."""
    from ray_notify.campaigns.status import get_campaign_status

    status = run_with_backend(config, lambda backend: get_campaign_status(backend, name))
    print_result(_serialize_status(status, as_json), as_json)


@app.command()
def resend(name: str, config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Send again to the users whose state is shed, expired, failed or dead, or whose gateway was missing."""
    from ray_notify.campaigns import control

    resent = run_with_backend(config, lambda backend: control.resend_campaign(backend, name))
    print_result({"resent": resent}, as_json, f"Queued again for {resent:,} users.")


def _add_action_command(action: CampaignAction, help: str) -> None:
    @app.command(action, help=help)
    def run_command(name: str, config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
        from ray_notify.api.actions import CAMPAIGN_ACTIONS
        from ray_notify.campaigns.status import format_progress, get_campaign_status

        async def apply_action(backend: Backend) -> CampaignStatus:
            await CAMPAIGN_ACTIONS[action](backend, name)
            return await get_campaign_status(backend, name)

        status = run_with_backend(config, apply_action)
        print_result(status.model_dump(), as_json, format_progress(status))


for _action, _help in _ACTION_HELP.items():
    _add_action_command(_action, _help)
