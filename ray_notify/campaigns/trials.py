"""Sends a campaign's message as a test, and builds the params for its preview."""

import asyncio
import secrets
import time
from typing import Any

from ray_notify.campaigns.audiences import sql
from ray_notify.campaigns.planning import CampaignPlan, get_secret_params, plan_campaign
from ray_notify.catalog.published import Catalog
from ray_notify.intake.accept import Submission, UnknownUserError, accept_notifications
from ray_notify.model.campaigns import CampaignSpec, Trial, TrialOutcome, TrialSent
from ray_notify.model.encryption import StoredParams
from ray_notify.model.errors import NotifyError
from ray_notify.model.requests import Notification
from ray_notify.model.states import State
from ray_notify.outcomes.status import get_notification_status
from ray_notify.store.backend import Backend
from ray_notify.store.postgres import fetch_dict
from ray_notify.templates.examples import get_example_param

OUTCOME_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.05
_PENDING_STATES = (State.QUEUED.label, State.RETRYING.label)


async def build_preview_params(
    backend: Backend, catalog: Catalog, spec: CampaignSpec, user_id: str | None
) -> dict[str, Any]:
    """Use the uploaded row of `user_id` if there is one. Secret params always get example values."""
    plan = await plan_campaign(backend.general_pool, backend.settings, catalog, spec, time.time())
    rows = await fetch_dict(backend.general_pool, sql.list_user_params, plan.source.upload_key, [user_id])
    return await _build_params(backend, plan, rows.get(user_id), with_secrets=False)


async def send_test(backend: Backend, trial: Trial, catalog: Catalog | None = None) -> TrialSent:
    """Send the campaign's message outside budgets and quiet hours, and wait for each outcome."""
    catalog, spec = catalog or Catalog(backend), trial.campaign
    plan = await plan_campaign(backend.general_pool, backend.settings, catalog, spec, time.time())
    user_ids = [to if isinstance(to, str) else to.id for to in trial.to]
    rows = await fetch_dict(backend.general_pool, sql.list_user_params, plan.source.upload_key, user_ids)
    submissions = []
    for to, user_id in zip(trial.to, user_ids, strict=True):
        if isinstance(to, str) and to not in rows:
            raise UnknownUserError(to, 0)  # raised before any recipient is submitted
        request = Notification(
            to=to,
            template=spec.template,
            # A row's secrets go only to its user's stored addresses, never to one that the caller names.
            params=await _build_params(backend, plan, rows.get(user_id), with_secrets=isinstance(to, str)),
            category=spec.category,
            channels=spec.channels,
            idempotency_key=secrets.token_hex(),  # never a duplicate, as the template may have changed
        )
        submissions.append(Submission(request, is_test=True))
    notification_ids = []
    for result in await accept_notifications(backend, catalog, submissions):
        if isinstance(result, NotifyError):
            raise result
        notification_ids.append(result.id)
    deadline = time.monotonic() + OUTCOME_TIMEOUT_SECONDS
    outcomes = []
    for notification_id, to, user_id in zip(notification_ids, trial.to, user_ids, strict=True):
        status = await _wait_for_outcome(backend, notification_id, deadline)
        deliveries = [delivery for delivery in status["deliveries"] if delivery["state"] == status["state"]]
        outcomes.append(
            TrialOutcome(
                id=str(notification_id),
                to=to if isinstance(to, str) else to.email or to.phone or "",
                state=status["state"],
                reason=status["reason"],
                channels=sorted({delivery["channel"] for delivery in deliveries}),
                has_sample_params=plan.has_user_params and rows.get(user_id) is None,
            )
        )
    return TrialSent(ids=list(map(str, notification_ids)), outcomes=outcomes)


async def _build_params(
    backend: Backend, plan: CampaignPlan, user_row: StoredParams | None, *, with_secrets: bool
) -> dict[str, Any]:
    """Without `user_row`, use the upload's first row, with example values in place of its secrets."""
    row = user_row
    if row is None:
        row = await backend.general_pool.fetchval(sql.get_first_params, plan.source.upload_key)
    params = backend.cipher.decrypt_params(row or {})
    if with_secrets and user_row is not None:
        return plan.params | params
    secret_names = get_secret_params(backend.settings, plan.template, plan.category) & params.keys()
    examples = {name: get_example_param(name, plan.template.params[name]) for name in secret_names}
    return plan.params | params | examples


async def _wait_for_outcome(backend: Backend, notification_id: int, deadline: float) -> dict[str, Any]:
    while True:
        status = await get_notification_status(backend, notification_id)
        if status["state"] not in _PENDING_STATES or time.monotonic() > deadline:
            return status
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
