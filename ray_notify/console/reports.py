"""The report page and its CSV download."""

from typing import Annotated

from fastapi import APIRouter, Request, Response

from ray_notify.analytics.report import NO_CAMPAIGN_LABEL, build_report
from ray_notify.api import reports as api
from ray_notify.console.rendering import HEADERS, REPORTS, render_page
from ray_notify.console.sessions import ConsoleRequest, drop_blank_fields, require_session
from ray_notify.model.reports import ReportQuery

router = APIRouter()
ReadSession = Annotated[ConsoleRequest, require_session(*REPORTS.scopes)]


@router.get("/reports")
async def show_report(request: Request, session: ReadSession) -> Response:
    query_params = drop_blank_fields(request.query_params)
    report = await build_report(session.services.backend, ReportQuery.model_validate(query_params))
    return await render_page(
        request, "reports", report=report, query_params=query_params, no_campaign_label=NO_CAMPAIGN_LABEL
    )


@router.get("/reports.csv")
async def download_report_csv(request: Request, session: ReadSession) -> Response:
    query = ReportQuery.model_validate(drop_blank_fields(request.query_params))
    response = await api.get_report_as_csv(query, session.services)
    response.headers.update(HEADERS)
    return response
