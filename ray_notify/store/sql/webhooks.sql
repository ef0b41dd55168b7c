-- name: sync_readers
-- Replaces the webhooks' readers with the names $1 and feeds $2, and deletes the unread entries of removed ones.
WITH configured AS (
    SELECT * FROM unnest($1::text[], $2::text[]) w (name, feed)
), deleted_readers AS (
    DELETE FROM readers WHERE name LIKE 'webhook:%' AND (name, feed) NOT IN (SELECT * FROM configured)
), deleted_unread AS (
    DELETE FROM unread WHERE reader LIKE 'webhook:%' AND (reader, feed) NOT IN (SELECT * FROM configured)
)
INSERT INTO readers (name, feed) SELECT * FROM configured ON CONFLICT DO NOTHING

-- name: list_oldest_unread_entries
-- `size` is an entry's number of events. It is 0 for a ledger entry that is not an outcome, or that was deleted.
SELECT u.entry, u.slice, u.at, CASE WHEN u.feed <> 'ledger' THEN 1 ELSE coalesce((
    SELECT cardinality(l.positions) FROM ledger l
    WHERE l.slice = u.slice AND l.id = u.entry AND l.at = u.at AND l.step >= 0 AND l.state > 2
), 0) END AS size
FROM unread u WHERE u.reader = $1 AND u.feed = $2 ORDER BY u.entry LIMIT $3

-- name: list_ledger_events
SELECT l.id AS entry, d.number, l.at, l.slice + d.position AS notification, l.state, l.reason, l.channel,
       l.gateway, l.step, l.attempts, l.evidence, s.template, s.category,
       (SELECT name FROM campaigns WHERE key = s.campaign) AS campaign,
       (SELECT id FROM users WHERE key = s.user_keys[d.position + 1]) AS "user"
FROM unnest($1::bigint[], $2::bigint[]) batch (entry, slice)
JOIN ledger l ON l.slice = batch.slice AND l.id = batch.entry
             AND l.at > to_timestamp((batch.slice >> 22) / 1000 + 1704067200 - 3600)
JOIN slices s ON s.base = l.slice,
unnest(l.positions) WITH ORDINALITY d (position, number)
ORDER BY l.id, d.number

-- name: list_consent_events
-- The address is included only for an anonymous user, who has no other identifier.
SELECT e.id AS entry, e.at, e.channel, e.category, e.enabled, e.source, e.notification, u.id AS "user",
       (SELECT value FROM addresses WHERE user_key = u.key AND u.id IS NULL LIMIT 1) AS address
FROM consent_events e LEFT JOIN users u ON u.key = e.user_key
WHERE e.id = ANY ($1::bigint[]) ORDER BY e.id

-- name: list_inbound_events
SELECT id AS entry, at, gateway, provider_id, sender AS "from", recipient AS "to", body AS text, media_urls, intent,
       ARRAY(SELECT u.id FROM users u WHERE u.key = ANY (m.user_keys) ORDER BY u.key) AS users
FROM inbound_messages m WHERE id = ANY ($1::bigint[]) ORDER BY id

-- name: mark_entries_read
DELETE FROM unread WHERE reader = $1 AND feed = $2 AND entry = ANY ($3::bigint[])

-- name: insert_dead_letter
INSERT INTO dead_letters (source, origin, cause, size, payload) VALUES ('webhook', $1, $2, $3, $4)

-- name: find_dead_letter_to_replay
SELECT id, payload FROM dead_letters WHERE origin = $1 AND replay_at <= now() ORDER BY replay_at, id LIMIT 1

-- name: delete_dead_letter
DELETE FROM dead_letters WHERE id = $1

-- name: record_replay_failure
UPDATE dead_letters SET replay_at = NULL, cause = $2, size = $3, payload = $4 WHERE id = $1
