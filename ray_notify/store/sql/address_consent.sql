-- name: update_flags
-- Sets the bits $2 and clears the bits $3. Returns the fingerprints whose row was inserted or changed.
INSERT INTO address_consent AS c (fingerprint, flags)
SELECT DISTINCT fingerprint, $2::smallint FROM unnest($1::bytea[]) fingerprint ORDER BY fingerprint
ON CONFLICT (fingerprint) DO UPDATE SET flags = (c.flags | $2) & ~$3::smallint, changed_at = now()
WHERE c.flags <> (c.flags | $2) & ~$3::smallint
RETURNING fingerprint

-- name: insert_address_events
-- Inserts one event for each owner of each address, or one without a user if the address has no owner.
INSERT INTO consent_events (user_key, fingerprint, channel, category, enabled, source)
SELECT a.user_key, f.fingerprint, $2, $3, $4, $5
FROM unnest($1::bytea[]) f (fingerprint) LEFT JOIN addresses a USING (fingerprint)

-- name: mark_devices_dead_unless_reregistered
-- Skips a token that was registered again after the time in $2 at which it became invalid.
UPDATE addresses a SET dead = true
FROM unnest($1::bigint[], $2::timestamptz[]) d (key, since)
WHERE a.key = d.key AND a.registered_at <= d.since

-- name: clear_flags
-- Returns the fingerprints that had any bit of $2.
UPDATE address_consent SET flags = flags & ~$2::smallint, changed_at = now()
WHERE fingerprint = ANY (ARRAY(
    SELECT fingerprint FROM address_consent WHERE fingerprint = ANY ($1::bytea[]) AND flags & $2 <> 0
    ORDER BY fingerprint FOR UPDATE
))
RETURNING fingerprint

-- name: insert_addresses_if_absent
INSERT INTO address_consent (fingerprint, flags)
SELECT fingerprint, 0 FROM unnest($1::bytea[]) fingerprint ORDER BY fingerprint ON CONFLICT DO NOTHING

-- name: lock_addresses
SELECT fingerprint, flags, choices FROM address_consent WHERE fingerprint = ANY ($1::bytea[])
ORDER BY fingerprint FOR UPDATE

-- name: upsert_choices
INSERT INTO address_consent (fingerprint, flags, choices)
SELECT * FROM unnest($1::bytea[], $2::smallint[], $3::jsonb[])
ON CONFLICT (fingerprint) DO UPDATE SET flags = excluded.flags, choices = excluded.choices, changed_at = now()

-- name: get_consent
SELECT coalesce(c.flags, 0) AS flags, c.choices
FROM (SELECT $1::bytea) requested (fingerprint) LEFT JOIN address_consent c USING (fingerprint)
