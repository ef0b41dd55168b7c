"""`ray-notify report`: prints analytics as tables, JSON or CSV."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_notify.cli.common import DEFAULT_CONFIG, AsJson, Config, print_result, print_table, run_with_backend

if TYPE_CHECKING:
    from ray_notify.model.reports import Rate, Report
    from ray_notify.store.backend import Backend

app = typer.Typer()


@app.command()
def report(
    by: Annotated[str, typer.Option(help="campaign, category, channel or day.")] = "category",
    since: Annotated[str | None, typer.Option(help="The first day, as YYYY-MM-DD in UTC.")] = None,
    until: Annotated[str | None, typer.Option(help="The last day.")] = None,
    campaign: Annotated[str | None, typer.Option(help="Only this campaign.")] = None,
    category: Annotated[str | None, typer.Option(help="Only this category.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for the export to catch up.")] = 60,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Drop all analytics, and export again what Postgres holds.")
    ] = False,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Report volumes, outcomes and cost. The default period is the last 30 days."""
    from rich.console import Console

    from ray_notify.analytics import export, report as reports
    from ray_notify.model.reports import ReportQuery
    from ray_notify.model.validation import convert_validation_errors

    with convert_validation_errors():
        fields = {"by": by, "since": since, "until": until, "campaign": campaign, "category": category}
        query = ReportQuery.model_validate(fields)
    if rebuild:
        typer.confirm("Analytics older than retention.history will be lost. Continue?", abort=True, err=True)

    async def fetch_result(backend: Backend) -> Report:
        if rebuild:
            await export.reset_export(backend)
        return await reports.build_report(backend, query, timeout=wait)

    with Console(stderr=True).status("Counting"):
        result = run_with_backend(config, fetch_result)
    if result.behind_seconds:
        cause = f": {result.problem}" if result.problem else ""
        print(f"warning: the export is {result.behind_seconds:,.1f} s behind{cause}", file=sys.stderr)
    if as_json:
        print_result(result.model_dump(mode="json"), as_json)
    elif as_csv:
        print(reports.format_report_csv(result), end="")
    else:
        print_report(result)


def print_report(result: Report) -> None:
    from ray_notify.model.reports import Rate

    by = result.query.by
    rows = result.rows + [result.total] * (len(result.rows) > 1)
    funnels = [{by: row.name} | row.funnel.model_dump() for row in rows]
    print_table(funnels, title=result.counts.capitalize())
    tables: dict[str, list[dict[str, Any]]] = {
        "Seconds until accepted, and cost": [
            {by: row.name, **row.latency.model_dump(), "coverage": _format_percent(row.latency.coverage)}
            | {"cost": row.cost.total, "saved on SMS": row.sms_saving}
            for row in rows
        ],
        "Not sent, or not known to be": [
            {by: row.name, "reason": reason, result.counts: count}
            for row in result.rows
            for reason, count in _merge_reason_counts(row.suppressions, row.failures).items()
        ],
        "Rates": [
            {by: row.name, "rate": name.replace("_", " "), **_build_rate_cells(rate)}
            for row in rows
            for name, rate in row
            if isinstance(rate, Rate) and rate.of
        ],
        "Opt-outs above the holdout's, with a 95% interval": [
            {by: row.name} | {name: f"{value:+.2%}" for name, value in row.opt_out_lift}
            for row in result.rows
            if row.opt_out_lift
        ],
    }
    for title, table in tables.items():
        if table:
            print()
            print_table(table, title=title)


def _merge_reason_counts(suppressions: dict[str, int], failures: dict[str, int]) -> dict[str, int]:
    return {f"suppressed:{reason}": count for reason, count in suppressions.items()} | failures


def _build_rate_cells(rate: Rate) -> dict[str, object]:
    return {
        "value": _format_percent(rate.value),
        "count": rate.count,
        "of": rate.of,
        "coverage": _format_percent(rate.coverage),
    }


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.2%}"
