"""Parses an outbox's rows and submits them to intake, for the relay and for a replay of its dead letters."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson
from pydantic import ValidationError

from ray_notify.catalog.published import Catalog
from ray_notify.intake.accept import Accepted, Submission, UnknownUserError, accept_notifications
from ray_notify.intake.cancel import cancel_by_key_hashes, request_cancellation, store_cancellations
from ray_notify.intake.validation import is_secret
from ray_notify.model.errors import InvalidError, NotifyError
from ray_notify.model.request_json import parse_request_json
from ray_notify.model.requests import MAX_OUTBOX_ROW_LENGTH, Cancellation, Notification
from ray_notify.model.settings import Settings
from ray_notify.model.validation import format_validation_error
from ray_notify.store.backend import UNAVAILABLE_ERRORS, Backend

log = logging.getLogger(__name__)

_MAX_CAUSE_LENGTH = 300


class OutboxRow(NamedTuple):
    id: str
    requested_at: float
    template: str
    text: str
    not_before: float = 0


class IntakeInternalError(NotifyError):
    """Intake raised an unexpected exception for this row."""


async def submit_outbox_rows(
    backend: Backend, catalog: Catalog, outbox_name: str, rows: Sequence[OutboxRow]
) -> list[Accepted | NotifyError | None]:
    """Return a result for each row, or None for a cancellation. Submitting a row again has no effect."""
    source = f"outbox {outbox_name}"
    parsed = [_parse_row(row, source) for row in rows]
    cancellations = [
        (item, row) for item, row in zip(parsed, rows, strict=True) if type(item) is Cancellation
    ]
    # Stored first, so that the router also cancels a notification of this batch.
    key_hashes = await store_cancellations(
        backend, [(item.cancel, row.requested_at) for item, row in cancellations if item.cancel]
    )
    submissions = [item for item in parsed if type(item) is Submission]
    results = iter(await _accept_with_bisection(backend, catalog, submissions))
    await cancel_by_key_hashes(backend, key_hashes)
    await request_cancellation(backend, [int(item.cancel_id) for item, _ in cancellations if item.cancel_id])
    return [
        next(results) if type(item) is Submission else item if isinstance(item, NotifyError) else None
        for item in parsed
    ]


def _parse_row(row: OutboxRow, source: str) -> Submission | Cancellation | NotifyError:
    if len(row.text) > MAX_OUTBOX_ROW_LENGTH:
        return InvalidError(f"the notification is over {MAX_OUTBOX_ROW_LENGTH:,} characters")
    if (fields := parse_json_object(row.text)) is None:
        return InvalidError(
            "the notification must be a JSON object, with limited nesting depth and number range"
        )
    try:
        if "cancel" in fields or "cancel_id" in fields:
            return Cancellation.model_validate(fields)
        if fields.get("idempotency_key") is None:
            fields["idempotency_key"] = row.id
        return Submission(Notification.model_validate(fields), source, row.requested_at, row.not_before)
    except ValidationError as error:
        return InvalidError(format_validation_error(error))


def parse_json_object(text: str) -> dict[str, Any] | None:
    try:
        value = parse_request_json(text)
    except orjson.JSONDecodeError:
        return None
    return value if isinstance(value, dict) else None


def has_secret_params(settings: Settings, catalog: Catalog, fields: dict[str, Any]) -> bool:
    template = catalog.templates.get(str(fields.get("template")))
    return template is not None and is_secret(settings, template, str(fields.get("category")))


def format_dead_letter_cause(error: NotifyError) -> str:
    """The cause omits the user id, so that dead letters can be grouped by it."""
    return "unknown user" if isinstance(error, UnknownUserError) else str(error)[:_MAX_CAUSE_LENGTH]


async def _accept_with_bisection(
    backend: Backend, catalog: Catalog, submissions: list[Submission]
) -> list[Accepted | NotifyError]:
    """If intake raises an unexpected exception, split the batch so that the failing row blocks no other."""
    try:
        return await accept_notifications(backend, catalog, submissions) if submissions else []
    except UNAVAILABLE_ERRORS:
        raise
    except Exception as error:
        if half := len(submissions) // 2:
            results = await _accept_with_bisection(backend, catalog, submissions[:half])
            return results + await _accept_with_bisection(backend, catalog, submissions[half:])
        log.exception("intake failed on a row of %s", submissions[0].source)
        return [IntakeInternalError(f"intake failed with {type(error).__name__}")]
