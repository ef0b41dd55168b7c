-- Each purge_ query deletes one batch of rows that are older than $1 seconds. $2 is the cursor that the previous
-- batch returned. The query returns the next cursor, or NULL when it has finished. None waits for a lock.

-- name: purge_slices
-- A batch has about 10,000 notifications. Slices with unread ledger entries or an unfinished campaign are kept.
WITH old AS MATERIALIZED (
    SELECT base, ended_at, CASE WHEN personal THEN length(states) ELSE 20 END AS cost FROM slices s
    WHERE ended_at >= coalesce($2::timestamptz, 'epoch') AND ended_at < now() - make_interval(secs => $1)
      AND campaign <> ALL (ARRAY(SELECT key FROM campaigns WHERE state NOT IN ('finished', 'cancelled')))
      AND NOT EXISTS (SELECT FROM unread WHERE slice = s.base)
    ORDER BY ended_at LIMIT 500 FOR UPDATE SKIP LOCKED
), batch AS MATERIALIZED (
    SELECT base, ended_at FROM (SELECT *, sum(cost) OVER (ORDER BY ended_at, base) - cost AS prior_cost FROM old) o
    WHERE prior_cost < 10000
), deleted_notifications AS (
    DELETE FROM notifications n USING batch WHERE n.id BETWEEN batch.base AND batch.base + 1023
), deleted_digest_events AS (
    DELETE FROM digest_events e USING batch WHERE e.notification BETWEEN batch.base AND batch.base + 1023
), removed AS (
    DELETE FROM slices s USING batch WHERE s.base = batch.base
)
SELECT max(ended_at) FROM batch

-- name: purge_requests
WITH removed AS (
    DELETE FROM requests WHERE key = ANY (ARRAY(
        SELECT key FROM requests
        WHERE expires_at >= coalesce($2::timestamptz, 'epoch') AND expires_at < now() - make_interval(secs => $1)
        ORDER BY expires_at LIMIT 2000 FOR UPDATE SKIP LOCKED
    )) RETURNING expires_at
)
SELECT max(expires_at) FROM removed

-- name: purge_cancellations
-- A cancellation is kept while a notification or digest event that it applies to exists: that may not be due yet.
WITH removed AS (
    DELETE FROM cancellations WHERE key = ANY (ARRAY(
        SELECT key FROM cancellations c
        WHERE at >= coalesce($2::timestamptz, 'epoch') AND at < now() - make_interval(secs => $1)
          AND NOT EXISTS (SELECT FROM notifications n WHERE n.cancel_key = c.key AND n.created_at <= c.at)
          AND NOT EXISTS (SELECT FROM digest_events e WHERE e.cancel_key = c.key)
        ORDER BY at LIMIT 2000 FOR UPDATE SKIP LOCKED
    )) RETURNING at
)
SELECT max(at) FROM removed

-- name: purge_dead_letters
WITH removed AS (
    DELETE FROM dead_letters WHERE id = ANY (ARRAY(
        SELECT id FROM dead_letters
        WHERE at >= coalesce($2::timestamptz, 'epoch') AND at < now() - make_interval(secs => $1)
        ORDER BY at LIMIT 2000 FOR UPDATE SKIP LOCKED
    )) RETURNING at
)
SELECT max(at) FROM removed

-- name: purge_gateway_usage
WITH removed AS (
    DELETE FROM gateway_usage WHERE (gateway, period) IN (
        SELECT gateway, period FROM gateway_usage
        WHERE period >= coalesce($2::timestamptz, 'epoch') AND period < now() - make_interval(secs => $1)
        ORDER BY period LIMIT 2000
    ) RETURNING period
)
SELECT max(period) FROM removed

-- name: purge_processed_callbacks
WITH removed AS (
    DELETE FROM heeded_callbacks WHERE digest = ANY (ARRAY(
        SELECT digest FROM heeded_callbacks
        WHERE at >= coalesce($2::timestamptz, 'epoch') AND at < now() - make_interval(secs => $1)
        ORDER BY at LIMIT 2000 FOR UPDATE SKIP LOCKED
    )) RETURNING at
)
SELECT max(at) FROM removed

