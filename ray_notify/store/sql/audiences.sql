-- name: get_max_user_key
SELECT coalesce(max(key), 0) FROM users

-- name: find_range_end
-- Returns the key of the $5th candidate after the key $3, or $4 if that is smaller or there is no such candidate.
SELECT least($4::bigint, CASE
    WHEN $1::text IS NOT NULL THEN
        (SELECT user_key FROM subscriptions WHERE topic = $1 AND user_key > $3 ORDER BY user_key OFFSET $5 - 1 LIMIT 1)
    WHEN $2::integer IS NOT NULL THEN
        (SELECT user_key FROM upload_rows WHERE upload = $2 AND user_key > $3 ORDER BY user_key OFFSET $5 - 1 LIMIT 1)
    ELSE (SELECT key FROM users WHERE key > $3 ORDER BY key OFFSET $5 - 1 LIMIT 1)
END)

-- name: aggregate_condition_values
-- A fragment for the `columns` placeholder: the values of one of the attributes $1, as a line of JSON for each user.
string_agg(get_condition_value(($1::text[])[{number}], locale, timezone, attributes), E'\n')

-- name: list_candidate_values
-- Returns the keys of a range's candidates, and their values of the attributes $1. Samples as sample_members does.
SELECT array_agg(key), ARRAY[{columns}] FROM audience_candidates($2, $3, $4, $5)
WHERE $6::integer = 1 OR hashint8(key) % $6 = 0

-- name: count_candidates
SELECT count(*) FROM audience_candidates($1, $2, $3, $4)

-- name: sample_members
-- Returns one member in every $6, and whether each is in the holdout ($7 percent, by the holdout group $8).
-- $1 to $5 are an `AudienceRange`.
SELECT key, timezone, params, $7::float8 > 0 AND lot_of(id, $8) < $7
FROM audience_candidates($1, $2, $3, $4)
WHERE ($5::text IS NULL OR key IN (SELECT unnest($5::text::bigint[])))
  AND ($6::integer = 1 OR hashint8(key) % $6 = 0)
ORDER BY key

-- name: snapshot_range
-- Adds the members of an `AudienceRange` ($1 to $5) to campaign $6, in slices of at most $7 users.
-- Users share a slice only if they have the same:
--   * holdout membership ($8 percent, by the holdout group $9);
--   * canary membership ($10 percent; 0 for no canary);
--   * due time ($11 by time zone, or else $12);
--   * clock group ($14 by time zone), so that the slice can be postponed across a daylight saving change.
-- If $13 is true, each user's params are copied from the upload.
-- Slices outside the canary are deferred: they are queued at 'infinity', and their real due times are returned.
WITH c AS MATERIALIZED (SELECT * FROM campaigns WHERE key = $6), grouped AS MATERIALIZED (
    SELECT holdout, is_deferred, due_time, array_agg(key ORDER BY key) AS keys
    FROM (
        SELECT key, $8::float8 > 0 AND lot_of(id, $9) < $8 AS holdout,
               $10::float8 > 0 AND lot_of(id, 'canary ' || (SELECT name FROM c)) >= $10 AS is_deferred,
               coalesce(($11::jsonb -> timezone)::float8, $12) AS due_time,
               ($14::jsonb -> timezone)::integer AS clock_group
        FROM audience_candidates($1, $2, $3, $4)
        WHERE ($5::text IS NULL OR key IN (SELECT unnest($5::text::bigint[])))
    ) members GROUP BY holdout, is_deferred, due_time, clock_group
), new_slices AS MATERIALIZED (
    SELECT next_id_block() AS base, holdout, is_deferred, greatest(to_timestamp(due_time), now()) AS due_at,
           keys[start_index : start_index + $7 - 1] AS keys
    FROM grouped, generate_series(1, cardinality(keys), $7::integer) start_index
), recipient_params AS (
    INSERT INTO notifications (id, user_key, params)
    SELECT s.base + u.number - 1, u.key, r.params
    FROM new_slices s, unnest(s.keys) WITH ORDINALITY u (key, number),
    -- The lock prevents the erasure of a user between this read and the commit.
    LATERAL (SELECT params FROM upload_rows WHERE upload = $2 AND user_key = u.key FOR KEY SHARE) r
    WHERE $13 AND NOT s.holdout
)
SELECT add_slices(array_agg(ROW(
           base, CASE WHEN is_deferred THEN 'infinity' ELSE due_at END, NULL, c.key, c.lane, $13 AND NOT holdout,
           c.secret, false, holdout, c.template, c.category, c.channels, keys)::new_slice)),
       coalesce(sum(cardinality(keys)), 0) AS user_count,
       array_agg(base) FILTER (WHERE is_deferred) AS deferred_slice_ids,
       array_agg(due_at) FILTER (WHERE is_deferred) AS deferred_due_times
