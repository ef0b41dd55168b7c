-- name: close_digests
-- An event that waits for this lock then finds no digest, and opens the next.
WITH closed AS (DELETE FROM digests WHERE notification = ANY ($1::bigint[]) RETURNING notification)
SELECT ARRAY(SELECT notification FROM closed)

-- name: summarize_events
-- For each digest: the number of its events that are not cancelled, the first $2 of them, and the latest.
SELECT requested.id, summary.* FROM unnest($1::bigint[]) requested (id), LATERAL (
    WITH live AS MATERIALIZED (
        SELECT e.id, e.params FROM digest_events e
        WHERE e.notification = requested.id AND (
            SELECT c.at >= e.created_at FROM cancellations c WHERE c.key = e.cancel_key
        ) IS NOT TRUE
    )
    SELECT (SELECT count(*) FROM live), to_jsonb(ARRAY(SELECT params FROM live ORDER BY id LIMIT $2)),
           (SELECT params FROM live ORDER BY id DESC LIMIT 1)
) summary

-- name: update_params_if_unsent
-- A digest that was or may have been sent (outcome 10, `unknown`, or higher) keeps the params that it was sent with.
UPDATE notifications n SET params = requested.params
FROM unnest($1::bigint[], $2::jsonb[]) requested (id, params) WHERE n.id = requested.id AND n.params IS NOT NULL
  AND (SELECT get_byte(outcomes, (n.id & 1023)::integer) < 10 FROM slices WHERE base = n.id & ~1023)

-- name: erase_secret_params
-- The events stay, so that their cancel keys still stop a replay.
UPDATE digest_events SET params = '{}' WHERE notification = ANY ($1::bigint[]) AND jsonb_typeof(params) = 'string'

-- name: list_digests_by_cancel_keys
SELECT ARRAY(
    SELECT DISTINCT e.notification
    FROM cancellations c JOIN digest_events e ON e.cancel_key = c.key AND e.created_at <= c.at
    WHERE c.key = ANY ($1::bytea[])
)

-- name: lock_open_digests
SELECT ARRAY(SELECT notification FROM digests WHERE notification = ANY ($1::bigint[]) ORDER BY key FOR UPDATE)
