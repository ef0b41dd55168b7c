"""Imports users from a file, one batch per transaction. An import is idempotent."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ray_notify.imports.merging import MergeResult, merge_batch, merge_opt_outs, sql
from ray_notify.imports.notation import NotationResolver
from ray_notify.imports.readers import BATCH_ROWS, Table, TableRow, read_table
from ray_notify.imports.rejects import RejectedRow, RejectsFile
from ray_notify.imports.row_parser import ColumnMapping, ImportRecord
from ray_notify.model.errors import InvalidError
from ray_notify.model.validation import format_suggestion
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import Connection
from ray_notify.users.attribute_paths import is_nested, iterate_leaves, list_aliases, normalise_header
from ray_notify.users.repository import retry_transaction

_YIELD_BATCH_ROWS = 25


@dataclass
class _ImportBatch:
    rows: list[TableRow] = field(default_factory=list)
    records: list[ImportRecord] = field(default_factory=list)
    rejects: list[RejectedRow] = field(default_factory=list)


class _BatchReader:
    def __init__(self, table: Table, mapping: ColumnMapping, batch_rows: int) -> None:
        self._table = table
        self._mapping = mapping
        self._batch_rows = batch_rows
        self._notation = NotationResolver(table, mapping.untyped_columns)
        self.ambiguous_counts: Counter[str] = Counter()

    async def read_batch(self) -> _ImportBatch | None:
        """Parse the next batch while the previous one waits for Postgres.

        It yields to the event loop after each chunk of rows. A thread would hold the GIL for longer.
        """
        batch = _ImportBatch()
        while len(batch.rows) < self._batch_rows and (rows := next(self._table.batches, None)):
            await self._resolve_ambiguous_cells(rows)
            for row in rows:
                try:
                    batch.records.append(self._mapping.parse_row(row))
                except ValueError as error:
                    batch.rejects.append((row.line, str(row.values.get("id", "")), str(error)))
            batch.rows += rows
            await asyncio.sleep(0)
        self._mapping.check_consent_columns(batch.rows)
        return batch if batch.rows else None

    async def _resolve_ambiguous_cells(self, rows: list[TableRow]) -> None:
        if not (cells := self._notation.find_ambiguous_cells(rows)):
            return
        if self._notation.is_scanned:
            unresolved = self._notation.resolve_cells(cells)
        else:  # the scan reads the whole file, and must not block the commit of the previous batch
            unresolved = await asyncio.to_thread(self._notation.resolve_cells, cells)
        self.ambiguous_counts.update(column for _, column in unresolved if column in self._mapping.attributes)


async def _store_batch(
    backend: Backend, mapping: ColumnMapping, batch: _ImportBatch, db: Connection
) -> MergeResult:
    """Merge `batch`. The result lists all its rejected rows, of which only the opt-outs are stored."""
    result = await merge_batch(backend, db, batch.records)
    result.rejects += batch.rejects
    rejected_lines = {line for line, _, _ in result.rejects}
    rows = {row.line: row for row in batch.rows if row.line in rejected_lines}
    opt_outs = {line: opt_out for line, row in rows.items() if (opt_out := mapping.recover_opt_out(row))}
    if opt_outs:
        await merge_opt_outs(backend, db, opt_outs, result)
    result.rejects = [
        (line, user_id, reason + mapping.describe_opt_out(rows[line], opt_outs.get(line)))
        for line, user_id, reason in result.rejects
    ]
    return result


def _check_trusted_attributes(table: Table, names: Collection[str]) -> None:
    """Raise InvalidError unless each of `names` is a column, or a key nested in a cell."""
    available_names = set(table.columns)
    trusted_names = set(map(normalise_header, names))
    if available_names >= trusted_names:
        return
    for rows in read_table(table.path).batches:
        cells = ((column, cell) for row in rows for column, cell in row.values.items() if is_nested(cell))
        paths = {path for column, cell in cells for path, _ in iterate_leaves(column, cell)}
        available_names.update(*map(list_aliases, paths))
        if available_names >= trusted_names:
            return
    name = next(name for name in names if normalise_header(name) not in available_names)
    suggestion = format_suggestion(name, available_names, cutoff=0)
    raise InvalidError(f"--attribute: {table.path.name} has no column {name!r}{suggestion}")


async def import_users(
    backend: Backend,
    path: Path,
    *,
    rejects_path: Path | None = None,
    trusted_attributes: Collection[str] = (),
    on_progress: Callable[[int, int], None] | None = None,
    batch_rows: int = BATCH_ROWS,
) -> dict[str, Any]:
    """Import the users in `path`, and return a summary.

    `on_progress` is called with the last line imported and the approximate line count. `trusted_attributes` are
    stored even if they look like consent or credentials.
    """
    table = await asyncio.to_thread(read_table, path, batch_rows=min(batch_rows, _YIELD_BATCH_ROWS))
    await asyncio.to_thread(_check_trusted_attributes, table, trusted_attributes)
    mapping = ColumnMapping(backend.settings, table.columns, time.time(), trusted_attributes)
    reader = _BatchReader(table, mapping, batch_rows)
    counts = {"rows": 0, "created": 0, "updated": 0}

    with RejectsFile(rejects_path or path.with_name(f"{path.name}.rejects.csv"), path) as rejects:
        async with backend.general_pool.acquire() as db:
            await db.execute(sql.start_import)
            next_batch = asyncio.create_task(reader.read_batch())
            try:
                while batch := await next_batch:
                    next_batch = asyncio.create_task(reader.read_batch())
                    result = await retry_transaction(db, partial(_store_batch, backend, mapping, batch))
                    rejects.write_rejects(result.rejects)
                    counts["rows"] += len(batch.rows)
                    counts["created"] += len(result.created_keys)
                    counts["updated"] += len(result.changed_keys)
                    if on_progress:
                        on_progress(batch.rows[-1].line, table.line_count)
            except InvalidError as error:
                if not counts["rows"]:
                    raise
                raise InvalidError(f"{error} (the import stopped after {counts['rows']:,} rows)") from None
            finally:
                next_batch.cancel()
            await db.execute(sql.finish_import)
    credential_names = list(mapping.credential_filter.removed_names)
    return counts | {
        "rejected": rejects.row_count,
        "first_reject": rejects.first_reject,
        "rejects_file": str(rejects.path) if rejects.row_count else None,
        "attributes": [name for name in mapping.attributes if name not in credential_names],
        "credentials_left_out": credential_names,
        "ambiguous_values": dict(reader.ambiguous_counts),
    }