FROM new_slices, c

-- name: set_slice_due_times
UPDATE slices s SET due_at = input.due_at FROM unnest($1::bigint[], $2::timestamptz[]) input (base, due_at)
WHERE s.base = input.base

-- name: has_subscribers
SELECT EXISTS (SELECT FROM subscriptions WHERE topic = $1)

-- name: list_adjacent_topics
-- Up to $2 topics on each side of $1, found by skipping through the index.
WITH RECURSIVE above (topic) AS (
    SELECT min(topic) FROM subscriptions WHERE topic > $1
    UNION ALL
    SELECT (SELECT min(s.topic) FROM subscriptions s WHERE s.topic > above.topic) FROM above WHERE topic IS NOT NULL
), below (topic) AS (
    SELECT max(topic) FROM subscriptions WHERE topic < $1
    UNION ALL
    SELECT (SELECT max(s.topic) FROM subscriptions s WHERE s.topic < below.topic) FROM below WHERE topic IS NOT NULL
)
SELECT array_remove(ARRAY((SELECT topic FROM above LIMIT $2) UNION ALL (SELECT topic FROM below LIMIT $2)), NULL)

-- name: list_attribute_names
-- Samples the $1 oldest and the $1 newest users.
SELECT ARRAY(SELECT DISTINCT jsonb_object_keys(attributes) FROM (
    (SELECT attributes FROM users ORDER BY key LIMIT $1)
    UNION ALL
    (SELECT attributes FROM users ORDER BY key DESC LIMIT $1)
) sampled)

-- name: list_campaigns_to_recheck
-- Local-time campaigns with a topic or conditions, and their unchecked slices that are due within $1 seconds.
SELECT c.key, c.spec #>> '{audience,topic}' AS topic, c.spec #> '{audience,where}' AS conditions,
       max(s.due_at) AS last_due_at, array_agg(s.base ORDER BY s.base) AS slice_ids
