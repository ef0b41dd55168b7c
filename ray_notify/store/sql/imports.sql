-- name: start_import
-- Records which fields the file has set for each user so far. A table keeps the importer's memory use constant.
DROP TABLE IF EXISTS pg_temp.imported_fields;
CREATE TEMPORARY TABLE imported_fields (user_key bigint, names text);
CREATE INDEX ON imported_fields (user_key);

-- name: finish_import
DROP TABLE pg_temp.imported_fields;
ANALYZE users, addresses, address_consent, consent_events, subscriptions;

-- name: force_index_scans
-- The tables can grow from zero to millions of rows, and are not analyzed until the import ends.
SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
SET LOCAL enable_material = off; SET LOCAL max_parallel_workers_per_gather = 0;

-- name: lock_users
SELECT key, id, locale, timezone, quiet_hours, attributes, preferences
FROM users WHERE id = ANY ($1::text[]) FOR UPDATE

-- name: list_addresses
SELECT user_key, kind, value, country FROM addresses WHERE user_key = ANY ($1::bigint[])

-- name: list_imported_fields
SELECT user_key, names FROM pg_temp.imported_fields WHERE user_key = ANY ($1::bigint[])

-- name: find_tokens
SELECT value, user_key, gateway, receipts, seen_at FROM addresses WHERE kind = 'token' AND value = ANY ($1::text[])

-- name: allocate_user_keys
SELECT ARRAY(
    SELECT nextval((SELECT pg_get_serial_sequence('users', 'key')::regclass)) FROM generate_series(1, $1)
)

-- name: update_users
UPDATE users u SET locale = n.locale, timezone = n.timezone, quiet_hours = n.quiet_hours,
                   attributes = n.attributes, preferences = n.preferences
FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[], $5::jsonb[], $6::jsonb[])
    n (key, locale, timezone, quiet_hours, attributes, preferences)
WHERE u.key = n.key

-- name: delete_contacts
DELETE FROM addresses a USING unnest($1::bigint[], $2::address_kind[]) old (user_key, kind)
WHERE a.user_key = old.user_key AND a.kind = old.kind

-- name: update_devices
UPDATE addresses a SET receipts = n.receipts, seen_at = greatest(a.seen_at, n.seen_at)
FROM unnest($1::bigint[], $2::text[], $3::boolean[], $4::timestamptz[]) n (user_key, token, receipts, seen_at)
WHERE a.kind = 'token' AND a.value = n.token AND a.user_key = n.user_key

-- name: subscribe_users_unless_unsubscribed
INSERT INTO subscriptions (user_key, topic)
SELECT * FROM unnest($1::bigint[], $2::text[]) n (user_key, topic)
WHERE NOT EXISTS (SELECT FROM unsubscriptions u WHERE u.user_key = n.user_key AND u.topic = n.topic)
ON CONFLICT DO NOTHING RETURNING user_key

-- name: set_opt_in_unless_ever_opted_out
-- Checks the consent history because START clears the STOPPED flag, and an old file must not restore the opt-in.
-- The guard on the flags $3 covers a STOP that commits concurrently.
INSERT INTO address_consent AS c (fingerprint, flags)
SELECT DISTINCT fingerprint, $2::smallint FROM unnest($1::bytea[]) n (fingerprint)
WHERE NOT EXISTS (SELECT FROM consent_events e WHERE e.fingerprint = n.fingerprint AND NOT e.enabled
                                                 AND e.category IN ('all', '*', 'marketing'))
ORDER BY fingerprint
ON CONFLICT (fingerprint) DO UPDATE SET flags = c.flags | $2, changed_at = now()
WHERE c.flags & ($2 | $3::smallint) = 0
RETURNING fingerprint
