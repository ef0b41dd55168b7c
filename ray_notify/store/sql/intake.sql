-- name: read_intake_snapshot
-- The fields of IntakeSnapshot, for the user ids $1 and the request keys $2.
SELECT now(), templates_version, backlog, encryption_key_id,
       ARRAY(SELECT ROW(id, key) FROM users WHERE id = ANY ($1::text[])),
       ARRAY(SELECT ROW(r.key, r.body, r.notification, r.expires_at > now(),
                        (SELECT get_byte(s.states, (r.notification & 1023)::integer) FROM slices s
                         WHERE s.base = r.notification & ~1023))
             FROM requests r WHERE r.key = ANY ($2::bytea[]))
FROM installation

-- name: delete_requests_if_unchanged
-- Deletes only the rows that were read. A row that another process has stored since must remain, so that the
-- insert of its key fails.
DELETE FROM requests r USING unnest($1::bytea[], $2::bigint[]) old (key, notification)
WHERE r.key = old.key AND r.notification = old.notification

-- name: allocate_id_blocks
SELECT ARRAY(SELECT next_id_block() FROM generate_series(1, $1))

-- name: insert_notifications
-- created_at preserves the order of the submissions. Ids do not, because each template has a separate slice.
WITH inserted_notifications AS (
    INSERT INTO notifications (id, user_key, created_at, address, locale, cancel_key, params, user_hash)
    SELECT id, user_key, coalesce(requested_at, now() + (number - 1) * interval '1 microsecond'), address,
           locale, cancel_key, params, user_hash
    FROM unnest($2::bigint[], $3::bigint[], $4::timestamptz[], $5::bigint[], $6::text[], $7::bytea[], $8::jsonb[],
                $9::bytea[]) WITH ORDINALITY
        AS n (id, user_key, requested_at, address, locale, cancel_key, params, user_hash, number)
), inserted_requests AS (
    INSERT INTO requests (key, body, notification, expires_at)
    SELECT key, body, id, now() + make_interval(secs => lifetime)
    FROM unnest($10::bytea[], $11::bytea[], $12::bigint[], $13::float8[]) AS r (key, body, id, lifetime)
)
SELECT add_slices($1::new_slice[])

-- name: mark_test_slices
UPDATE slices SET test = true WHERE base = ANY (ARRAY(SELECT unnest($1::bigint[]) & ~1023))

-- name: insert_anonymous_users_if_absent
WITH input AS (
    SELECT * FROM unnest($1::bytea[], $2::smallint[], $3::text[], $4::text[]) AS g (alias, channel, value, country)
), added AS (
    INSERT INTO users (alias) SELECT alias FROM input
    ON CONFLICT (alias) WHERE alias IS NOT NULL DO NOTHING RETURNING key, alias
)
INSERT INTO addresses (user_key, channel, value, country, fingerprint)
SELECT added.key, channel, value, country, alias FROM added JOIN input USING (alias)

-- name: mark_anonymous_users_seen
-- Retention deletes anonymous users by seen_at, so this update also prevents a concurrent deletion.
UPDATE addresses a SET seen_at = now()
FROM unnest($1::bytea[]) g (alias) JOIN users u ON u.alias = g.alias WHERE a.user_key = u.key
RETURNING u.alias, u.key, a.key

-- name: lock_digests
SELECT key, notification FROM digests WHERE key = ANY ($1::bytea[]) ORDER BY key FOR UPDATE

-- name: insert_digest_events
-- If two batches create the same digest, one fails with a unique violation, and joins that digest on its retry.
WITH opened AS (INSERT INTO digests (key, notification) SELECT * FROM unnest($1::bytea[], $2::bigint[]))
INSERT INTO digest_events (notification, created_at, cancel_key, params)
SELECT notification, coalesce(requested_at, now()), cancel_key, params
FROM unnest($3::bigint[], $4::timestamptz[], $5::bytea[], $6::jsonb[])
    AS e (notification, requested_at, cancel_key, params)

-- name: upsert_cancellations
INSERT INTO cancellations (key, at)
SELECT key, max(coalesce(at, now())) FROM unnest($1::bytea[], $2::timestamptz[]) g (key, at) GROUP BY key ORDER BY key
ON CONFLICT (key) DO UPDATE SET at = greatest(cancellations.at, excluded.at)

-- name: list_notifications_by_cancel_keys
SELECT ARRAY(
    SELECT n.id FROM cancellations c JOIN notifications n ON n.cancel_key = c.key AND n.created_at <= c.at
    WHERE c.key = ANY ($1::bytea[])
)

-- name: get_progress
-- The state of each notification in $1, and whether it has a pending delivery.
SELECT id, get_byte(s.states, (id & 1023)::integer) AS state, get_byte(s.opens, (id & 1023)::integer) > 0 AS is_open
FROM unnest($1::bigint[]) id JOIN slices s ON s.base = id & ~1023 AND length(s.states) > id & 1023 ORDER BY id
