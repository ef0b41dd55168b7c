import pytest

from ray_notify.simulator import Simulator
from tests.simulator.helpers import build_settings


@pytest.fixture(autouse=True)
def _no_instance_metadata(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def shared_simulator(tmp_path_factory):
    with Simulator(tmp_path_factory.mktemp("simulator") / "trial [2]'s") as simulator:
        yield simulator


@pytest.fixture
def simulator(shared_simulator):
    shared_simulator.reset()
    yield shared_simulator
    assert (shared_simulator.folder / "simulator.log").read_text() == ""


@pytest.fixture
def gateways(simulator):
    return simulator.simulated(build_settings(), certificates=["legacy", "legacy2"]).gateways