FROM campaigns c JOIN slices s ON s.campaign = c.key AND s.ended_at IS NULL AND NOT s.holdout
WHERE c.ended_at IS NULL AND c.state <> 'cancelled' AND c.frozen_to >= c.last_user
  AND c.spec ->> 'local_time' IS NOT NULL
  AND (c.spec #>> '{audience,topic}' IS NOT NULL OR c.spec #> '{audience,where}' <> '[]')
  AND s.due_at > coalesce(c.rechecked_until, c.selected_at + make_interval(secs => $1))
  AND s.due_at <= now() + make_interval(secs => $1)
GROUP BY c.key

-- name: list_slice_values
-- Returns the ids of the unrouted notifications (channel index 0) in the slices $2, their users' values of the
-- attributes $1, and the ids of those whose users do not follow the topic $3.
SELECT array_agg(notification), CASE WHEN cardinality($1::text[]) > 0 THEN ARRAY[{columns}]::text[] END,
       array_agg(notification) FILTER (
           WHERE $3::text IS NOT NULL AND NOT EXISTS (SELECT FROM subscriptions WHERE topic = $3 AND user_key = u.key))
FROM slices s, unnest(s.user_keys) WITH ORDINALITY member (key, number),
LATERAL (SELECT *, s.base + member.number - 1 AS notification FROM users WHERE users.key = member.key LIMIT 1) u
WHERE s.base = ANY ($2::bigint[]) AND get_byte(s.rungs, member.number::integer - 1) = 0

-- name: set_rechecked_until
UPDATE campaigns SET rechecked_until = $2 WHERE key = $1

-- name: upsert_upload
INSERT INTO uploads (id, template, params, expires_at) VALUES ($1, $2, $3, now() + interval '1 day')
ON CONFLICT (id) DO UPDATE SET params = excluded.params, expires_at = excluded.expires_at
RETURNING key

-- name: get_encryption_key_id
SELECT encryption_key_id FROM installation

-- name: upsert_upload_rows
-- A user's first line wins. Storing the same file again changes nothing.
INSERT INTO upload_rows (upload, user_key, line, params)
SELECT DISTINCT ON (u.key) $1, u.key, input.line, input.params
FROM unnest($2::integer[], $3::text[], $4::jsonb[]) input (line, id, params),
LATERAL (SELECT key FROM users WHERE id = input.id FOR KEY SHARE) u
ORDER BY u.key, input.line
ON CONFLICT (upload, user_key) DO UPDATE SET line = excluded.line, params = excluded.params
WHERE upload_rows.line >= excluded.line

-- name: delete_rejected_upload_rows
-- An earlier upload of the same file, under another version of the template, may have stored these lines.
DELETE FROM upload_rows r USING unnest($2::integer[], $3::text[]) input (line, id)
WHERE r.upload = $1 AND r.user_key = (SELECT key FROM users WHERE id = input.id) AND r.line = input.line

-- name: list_unused_upload_rows
-- The lines that name no user, or repeat the user of an earlier line.
SELECT input.line, input.id, r.line AS first_line, r.params = input.params AS has_same_params
FROM unnest($2::integer[], $3::text[], $4::jsonb[]) input (line, id, params)
LEFT JOIN LATERAL (
    SELECT line, params FROM upload_rows WHERE upload = $1 AND user_key = (SELECT key FROM users WHERE id = input.id) LIMIT 1
) r ON true
WHERE r.line IS DISTINCT FROM input.line

-- name: finish_upload
UPDATE uploads SET whole = true WHERE key = $1 RETURNING (SELECT count(*) FROM upload_rows WHERE upload = $1)

-- name: lock_upload_for_share
-- The lock prevents the upload from being purged before a campaign that uses it is committed.
SELECT key, template, params, whole AND expires_at > now() AS usable FROM uploads WHERE id = $1 FOR SHARE

-- name: get_first_params
SELECT params FROM upload_rows WHERE upload = $1 ORDER BY user_key LIMIT 1

-- name: list_user_params
-- Each of the users $2 that exists, with their row of upload $1 or NULL.
SELECT u.id, (SELECT params FROM upload_rows WHERE upload = $1 AND user_key = u.key)
FROM users u WHERE u.id = ANY ($2::text[])

-- name: expire_upload
UPDATE uploads SET expires_at = now() WHERE id = $1

-- name: purge_expired_upload
-- Deletes some rows of one expired upload, or the upload once it is empty. Returns whether there was one.
WITH expired AS MATERIALIZED (
    SELECT key FROM uploads u
    WHERE expires_at < now() AND NOT EXISTS (
        SELECT FROM campaigns c
        WHERE ended_at IS NULL AND (frozen_to < last_user) IS NOT FALSE AND spec #>> '{audience,upload}' = u.id)
    LIMIT 1 FOR UPDATE SKIP LOCKED
), deleted_rows AS (
    DELETE FROM upload_rows WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM upload_rows WHERE upload = (SELECT key FROM expired) LIMIT 10000))
    RETURNING 1
), marked_incomplete AS (
    UPDATE uploads SET whole = false WHERE key = (SELECT key FROM expired) AND EXISTS (SELECT FROM deleted_rows)
), deleted_upload AS (
    DELETE FROM uploads WHERE key = (SELECT key FROM expired) AND NOT EXISTS (SELECT FROM deleted_rows)
)
SELECT EXISTS (SELECT FROM expired)
