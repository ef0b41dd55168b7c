-- Queries test the kind of an address, not its channel number: two channels can use one kind. It is computed from
-- the address, so no writer has to set it. Only email addresses and phone numbers have a fingerprint.
CREATE TYPE address_kind AS ENUM ('token', 'email', 'phone');

CREATE FUNCTION get_address_kind(fingerprint bytea, value text) RETURNS address_kind LANGUAGE sql IMMUTABLE
RETURN CASE WHEN fingerprint IS NULL THEN 'token'::address_kind
            WHEN strpos(value, '@') > 0 THEN 'email'::address_kind
            ELSE 'phone'::address_kind END;

DROP INDEX addresses_by_token, former_addresses_by_token;

ALTER TABLE addresses ADD kind address_kind NOT NULL GENERATED ALWAYS AS (get_address_kind(fingerprint, value)) STORED;
ALTER TABLE former_addresses
    ADD kind address_kind NOT NULL GENERATED ALWAYS AS (get_address_kind(fingerprint, value)) STORED;

-- During a deploy the API of the previous release still runs, and its ON CONFLICT clause names `channel = 0`.
CREATE UNIQUE INDEX addresses_by_token ON addresses (value) WHERE kind = 'token' OR channel = 0;
CREATE INDEX former_addresses_by_token ON former_addresses (value) WHERE kind = 'token';
