"""Client methods for system status, pauses, dead letters and reports."""

from datetime import date
from typing import TypedDict, Unpack

from ray_notify_client.base import BaseClient, build_path
from ray_notify_client.drivers import api_method
from ray_notify_client.model.dead_letters import (
    Letter,
    LetterFilter,
    LetterGroup,
    LetterPage,
    LetterPreview,
    Purged,
    PurgeRequest,
    Replayed,
    ReplayRequest,
)
from ray_notify_client.model.errors import InvalidError
from ray_notify_client.model.operations import Brakes, PauseScope, SystemStatus
from ray_notify_client.model.reports import GroupBy, Report
from ray_notify_client.retry import Steps


class ReportOptions(TypedDict, total=False):
    by: GroupBy
    since: date | None
    until: date | None
    campaign: str | None
    category: str | None


def _build_filter_query(filters: LetterFilter | None) -> dict[str, object]:
    if filters and filters.ids == []:
        raise InvalidError("ids is empty, and a query string would encode that as no filter")
    return dict(filters or {})


class OperationCalls(BaseClient):
    @api_method
    def status(self) -> Steps[SystemStatus]:
        """Return the current state of the lanes, gateways and outboxes."""
        return self._request_json(SystemStatus, "GET", build_path("status"))

    @api_method
    def pause(self, scope: PauseScope, name: str = "all") -> Steps[list[str]]:
        """Pause sending for `scope` and `name`, and return every active pause as "scope:name"."""
        return (yield from self._request_json(Brakes, "PUT", build_path("brakes", scope, name))).brakes

    @api_method
    def resume(self, scope: PauseScope, name: str = "all") -> Steps[list[str]]:
        """Remove the pause with this `scope` and `name`, and return the pauses that remain."""
        return (yield from self._request_json(Brakes, "DELETE", build_path("brakes", scope, name))).brakes

    @api_method
    def dead_letter_groups(self, chosen: LetterFilter | None = None) -> Steps[list[LetterGroup]]:
        """Count dead letters by source, origin and cause, largest group first."""
        query = _build_filter_query(chosen)
        return self._request_json(list[LetterGroup], "GET", build_path("dead-letters", "groups"), query=query)

    @api_method
    def dead_letters(self, page: LetterPage | None = None) -> Steps[list[Letter]]:
        query = _build_filter_query(page)
        return self._request_json(list[Letter], "GET", build_path("dead-letters"), query=query)

    @api_method
    def dead_letter(self, id: int) -> Steps[LetterPreview]:
        return self._request_json(LetterPreview, "GET", build_path("dead-letters", id))

    @api_method
    def replay_dead_letters(self, request: ReplayRequest) -> Steps[Replayed]:
        """Queue dead letters again. The gate checks them again, and users who have the message are skipped."""
        path = build_path("dead-letters", "replay")
        return self._request_json(Replayed, "POST", path, request, is_slow=True, idempotent=False)

    @api_method
    def purge_dead_letters(self, request: PurgeRequest) -> Steps[int]:
        path = build_path("dead-letters", "purge")
        result = yield from self._request_json(Purged, "POST", path, request, is_slow=True, idempotent=False)
        return result.purged

    @api_method
    def report(self, **options: Unpack[ReportOptions]) -> Steps[Report]:
        return self._request_json(Report, "GET", build_path("reports"), query=options, is_slow=True)

    @api_method
    def report_csv(self, **options: Unpack[ReportOptions]) -> Steps[bytes]:
        """Return the report as CSV, in UTF-8 with a byte-order mark for spreadsheets."""
        request = self._build_request("GET", build_path("reports.csv"), query=options, is_slow=True)
        return (yield from self._send_request(request)).content
