-- name: list_templates_since_version
-- A deleted template keeps its row, with a NULL source, so that caches learn of the deletion.
SELECT name, source, version FROM templates WHERE version > $1 ORDER BY version

-- name: lock_templates
-- Serialises publishers, and returns the current version.
SELECT templates_version FROM installation FOR NO KEY UPDATE

-- name: list_templates_in_use
SELECT template FROM slices WHERE ended_at IS NULL AND template = ANY ($1::text[])
UNION
SELECT template FROM campaigns WHERE state NOT IN ('cancelled', 'finished') AND template = ANY ($1::text[])

-- name: upsert_template
INSERT INTO templates (name, source, version) VALUES ($1, $2, $3)
ON CONFLICT (name) DO UPDATE SET source = excluded.source, version = excluded.version

-- name: set_templates_version
UPDATE installation SET templates_version = $1
