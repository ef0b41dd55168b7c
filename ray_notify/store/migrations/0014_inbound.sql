-- SMS messages sent to a gateway's number.
CREATE TABLE inbound_messages (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    gateway text NOT NULL,
    provider_id text NOT NULL,
    fingerprint bytea NOT NULL,  -- of sender
    user_keys bigint[] NOT NULL,  -- the users with an id who had that number when the message arrived
    sender text NOT NULL,
    recipient text NOT NULL,
    body text NOT NULL,
    media_urls text[] NOT NULL,
    intent text CHECK (intent IN ('stop', 'start', 'help', 'unsubscribe'))
);
CREATE INDEX inbound_messages_by_age ON inbound_messages (at);
CREATE INDEX inbound_messages_by_fingerprint ON inbound_messages (fingerprint);
CREATE INDEX inbound_messages_by_user ON inbound_messages USING gin (user_keys);

ALTER TABLE readers DROP CONSTRAINT readers_feed_check, ADD CHECK (feed IN ('ledger', 'consent', 'inbound'));
