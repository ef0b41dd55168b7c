-- name: lock_users
-- The lock keeps an erasure from deleting a user before the subscriptions are written.
SELECT id, key FROM users WHERE id = ANY ($1::text[]) ORDER BY key FOR KEY SHARE

-- name: subscribe_users
WITH deleted_unsubscriptions AS (DELETE FROM unsubscriptions WHERE topic = $1 AND user_key = ANY ($2::bigint[]))
INSERT INTO subscriptions (topic, user_key) SELECT $1, unnest($2::bigint[])
ON CONFLICT DO NOTHING RETURNING user_key

-- name: unsubscribe_users
WITH inserted_unsubscriptions AS (
    INSERT INTO unsubscriptions (topic, user_key) SELECT $1, unnest($2::bigint[]) ON CONFLICT DO NOTHING
)
DELETE FROM subscriptions WHERE topic = $1 AND user_key = ANY ($2::bigint[]) RETURNING user_key

-- name: list_user_topics
SELECT topic FROM subscriptions WHERE user_key = $1 ORDER BY topic

-- name: count_subscribers
SELECT count(*) FROM subscriptions WHERE topic = $1
