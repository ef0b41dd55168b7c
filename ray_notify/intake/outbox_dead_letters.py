"""Converts an outbox row to a dead letter, which identifies its recipient and has no secret param in clear text."""

from typing import NamedTuple

import orjson

from ray_notify.catalog.published import Catalog
from ray_notify.intake.outbox_rows import has_secret_params, parse_json_object
from ray_notify.model.encryption import DecryptionError
from ray_notify.model.requests import MAX_OUTBOX_ROW_LENGTH, Cancellation, Notification
from ray_notify.model.validation import MAX_USER_ID_LENGTH
from ray_notify.store.backend import Backend
from ray_notify.store.queries import Queries
from ray_notify.users.subjects import hash_recipient
from ray_notify_client.values.decimals import encode_decimal
from ray_notify_client.values.text import remove_invisible_characters

sql = Queries("dead_letters")

_ENCRYPTED_ROW_FIELD = "encrypted_row"
_PUBLIC_FIELDS = {*Notification.model_fields, *Cancellation.model_fields} - {"params"}


class DeadLetterContent(NamedTuple):
    user_id: str | None
    fingerprints: str  # a Postgres array literal, because unnest cannot take a list of lists
    payload: str | None


def build_dead_letter_content(backend: Backend, catalog: Catalog, text: str) -> DeadLetterContent:
    """A row with secret params keeps no payload. If its template is unknown, all of its params are encrypted."""
    fields = parse_json_object(text) or {}
    to = fields.get("to")
    user_id = to.get("id") if isinstance(to, dict) else to
    payload: str | None = text
    if (
        not fields
        or has_secret_params(backend.settings, catalog, fields)
        or len(text) > MAX_OUTBOX_ROW_LENGTH
    ):
        payload = None
    elif str(fields.get("template")) not in catalog.templates and not fields.keys() <= _PUBLIC_FIELDS:
        public_fields = {name: fields[name] for name in fields if name in _PUBLIC_FIELDS}
        encrypted = {_ENCRYPTED_ROW_FIELD: backend.cipher.encrypt_params({"text": text})}
        payload = orjson.dumps(public_fields | encrypted, encode_decimal).decode()
    fingerprints = hash_recipient(backend.settings, backend.signer, fields.get("to", fields))
    has_user_id = isinstance(user_id, str | int)
    return DeadLetterContent(
        remove_invisible_characters(str(user_id))[:MAX_USER_ID_LENGTH] if has_user_id else None,
        "{" + ",".join(rf'"\\x{fingerprint.hex()}"' for fingerprint in fingerprints) + "}",
        payload,
    )


def read_dead_letter_text(backend: Backend, payload: str | None) -> str:
    """Return the row's original JSON, or an empty string if it was not kept or cannot be decrypted."""
    fields = parse_json_object(payload or "") or {}
    try:
        if isinstance(encrypted := fields.get(_ENCRYPTED_ROW_FIELD), str):
            return str(backend.cipher.decrypt_params(encrypted)["text"])
    except DecryptionError, ValueError:
        return ""
    return payload or ""


async def upgrade_dead_letters(backend: Backend) -> None:
    """Fingerprint and encrypt the dead letters of format version 1, which a SQL migration cannot do."""
    catalog = Catalog(backend)
    while records := await backend.general_pool.fetch(sql.list_dead_letters_without_fingerprints):
        await catalog.refresh_templates()
        contents = [
            (id, *build_dead_letter_content(backend, catalog, text or "")[1:]) for id, text in records
        ]
        await backend.general_pool.executemany(sql.set_content, contents)
