"""Builds reports from the stored totals, and formats them as CSV."""

import asyncio
import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from ray_notify.analytics.export import ExportLag, sql, update_totals
from ray_notify.analytics.measures import NOTIFICATION_LEVEL
from ray_notify.analytics.statistics import ReportTotals, build_report_row
from ray_notify.model.channels import CHANNELS
from ray_notify.model.errors import NotFoundError
from ray_notify.model.formatting import escape_csv_formula
from ray_notify.model.reports import Lift, Report, ReportQuery
from ray_notify.model.settings import Settings
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Record

NO_CAMPAIGN_LABEL = "(no campaign)"
_DEFAULT_PERIOD = timedelta(days=30)


async def build_report(backend: Backend, query: ReportQuery, *, timeout: float = 10) -> Report:
    """Waits about `timeout` seconds for the export. The report states any remaining lag."""
    campaign_key = None
    if query.campaign is not None:
        campaign_key = await backend.general_pool.fetchval(sql.get_campaign_key, query.campaign)
        if campaign_key is None:
            raise NotFoundError(f"no campaign {query.campaign!r}")
    elif not query.since and not query.until:
        query = query.model_copy(update={"since": datetime.now(UTC).date() - _DEFAULT_PERIOD})
    lag = await update_totals(backend, timeout)
    totals = await backend.general_pool.fetch(
        sql.sum_totals, query.by, query.since, query.until, campaign_key, query.category
    )
    return await asyncio.to_thread(_assemble_report, backend.settings, query, totals, lag)


def _assemble_report(
    settings: Settings, query: ReportQuery, records: Sequence[Record], lag: ExportLag
) -> Report:
    by_channel, has_campaign_filter = query.by == "channel", query.campaign is not None
    totals_by_name, grand_totals = defaultdict[str, ReportTotals](ReportTotals), ReportTotals()
    for name, channel, *measurement in records:
        if not by_channel or channel != NOTIFICATION_LEVEL:
            totals_by_name[CHANNELS[channel] if by_channel else name].add_amount(channel, *measurement)
            grand_totals.add_amount(channel, *measurement)
    by_campaign = query.by == "campaign"
    return Report(
        query=query,
        counts="deliveries" if by_channel else "notifications",
        behind_seconds=round(lag.seconds, 3),
        problem=lag.error_message,
        rows=[
            build_report_row(
                name or (NO_CAMPAIGN_LABEL if by_campaign else ""),
                totals,
                settings,
                counts_deliveries=by_channel,
                is_single_campaign=has_campaign_filter or by_campaign,
            )
            for name, totals in sorted(totals_by_name.items())
        ],
        total=build_report_row(
            "total",
            grand_totals,
            settings,
            counts_deliveries=by_channel,
            is_single_campaign=has_campaign_filter,
        ),
    )


def format_report_csv(result: Report) -> str:
    """Write a line for each row except the total, with a column for each statistic and reason."""
    empty_lift = dict.fromkeys(Lift.model_fields)
    rows = [row.model_dump() for row in (result.total, *result.rows)]
    lines = [
        dict(_flatten_mapping(row | {"opt_out_lift": row["opt_out_lift"] or empty_lift})) for row in rows
    ]
    columns = list(dict.fromkeys(column for line in lines for column in line))[1:]
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow([result.query.by, *map(escape_csv_formula, columns), "behind_seconds"])
    for line in lines[1:]:
        values = (line.get(column, 0) for column in columns)
        writer.writerow([escape_csv_formula(line["name"]), *values, result.behind_seconds])
    return output.getvalue()


def _flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
