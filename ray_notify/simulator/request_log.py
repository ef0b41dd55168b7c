"""Logs every send to a tab-separated file, so that memory use does not grow with the number of requests."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

from ray_notify.simulator.results import Received

MAX_DEVICE_HISTORY_IDS = 1000
MAX_FIELD_LENGTH = 5000
DROPPED_REPLY_OUTCOMES = frozenset(("drop", "disconnect"))

# `identity` is a push's notification id, or the digest of any other message. `can_hide_repeat` is true if the
# device can hide a repeat: app code runs before the push is displayed, or the push replaces the earlier one.
_ACCEPTED_VIEW_SQL = """
CREATE VIEW accepted AS
SELECT gateway, address, arrival, coalesce(nid, digest) AS identity, can_hide_repeat
FROM (
    FROM read_csv(getvariable('path'), delim = '\t', quote = '', escape = '', header = false,
        auto_detect = false, ignore_errors = true,
        columns = {gateway: 'TEXT', address: 'TEXT', arrival: 'BIGINT', reference: 'TEXT', nid: 'TEXT',
            digest: 'TEXT', units: 'INT', accepted: 'BOOL', can_hide_repeat: 'BOOL', status: 'INT', outcome: 'TEXT'})
    LIMIT getvariable('row_count')
)
WHERE accepted
"""
# Grouping by hash saves memory. A collision is harmless, because each candidate's history is then checked exactly.
_REPEAT_CANDIDATES_SQL = """
CREATE TABLE repeat_candidates AS
SELECT DISTINCT recipient
FROM (SELECT hash(gateway, address) AS recipient, hash(identity) AS message FROM accepted)
GROUP BY recipient, message HAVING count(*) > 1
"""
_TOTALS_SQL = "SELECT gateway, count(*), count(DISTINCT md5_number(address)) FROM accepted GROUP BY gateway"
_HISTORIES_SQL = """
SELECT gateway, address, identity, can_hide_repeat FROM accepted
WHERE hash(gateway, address) IN (FROM repeat_candidates) ORDER BY gateway, address, arrival
"""


class DeviceHistory:
    """The most recent notification ids that one device has received."""

    __slots__ = ("ids",)

    def __init__(self) -> None:
        self.ids: dict[str, None] = {}

    def add_if_new(self, nid: str) -> bool:
        if nid in self.ids:
            return False
        self.ids[nid] = None
        if len(self.ids) > MAX_DEVICE_HISTORY_IDS:
            del self.ids[next(iter(self.ids))]
        return True


class RequestLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.row_count = 0
        path.unlink(missing_ok=True)  # not truncated, because a reader may have the previous log open
        self.file = path.open("w", encoding="utf-8", newline="\n", buffering=1 << 18)

    def flush_rows(self) -> int:
        """Flush the file, and return the number of complete rows in it."""
        self.file.flush()
        return self.row_count


def escape_field(text: str) -> str:
    """Escape and truncate a client's text, so that it contains no tab or line break."""
    return text if text.isprintable() and len(text) < MAX_FIELD_LENGTH else ascii(text[:MAX_FIELD_LENGTH])


def read_requests(path: Path, row_count: int, gateway: str | None) -> Iterator[Received]:
    prefix = "" if gateway is None else f"{gateway}\t"
    interned: dict[str, str] = {}  # equal fields share one string object
    with path.open(encoding="utf-8", newline="\n") as file:
        for line in islice(file, row_count):
            if line.startswith(prefix):
                fields = line[:-1].split("\t")
                name, address, arrival_ns, ref, nid, _, units, accepted, _, status, outcome = fields
                yield Received(
                    interned.setdefault(name, name),
                    address,
                    int(arrival_ns) / 1e9,
                    ref or None,
                    nid or None,
                    int(units),
                    accepted == "1",
                    int(status),
                    outcome in DROPPED_REPLY_OUTCOMES,
                    interned.setdefault(outcome, outcome),
                )


def compute_totals(path: Path, row_count: int) -> dict[str, Counter[str]]:
    """Count each gateway's accepted sends, addresses, repeats and shown repeats in the first `row_count` rows."""
    import duckdb

    if not row_count:
        return {}
    config = {"memory_limit": "400MB", "threads": "2", "temp_directory": str(path.parent / "spill")}
    with duckdb.connect(config={**config, "autoinstall_known_extensions": False}) as database:
        # DuckDB reads a path as a glob pattern, and a directory may be named "trial [2]".
        escaped_path = "".join(f"[{char}]" if char in "*?[" else char for char in str(path))
        database.execute("SET VARIABLE path = ?", [escaped_path])
        database.execute("SET VARIABLE row_count = ?", [row_count])
        database.execute(_ACCEPTED_VIEW_SQL).execute(_REPEAT_CANDIDATES_SQL)
        rows = database.execute(_TOTALS_SQL).fetchall()
        totals = {name: Counter(accepted=sends, addresses=distinct) for name, sends, distinct in rows}
        cursor = database.execute(_HISTORIES_SQL)
        for (gateway, _), history in groupby(iter(cursor.fetchone, None), itemgetter(0, 1)):
            seen, device = set(), DeviceHistory()
            for _, _, identity, can_hide_repeat in history:
                is_hidden = not device.add_if_new(identity) and can_hide_repeat
                if identity in seen:
                    totals[gateway].update(repeats=1, shown_repeats=int(not is_hidden))
                seen.add(identity)
    return totals
