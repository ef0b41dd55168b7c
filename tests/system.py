"""The whole send path in the test's own event loop: real Postgres, Redis and protocols, and no Ray."""

import asyncio
import pickle
import socket
import time
import tomllib
from bisect import bisect_left
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import batched
from pathlib import Path
from random import Random

import httpx
import pytest
import uvicorn

import ray_notify
from ray_notify.api.app import build_app
from ray_notify.catalog.published import Catalog, publish_templates
from ray_notify.catalog.source import check_source, load_sources
from ray_notify.cluster.background_tasks import build_keeper_tasks
from ray_notify.dispatch.dispatcher import Dispatcher
from ray_notify.dispatch.fanout import fan_out
from ray_notify.embedded import ports
from ray_notify.gateway.gateway import Gateway
from ray_notify.gateway.sender import ProviderSender
from ray_notify.intake.accept import Submission, accept_notifications
from ray_notify.model.errors import NotifyError
from ray_notify.model.requests import MAX_BATCH_SIZE, Notification
from ray_notify.model.settings import ApiSettings
from ray_notify.model.states import State
from ray_notify.outcomes.status import get_notification_status
from ray_notify.queue.wakeups import WakeupPublisher
from ray_notify.simulator import Simulator
from ray_notify.store.backend import open_backend
from ray_notify.store.keys import create_key
from ray_notify.users.repository import add_device, put_user

STARTER_DIRECTORY = Path(ray_notify.__file__).parent / "starter"
# Text for every channel, with one optional param.
TEXT_TEMPLATE = """
[params]
text = { type = "string", default = "hello" }
[locales.en]
push.body = "{text}"
sms.body = "{text}"
email.subject = "{text}"
email.text = "{text}"
"""
_port_reservations = ExitStack()


def build_template_source(category, text=TEXT_TEMPLATE):
    return check_source(tomllib.loads(f'category = "{category}"\n{text}'), {})


def build_token(number):
    return f"{number:064x}"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def reserve_port():
    """Reserve a port until this process exits, for a server that binds it only after Ray has started."""
    return ports.claim_ports(ports.API_PORTS, _port_reservations)


async def wait_until(condition, timeout=15):
    """Poll `condition`, a plain or async function, and return its first true result."""
    async with asyncio.timeout(timeout):
        while True:
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.02)


class System:
    """Has the starter's templates, and for each category a `TEXT_TEMPLATE` of the same name."""

    def __init__(self, backend, simulator):
        self.backend, self.simulator, self.settings = backend, simulator, backend.settings
        self.catalog, self.rng = Catalog(backend), Random(7)
        self.dispatcher = Dispatcher(backend, lambda task: fan_out(backend, task, self._offer_rows, self.rng))
        self.gateways, self.tasks = {}, {}
        self.sources = load_sources(STARTER_DIRECTORY / "templates") | {
            name: build_template_source(name) for name in self.settings.categories
        }
        self._user_count = 0

    async def publish_templates(self, **sources):
        changed = await publish_templates(self.backend, self.sources | sources)
        self.sources |= sources
        return changed

    async def start_tasks(self):
        self.spawn_task("dispatcher", self.dispatcher.run())
        for index, coroutine in enumerate(build_keeper_tasks(self.backend, self.dispatcher.wake_up)):
            self.spawn_task(f"background {index}", coroutine)
        for name, gateway_settings in self.settings.gateways.items():
            for actor in range(gateway_settings.actors):
                self.start_gateway(name, actor)

    def spawn_task(self, name, coroutine):
        self.tasks[name] = asyncio.create_task(coroutine)

    def start_gateway(self, name, actor=0):
        self.gateways[name, actor] = gateway = Gateway(
            self.backend, name, actor, WakeupPublisher(self.backend), self.rng
        )
        self.spawn_task((name, actor), gateway.run())

    async def kill_task(self, name):
        """Cancel the task `name`, or the gateway `(name, actor)`, without draining it."""
        self.gateways.pop(name, None)
        task = self.tasks.pop(name)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def _offer_rows(self, gateway, actor, rows):
        if (gateway, actor) not in self.gateways:
            raise ConnectionError
        return await self.gateways[gateway, actor].offer_rows(pickle.loads(pickle.dumps(rows)))

    async def create_user(self, *devices, receipts=False, **fields):
        """Create a user and return the id. Each of `devices` is a gateway name or a `(gateway, token)` pair."""
        self._user_count += 1
        number = self._user_count
        await put_user(self.backend, f"u{number}", fields)
        for index, device in enumerate(devices):
            gateway, token = (
                (device, build_token(number * 100 + index)) if isinstance(device, str) else device
            )
            await add_device(self.backend, f"u{number}", gateway, token, receipts=receipts)
        return f"u{number}"

    async def create_users(self, count, gateway="ios", prefix="c", **columns):
        """Insert `count` users with one device each. `columns` maps columns of `users` to SQL expressions."""
        names = "".join(f", {name}" for name in columns)
        values = "".join(f", {sql}" for sql in columns.values())
        await self.backend.general_pool.execute(
            f"""WITH inserted AS (
                    INSERT INTO users (id{names}) SELECT $3 || n{values} FROM generate_series(1, $1) n RETURNING key
                )
                INSERT INTO addresses (user_key, channel, gateway, value)
                SELECT key, 0, $2, 'c' || lpad(to_hex(key), 63, '0') FROM inserted""",
            count,
            gateway,
            prefix,
        )
        return [f"{prefix}{n}" for n in range(1, count + 1)]

    async def send_notifications(self, users, template, **fields):
        ids = []
        for batch in batched(users, MAX_BATCH_SIZE, strict=False):
            submissions = [Submission(Notification(to=to, template=template, **fields)) for to in batch]
            for result in await accept_notifications(self.backend, self.catalog, submissions):
                if isinstance(result, NotifyError):
                    raise result
                ids.append(result.id)
            self.dispatcher.wake_up()
        return ids

    async def send_notification(self, to, template, **fields):
        return (await self.send_notifications([to], template, **fields))[0]

    async def get_status(self, id):
        return await get_notification_status(self.backend, int(id))

    async def wait_for_state(self, id, state, timeout=15):
        async def get_status_if_reached():
            status = await self.get_status(id)
            return status["state"] == state and status

        return await wait_until(get_status_if_reached, timeout)

    async def wait_until_ended(self, id, timeout=15):
        query = "SELECT ended_at FROM slices WHERE base = $1::bigint & ~1023"
        await wait_until(lambda: self.backend.general_pool.fetchval(query, int(id)), timeout)
        return await self.get_status(id)

    async def wait_until_idle(self, timeout=30):
        """Wait until every notification has ended."""
        query = "SELECT NOT EXISTS (SELECT FROM slices WHERE ended_at IS NULL)"
        await wait_until(lambda: self.backend.general_pool.fetchval(query), timeout)

    async def get_state_counts(self):
        query = "SELECT n - 1, sum(users) FROM slices, unnest(counts) WITH ORDINALITY c (users, n) GROUP BY n"
        records = await self.backend.general_pool.fetch(query)
        return {State(state).label: user_count for state, user_count in records if user_count}

    async def make_rows_due(self):
        """Make every held, scheduled or retrying queue row due now."""
        await self.backend.general_pool.execute("UPDATE queue SET due_at = now() WHERE due_at > now()")
        self.dispatcher.wake_up()


