"""`ray-notify outbox`: prints the outbox schema and the status of each outbox."""

import typer

from ray_notify.cli.common import DEFAULT_CONFIG, AsJson, Config, print_result, run_with_backend

app = typer.Typer(name="outbox", help="Transactional outboxes.", no_args_is_help=True)


@app.command()
def schema(config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Print the SQL for an application's database."""
    from ray_notify.outbox import SCHEMA

    print_result({"sql": SCHEMA}, as_json, SCHEMA.rstrip())


@app.command()
def status(config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show each outbox's depth and lag, as the relay last reported them."""
    from ray_notify.operations.status import get_outbox_status

    print_result(run_with_backend(config, get_outbox_status), as_json)
