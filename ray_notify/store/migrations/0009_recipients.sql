-- The choices made for an address, in the format of users.preferences. An opt-out of "*" is stored as the flag 4.
ALTER TABLE address_consent ADD choices jsonb;

-- Copy the choices of an address's users to the address. Every opt-out applies. An opt-in is kept only if it was made
-- for this address, no opt-out for the address followed it, and no other user with an id has an opt-out without the
-- same opt-in.
WITH owned AS MATERIALIZED (
    SELECT a.fingerprint, u.key, u.id IS NOT NULL AS named, u.preferences, p.key AS scope,
           substr(p.key, strpos(p.key, ':') + 1) AS category, p.value = 'true' AS enabled
    FROM users u JOIN addresses a ON a.user_key = u.key AND a.channel <> 0, jsonb_each(u.preferences) p
    WHERE split_part(p.key, ':', 1) = ('{email,sms}'::text[])[a.channel]
), contested AS (
    SELECT DISTINCT yes.fingerprint, yes.scope FROM owned yes JOIN owned other USING (fingerprint)
    WHERE yes.enabled AND other.named AND NOT other.enabled AND other.preferences -> yes.scope IS DISTINCT FROM 'true'
), merged AS (
    SELECT fingerprint, scope, category, bool_and(enabled) AS enabled FROM owned o
    WHERE NOT enabled OR (
        NOT EXISTS (SELECT FROM contested c WHERE (c.fingerprint, c.scope) = (o.fingerprint, o.scope))
        AND (SELECT e.enabled AND e.category = o.category FROM consent_events e
             WHERE e.fingerprint = o.fingerprint
               AND (e.category = o.category OR e.category = '*' AND NOT e.enabled AND e.source <> 'erasure')
             ORDER BY e.id DESC LIMIT 1)
    )
    GROUP BY fingerprint, scope, category
)
INSERT INTO address_consent AS c (fingerprint, flags, choices)
SELECT fingerprint, 4 * bool_or(category = '*' AND NOT enabled)::integer,
       jsonb_object_agg(scope, enabled) FILTER (WHERE category <> '*')
FROM merged GROUP BY fingerprint
ON CONFLICT (fingerprint) DO UPDATE SET flags = c.flags | excluded.flags, choices = excluded.choices;

-- Addresses that a user no longer has, so that the ledger's address keys stay readable and erasure finds them.
CREATE TABLE former_addresses (
    key bigint PRIMARY KEY,
    user_key bigint NOT NULL,
    removed_at timestamptz NOT NULL DEFAULT now(),
    channel smallint NOT NULL,
    gateway text,
    fingerprint bytea,
    value text COLLATE "C" NOT NULL
);
CREATE INDEX former_addresses_by_user ON former_addresses (user_key);
CREATE INDEX former_addresses_by_age ON former_addresses (removed_at);
CREATE INDEX former_addresses_by_token ON former_addresses (value) WHERE channel = 0;
CREATE INDEX former_addresses_by_fingerprint ON former_addresses (fingerprint) WHERE fingerprint IS NOT NULL;

-- A statement that also deletes the user, as erasure does, records no former address.
CREATE FUNCTION keep_former_addresses() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO former_addresses (key, user_key, channel, gateway, fingerprint, value)
    SELECT key, user_key, channel, gateway, fingerprint, value FROM removed
    WHERE (SELECT true FROM users u WHERE u.key = removed.user_key);
    RETURN NULL;
END
$$;
CREATE TRIGGER keep_former AFTER DELETE ON addresses REFERENCING OLD TABLE AS removed
FOR EACH STATEMENT EXECUTE FUNCTION keep_former_addresses();

-- The keyed hash of `to.id`, if no user had that id at intake.
ALTER TABLE notifications ADD user_hash bytea;
CREATE INDEX notifications_by_user_hash ON notifications (user_hash) WHERE user_hash IS NOT NULL;

-- The fingerprints of the addresses in an outbox row's `to`. NULL until they have been computed.
ALTER TABLE dead_letters ADD fingerprints bytea[];
CREATE INDEX dead_letters_by_fingerprint ON dead_letters USING gin (fingerprints) WHERE source = 'outbox';
CREATE INDEX dead_letters_without_fingerprints ON dead_letters (id) WHERE source = 'outbox' AND fingerprints IS NULL;

-- A campaign's test send, which budgets and quiet hours do not apply to.
ALTER TABLE slices ADD test boolean NOT NULL DEFAULT false;

-- Cancellation finds queue rows by slice.
CREATE INDEX queue_by_slice ON queue (slice);

-- Identifies the encryption key of the running gateways. The key itself is never in the database.
ALTER TABLE installation ADD encryption_key_id text;

-- The events of digests, so that one can be cancelled alone.
CREATE TABLE digest_events (
    notification bigint,
    id bigint GENERATED ALWAYS AS IDENTITY,
    created_at timestamptz NOT NULL DEFAULT now(),
    cancel_key bytea,
    params jsonb NOT NULL,
    PRIMARY KEY (notification, id)
);
CREATE INDEX digest_events_by_cancel_key ON digest_events (cancel_key) WHERE cancel_key IS NOT NULL;

-- For the events beyond digest_items, the previous format stored only the count and the latest event's params.
INSERT INTO digest_events (notification, params)
SELECT notification, coalesce(params -> 'digest_items' -> (number - 1), params - 'digest_count' - 'digest_items')
FROM digests, generate_series(1, (params ->> 'digest_count')::integer) number ORDER BY notification, number;
ALTER TABLE digests DROP params;
