-- name: list_former_addresses
SELECT channel, value AS address, gateway, removed_at FROM former_addresses WHERE user_key = $1 ORDER BY key

-- name: list_former_owner_ids
SELECT ARRAY(SELECT DISTINCT u.id FROM former_addresses f JOIN users u ON u.key = f.user_key WHERE f.fingerprint = $1)

-- name: list_unsubscribed_topics
SELECT ARRAY(SELECT topic FROM unsubscriptions WHERE user_key = $1 ORDER BY topic)

-- name: list_audience_rows
-- A row with secret params stores them encrypted, as a JSON string, and is exported without params.
SELECT u.template, CASE WHEN jsonb_typeof(r.params) = 'object' THEN r.params END AS params
FROM upload_rows r JOIN uploads u ON u.key = r.upload WHERE r.user_key = $1 ORDER BY r.upload

-- name: list_inbound_messages
-- Returns the messages from the fingerprints $2. If the user key $1 is not NULL, it adds those from any number that
-- the user had at the time, and omits those from a number that only other users had at the time.
SELECT at, gateway, sender AS "from", recipient AS "to", body AS text, media_urls, intent FROM inbound_messages
WHERE user_keys @> ARRAY[$1::bigint] OR fingerprint = ANY ($2::bytea[]) AND ($1 IS NULL OR user_keys = '{}')
ORDER BY id

-- name: list_contents
-- Returns the params of the notifications $1. If the user key $2 is not NULL ($3 has the hash of its id), it omits
-- other people's: those sent for another id, or sent without an id to an address that the user had already removed.
SELECT requested.id, coalesce(n.created_at, c.created_at, s.due_at) AS created_at, n.locale, a.value AS address,
       CASE WHEN s.secret THEN c.params
            ELSE coalesce(c.params, '{}') || coalesce(n.params, '{}') END AS params,
       CASE WHEN NOT s.secret THEN (
           SELECT jsonb_build_object('digest_count', count(*), 'digest_items', jsonb_agg(e.params ORDER BY e.id))
           FROM digest_events e WHERE e.notification = requested.id HAVING count(*) > 0
       ) END AS digest
FROM unnest($1::bigint[]) requested (id)
JOIN slices s ON s.base = requested.id & ~1023
LEFT JOIN notifications n ON n.id = requested.id
LEFT JOIN campaigns c ON c.key = s.campaign
LEFT JOIN addresses a ON a.key = n.address
WHERE $2::bigint IS NULL OR n.id IS NULL OR n.user_key = $2 OR n.user_hash = ANY ($3::bytea[])
   OR n.user_key = a.user_key AND (
          EXISTS (SELECT FROM addresses contact WHERE contact.user_key = $2 AND contact.fingerprint = a.fingerprint)
       OR EXISTS (SELECT FROM former_addresses f
                  WHERE f.user_key = $2 AND f.fingerprint = a.fingerprint AND n.created_at <= f.removed_at))
