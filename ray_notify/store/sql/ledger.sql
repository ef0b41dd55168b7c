-- name: append_entries
WITH added AS (
    INSERT INTO ledger (slice, positions, addresses, state, reason, gateway, channel, step, attempts, units, evidence)
    SELECT slice, positions::smallint[], addresses::bigint[], state, reason, gateway, channel, step, attempts, units,
           evidence
    FROM unnest($1::new_ledger_entry[])
    RETURNING id, slice, at
)
INSERT INTO unread (reader, feed, entry, slice, at)
SELECT r.name, r.feed, added.id, added.slice, added.at FROM readers r, added WHERE r.feed = 'ledger'

-- name: list_events
-- The columns are the fields of LedgerEvent. The bound on `at` lets the planner skip older partitions. It is the
-- time in the slice's Snowflake id, minus an hour for clock skew.
SELECT l.slice + d.position, d.address, l.step, l.state, l.evidence, l.attempts, l.channel, l.gateway, l.reason,
       l.at
FROM ledger l, unnest(l.positions, l.addresses) AS d (position, address)
WHERE l.slice = $1 AND l.at > to_timestamp(($1::bigint >> 22) / 1000 + 1704067200 - 3600)
  AND l.positions && $2::smallint[] AND d.position = ANY ($2)
ORDER BY l.id
