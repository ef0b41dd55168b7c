"""Logs as JSON lines. An exception's message may quote an address or a text, so only its type and stack are logged."""

import json
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

log = logging.getLogger(__name__)
_MAX_LOGGED_EXCEPTIONS = 8


class RedactedError(Exception):
    """Replaces an exception that would reach Ray, which would log its message and show it in the dashboard."""


class JsonLinesFormatter(logging.Formatter):
    def __init__(self, actor_name: str) -> None:
        super().__init__()
        self._actor_name = actor_name

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "actor": self._actor_name,
            "source": f"{record.name}:{record.lineno}",
            "message": _format_redacted_message(record),
        }
        if record.exc_info and record.exc_info[1]:
            line["errors"] = _describe_exception(record.exc_info[1])
        return json.dumps(line)


def _format_redacted_message(record: logging.LogRecord) -> str:
    if not record.name.startswith("ray_notify."):
        return "withheld: a library wrote it"
    arguments = record.args if isinstance(record.args, tuple) else ()
    redacted = tuple(
        type(value).__name__ if isinstance(value, BaseException) else value for value in arguments
    )
    return str(record.msg) % redacted if redacted else str(record.msg)


def _describe_exception(error: BaseException) -> list[dict[str, Any]]:
    """Describe `error`, then its causes and the members of its exception groups."""
    pending, descriptions = [error], list[dict[str, Any]]()
    while pending and len(descriptions) < _MAX_LOGGED_EXCEPTIONS:
        error = pending.pop(0)
        frames = traceback.walk_tb(error.__traceback__)
        stack = [f"{frame.f_code.co_filename}:{line} {frame.f_code.co_name}" for frame, line in frames]
        codes = {key: code for key in ("sqlstate", "errno") if (code := getattr(error, key, None))}
        descriptions.append({"type": type(error).__name__, **codes, "stack": stack})
        pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        pending += filter(None, [error.__cause__ or error.__context__])
    return descriptions


def configure_logging(actor_name: str) -> None:
    """Replace this process's log handlers."""
    handler = logging.StreamHandler(sys.__stderr__)  # Serve redirects sys.stderr to a buffered log
    handler.setFormatter(JsonLinesFormatter(actor_name))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("ray_notify").setLevel(logging.INFO)
    logging.captureWarnings(True)


@contextmanager
def redact_exceptions(operation: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.exception("%s failed", operation)
        raise RedactedError(f"{type(error).__name__}: see the worker's log") from None
