import httpx
import pytest

from ray_notify.console.app import build_app
from tests.console.support import ConsoleClient
from tests.system import run_api_server


@pytest.fixture
async def api(idle_system):
    """Serve the API with the console, and link the simulator's directory to the path that `up` uses."""
    state_directory = idle_system.settings.state_dir
    state_directory.mkdir(parents=True, exist_ok=True)
    (state_directory / "simulator").symlink_to(idle_system.simulator.folder)
    async with run_api_server(idle_system, build_app) as client:
        yield client


@pytest.fixture
async def console(api, idle_system):
    async with httpx.AsyncClient(base_url=api.base_url, follow_redirects=True, timeout=30) as client:
        yield ConsoleClient(client, idle_system.backend)


@pytest.fixture
async def admin(console):
    await console.sign_in("admin")
    return console
