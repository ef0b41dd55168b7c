"""`ray-notify dlq`: lists, shows, replays and purges dead letters."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from ray_notify.cli.common import DEFAULT_CONFIG, AsJson, Config, print_result, print_table, run_with_backend

if TYPE_CHECKING:
    from pydantic import BaseModel

    from ray_notify.model.dead_letters import LetterFilter


app = typer.Typer(name="dlq", help="Dead letters.", no_args_is_help=True)

Ids = Annotated[list[int] | None, typer.Option("--id", help="A dead letter's id. Repeatable.")]
Source = Annotated[str | None, typer.Option(help="delivery, outbox or webhook.")]
Origin = Annotated[str | None, typer.Option(help="A gateway's, outbox's or webhook's name.")]
Time = Annotated[str | None, typer.Option(help="Such as 2h (ago), or 2030-05-01T09:00:00Z.")]


def _parse_options[Model: LetterFilter](model: type[Model], context: typer.Context) -> Model:
    """Build `model` from the command's options that have the names of its fields."""
    from ray_notify.model.validation import convert_validation_errors

    fields = {
        name: value
        for name, value in context.params.items()
        if name in model.model_fields and value not in (None, (), [])
    }
    fields |= {name: _parse_relative_time(fields[name]) for name in ("since", "until") if name in fields}
    with convert_validation_errors():
        return model.model_validate(fields)


def _parse_relative_time(text: str) -> datetime | str:
    """Convert a duration to the time that long ago. Other text is returned for the model to validate."""
    from ray_notify.model.durations import parse_duration

    try:
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
    except ValueError, OverflowError:
        return text


@app.command("list")
def print_dead_letters(
    context: typer.Context,
    source: Source = None,
    origin: Origin = None,
    cause: str | None = None,
    template: str | None = None,
    campaign: str | None = None,
    since: Time = None,
    until: Time = None,
    ungrouped: Annotated[bool, typer.Option("--each", help="List letters instead of groups.")] = False,
    limit: Annotated[int, typer.Option(help="With --each: how many, newest first.")] = 50,
    before: Annotated[int | None, typer.Option(help="With --each: only ids below this.")] = None,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """List dead letters, grouped by cause."""
    from ray_notify.model.dead_letters import LetterPage
    from ray_notify.operations.dead_letters import fetch_dead_letter_groups, fetch_dead_letters

    page = _parse_options(LetterPage, context)
    rows: Sequence[BaseModel]
    if ungrouped:
        rows = run_with_backend(config, lambda backend: fetch_dead_letters(backend, page))
    else:
        rows = run_with_backend(config, lambda backend: fetch_dead_letter_groups(backend, page))
    print_result([row.model_dump(mode="json") for row in rows], as_json)


@app.command("show")
def print_dead_letter(id: int, config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Preview one letter: its users and their params, unless secret."""
    from ray_notify.catalog.published import Catalog
    from ray_notify.operations.dead_letters import build_dead_letter_preview

    letter = run_with_backend(
        config, lambda backend: build_dead_letter_preview(backend, Catalog(backend), id)
    ).model_dump(mode="json")
    items = None if as_json else letter.pop("items")
    print_result(letter, as_json)
    if items:
        print()
        print_table(items)


@app.command()
def replay(
    context: typer.Context,
    ids: Ids = None,
    source: Source = None,
    origin: Origin = None,
    cause: str | None = None,
    template: str | None = None,
    campaign: str | None = None,
    since: Time = None,
    until: Time = None,
    rate: Annotated[float | None, typer.Option(help="Notifications a second; 100 unless set.")] = None,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Send dead letters again, through the gate, to the users who did not get the message."""
    from rich.console import Console

    from ray_notify.catalog.published import Catalog
    from ray_notify.model.dead_letters import ReplayRequest
    from ray_notify.operations import dead_letters

    request = _parse_options(ReplayRequest, context)
    with Console(stderr=True).status("Replaying") as status:
        result = run_with_backend(
            config,
            lambda backend: dead_letters.replay_dead_letters(
                backend,
                Catalog(backend),
                request,
                lambda progress: status.update(f"Queued {progress.replayed:,}"),
            ),
        )
    print_result(result.model_dump(), as_json)


@app.command()
def purge(
    context: typer.Context,
    ids: Ids = None,
    source: Source = None,
    origin: Origin = None,
    cause: str | None = None,
    template: str | None = None,
    campaign: str | None = None,
    since: Time = None,
    until: Time = None,
    everything: Annotated[bool, typer.Option("--all", help="Needed if no filter is given.")] = False,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Delete dead letters permanently."""
    from rich.console import Console

    from ray_notify.model.dead_letters import PurgeRequest
    from ray_notify.operations import dead_letters

    request = _parse_options(PurgeRequest, context)
    with Console(stderr=True).status("Purging"):
        result = run_with_backend(config, lambda backend: dead_letters.purge_dead_letters(backend, request))
    print_result(result.model_dump(), as_json, f"Purged {result.purged:,}.")
