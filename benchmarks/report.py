"""Compares a report over a ledger of campaigns with a plain DuckDB scan of the same Parquet files.

Each notification is queued and then accepted; one in ten has a receipt, and one in fifty a dead address instead.
The scan counts events by campaign and state, on one thread like the export.
"""

import asyncio
import math
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from benchmarks.imports import measure_resources, open_temporary_backend, sum_cpu_seconds
from ray_notify.analytics import parquet
from ray_notify.analytics.export import Exporter, register_export_reader
from ray_notify.analytics.report import build_report
from ray_notify.embedded.stack import ensure_database
from ray_notify.model.reports import ReportQuery
from ray_notify.model.settings import Settings
from ray_notify.store.backend import Backend

EVENTS_PER_SLICE = 2100
INSERT_SLICES_SQL = """
WITH new_campaigns AS (
    INSERT INTO campaigns (name, template, category, channels, state)
    SELECT 'c' || n, 'offer', 'marketing', '{push}', 'finished' FROM generate_series(1, 10) n
)
INSERT INTO slices (base, due_at, ended_at, first_user, last_user, campaign, lane, template, category, channels,
                    counts, states, outcomes, rungs, opens, user_keys)
SELECT (SELECT next_id_block()) + n * 1024, now(), now(), n * 1000, n * 1000 + 999, 1 + n * 10 / $1, 2, 'offer',
       'marketing', '{push}', '{}', '', '', '', '', '{}'
FROM generate_series(0, $1::integer - 1) n
"""
# The states are 0 (queued), 11 (accepted), 3 (unreachable) and 12 (delivered).
INSERT_LEDGER_SQL = """
INSERT INTO ledger (slice, step, state, attempts, units, channel, evidence, gateway, reason, positions, addresses)
SELECT base, 0, state, attempts, (state = 11)::integer, 0, state = 12, 'ios', reason,
       ARRAY(SELECT generate_series(low, high)::smallint),
       ARRAY(SELECT 1 + (hashint8(first_user + p) & 16777215)::bigint FROM generate_series(low, high) p)
FROM slices, (VALUES (0, 0, '', 0, 999), (11, 1, '', 0, 499), (11, 1, '', 500, 979),
                     (3, 1, 'Unregistered', 980, 999), (12, 0, '', 0, 99)) e (state, attempts, reason, low, high)
ORDER BY base
"""
INSERT_LATE_RECEIPTS_SQL = """
INSERT INTO ledger (slice, step, state, attempts, units, channel, evidence, gateway, reason, positions, addresses)
SELECT slice, 0, 12, 0, 0, 0, true, 'ios', '', positions[:1], addresses[:1] FROM ledger WHERE positions[1] = 500
"""
INSERT_UNREAD_SQL = """
INSERT INTO unread SELECT 'analytics', 'ledger', id, slice, at FROM ledger WHERE cardinality(positions) = 1
"""
SCAN_PARQUET_SQL = """
SELECT campaign, state, count(*), max(position), max(address)
FROM (SELECT campaign, state, unnest(positions) AS position, unnest(addresses) AS address FROM read_parquet($1))
GROUP BY ALL
"""
# max(state) is the final state only because no delivery here has more than one step.
COUNT_LEDGER_STATES_SQL = """
SELECT state, count(*) FROM (SELECT max(state) AS state FROM ledger_events GROUP BY notification) n
GROUP BY state ORDER BY state
"""


def scan_parquet_files(files: list[Path]) -> int:
    with parquet.connect_duckdb() as db:
        return sum(row[2] for row in db.execute(SCAN_PARQUET_SQL, [list(map(str, files))]).fetchall())


async def drain_export(exporter: Exporter, export_until: float, sum_until: float) -> None:
    while await exporter.run_step(export_until, sum_until):
        pass


async def measure_reports(url: str, directory: Path, event_count: int) -> dict[str, Any]:
    slice_count = max(math.ceil(event_count / EVENTS_PER_SLICE), 1)
    result: dict[str, Any] = {"events": slice_count * EVENTS_PER_SLICE}

    async def measure_stage(name: str, backend: Backend, operation: Awaitable[Any]) -> Any:
        value, elapsed_seconds = None, 0.0

        # measure_resources rounds to 10 ms, which is too coarse for the fastest stages.
        async def time_operation() -> None:
            nonlocal value, elapsed_seconds
            started_at = time.perf_counter()
            value = await operation
            elapsed_seconds = round(time.perf_counter() - started_at, 4)

        result[name] = usage = await measure_resources(backend, time_operation())
        usage["seconds"] = elapsed_seconds
        usage["cpu_microseconds_an_event"] = round(sum_cpu_seconds(usage) / result["events"] * 1e6, 3)
        return value

    async with open_temporary_backend(url) as backend:
        backend.settings = backend.settings.model_copy(update={"folder": directory})
        await backend.general_pool.execute(INSERT_SLICES_SQL, slice_count)
        await backend.general_pool.execute(INSERT_LEDGER_SQL)
        await register_export_reader(backend)
        exporter, query = Exporter(backend), ReportQuery(by="campaign")
        await measure_stage("export", backend, drain_export(exporter, math.inf, 0))
        files = list(directory.rglob("*.parquet"))
        result["files"], result["parquet_bytes"] = len(files), sum(file.stat().st_size for file in files)
        scanned_count = await measure_stage("scan", backend, asyncio.to_thread(scan_parquet_files, files))
        await measure_stage(
            "report_with_nothing_summed", backend, build_report(backend, query, timeout=math.inf)
        )
        await measure_stage("report", backend, build_report(backend, query))
        await backend.general_pool.execute(f"{INSERT_LATE_RECEIPTS_SQL}; {INSERT_UNREAD_SQL}")
        late_report = build_report(backend, query, timeout=math.inf)
        total = (await measure_stage("report_after_a_late_event_in_every_slice", backend, late_report)).total
        expected = [count for _, count in await backend.general_pool.fetch(COUNT_LEDGER_STATES_SQL)]
        if scanned_count != result["events"] or list(total.states.values()) != expected:
            raise RuntimeError(
                f"{scanned_count} events and {total.states} disagree with the ledger's {expected}"
            )
    for name in [name for name in result if name.startswith("report")]:
        result[f"{name}_over_scan"] = round(result[name]["seconds"] / result["scan"]["seconds"], 2)
    return result


def benchmark_reports(scale: float, run_count: int) -> dict[str, Any]:
    """Run once, whatever `run_count` is."""
    with (
        tempfile.TemporaryDirectory() as directory,
        ensure_database(Settings(simulate=True, folder=directory)) as url,
    ):
        return asyncio.run(measure_reports(url, Path(directory), int(1e7 * scale)))