@pytest.fixture(scope="session")
def shared_simulator(tmp_path_factory):
    with Simulator(tmp_path_factory.mktemp("simulator")) as simulator:
        yield simulator


@pytest.fixture
async def idle_system(settings, shared_simulator):
    """Not started: nothing leaves the queue until `start_tasks()`."""
    shared_simulator.reset()
    settings = shared_simulator.simulated(
        settings.model_copy(update={"api": ApiSettings(port=find_free_port())})
    )
    async with open_backend(settings, run_migrations=True) as backend:
        system = System(backend, shared_simulator)
        await system.publish_templates()
        yield system
        for name in list(system.tasks):
            await system.kill_task(name)  # re-raises the exception of a task that failed


@pytest.fixture
async def system(idle_system):
    await idle_system.start_tasks()
    return idle_system


@pytest.fixture
def recorded_writes(monkeypatch):
    """The time and address of each unit that a gateway writes. Arrival times vary with the simulator's load."""
    writes, write = [], ProviderSender.write_deliveries

    def record_write(sender, deliveries, now):
        written_count = write(sender, deliveries, now)
        writes.extend(
            (time.time(), delivery.address)
            for delivery in deliveries[:written_count]
            for _ in range(delivery.units)
        )
        return written_count

    monkeypatch.setattr(ProviderSender, "write_deliveries", record_write)
    return writes


def get_peak_rate(writes):
    times = [written_at for written_at, _ in writes]
    return max(bisect_left(times, start + 0.99) - index for index, start in enumerate(times))


@asynccontextmanager
async def run_api_server(system, app_factory=build_app):
    """The HTTP app at the settings' port, and a client with an admin key."""
    app = app_factory(system.settings)
    server = uvicorn.Server(uvicorn.Config(app, port=system.settings.api.port, log_level="error"))
    server.capture_signals = suppress
    server.main_loop = (stop := asyncio.Event()).wait
    task = asyncio.create_task(server.serve())
    await wait_until(lambda: server.started)
    headers = {"Authorization": f"Bearer {await create_key(system.backend, 'test', ['admin'])}"}
    try:
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{system.settings.api.port}", headers=headers
        ) as client:
            yield client
    finally:
        stop.set()
        await task


@pytest.fixture
async def api(idle_system):
    """An HTTP client of the API. A test that needs messages to be sent also requests `system`."""
    async with run_api_server(idle_system) as client:
        yield client
