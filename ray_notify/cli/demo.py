"""`ray-notify demo`: runs the demo scenario on a temporary local deployment."""

import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ray_notify.cli.common import AsJson, print_result, print_table
from ray_notify.model.errors import NotifyError

app = typer.Typer()

_SUMMARY_FORMAT = (
    "\nThe blast sent {messages_per_second:,} messages a second. Meanwhile a code took "
    "{code_median_ms:,} ms from POST to provider, and at worst {code_worst_ms:,} ms."
)


@app.command()
def demo(
    users: Annotated[
        int, typer.Option(min=100, max=1_000_000, help="The number of users in the blast.")
    ] = 100_000,
    keep_running: Annotated[
        bool, typer.Option("--keep", help="Leave it running to explore, until Ctrl-C.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run the whole system against simulated providers, and check its totals against theirs."""
    from ray_notify.cli.demo_scenario import DemoScenario, create_demo_settings
    from ray_notify.cli.lifecycle import describe_deployment
    from ray_notify.cli.local import run_local_deployment
    from ray_notify.embedded import ports

    print("Starting Postgres, Redis, Ray and the simulated providers…", file=sys.stderr)
    with (
        ExitStack() as port_claims,
        TemporaryDirectory(prefix="ray-notify-demo-") as directory,
        run_local_deployment(
            create_demo_settings(Path(directory), ports.claim_ports(ports.API_PORTS, port_claims))
        ) as deployment,
    ):
        scenario = DemoScenario(deployment)
        result = scenario.run_steps(users)
        if as_json:
            print_result(result, as_json)
        else:
            print_table(result["checks"], title="\nTotals")
            print(_SUMMARY_FORMAT.format_map(result))
        if failed_checks := [check["check"] for check in result["checks"] if not check["agrees"]]:
            raise NotifyError(f"the totals disagree: {'; '.join(failed_checks)}")
        if keep_running:
            details = describe_deployment(deployment) | {
                "api_key": scenario.api_key,
                "try": f"ray-notify why u1 --config {directory}",
            }
            print_result(details, as_json)
            sys.stdout.flush()
            print("Running. Ctrl-C stops it, and deletes its directory.", file=sys.stderr)
            with suppress(KeyboardInterrupt):
                deployment.supervise_servers()
