-- name: get_user
SELECT key, id IS NOT NULL AS named, preferences FROM users WHERE key = $1

-- name: lock_users
SELECT key, id IS NOT NULL AS named, preferences FROM users WHERE key = ANY ($1::bigint[]) ORDER BY key FOR UPDATE

-- name: list_owners
SELECT a.user_key, a.value, u.id IS NOT NULL AS named, u.preferences
FROM addresses a JOIN users u ON u.key = a.user_key WHERE a.fingerprint = $1

-- name: list_fingerprints
SELECT ARRAY(SELECT fingerprint FROM addresses WHERE user_key = ANY ($1::bigint[]) AND kind = $2)

-- name: list_contacts
SELECT a.kind, a.fingerprint, coalesce(c.flags, 0) AS flags, c.choices
FROM addresses a LEFT JOIN address_consent c USING (fingerprint)
WHERE a.user_key = $1 AND a.kind <> 'token'

-- name: set_preferences
UPDATE users SET preferences = $2 WHERE key = $1

-- name: insert_events
-- Inserts one event for each of the users $1 and each named owner of the address $2. If there is none, it inserts one
-- event without a user.
INSERT INTO consent_events (user_key, fingerprint, channel, category, enabled, source, notification)
SELECT affected.key, $2, $3, $4, $5, $6, CASE WHEN affected.key = ANY ($1) THEN $7::bigint END
FROM (SELECT) single_row LEFT JOIN (
    SELECT unnest($1::bigint[]) AS key
    UNION
    SELECT u.key FROM addresses a JOIN users u ON u.key = a.user_key WHERE a.fingerprint = $2 AND u.id IS NOT NULL
) affected ON true

-- name: list_events
-- Returns the latest $3 events of the users $1 and of the addresses $2, except those of other named users. An address
-- with several owners stores one event for each, and these are returned as one.
SELECT at, channel, category, enabled, source, max(notification) AS notification FROM consent_events e
WHERE user_key = ANY ($1::bigint[])
   OR fingerprint = ANY ($2::bytea[])
      AND NOT EXISTS (SELECT FROM users u WHERE u.key = e.user_key AND u.id IS NOT NULL)
GROUP BY 1, 2, 3, 4, 5 ORDER BY max(id) DESC LIMIT $3
