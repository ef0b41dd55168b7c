"""Converts, merges and aggregates Parquet files with DuckDB. Every call blocks, and uses one thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ray_notify.analytics.measures import LATENCY_BUCKET_BASE, NOTIFICATION_LEVEL, Annotation
from ray_notify.model.channels import CHANNEL_TRAITS, SMS
from ray_notify.model.errors import UnavailableError
from ray_notify.model.ids import SLICE_SIZE
from ray_notify.model.states import State
from ray_notify.policy.outcome import ANNOTATION_STEP
from ray_notify.policy.transitions import STEPS_PER_REPLAY
from ray_notify.store.queries import Queries

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

sql = Queries("parquet")

_DUCKDB_CONFIG: dict[str, Any] = {
    "threads": 1,
    "memory_limit": "768MB",
    "preserve_insertion_order": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}


# Substituted into the text of the queries, because a view cannot have parameters.
_SQL_CONSTANTS = {
    "State": State,
    "SMS": SMS,
    "TRACKED_CHANNELS": ", ".join(str(traits.number) for traits in CHANNEL_TRAITS if traits.has_tracking),
    "Annotation": Annotation,
    "ANNOTATION_CASES": " ".join(
        f"WHEN '{name.lower()}' THEN {flag}" for name, flag in Annotation.__members__.items()
    ),
    "ANNOTATION_STEP": ANNOTATION_STEP,
    "REPLAY_SHIFT": STEPS_PER_REPLAY.bit_length() - 1,  # STEPS_PER_REPLAY is a power of two
    "SLICE_SIZE": SLICE_SIZE,
    "NOTIFICATION_LEVEL": NOTIFICATION_LEVEL,
    "LATENCY_BUCKET_BASE": LATENCY_BUCKET_BASE,
}

type FileKind = Literal["events", "consent"]


class FileMetadata(NamedTuple):
    """The columns of `analytics_files` that describe a file's content. A consent file has no slices."""

    byte_count: int
    oldest_at: float
    newest_at: float
    event_count: int
    first_slice_id: int | None
    last_slice_id: int | None
    slice_creation_minutes: list[int] | None


class TotalDelta(NamedTuple):
    """An increment to one row of `analytics_totals`."""

    day: date
    campaign: int
    category: str
    channel: int
    measure: str
    key: str
    amount: int


@contextmanager
def connect_duckdb() -> Iterator[DuckDBPyConnection]:
    import duckdb

    with (
        TemporaryDirectory() as spill_directory,
        duckdb.connect(config=_DUCKDB_CONFIG | {"temp_directory": spill_directory}) as db,
    ):
        db.execute("SET enable_progress_bar = false")
        try:
            yield db
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            raise UnavailableError(f"analytics cannot use a file: {str(error).splitlines()[0]}") from error


def convert_csv(kind: FileKind, file_id: int, source: Path, target: Path) -> FileMetadata:
    """Convert the CSV that Postgres wrote to Parquet."""
    paths = {"source": str(source), "target": str(target)}
    with connect_duckdb() as db:
        if kind == "events":
            db.execute(sql.convert_events_to_parquet, paths | {"batch": file_id})
        else:
            db.execute(sql.convert_consent_to_parquet, paths)
        return _describe_file(db, kind, target)


def merge_files(kind: FileKind, sources: Sequence[Path], target: Path) -> FileMetadata:
    with connect_duckdb() as db:
        db.execute(sql.merge_files, {"sources": list(map(str, sources)), "target": str(target)})
        return _describe_file(db, kind, target)


def _describe_file(db: DuckDBPyConnection, kind: FileKind, path: Path) -> FileMetadata:
    query = sql.describe_events if kind == "events" else sql.describe_consent
    return FileMetadata(path.stat().st_size, *db.execute(query, [str(path)]).fetchall()[0])


def compute_total_deltas(new_files: Sequence[Path], earlier_files: Sequence[Path]) -> list[TotalDelta]:
    """Compute how `new_files` change the totals, which already include `earlier_files`.

    Each notification in `new_files` is counted with all of its events, and its previous count is subtracted.
    """
    with connect_duckdb() as db:
        db.execute(sql.load_unaggregated_files, [list(map(str, new_files))])
        if earlier_files:
            db.execute(sql.load_overlapping_files, [list(map(str, earlier_files))])
        db.execute(sql.unpack_entries.format_map(_SQL_CONSTANTS))
        _count_events(db, "all_events", sign=1)
        if earlier_files:
            _count_events(db, "earlier_events", sign=-1)
        return list(map(TotalDelta._make, db.execute(sql.sum_changes).fetchall()))


def _count_events(db: DuckDBPyConnection, relation: str, *, sign: int) -> None:
    db.execute(f"CREATE OR REPLACE VIEW events AS FROM {relation}")
    db.execute(sql.compute_delivery_outcomes.format_map(_SQL_CONSTANTS))
    db.execute(sql.count_measures.format_map(_SQL_CONSTANTS), [sign])
