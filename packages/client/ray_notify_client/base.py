"""Builds the requests and parses the responses of every client method."""

import json
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import cache
from pathlib import Path
from random import Random
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter, ValidationError

from ray_notify_client.encoding import drop_none, encode_json
from ray_notify_client.model import errors
from ray_notify_client.model.validation import format_validation_error
from ray_notify_client.retry import RetrySchedule, Steps, send_with_retries

_SLOW_READ_TIMEOUT_SECONDS = 600.0
_UPLOAD_CHUNK_BYTES = 2**16


def build_path(*segments: str | int) -> str:
    """Join `segments` into an API path, quoting each so that it remains one segment."""
    if any(segment in ("", None) for segment in segments):
        raise errors.InvalidError("an id, name or token may not be empty")
    try:
        quoted = [quote(str(segment), safe="") for segment in segments]
    except UnicodeError:
        raise errors.InvalidError("an id, name or token must be valid Unicode") from None
    # httpx and proxies would resolve "." and "..".
    return "/v1/" + "/".join(part if part.strip(".") else "%2E" * len(part) for part in quoted)


class FileBody(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A request body that streams a file in chunks, from its start on each attempt."""

    def __init__(self, file: Path) -> None:
        self._file, self.size = file, file.stat().st_size

    def __iter__(self) -> Iterator[bytes]:
        with self._file.open("rb") as stream:
            while chunk := stream.read(_UPLOAD_CHUNK_BYTES):
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


class BaseClient:
    """The connection options and request helpers that the classes in `calls` share."""

    def __init__(self, url: str, key: str, timeout: float, retry_for: float) -> None:
        if not re.fullmatch(r"https?://[^\s/?#]+(/[^\s?#]*)?", url):
            raise errors.InvalidError("url: expected a base URL such as http://127.0.0.1:8000")
        if not re.fullmatch(r"[!-~]+", key := (key or "").strip()):
            raise errors.InvalidError("key: expected an API key from `ray-notify keys create`")
        if not (timeout > 0 and retry_for >= 0):
            raise errors.InvalidError("timeout must be over 0 seconds, and retry_for at least 0")
        self._url, self._key, self._timeout, self._retry_for = url.rstrip("/"), key, timeout, retry_for

    def _create_retry_schedule(self) -> RetrySchedule:
        return RetrySchedule(time.monotonic() + self._retry_for, Random())

    def _build_request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, Any] | None = None,
        is_slow: bool = False,
    ) -> httpx.Request:
        """`is_slow` extends the read timeout, for work that grows with the data, such as a dry run."""
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        timeout = httpx.Timeout(self._timeout, read=max(self._timeout, _SLOW_READ_TIMEOUT_SECONDS * is_slow))
        try:
            return httpx.Request(
                method,
                self._url + path,
                params=json.loads(encode_json(drop_none(query))) if query else None,
                headers=headers,
                content=None if body is None else encode_json(body),
                extensions={"timeout": timeout.as_dict()},
            )
        except httpx.InvalidURL as error:
            raise errors.InvalidError(str(error)) from None

    def _send_request(self, request: httpx.Request, *, idempotent: bool = True) -> Steps[httpx.Response]:
        return send_with_retries(request, self._create_retry_schedule(), idempotent=idempotent)

    def _request_json[T](
        self,
        response_type: type[T],
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, Any] | None = None,
        is_slow: bool = False,
        idempotent: bool = True,
    ) -> Steps[T]:
        request = self._build_request(method, path, body, query=query, is_slow=is_slow)
        response = yield from self._send_request(request, idempotent=idempotent)
        return parse_response(response_type, response)

    def _request_no_content(self, method: str, path: str) -> Steps[None]:
        yield from self._send_request(self._build_request(method, path))


@cache
def _get_type_adapter(response_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(response_type)


def parse_response[T](response_type: type[T], response: httpx.Response) -> T:
    try:
        result: T = _get_type_adapter(response_type).validate_json(response.content)  # type: ignore[arg-type]
    except ValidationError as error:
        raise errors.NotifyError(
            f"the response does not match this client's schema: {format_validation_error(error)}"
        ) from None
    return result