-- name: purge_consent_events
-- Deletes events without a user, unless they are unread or their address still has a flag or a choice.
WITH removed AS (
    DELETE FROM consent_events WHERE id = ANY (ARRAY(
        SELECT id FROM consent_events e
        WHERE user_key IS NULL AND at >= coalesce($2::timestamptz, 'epoch') AND at < now() - make_interval(secs => $1)
          AND NOT EXISTS (SELECT FROM address_consent c WHERE c.fingerprint = e.fingerprint
                                                          AND (c.flags <> 0 OR c.choices IS NOT NULL))
          AND NOT EXISTS (SELECT FROM readers r JOIN unread u ON (u.reader, u.feed) = (r.name, r.feed)
                          WHERE r.feed = 'consent' AND u.entry = e.id)
        ORDER BY at LIMIT 2000 FOR UPDATE SKIP LOCKED
    )) RETURNING at
)
SELECT max(at) FROM removed

-- name: purge_inbound_messages
-- Messages that a webhook has not read are kept.
WITH removed AS (
    DELETE FROM inbound_messages WHERE id = ANY (ARRAY(
        SELECT id FROM inbound_messages m
        WHERE at >= coalesce($2::timestamptz, 'epoch') AND at < now() - make_interval(secs => $1)
          AND NOT EXISTS (SELECT FROM readers r JOIN unread u ON (u.reader, u.feed) = (r.name, r.feed)
                          WHERE r.feed = 'inbound' AND u.entry = m.id)
        ORDER BY at LIMIT 2000 FOR UPDATE SKIP LOCKED
    )) RETURNING at
)
SELECT max(at) FROM removed

-- name: purge_anonymous_users
-- Intake updates seen_at, so the lock on the address row prevents the deletion of a user that is being sent to.
WITH scanned AS MATERIALIZED (
    SELECT key, alias FROM users WHERE alias > coalesce($2::bytea, '') ORDER BY alias LIMIT 1000
), unused AS MATERIALIZED (
    SELECT u.key, a.key AS address FROM scanned JOIN users u USING (key) JOIN addresses a ON a.user_key = u.key
    WHERE a.seen_at < now() - make_interval(secs => $1)
      AND NOT EXISTS (SELECT FROM notifications n WHERE n.address = a.key)
    FOR UPDATE OF u, a SKIP LOCKED
), deleted_addresses AS (
    DELETE FROM addresses a USING unused WHERE a.key = unused.address
), detached_events AS (
    UPDATE consent_events e SET user_key = NULL FROM unused WHERE e.user_key = unused.key
), removed AS (
    DELETE FROM users u USING unused WHERE u.key = unused.key
)
SELECT alias FROM scanned ORDER BY alias DESC LIMIT 1

-- name: purge_former_addresses
-- Erasure finds direct sends through former addresses, so one is kept while such a send from before its removal is.
WITH removed AS (
    DELETE FROM former_addresses WHERE key = ANY (ARRAY(
        SELECT key FROM former_addresses f
        WHERE removed_at >= coalesce($2::timestamptz, 'epoch') AND removed_at < now() - make_interval(secs => $1)
          AND NOT EXISTS (SELECT FROM users u JOIN notifications n ON n.user_key = u.key
                          WHERE u.alias = f.fingerprint AND n.created_at <= f.removed_at)
        ORDER BY removed_at LIMIT 2000 FOR UPDATE SKIP LOCKED
    )) RETURNING removed_at
)
SELECT max(removed_at) FROM removed

-- name: list_expired_partitions
-- Includes partitions that an interrupted run left detached (is_detach_pending is NULL) or partly detached.
SELECT c.oid::regclass::text AS name, day.start, i.inhdetachpending AS is_detach_pending
FROM pg_class c LEFT JOIN pg_inherits i ON i.inhrelid = c.oid,
     LATERAL (SELECT to_timestamp(substring(c.relname FROM '^ledger_(\d{8})$'), 'YYYYMMDD') AS start) day
WHERE c.relkind = 'r' AND c.relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'ledger'::regclass)
  AND day.start + interval '1 day' < now() - make_interval(secs => $1)
ORDER BY day.start

-- name: is_partition_needed
-- Whether the partition that starts at $1 has unread entries, or entries of a slice that still exists. A slice's id
-- contains its creation time, which excludes the slices that are too new to have entries there.
SELECT EXISTS (SELECT FROM unread WHERE feed = 'ledger' AND at >= $1 AND at < $1::timestamptz + interval '1 day')
    OR EXISTS (SELECT FROM slices s
               WHERE s.base < (extract(epoch FROM $1::timestamptz)::bigint + 90000 - 1704067200) * 1000 << 22
                 AND EXISTS (SELECT FROM {name} l WHERE l.slice = s.base))

-- name: detach_partition
-- The mode is CONCURRENTLY or FINALIZE: a plain detach or drop would block every writer until all readers finish.
ALTER TABLE ledger DETACH PARTITION {name} {mode}

-- name: drop_partition
DROP TABLE {name}
