"""The peers: plain send loops on each provider's usual SDK. Each runs in its own process, after a warm-up."""

import asyncio
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

import uvloop

from tests import sdk_clients

BODY = "Take 20% off for the next 3 days."
LINK = "https://example.com/offer"


class Peer(NamedTuple):
    run_sends: Callable  # (gateway, send_count, concurrency) -> {"cpu": seconds, "seconds": seconds}
    send_count: int  # in a timed run
    concurrencies: tuple[int, ...]  # the candidates for tuning


class PeerResult(NamedTuple):
    cpu_micros: float  # per send
    sends_per_second: float


@contextmanager
def record_timing(result):
    initial_cpu, started_at = time.process_time(), time.perf_counter()
    yield
    result.update(cpu=time.process_time() - initial_cpu, seconds=time.perf_counter() - started_at)


async def send_concurrently(send, send_count, concurrency):
    async def run_worker(numbers):
        for number in numbers:
            await send(number)

    result = {}
    await asyncio.gather(*map(run_worker, [iter(range(concurrency))] * concurrency))
    with record_timing(result):
        await asyncio.gather(*map(run_worker, [iter(range(send_count))] * concurrency))
    return result


async def send_push(client, number):
    from aioapns import NotificationRequest, PushType

    message = {"aps": {"alert": {"title": f"Hi Name {number}", "body": BODY}}, "link": LINK}
    request = NotificationRequest(f"{number:064x}", message, push_type=PushType.ALERT)
    assert (await client.send_notification(request)).is_successful


async def run_aioapns(gateway, send_count, concurrency):
    async with sdk_clients.open_apns_client(gateway) as client:
        return await send_concurrently(lambda number: send_push(client, number), send_count, concurrency)


async def run_twilio(gateway, send_count, concurrency):
    async with sdk_clients.open_twilio_async_client(gateway, concurrency) as client:

        def send_sms(number):
            body = f"Hi Name {number}. {BODY}"
            return client.messages.create_async(
                to=f"+1415{2_000_000 + number}", from_=gateway.sender, body=body
            )

        return await send_concurrently(send_sms, send_count, concurrency)


def run_boto3(gateway, send_count, concurrency):
    with sdk_clients.open_ses_client(gateway, max_pool_connections=concurrency) as client:

        def send_email(number):
            text = f"Hi Name {number},\n\n{BODY}\n\nSee the offer: {LINK}\n"
            body = {"Text": {"Data": text}, "Html": {"Data": f"<p>{text}</p>"}}
            client.send_email(
                FromEmailAddress=gateway.sender,
                Destination={"ToAddresses": [f"user{number}@example.com"]},
                Content={"Simple": {"Subject": {"Data": "20% off for you"}, "Body": body}},
            )

        result = {}
        with ThreadPoolExecutor(concurrency) as pool:
            list(pool.map(send_email, range(concurrency)))
            with record_timing(result):
                list(pool.map(send_email, range(send_count)))
        return result


def run_firebase_admin(gateway, send_count, concurrency):
    """Use `send_each_async`, the SDK's HTTP/2 batch call. `concurrency` is the batch size, at most 500."""
    from firebase_admin import messaging

    async def send_batches(app, message_count):
        for numbers in batched(range(message_count), concurrency, strict=False):
            messages = [
                messaging.Message(
                    token=f"{number:064x}",
                    notification=messaging.Notification(f"Hi Name {number}", BODY),
                    data={"link": LINK},
                )
                for number in numbers
            ]
            assert (await messaging.send_each_async(messages, app=app)).failure_count == 0

    async def warm_up_and_measure(app):
        await send_batches(app, 1)
        with record_timing(result):
            await send_batches(app, send_count)
        await messaging._get_messaging_service(app)._async_client.aclose()

    result = {}
    with sdk_clients.open_firebase_app(gateway) as app:
        uvloop.run(warm_up_and_measure(app))
    return result


def run_firebase_admin_threads(gateway, send_count, concurrency):
    """Use `send_each`, which starts a thread for each message. `concurrency` is the batch size."""
    from firebase_admin import messaging

    result = {}
    with sdk_clients.open_firebase_app(gateway) as app:
        messaging.send(messaging.Message(token="0"), app=app)
        with record_timing(result):
            for numbers in batched(range(send_count), concurrency, strict=False):
                messages = [
                    messaging.Message(token=f"{n:064x}", notification=messaging.Notification(f"Hi {n}", BODY))
                    for n in numbers
                ]
                assert messaging.send_each(messages, app=app).failure_count == 0
    return result


def run_celery(gateway, send_count, concurrency):
    from benchmarks.celery_peer import measure_celery

    return measure_celery(gateway, send_count, concurrency)


@cache
def _install_node_modules():
    directory = TemporaryDirectory()
    Path(__file__).with_name("package.json").copy_into(directory.name)
    subprocess.run(
        ["npm", "install", "--loglevel=error", "--engine-strict"],
        cwd=directory.name,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return directory


def run_node_apn(gateway, send_count, concurrency):
    endpoint = urlsplit(gateway.endpoint)
    options = {
        "address": endpoint.hostname,
        "port": endpoint.port,
        "ca": gateway.ca_file.get_secret_value(),
        "token": {
            "key": gateway.key_file.get_secret_value(),
            "keyId": gateway.key_id,
            "teamId": gateway.team_id,
        },
    }
    config = {"options": options, "topic": gateway.topic, "count": send_count, "concurrency": concurrency}
    process = subprocess.run(
        ["node", Path(__file__).with_name("node_apn.js")],
        input=json.dumps(config | {"body": BODY, "link": LINK}).encode(),
        env=os.environ | {"NODE_PATH": f"{_install_node_modules().name}/node_modules"},
        stdout=subprocess.PIPE,
        check=True,
        timeout=600,
    )
    return json.loads(process.stdout)


PEERS = {
    "aioapns": Peer(run_aioapns, 30_000, (20, 100, 500)),
    "node_apn": Peer(run_node_apn, 60_000, (20, 100, 500)),
    "celery": Peer(run_celery, 4000, (1, 2)),
    "firebase_admin": Peer(run_firebase_admin, 4000, (20, 100, 500)),
    "firebase_admin_threads": Peer(run_firebase_admin_threads, 4000, (2, 10)),
    "boto3": Peer(run_boto3, 4000, (2, 8, 32)),
    "twilio": Peer(run_twilio, 20_000, (10, 50, 200)),
}


def is_available(name):
    return name != "node_apn" or bool(shutil.which("node") and shutil.which("npm"))


def measure_peer(name, gateway, send_count, concurrency):
    if name == "node_apn":
        timing = run_node_apn(gateway, send_count, concurrency)
    else:
        process = subprocess.run(
            [sys.executable, "-W", "ignore", "-m", "benchmarks.peers"],
            input=pickle.dumps((name, gateway, send_count, concurrency)),
            stdout=subprocess.PIPE,
            check=True,
            timeout=600,
        )
        timing = json.loads(process.stdout)
    return PeerResult(timing["cpu"] / send_count * 1e6, send_count / timing["seconds"])


if __name__ == "__main__":
    name, *arguments = pickle.load(sys.stdin.buffer)
    timing = PEERS[name].run_sends(*arguments)
    print(json.dumps(uvloop.run(timing) if asyncio.iscoroutine(timing) else timing))
