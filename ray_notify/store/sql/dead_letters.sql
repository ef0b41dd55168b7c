-- name: match_filter
-- Substituted for {matching} in the queries below. $1 to $8 are the fields of LetterFilter.
($1::bigint[] IS NULL OR d.id = ANY ($1)) AND ($2::text IS NULL OR d.source = $2)
AND ($3::text IS NULL OR d.origin = $3) AND ($4::text IS NULL OR d.cause = $4)
AND ($5::text IS NULL OR d.template = $5)
AND ($6::text IS NULL OR d.campaign = (SELECT key FROM campaigns WHERE name = $6))
AND ($7::timestamptz IS NULL OR d.at >= $7) AND ($8::timestamptz IS NULL OR d.at < $8)

-- name: list_groups
SELECT source, origin, cause, count(*) AS letters, sum(size) AS size, min(at) AS first_at, max(at) AS last_at
FROM dead_letters d WHERE {matching}
GROUP BY source, origin, cause ORDER BY sum(size) DESC, source, origin, cause LIMIT 1000

-- name: list_dead_letters
SELECT d.id, d.at, d.source, d.origin, d.cause, d.size, d.template,
       (SELECT name FROM campaigns WHERE key = d.campaign) AS campaign
FROM dead_letters d WHERE {matching} AND d.id < coalesce($9::bigint, 9223372036854775807)
ORDER BY d.id DESC LIMIT $10

-- name: get_content
SELECT d.user_id, CASE WHEN d.source = 'outbox' THEN d.payload::text END AS text, NOT s.secret AS is_replayable
FROM dead_letters d LEFT JOIN slices s ON s.base = d.slice WHERE d.id = $1

-- name: list_first_deliveries
SELECT s.base + p AS notification, u.id AS user, get_byte(s.states, p) AS state,
       CASE WHEN NOT s.secret AND u.key IS NOT NULL AND jsonb_typeof(n.params) IS DISTINCT FROM 'string'
            THEN coalesce(c.params, '{}') || coalesce(n.params, '{}') END AS params
FROM dead_letters d JOIN slices s ON s.base = d.slice CROSS JOIN unnest(d.positions[:20]) p
LEFT JOIN users u ON u.key = s.user_keys[p + 1]
LEFT JOIN notifications n ON n.id = s.base + p
LEFT JOIN campaigns c ON c.key = s.campaign
WHERE d.id = $1 ORDER BY p

-- name: get_max_id
SELECT coalesce(max(id), 0) FROM dead_letters

-- name: list_replay_batch
-- Ordered by slice, so that a user's letters are replayed together. ($9, $10) is the cursor. Ids above $11 are
-- excluded, so that a message that fails again is not replayed twice.
SELECT id, source, origin, size, template, coalesce(slice, 0) AS slice, outbox_row::text, asked_at,
       CASE WHEN source = 'outbox' THEN payload::text END AS text
FROM dead_letters d WHERE {matching} AND (coalesce(slice, 0), id) > ($9::bigint, $10::bigint) AND id <= $11
ORDER BY coalesce(slice, 0), id LIMIT 200

-- name: lock_dead_letters
SELECT id, slice, positions FROM dead_letters WHERE id = ANY ($1::bigint[]) ORDER BY id FOR UPDATE

-- name: set_positions
UPDATE dead_letters SET positions = $2, size = cardinality($2::smallint[]) WHERE id = $1

-- name: set_cause
UPDATE dead_letters SET cause = $2 WHERE id = $1

-- name: delete_dead_letters
DELETE FROM dead_letters WHERE id = ANY ($1::bigint[])

-- name: schedule_webhook_replays
UPDATE dead_letters d SET replay_at = schedule.at FROM unnest($1::bigint[], $2::timestamptz[]) schedule (id, at)
WHERE d.id = schedule.id

-- name: purge_batch
WITH purged AS (
    DELETE FROM dead_letters WHERE id = ANY (ARRAY(
        SELECT id FROM dead_letters d WHERE {matching} AND id > $9 AND id <= $10 ORDER BY id LIMIT 2000
    )) RETURNING id, size
)
SELECT max(id), sum(size) FROM purged

-- name: list_dead_letters_without_fingerprints
SELECT id, payload::text FROM dead_letters WHERE source = 'outbox' AND fingerprints IS NULL LIMIT 1000

-- name: set_content
UPDATE dead_letters SET fingerprints = $2::text::bytea[], payload = $3::text::jsonb WHERE id = $1
