import os
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from ray_notify.cli.lifecycle import copy_starter
from ray_notify.embedded import programs
from ray_notify.model.settings import Settings, load_settings
from ray_notify.store.keys import create_key
from tests.conftest import CATEGORIES_WITHOUT_QUIET_HOURS, merge_tables
from tests.guides.support import GuideRunner, parse_block_settings, read_code_blocks, write_settings


def pytest_configure(config):
    config.addinivalue_line("markers", "page(path, section=None): the part of docs/ that the test runs")


@pytest.fixture
def shell_env(tmp_path, monkeypatch):
    """Change to `tmp_path`, add the guides' programs to PATH, and restore the environment after the test."""
    monkeypatch.chdir(tmp_path)
    path = (
        Path(sys.executable).parent,
        programs.install_package(programs.POSTGRES_SPEC) / "bin",
        os.environ["PATH"],
    )
    with mock.patch.dict(os.environ, PATH=os.pathsep.join(map(str, path))):
        yield os.environ


@pytest.fixture
def code_blocks(request):
    return read_code_blocks(*request.node.get_closest_marker("page").args)


@pytest.fixture
async def settings(
    request, code_blocks, shell_env, tmp_path, database_factory, redis_server, shared_simulator
):
    """Merge the page's settings into the starter's, with `simulate` off and the simulator's credentials."""
    copy_starter(tmp_path)
    shell_env["DATABASE_URL"] = await database_factory()
    if "outboxes" in parse_block_settings(code_blocks):
        shell_env["SHOP_DATABASE_URL"] = await database_factory()
    table = tomllib.loads((tmp_path / "notify.toml").read_text()) | {
        "database_url": "${DATABASE_URL}",
        "redis_url": redis_server.url,
        "public_url": "https://notify.example.com",
    }
    marker = request.node.get_closest_marker("settings")
    for overrides in (
        {"categories": CATEGORIES_WITHOUT_QUIET_HOURS},
        parse_block_settings(code_blocks),
        marker.kwargs if marker else {},
    ):
        table = merge_tables(table, overrides)
    for name, gateway in shared_simulator.simulated(Settings.model_validate(table)).gateways.items():
        table["gateways"][name] = gateway.model_dump(exclude_unset=True, exclude_none=True)
        assert "127.0.0.1" in (gateway.endpoint or gateway.host)
    return load_settings(write_settings(tmp_path, table | {"simulate": False}))


@pytest.fixture
def runner(code_blocks, idle_system):
    guide_runner = GuideRunner(code_blocks, idle_system.settings.api.port)
    yield guide_runner
    assert not guide_runner.remaining_blocks


@pytest.fixture
async def api_key(shell_env, api, idle_system):
    shell_env["NOTIFY_KEY"] = await create_key(idle_system.backend, "reader", ["admin"])
