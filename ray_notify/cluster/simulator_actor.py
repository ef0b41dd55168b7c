"""Hosts the simulator on the head of a cluster whose settings have `simulate = true`."""

import time
from typing import Any

import ray
from ray.exceptions import RaySystemError

from ray_notify.cluster.actor_registry import NAMESPACE
from ray_notify.host.state import create_directory
from ray_notify.model.settings import Settings
from ray_notify.ray_internals import HEAD_RESOURCE
from ray_notify.simulator import Simulator

_EXIT_TIMEOUT_SECONDS = 30


class SimulatorActor:
    def __init__(self, settings: Settings) -> None:
        create_directory(settings.state_dir)
        self._simulator = _create_simulator(settings).start()

    def simulated(self, settings: Settings) -> Settings:
        """The actor outlives upgrades, so this method keeps the name that earlier releases gave it."""
        return self._simulator.simulated(settings, feedback=True)


def connect_to_simulator(settings: Settings) -> Settings:
    """Start the simulator if necessary, and return `settings` with every gateway pointing to it."""
    try:
        return _register_gateways(settings)
    except RaySystemError:  # it runs code that cannot unpickle these settings, so its record is given up
        stop_simulator(settings)
        return _register_gateways(settings)


def stop_simulator(settings: Settings) -> None:
    ray.kill(_get_or_create_actor(settings))
    # The simulator's process exits shortly after the actor, and holds the port until then.
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    while time.monotonic() < deadline and _create_simulator(settings).running:
        time.sleep(0.1)


def _register_gateways(settings: Settings) -> Settings:
    # If Ray cannot load an earlier release's class, the handle's methods accept only keyword arguments.
    reference = _get_or_create_actor(settings).simulated.remote(settings=settings)
    simulated_settings: Settings = ray.get(reference)
    return simulated_settings


def _create_simulator(settings: Settings) -> Simulator:
    return Simulator(settings.state_dir / "simulator")


def _get_or_create_actor(settings: Settings) -> Any:
    """The actor has its own namespace, so that a deploy does not replace it and lose its record."""
    remote_class: Any = ray.remote(num_cpus=0, max_restarts=-1, resources={HEAD_RESOURCE: 0.001})(
        SimulatorActor
    )
    options = {"name": "simulator", "namespace": f"{NAMESPACE}-simulator", "lifetime": "detached"}
    return remote_class.options(get_if_exists=True, **options).remote(settings)
