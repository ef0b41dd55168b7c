"""A simulated instance must not consume the outbox of a live instance."""

import asyncio
import re
from dataclasses import replace
from uuid import uuid4

from typer.testing import CliRunner

from ray_notify.cli.lifecycle import copy_starter
from ray_notify.cli.main import app as cli
from ray_notify.cluster.deploy import _prepare_database
from ray_notify.cluster.deploy_request import DeployRequest
from ray_notify.model.settings import OutboxSettings
from ray_notify.operations.status import get_outbox_status
from tests.live import ACCOUNT_CATEGORY_TOML
from tests.system import wait_until

PENDING_COUNT_QUERY = "SELECT count(*) FROM notify_outbox WHERE retry_at IS NULL"


async def create_relay_url(app):
    """Create a role with only the documented grants, and return its database URL."""
    role = f"relay_{uuid4().hex}"
    await app.db.execute(
        f"CREATE ROLE {role} LOGIN; GRANT SELECT, INSERT, UPDATE, DELETE ON notify_outbox TO {role}"
    )
    return re.sub(r"//\w+@", f"//{role}@", app.url)


async def run_check(directory, url):
    config = directory / "notify.toml"
    config.write_text(f'simulate = true\noutboxes.shop.database_url = "{url}"\n{ACCOUNT_CATEGORY_TOML}')
    return await asyncio.to_thread(CliRunner().invoke, cli, ["check", "--config", str(config)])


async def test_a_simulated_instance_rejects_an_outbox_that_a_live_one_has_read(
    idle_system, app, start_relay, tmp_path, caplog, capsys
):
    backend, row = idle_system.backend, {"to": await idle_system.create_user("ios"), "template": "otp"}
    relay_url = await create_relay_url(app)
    assert relay_url != app.url
    copy_starter(tmp_path / "staging")
    assert "outboxes" not in (await run_check(tmp_path / "staging", relay_url)).output

    async def get_status():
        return (await get_outbox_status(backend))[0]

    async def has_status(depth, has_error):
        status = await get_status()
        return (status["depth"], bool(status["error"])) == (depth, has_error)

    live = {"simulate": False, "outboxes": {"shop": OutboxSettings(database_url=relay_url)}}
    await app.insert_rows(row)
    start_relay("live", replace(backend, settings=backend.settings.model_copy(update=live)))
    await wait_until(lambda: has_status(0, False))
    await idle_system.kill_task("live 0")

    await app.insert_rows(row, row)
    start_relay("simulated")
    await wait_until(lambda: has_status(2, True))
    error = (await get_status())["error"]
    assert "a live instance has read this outbox" in error
    assert [record.getMessage() for record in caplog.records] == [f"outbox shop: {error}"]
    check = await run_check(tmp_path / "staging", relay_url)
    assert check.exit_code == 1 and f"outboxes.shop: {error}" in check.output
    await _prepare_database(DeployRequest(backend.settings))  # the first step of `up` and `deploy`
    assert f"warning: outboxes.shop: {error}" in capsys.readouterr().err
    assert await app.db.fetchval(PENDING_COUNT_QUERY) == 2

    await app.db.execute(error[error.index("DELETE FROM") :])
    await app.wait_until_drained()


async def test_a_running_simulated_relay_stops_once_a_live_one_has_read(idle_system, app, start_relay):
    backend, row = idle_system.backend, {"to": await idle_system.create_user("ios"), "template": "otp"}
    start_relay("simulated")
    await app.insert_rows(row)
    await app.wait_until_drained()
    start_relay("live", replace(backend, settings=backend.settings.model_copy(update={"simulate": False})))
    await wait_until(
        lambda: app.db.fetchval(
            "SELECT count(*) FROM pg_description WHERE objoid = 'notify_outbox'::regclass"
        )
    )
    assert await app.count_outbox_rows() == 0
    await idle_system.kill_task("live 0")
    await app.insert_rows(row)

    async def is_rejected():
        (status,) = await get_outbox_status(backend)
        return status["depth"] == 1 and status["error"]

    await wait_until(is_rejected)
    assert await app.db.fetchval(PENDING_COUNT_QUERY) == 1
