-- A scheduled campaign selects its audience at its start. Until then selected_at and last_user are NULL.
ALTER TABLE campaigns
    ALTER last_user DROP NOT NULL,
    ADD selected_at timestamptz DEFAULT now(),
    ADD rechecked_until timestamptz,  -- slices that are due by then have been compared with the audience again
    ADD unreadable_users bigint NOT NULL DEFAULT 0;  -- excluded, because a condition could not read their value
-- An existing campaign keeps its audience: its conditions may not parse, or may match other users now.
UPDATE campaigns SET selected_at = created_at, rechecked_until = 'infinity';

-- Conditions are evaluated in Python, by the parsers that read every other value.
DROP FUNCTION audience_members;
DROP TYPE audience_condition;

-- The users with keys in (after, until] who are in the topic or upload, or all if both are NULL, before conditions.
CREATE FUNCTION audience_candidates(topic text, upload integer, after bigint, until bigint)
RETURNS TABLE (key bigint, id text, timezone text, locale text, attributes jsonb, params jsonb)
LANGUAGE sql STABLE AS $$
    SELECT u.key, u.id, u.timezone, u.locale, u.attributes, NULL::jsonb FROM users u
    WHERE $1 IS NULL AND $2 IS NULL AND u.key > $3 AND u.key <= $4 AND u.id IS NOT NULL
    UNION ALL
    SELECT u.key, u.id, u.timezone, u.locale, u.attributes, listed.params
    FROM (
        SELECT s.user_key, NULL::jsonb AS params FROM subscriptions s
        WHERE s.topic = $1 AND s.user_key > $3 AND s.user_key <= $4
        UNION ALL
        SELECT r.user_key, r.params FROM upload_rows r WHERE r.upload = $2 AND r.user_key > $3 AND r.user_key <= $4
    ) listed,
    -- The LIMIT keeps this a look-up by key, or a small topic could scan every user.
    LATERAL (SELECT * FROM users WHERE users.key = listed.user_key LIMIT 1) u
    WHERE u.id IS NOT NULL
$$;

-- A user's value for a condition's name, as one line of JSON.
CREATE FUNCTION get_condition_value(name text, locale text, timezone text, attributes jsonb)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce((CASE $1 WHEN 'locale' THEN to_jsonb($2) WHEN 'timezone' THEN to_jsonb($3) ELSE $4 -> $1 END)::text, 'null')
$$;
