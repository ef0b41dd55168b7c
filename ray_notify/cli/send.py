"""`ray-notify send`, `show` and `cancel`: commands for a single notification."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_notify.cli.common import (
    DEFAULT_CONFIG,
    AsJson,
    Config,
    Params,
    parse_pairs,
    print_result,
    print_table,
    run_with_backend,
)
from ray_notify.model.errors import InvalidError, NotifyError

if TYPE_CHECKING:
    from ray_notify.store.backend import Backend

app = typer.Typer()


@app.command()
def send(
    template: str,
    to: Annotated[str | None, typer.Option(help="A user's id.")] = None,
    email: Annotated[str | None, typer.Option(help="Send to this address only.")] = None,
    phone: Annotated[str | None, typer.Option(help="Send to this number only.")] = None,
    param: Params = None,
    channel: Annotated[
        list[str] | None, typer.Option(help="Replaces the category's channels. Repeatable.")
    ] = None,
    send_at: Annotated[str | None, typer.Option(help="Such as 2030-05-01T09:00:00Z.")] = None,
    delay: Annotated[str | None, typer.Option(help="Such as 15m.")] = None,
    cancel_key: str | None = None,
    idempotency_key: str | None = None,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Send one notification, and print its id."""
    from ray_notify.catalog.published import Catalog
    from ray_notify.intake.accept import Submission, accept_notifications
    from ray_notify.model.requests import Notification
    from ray_notify.model.validation import convert_validation_errors

    if not (to or email or phone):
        raise InvalidError("give --to, --email or --phone")
    fields = {
        "to": {"id": to, "email": email, "phone": phone} if email or phone else to,
        "template": template,
        "channels": channel or None,
        "send_at": send_at,
        "delay": delay,
        "cancel_key": cancel_key,
        "idempotency_key": idempotency_key,
    }

    async def submit_notification(backend: Backend) -> dict[str, Any]:
        catalog = Catalog(backend)
        await catalog.refresh_templates()
        if not catalog.templates:
            raise InvalidError(
                "no template is published yet: run `ray-notify up` or `ray-notify templates publish`"
            )
        params = catalog[template].check_params(parse_pairs(param), from_text=True)
        with convert_validation_errors():
            request = Notification.model_validate(fields | {"params": params})
        (result,) = await accept_notifications(backend, catalog, [Submission(request)])
        if isinstance(result, NotifyError):
            raise result
        return {"id": str(result.id), "replayed": result.replayed}

    response = run_with_backend(config, submit_notification)
    print_result(response, as_json, response["id"])


@app.command("show")
def show_notification(id: str, config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show the state of one notification and its deliveries."""
    from ray_notify.model.ids import parse_notification_id
    from ray_notify.outcomes.status import get_notification_status

    status = run_with_backend(
        config, lambda backend: get_notification_status(backend, parse_notification_id(id))
    )
    print_result(status, as_json, status["state"] + (f" ({status['reason']})" if status["reason"] else ""))
    if status["deliveries"] and not as_json:
        print_table(status["deliveries"])


@app.command()
def cancel(
    id: Annotated[str | None, typer.Argument()] = None,
    key: Annotated[str | None, typer.Option(help="Everything sent with this cancel key.")] = None,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Cancel notifications that have not been sent yet."""
    from ray_notify.intake.cancel import cancel_by_ids, cancel_by_key
    from ray_notify.model.ids import parse_notification_id

    if (id is None) == (key is None):
        raise InvalidError("give an id or --key")
    if key:
        result = run_with_backend(config, lambda backend: cancel_by_key(backend, key))
    else:
        result = run_with_backend(
            config, lambda backend: cancel_by_ids(backend, [parse_notification_id(id or "")])
        )
    lines = [f"Cancelled {len(result.cancelled)}."]
    lines += [f"Removed the event from the digest {id}." for id in result.digests]
    lines += [f"{id} may be in flight: `ray-notify show {id}` gives its outcome." for id in result.in_flight]
    print_result(result.model_dump(), as_json, "\n".join(lines))
