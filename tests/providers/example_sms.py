"""A complete SMS provider for a fictional API, to copy when you add one. `test_new_provider.py` tests it.

The API accepts a message at `POST /messages`, and then posts its status to the message's `callback_url`,
with an HMAC of that URL and the body in `X-Signature`.
"""

import hmac
from collections.abc import Mapping
from typing import Literal

import orjson
import zttp
from pydantic import SecretStr

from ray_notify.model.errors import InvalidError, UnavailableError
from ray_notify.model.gateways import SmsGatewaySettings
from ray_notify.model.messages import ACCEPTED, Message, SendResult, SendResultKind
from ray_notify.providers.base import ProviderCallbacks
from ray_notify.providers.events import CallbackParser, EventKind, ProviderEvent
from ray_notify.providers.transport.http1 import HttpProvider, fetch_url
from ray_notify.providers.transport.responses import Headers, get_retry_after, parse_json_object

_EVENT_KINDS_BY_STATUS: dict[str, EventKind] = {"delivered": "delivered", "undelivered": "failed"}


# A built-in provider's settings class goes in `ray_notify/model/gateways.py`, with its registry line.
class ExampleSmsSettings(SmsGatewaySettings):
    provider_class = "tests.providers.example_sms:ExampleSms"
    callback_parser_class = "tests.providers.example_sms:ExampleSmsCallbackParser"
    credential_keys = ("api_key",)

    provider: Literal["example_sms"]
    api_key: SecretStr | None = None  # optional, because `simulate = true` drops the `credential_keys`
    sender: str


def _get_api_key(settings: ExampleSmsSettings) -> str:
    return settings.api_key.get_secret_value() if settings.api_key else ""


class ExampleSms(HttpProvider):
    def __init__(self, settings: ExampleSmsSettings, callbacks: ProviderCallbacks) -> None:
        super().__init__(settings, callbacks, "https://api.sms.invalid", "/messages")
        self._sender = settings.sender
        self._authorization = f"Bearer {_get_api_key(settings)}"

    def encode_message(self, message: Message) -> bytes:
        return orjson.dumps(
            {
                "from": self._sender,
                "to": message.address,
                "text": message.content.body,
                "expires_at": int(message.expires_at),
                "callback_url": f"{self.callbacks.callback_url}/{message.reference}",
            }
        )

    def build_headers(self, body: bytes) -> Headers:
        return [(b"Authorization", self._authorization.encode()), (b"Content-Type", b"application/json")]

    def classify_response(self, status: int, headers: zttp.HeaderBlock, body: bytes) -> SendResult:
        reason = f"http_{status}"  # stored, so never the body, which may contain the phone number
        if status == 202:
            return ACCEPTED
        if status == 400:
            return SendResult(SendResultKind.PERM, reason, "address")
        if status == 429:
            return SendResult(SendResultKind.THROTTLE, reason, retry_after=get_retry_after(headers))
        if 300 <= status < 500:
            return SendResult(SendResultKind.CONFIG, reason)
        return SendResult(SendResultKind.UNKNOWN, reason)  # not RETRY: the message may have been sent

    async def check_credentials(self) -> str:
        self.validate_settings()
        headers = {"Authorization": self._authorization}
        response = await fetch_url(f"{self.endpoint}/account", self.tls, self.timeout, headers)
        if not response.is_success:
            error_class = InvalidError if response.status_code == 401 else UnavailableError
            raise error_class(f"Example SMS responded to api_key with {response.status_code}")
        return "Example SMS accepted api_key"


class ExampleSmsCallbackParser(CallbackParser[ExampleSmsSettings]):
    async def parse_callback(
        self, url_suffix: str, headers: Mapping[str, str], body: bytes
    ) -> list[ProviderEvent]:
        key = _get_api_key(self.settings).encode()
        expected = hmac.new(key, (self.callback_url + url_suffix).encode() + body, "sha256").hexdigest()
        if not key or not hmac.compare_digest(expected.encode(), headers.get("x-signature", "").encode()):
            raise InvalidError("the Example SMS signature does not match")
        status = str(parse_json_object(body).get("status"))
        if (kind := _EVENT_KINDS_BY_STATUS.get(status)) is None:
            return []
        reference = url_suffix.removeprefix("/")
        reason = status if kind == "failed" else ""
        event_id = f"{reference}:{status}"
        return [
            ProviderEvent(kind, reference, address=None, reason=reason, event_id=event_id, occurred_at=None)
        ]
