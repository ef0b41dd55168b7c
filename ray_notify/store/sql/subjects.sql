-- name: find_subject
-- For the user ids $1 and the fingerprints $2, returns `user_keys` and `fingerprints` of a DataSubject (subjects.py).
WITH named_users AS MATERIALIZED (
    SELECT ARRAY(SELECT key FROM users WHERE id = ANY ($1::text[])) AS keys
), contacts AS MATERIALIZED (
    SELECT ARRAY(
        SELECT unnest($2::bytea[])
        UNION
        SELECT fingerprint FROM addresses WHERE user_key = ANY (named_users.keys) AND fingerprint IS NOT NULL
        UNION
        SELECT fingerprint FROM former_addresses f
        WHERE user_key = ANY (named_users.keys) AND fingerprint IS NOT NULL AND NOT EXISTS (
            SELECT FROM addresses a JOIN users u ON u.key = a.user_key
            WHERE a.fingerprint = f.fingerprint AND u.id IS NOT NULL)
    ) AS fingerprints FROM named_users
)
SELECT keys || ARRAY(
    SELECT u.key FROM addresses a JOIN users u ON u.key = a.user_key
    WHERE a.fingerprint = ANY (fingerprints) AND u.alias IS NOT NULL
), fingerprints FROM named_users, contacts

-- name: list_owner_ids
SELECT ARRAY(
    SELECT u.id FROM addresses a JOIN users u ON u.key = a.user_key
    WHERE a.fingerprint = $1 AND u.id IS NOT NULL ORDER BY u.key
)

-- name: reassign_notifications
UPDATE notifications n SET user_key = target.key FROM unnest($1::bytea[], $2::bigint[]) target (hash, key)
WHERE n.user_hash = target.hash AND n.user_key <> target.key
