"""Client methods for campaigns, audience files and notifications to a topic."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from ray_notify_client.base import BaseClient, FileBody, build_path, parse_response
from ray_notify_client.calls.notifications import RecipientInput
from ray_notify_client.drivers import api_method
from ray_notify_client.model.campaigns import (
    Broadcast,
    Campaigns,
    CampaignSpec,
    CampaignState,
    CampaignStatus,
    Forecast,
    Resent,
    TrialSent,
    Upload,
)
from ray_notify_client.model.errors import InvalidError
from ray_notify_client.retry import Steps


class CampaignCalls(BaseClient):
    @api_method
    def upload_audience(
        self, file: str | PathLike[str], *, template: str, format: str | None = None
    ) -> Steps[Upload]:
        """Upload a file, and return its `id` for `Audience(upload=...)`. `format` defaults to the file's suffix."""
        file = Path(file)
        query = {"template": template, "format": format or file.suffix[1:].lower() or None}
        request = self._build_request("POST", build_path("audiences", "upload"), query=query, is_slow=True)
        request.stream = body = FileBody(file)
        request.headers.update({"Content-Type": "application/octet-stream", "Content-Length": str(body.size)})
        return parse_response(Upload, (yield from self._send_request(request)))

    @api_method
    def dry_run(self, spec: CampaignSpec, *, sample: int | None = None) -> Steps[Forecast]:
        """Forecast reach, cost and duration. With `sample`, extrapolate from about that many users."""
        path = build_path("campaigns", "dry-run")
        return self._request_json(Forecast, "POST", path, spec, query={"sample": sample}, is_slow=True)

    @api_method
    def test_campaign(self, spec: CampaignSpec, *, to: Sequence[RecipientInput]) -> Steps[list[str]]:
        """Send a test to up to 20 recipients, and return the ids once each has an outcome, or after 10 s.

        `notification(id)` gives that outcome, which may be that the test was suppressed.
        """
        path = build_path("campaigns", "test")
        body = {"campaign": spec, "to": to}
        result = yield from self._request_json(TrialSent, "POST", path, body, is_slow=True, idempotent=False)
        return result.ids

    @api_method
    def launch_campaign(self, spec: CampaignSpec) -> Steps[CampaignStatus]:
        """Launch once for each `spec.name`. Reusing a name with other content raises `ConflictError`."""
        return self._request_json(CampaignStatus, "POST", build_path("campaigns"), spec, is_slow=True)

    @api_method
    def notify_topic(
        self, topic: str, message: Broadcast, *, idempotency_key: str | None = None
    ) -> Steps[CampaignStatus]:
        """Notify a topic's subscribers, as a campaign. A lost response is retried only with `idempotency_key`."""
        path = build_path("topics", topic, "notifications")
        request = self._build_request("POST", path, message, is_slow=True)
        if (key := idempotency_key) is not None:
            if not (key.isascii() and key.isprintable() and key == key.strip()):
                raise InvalidError(
                    "idempotency_key is sent as a header: expected printable ASCII without outer spaces"
                )
            request.headers["Idempotency-Key"] = key
        response = yield from self._send_request(request, idempotent=bool(key))
        return parse_response(CampaignStatus, response)

    @api_method
    def campaigns(
        self, *, state: CampaignState | None = None, limit: int | None = None
    ) -> Steps[list[CampaignStatus]]:
        """List campaigns, newest first."""
        query = {"state": state, "limit": limit}
        result = yield from self._request_json(Campaigns, "GET", build_path("campaigns"), query=query)
        return result.campaigns

    @api_method
    def campaign(self, name: str) -> Steps[CampaignStatus]:
        return self._request_json(CampaignStatus, "GET", build_path("campaigns", name))

    @api_method
    def approve_campaign(self, name: str) -> Steps[CampaignStatus]:
        """Release the rest of the audience after the canary."""
        return self._request_action(name, "approve")

    @api_method
    def pause_campaign(self, name: str) -> Steps[CampaignStatus]:
        return self._request_action(name, "pause")

    @api_method
    def resume_campaign(self, name: str) -> Steps[CampaignStatus]:
        return self._request_action(name, "resume")

    @api_method
    def cancel_campaign(self, name: str) -> Steps[CampaignStatus]:
        return self._request_action(name, "cancel")

    @api_method
    def resend_campaign(self, name: str) -> Steps[int]:
        """Resend to the users whose state is shed, expired, failed or dead, or whose gateway was missing.

        Returns the number of users who are queued again.
        """
        path = build_path("campaigns", name, "resend")
        return (yield from self._request_json(Resent, "POST", path, is_slow=True, idempotent=False)).resent

    def _request_action(self, name: str, action: str) -> Steps[CampaignStatus]:
        return self._request_json(CampaignStatus, "POST", build_path("campaigns", name, action))
