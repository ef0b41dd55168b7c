"""The query and the response of a report. docs/analytics.md defines each statistic."""

from datetime import date
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from ray_notify_client.model.validation import StrictModel

GroupBy = Literal["campaign", "category", "channel", "day"]


class ReportQuery(StrictModel):
    """Days are in UTC, and inclusive. With no day and no campaign given, the report starts 30 days ago."""

    by: GroupBy = "category"
    since: date | None = None
    until: date | None = None
    campaign: str | None = Field(default=None, max_length=200)
    category: str | None = Field(default=None, max_length=200)

    @model_validator(mode="after")
    def _check_date_order(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError(f"since {self.since} is after until {self.until}")
        return self


class Rate(BaseModel):
    """`value` is `count` / `of`. `coverage` is the fraction of the relevant population that `of` includes."""

    value: float | None
    coverage: float | None
    count: int
    of: int


class Funnel(BaseModel):
    total: int
    pending: int
    sent: int  # accepted or delivered
    delivered: int
    opened: int
    clicked: int
    unsubscribed: int
    complaints: int


class Latency(BaseModel):
    """Seconds from being due to the provider's acceptance, at most 2% too high."""

    p50: float | None
    p95: float | None
    p99: float | None
    coverage: float | None


class Cost(BaseModel):
    total: float
    by_gateway: dict[str, float]
    coverage: float | None  # the share of units whose gateway is still in the settings


class Lift(BaseModel):
    """The opt-out rate minus the holdout's, with its 95% confidence interval."""

    difference: float
    low: float
    high: float


class ReportRow(BaseModel):
    name: str
    funnel: Funnel
    states: dict[str, int]
    suppressions: dict[str, int]  # by reason
    failures: dict[str, int]  # every other outcome short of acceptance, by "state:reason"
    latency: Latency
    cost: Cost
    delivery: Rate
    dead_addresses: Rate
    unknown: Rate
    email_opens: Rate
    naive_email_opens: Rate
    clicks: Rate
    sms_deflection: Rate
    sms_saving: float
    opt_outs: Rate
    holdout_opt_outs: Rate
    opt_out_lift: Lift | None


class Report(BaseModel):
    query: ReportQuery
    counts: Literal["notifications", "deliveries"]
    behind_seconds: float  # 0 if the report includes every event before the request
    problem: str | None  # why the export is stalled, if known
    rows: list[ReportRow]
    total: ReportRow
