-- name: list_live_addresses
-- Three arrays: user key, address key, and the encoded AddressInfo, which eligibility/routes.py documents.
-- A device is stale after $3 seconds. In `flags`, the mask 1 is AddressFlag.DEAD.
SELECT array_agg(a.user_key), array_agg(a.key),
       array_agg(concat(a.channel, a.receipts, a.seen_at > (SELECT now() - make_interval(secs => $3)),
                        a.gateway, a.country))
FROM addresses a
WHERE a.user_key = ANY ((SELECT $1::text::bigint[])::bigint[]) AND a.channel = ANY ($2::smallint[]) AND NOT a.dead
  AND (a.fingerprint IS NULL
       OR coalesce((SELECT c.flags FROM address_consent c WHERE c.fingerprint = a.fingerprint), 0) & 1 = 0)

-- name: list_direct_or_cancellable_notifications
-- Of the notifications $1, those whose request named an address or a cancel key.
SELECT n.id, n.address,
       (SELECT concat(a.channel, 'ft', a.country) FROM addresses a WHERE a.key = n.address) AS address_info,
       (SELECT c.at >= n.created_at FROM cancellations c WHERE c.key = n.cancel_key) AS cancelled
FROM notifications n
WHERE n.id = ANY ($1::bigint[]) AND (n.address IS NOT NULL OR n.cancel_key IS NOT NULL)

-- name: find_erased_users
SELECT ARRAY(SELECT unnest($1::text::bigint[]) EXCEPT SELECT key FROM users WHERE key = ANY ($1::text::bigint[]))

-- name: get_quiet_hours
SELECT key, timezone, quiet_hours FROM users WHERE key = ANY ($1::bigint[])
