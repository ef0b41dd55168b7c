-- Earlier versions treated some spellings of one phone number, or of one user id, as distinct. This merges them and
-- keeps every opt-out. The flags are those of AddressFlag: 1 dead, 2 stopped, 4 unsubscribed, 8 opted in.

-- Keeps every opt-out of both arguments. An opt-in is kept only if the other side has no opt-out, or has the same opt-in.
CREATE FUNCTION merge_choices(first jsonb, second jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_object_agg(key, value)
    FROM (VALUES (first, second), (second, first)) pair (own, other), jsonb_each(own)
    WHERE value = 'false' OR other -> key = 'true' OR (other @? '$.* ? (@ == false)') IS NOT TRUE
$$;

-- Adds flags and choices to an address. A choice of false for "*" becomes the flag 4, as it is stored.
CREATE FUNCTION merge_address_consent(target bytea, channel text, new_flags integer, new_choices jsonb)
RETURNS void LANGUAGE sql AS $$
    INSERT INTO address_consent (fingerprint, flags) VALUES (target, 0) ON CONFLICT DO NOTHING;
    UPDATE address_consent SET
        flags = flags | new_flags | 4 * coalesce(new_choices @> all_off, false)::integer,
        choices = nullif(merge_choices(
            coalesce(choices, '{}') || CASE WHEN flags & 4 <> 0 THEN all_off ELSE '{}' END,
            coalesce(new_choices, '{}') || CASE WHEN new_flags & 4 <> 0 THEN all_off ELSE '{}' END
        ) - (channel || ':*'), '{}')
    FROM jsonb_build_object(channel || ':*', false) all_off WHERE fingerprint = target;
$$;

-- The installation's secret, padded to one SHA-256 block and XORed with `pad`, as RFC 2104 defines.
CREATE FUNCTION get_hmac_key(pad integer) RETURNS bytea LANGUAGE sql STABLE AS $$
    SELECT decode(string_agg(lpad(to_hex(
        CASE WHEN index < length(secret) THEN get_byte(secret, index) ELSE 0 END # pad
    ), 2, '0'), '' ORDER BY index), 'hex')
    FROM installation, generate_series(0, 63) index
$$;

-- The fingerprint that earlier versions computed for this exact text. Postgres has no HMAC without an extension.
CREATE FUNCTION hash_spelling(spelling text, inner_key bytea, outer_key bytea) RETURNS bytea LANGUAGE sql STABLE AS $$
    SELECT substr(sha256(outer_key || sha256(inner_key || 'address\000'::bytea || convert_to(spelling, 'UTF8'))), 1, 16)
$$;

-- Moves the consent under other spellings of these addresses' numbers to the addresses' fingerprints.
CREATE FUNCTION adopt_legacy_consent(numbers text[], fingerprints bytea[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    inner_key bytea := get_hmac_key(54);
    outer_key bytea := get_hmac_key(92);
    pair record;
    legacy address_consent;
BEGIN
    FOR pair IN
        SELECT DISTINCT given.fingerprint AS target, source
        FROM unnest(numbers, fingerprints) given (number, fingerprint),
            unnest(ARRAY[number, CASE left(number, 3)
                WHEN '+52' THEN '+521' || substr(number, 4)
                WHEN '+54' THEN CASE WHEN number LIKE '+549%' THEN '+54' || substr(number, 5)
                                     ELSE '+549' || substr(number, 4) END
                WHEN '+55' THEN regexp_replace(number, '^(\+55\d\d)9([689]\d{7})$', '\1\2')
            END]) spelling,
            unnest(ARRAY['', 'rcs:', 'whatsapp:']) prefix,
            hash_spelling(prefix || spelling, inner_key, outer_key) source
        WHERE spelling IS NOT NULL AND source <> given.fingerprint
          AND (SELECT true FROM address_consent c WHERE c.fingerprint = source)
        ORDER BY 1, 2
    LOOP
        DELETE FROM address_consent WHERE fingerprint = pair.source RETURNING * INTO legacy;
        CONTINUE WHEN NOT FOUND;
        UPDATE consent_events SET fingerprint = pair.target WHERE fingerprint = pair.source;
        -- A provider may have reported the number as dead because of the spelling, so that flag is not copied.
        PERFORM merge_address_consent(pair.target, 'sms', legacy.flags & ~1, legacy.choices);
        -- A STOP under one spelling withdraws an earlier opt-in under the other, even after a START.
        UPDATE address_consent SET flags = flags & ~8 WHERE fingerprint = pair.target AND (flags & 2 <> 0 OR (
            SELECT NOT enabled FROM consent_events
            WHERE fingerprint = pair.target AND enabled <> (category = 'all') ORDER BY id DESC LIMIT 1
        ));
    END LOOP;
END
$$;

-- Stored numbers: Brazilian mobiles get their ninth digit, and Argentine ones the fingerprint of the form with a 9.
UPDATE addresses SET
    value = regexp_replace(value, '^(\+55[1-9]{2})([689]\d{7})$', '\19\2'),
    fingerprint = hash_spelling(
        regexp_replace(value, '^(\+54|\+55\d\d)', '\19'), (SELECT get_hmac_key(54)), (SELECT get_hmac_key(92))
    )
WHERE channel = 2 AND value ~ '^\+(54[1-3]\d{9}|55[1-9]{2}[689]\d{7})$';

-- If both spellings have an anonymous user, one keeps its old alias, and retention removes it.
UPDATE users u SET alias = a.fingerprint FROM addresses a
WHERE a.user_key = u.key AND a.channel = 2 AND u.alias <> a.fingerprint
  AND NOT EXISTS (SELECT FROM users other WHERE other.alias = a.fingerprint);

SELECT adopt_legacy_consent(array_agg(value), array_agg(fingerprint)) FROM addresses WHERE channel = 2
GROUP BY key / 10000;

-- Consent that matches no stored address has only a hash, so a trigger moves it when its number is next inserted.
ALTER TABLE installation ADD has_legacy_consent boolean NOT NULL DEFAULT false;
UPDATE installation SET has_legacy_consent = EXISTS (
    SELECT FROM address_consent c WHERE NOT EXISTS (SELECT FROM addresses a WHERE a.fingerprint = c.fingerprint)
);

CREATE FUNCTION adopt_consent_of_added_numbers() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT has_legacy_consent FROM installation) THEN
        PERFORM adopt_legacy_consent(array_agg(value), array_agg(fingerprint)) FROM added WHERE channel = 2
        HAVING count(*) > 0;
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER adopt_legacy_consent AFTER INSERT ON addresses REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION adopt_consent_of_added_numbers();

-- The same as remove_invisible_characters in Python. The long list is Unicode's viramas, after which a joiner stays.
CREATE FUNCTION remove_invisible_characters(id text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT regexp_replace(
        regexp_replace(id, '[\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]', '', 'g'),
        '(?<![\u0600-\U0010ffff])[\u200c\u200d]+|(?<![\u200c\u200d'
        '\u094d\u09cd\u0a4d\u0acd\u0b4d\u0bcd\u0c4d\u0ccd\u0d3b\u0d3c\u0d4d\u0dca\u0e3a\u0eba\u0f84\u1039\u103a'
        '\u1714\u1715\u1734\u17d2\u1a60\u1b44\u1baa\u1bab\u1bf2\u1bf3\u2d7f\ua806\ua82c\ua8c4\ua953\ua9c0\uaaf6'
        '\uabed\U00010a3f\U00011046\U00011070\U0001107f\U000110b9\U00011133\U00011134\U000111c0\U00011235'
        '\U000112ea\U0001134d\U000113ce\U000113cf\U000113d0\U00011442\U000114c2\U000115bf\U0001163f\U000116b6'
        '\U0001172b\U00011839\U0001193d\U0001193e\U000119e0\U00011a34\U00011a47\U00011a99\U00011c3f\U00011d44'
        '\U00011d45\U00011d97\U00011f41\U00011f42\U0001612f'
        '])[\u200c\u200d]+(?![\u0600-\U0010ffff])',
        '', 'g'
    )
$$;

-- Remove invisible characters from user ids. If another user has the resulting id, that user gets the duplicate's
-- opt-outs, and the duplicate gets an id by which it can be exported and erased.
DO $$
DECLARE
    marked record;
    original bigint;
    opt_outs jsonb;
BEGIN
    FOR marked IN
        SELECT key, remove_invisible_characters(id) AS id, preferences FROM users
        WHERE octet_length(id) > length(id) AND id <> remove_invisible_characters(id) ORDER BY key
    LOOP
        SELECT key INTO original FROM users WHERE id = marked.id;
        UPDATE users SET id = CASE WHEN original IS NULL AND marked.id <> '' THEN marked.id
                                   ELSE format('%s~duplicate-%s', left(marked.id, 220), key) END
        WHERE key = marked.key;
        SELECT jsonb_object_agg(key, value) INTO opt_outs FROM jsonb_each(marked.preferences) WHERE value = 'false';
        CONTINUE WHEN original IS NULL OR opt_outs IS NULL;
        UPDATE users SET preferences = merge_choices(preferences, opt_outs) WHERE key = original;
        PERFORM merge_address_consent(fingerprint, name, 0, jsonb_object_agg(o.key, o.value))
        FROM addresses a, jsonb_each(opt_outs) o, split_part(o.key, ':', 1) name
        WHERE a.user_key = original AND name = ('{email,sms}'::text[])[a.channel] GROUP BY fingerprint, name;
    END LOOP;
END
$$;
UPDATE dead_letters SET user_id = remove_invisible_characters(user_id) WHERE octet_length(user_id) > length(user_id);
DROP FUNCTION remove_invisible_characters;
