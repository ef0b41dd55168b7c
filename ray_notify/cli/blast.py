"""`ray-notify blast`: forecasts a campaign, registers it and runs it as a Ray job."""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_notify.cli.common import (
    DEFAULT_CONFIG,
    AsJson,
    Config,
    Params,
    parse_pairs,
    print_result,
    read_settings,
    run_with_backend,
)
from ray_notify.model.errors import InvalidError, NotifyError, UnavailableError

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

    from ray_notify.catalog.published import Catalog
    from ray_notify.model.campaigns import CampaignSpec, CampaignStatus, Forecast
    from ray_notify.store.backend import Backend

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_IN_JOB = "in a job"
_FORECAST_SAMPLE_SIZE = 5000
_PROGRESS_INTERVAL_SECONDS = 5  # between progress lines, when stderr is not a terminal


@app.command()
def blast(
    context: typer.Context,
    template: str,
    name: Annotated[str, typer.Option(help="The campaign's name. A repeated name sends nothing again.")],
    audience: Annotated[str | None, typer.Option(help="all, topic:NAME or file:PATH.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(help="Such as plan=pro,team or age>=18. Repeatable.")
    ] = None,
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Allow a topic, attribute or value that no user has yet.")
    ] = False,
    param: Params = None,
    category: Annotated[str | None, typer.Option(help="A category stricter than the template's.")] = None,
    channel: Annotated[
        list[str] | None, typer.Option(help="Replaces the category's channels. Repeatable.")
    ] = None,
    start_at: Annotated[str | None, typer.Option(help="Such as 2030-05-01T09:00:00Z.")] = None,
    local_time: Annotated[str | None, typer.Option(help="On each user's clock: 2030-05-01T09:00.")] = None,
    send_late: Annotated[
        bool, typer.Option("--send-late", help="Where --local-time is past, send now and not the next day.")
    ] = False,
    rate: Annotated[float | None, typer.Option(help="The maximum users per second.")] = None,
    deadline: Annotated[str, typer.Option(help="How long a message may wait in the queue.")] = "24h",
    canary: Annotated[float, typer.Option(help="The percentage sent before approval.")] = 0,
    holdout: Annotated[float, typer.Option(help="The percentage that is sent nothing.")] = 0,
    holdout_group: Annotated[str, typer.Option(help="The same group holds out the same users.")] = "default",
    service_notice: Annotated[
        bool, typer.Option("--service-notice", help="Allow a transactional category.")
    ] = False,
    test_to: Annotated[
        list[str] | None, typer.Option(help="Only send a test, to this user. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print an exact forecast.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    wait: Annotated[bool, typer.Option(help="Show progress until the campaign ends.")] = True,
    address: Annotated[str | None, typer.Option(help="Ray's dashboard, if not that of `up`.")] = None,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Send a campaign, as a Ray job. Shows reach and cost, and asks for confirmation."""
    from ray_notify.campaigns import launch, trials
    from ray_notify.campaigns.forecast import forecast_campaign
    from ray_notify.catalog.published import Catalog
    from ray_notify.model.campaigns import Trial
    from ray_notify.operations.descriptions import format_test_send_outcome

    fields = {
        "name": name,
        "template": template,
        "category": category,
        "channels": channel or None,
        "start_at": start_at,
        "local_time": local_time,
        "send_late": send_late,
        "rate": rate,
        "deadline": deadline,
        "canary": canary,
        "holdout": holdout,
        "holdout_group": holdout_group,
        "service_notice": service_notice,
    }
    is_in_job = context.obj == _IN_JOB
    dashboard_url = "" if is_in_job or dry_run or test_to else address or _get_local_dashboard_url(config)

    async def run_blast(backend: Backend) -> None:
        catalog = Catalog(backend)
        spec = await _read_spec(
            backend, catalog, fields, parse_pairs(param), audience, where or [], allow_unknown
        )
        if dry_run:
            forecast = await forecast_campaign(backend, spec, catalog)
            return print_result(forecast.model_dump(), as_json, format_forecast(forecast))
        if test_to:
            result = await trials.send_test(backend, Trial(campaign=spec, to=list(test_to)), catalog)
            lines = [f"{outcome.id} {format_test_send_outcome(outcome)}" for outcome in result.outcomes]
            return print_result(result.model_dump(), as_json, "\n".join(lines))
        if await launch.is_registered(backend, spec):
            _print_stderr(f"{name} exists already, so nobody is sent it twice.")
        else:
            forecast = await forecast_campaign(backend, spec, catalog, sample_size=_FORECAST_SAMPLE_SIZE)
            _print_stderr(format_forecast(forecast))
            if not (yes or is_in_job):
                typer.confirm("Send it?", abort=True, err=True)
            await launch.register_campaign(backend, spec, catalog, for_job=True)
        if is_in_job:
            from ray_notify.cluster.blast_job import run_campaign_job

            return await run_campaign_job(backend, name)
        return await _submit_job(
            backend, dashboard_url, name, is_local=not address, wait=wait, as_json=as_json
        )

    if is_in_job:
        asyncio.run(_run_on_cluster(run_blast))
    else:
        run_with_backend(config, run_blast)


def inside_job() -> None:
    """Run the command inside a Ray job. Users' copies of jobs/blast.py import this name."""
    try:
        app(obj=_IN_JOB)
    except NotifyError as error:
        sys.exit(f"error: {error}")


async def _run_on_cluster(operation: Callable[[Backend], Awaitable[None]]) -> None:
    from ray_notify.cluster.actor_registry import fetch_deployed_settings
    from ray_notify.store.backend import open_backend

    async with open_backend(fetch_deployed_settings()) as backend:
        await operation(backend)


def _print_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


async def _read_spec(
    backend: Backend,
    catalog: Catalog,
    fields: dict[str, Any],
    params: dict[str, str],
    audience: str | None,
    where: list[str],
    allow_unknown: bool,
) -> CampaignSpec:
    from ray_notify.model.campaigns import CampaignSpec
    from ray_notify.model.validation import convert_validation_errors

    await catalog.refresh_templates()
    typed_params = catalog[fields["template"]].check_params(params, from_text=True, partial=True)
    source: dict[str, Any]
    match (audience or "").partition(":"):
        case ("all", "", "") | ("", "", "") if audience or where:
            source = {"all": True}
        case ("topic", ":", topic):
            source = {"topic": topic}
        case ("file", ":", path):
            upload_id = await _upload_audience(backend, catalog, fields["template"], Path(path).expanduser())
            source = {"upload": upload_id}
        case _:
            raise InvalidError("give --audience all, topic:NAME or file:PATH, or --where")
    source |= {"where": where, "allow_unknown": allow_unknown}
    with convert_validation_errors():
        return CampaignSpec.model_validate(fields | {"params": typed_params, "audience": source})


async def _upload_audience(backend: Backend, catalog: Catalog, template: str, path: Path) -> str:
    from rich.console import Console

    from ray_notify.campaigns.upload_summary import format_upload_summary, list_upload_warnings
    from ray_notify.campaigns.uploads import store_upload
    from ray_notify.imports.rejects import RejectsFile

    with (
        RejectsFile(Path(f"{path}.rejects.csv"), path) as rejects,
        Console(stderr=True).status("Reading the file"),
    ):
        upload = await store_upload(backend, catalog[template], path, rejects.write_rejects)
    _print_stderr(format_upload_summary(upload))
    for warning in list_upload_warnings(upload):
        _print_stderr(f"warning: {warning}")
    if upload.rejected:
        _print_stderr(
            f"warning: the rows that are left out are listed in {rejects.path} ({rejects.first_reject})"
        )
    return upload.id


def format_forecast(forecast: Forecast) -> str:
    from ray_notify.model.durations import format_duration_text

    def format_counts(counts: dict[str, int]) -> str:
        return f" ({', '.join(f'{key} {count:,}' for key, count in counts.items())})" if counts else ""

    lines = {
        "Audience": f"{forecast.audience:,}" + " (the rest is estimated from a sample)" * forecast.sampled,
        "Reach": f"{forecast.reach:,}{format_counts(forecast.by_channel)}",
        "Excluded": f"{sum(forecast.excluded.values()):,}{format_counts(forecast.excluded)}",
        "In quiet hours": f"{forecast.held_for_quiet_hours:,}",
        "Next day": f"{forecast.postponed_to_next_day:,} (the local time is past; --send-late sends now)"
        * bool(forecast.postponed_to_next_day),
        "No time zone": f"{forecast.without_timezone:,}",
        "SMS segments": f"{forecast.sms_segments:,}",
        "Cost": f"${forecast.cost:,.2f}",
        "Sending time": f"{format_duration_text(forecast.seconds)}, finishing at {forecast.finish_at}",
    }
    table = [f"{label:16}{text}" for label, text in lines.items() if text]
    return "\n".join(table + [f"warning: {warning}" for warning in forecast.warnings])


def _get_local_dashboard_url(config: Path) -> str:
    from ray_notify.embedded.stack import read_runtime_info

    if not (runtime := read_runtime_info(read_settings(config))):
        raise UnavailableError("ray-notify is not running: start `ray-notify up`, or give --address")
    os.environ.update(runtime.ray_env)
    return runtime.dashboard_url


async def _submit_job(
    backend: Backend, dashboard_url: str, name: str, *, is_local: bool, wait: bool, as_json: bool
) -> None:
    import secrets
    import shlex

    from ray_notify.campaigns.status import JOB_START_WAIT_REASON, format_progress, get_campaign_status
    from ray_notify.cluster.remote import build_runtime_env, open_jobs_client

    status = await get_campaign_status(backend, name)
    job_id = None
    if not status.ended:
        python = shlex.quote(sys.executable) if is_local else "python"
        with open_jobs_client(dashboard_url) as job_client:
            job_id = job_client.submit_job(
                entrypoint=f"exec {python} -P -m ray_notify.cluster.blast_job {name}",
                submission_id=f"blast-{name}-{secrets.token_hex(3)}",
                metadata={"campaign": name},
                runtime_env=None if is_local else build_runtime_env(),
            )
        _print_stderr(f"Submitted the Ray job {job_id}. To stop sending: ray-notify campaigns pause {name}")
        status = await (
            _watch_progress(backend, job_client, job_id, name) if wait else get_campaign_status(backend, name)
        )
    if wait and status.waiting_for == JOB_START_WAIT_REASON:
        raise UnavailableError(f"the Ray job {job_id} ended before it started {name}: run this command again")
    print_result(status.model_dump() | {"job": job_id}, as_json, format_progress(status))
    if wait and status.state != "finished":
        raise UnavailableError(f"{name} is {status.state}")


async def _watch_progress(
    backend: Backend, job_client: JobSubmissionClient, job_id: str, name: str
) -> CampaignStatus:
    """Show progress until the campaign ends, or until it is paused and its job has exited."""
    from contextlib import suppress

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    from ray_notify.campaigns.status import format_progress, get_campaign_status, watch_campaign

    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    is_terminal = sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_terminal) as bar:
        task = bar.add_task("", total=None)
        last_line, printed_at = "", time.monotonic()
        async for status in watch_campaign(backend, name):
            if status.ended:
                break
            line = format_progress(status)
            bar.update(task, description=line, completed=status.done, total=status.audience)
            if (
                not is_terminal
                and time.monotonic() > printed_at + _PROGRESS_INTERVAL_SECONDS
                and line != last_line
            ):
                last_line, printed_at = line, time.monotonic()
                _print_stderr(line)
            if status.state == "paused":
                with suppress(OSError, RuntimeError):  # Ray is restarting
                    if job_client.get_job_status(job_id).is_terminal():
                        _print_stderr(job_client.get_job_logs(job_id).strip().rpartition("\n")[2])
                        return await get_campaign_status(backend, name)
    return status
