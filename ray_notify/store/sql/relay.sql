-- The statements before upsert_status run in an application's database, possibly through PgBouncer.

-- name: configure_transaction
-- The timeout releases the row locks of a frozen relay. Index scans are forced, because the table's size changes
-- faster than its statistics.
SET LOCAL idle_in_transaction_session_timeout = '30s';
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
SET LOCAL jit = off

-- name: select_urgent_rows
SELECT ctid FROM notify_outbox WHERE retry_at IS NULL AND template = ANY ($1::text[]) ORDER BY template, created_at

-- name: select_new_rows
SELECT ctid FROM notify_outbox WHERE retry_at IS NULL AND template > $1 ORDER BY template, created_at

-- name: select_due_retries
SELECT ctid FROM notify_outbox WHERE retry_at <= now() ORDER BY retry_at

-- name: dequeue_rows
-- `selection` is one of the three queries above. The deletion commits only after intake has committed the rows.
DELETE FROM notify_outbox
WHERE ctid = ANY (ARRAY({selection} LIMIT {batch_size} FOR UPDATE SKIP LOCKED))
RETURNING id::text, date_part('epoch', least(greatest(created_at, 'epoch'), clock_timestamp())),
          template, left(notification::text, {max_length} + 1)

-- name: requeue_rows
INSERT INTO notify_outbox (id, created_at, retry_at, notification)
SELECT id::uuid, to_timestamp(requested_at), clock_timestamp() + make_interval(secs => delay), notification::jsonb
FROM unnest($1::text[], $2::float8[], $3::text[], $4::float8[]) AS r (id, requested_at, notification, delay)

-- name: measure_outbox
-- The row count, the deferred row count and the lag in seconds, excluding the marker row $1.
SELECT count(*), count(retry_at),
       greatest(date_part('epoch', now()) - date_part('epoch', min(created_at) FILTER (WHERE retry_at IS NULL)), 0)
FROM notify_outbox WHERE id <> $1::text::uuid

-- name: set_live_comment
-- Requires ownership of the table.
COMMENT ON COLUMN notify_outbox.retry_at IS 'A live ray-notify reads this outbox. Simulated ones refuse it.'

-- name: insert_live_marker_if_absent
-- No relay dequeues this row, because it is never due. retry_at is not 'infinity', which psycopg cannot load.
INSERT INTO notify_outbox (id, retry_at, notification)
VALUES ($1::text::uuid, '9999-01-01Z', '{"comment": "A live ray-notify reads this outbox. Simulated ones refuse it."}')
ON CONFLICT DO NOTHING

-- name: is_outbox_live
SELECT EXISTS (SELECT FROM notify_outbox WHERE id = $1::text::uuid) OR EXISTS (
    SELECT FROM pg_attribute WHERE attrelid = 'notify_outbox'::regclass AND attname = 'retry_at'
       AND col_description(attrelid, attnum) LIKE 'A live ray-notify %'
)

-- name: upsert_status
WITH removed AS (DELETE FROM outbox_status WHERE name <> ALL ($6::text[]))
INSERT INTO outbox_status (name, at, depth, waiting, lag_seconds, error) VALUES ($1, now(), $2, $3, $4, $5)
ON CONFLICT (name) DO UPDATE
SET at = excluded.at, depth = excluded.depth, waiting = excluded.waiting, lag_seconds = excluded.lag_seconds,
    error = excluded.error

-- name: insert_dead_letters_if_absent
-- A row that is relayed twice creates one dead letter.
INSERT INTO dead_letters (source, origin, size, outbox_row, asked_at, cause, template, user_id, fingerprints, payload)
SELECT 'outbox', $1, 1, id::uuid, asked_at, cause, nullif(template, '-'), user_id,
       fingerprints::bytea[], payload::jsonb
FROM unnest($2::text[], $3::timestamptz[], $4::text[], $5::text[], $6::text[], $7::text[], $8::text[])
    AS r (id, asked_at, cause, template, user_id, fingerprints, payload)
ON CONFLICT (outbox_row) WHERE outbox_row IS NOT NULL DO NOTHING
