"""The Celery peer: one task per push, which claims a Redis key and sends on its worker's aioapns connection.

The measurement includes the CPU time of the producer, the workers and Redis.
"""

import os
import pickle
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import redis
import uvloop
from celery import Celery

from benchmarks.peers import send_push
from ray_notify.embedded.processes import wait_until
from ray_notify.embedded.redis import Redis
from tests.sdk_clients import open_apns_client

app = Celery()
app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=64, worker_enable_remote_control=False)
_CONFIG_PATH_VARIABLE = "CELERY_PEER_FILE"
_WARM_UP_SEND_COUNT = 200


@cache
def _get_connections():
    gateway, redis_url = pickle.loads(Path(os.environ[_CONFIG_PATH_VARIABLE]).read_bytes())
    loop, client_context = uvloop.new_event_loop(), open_apns_client(gateway)
    apns_client = loop.run_until_complete(client_context.__aenter__())
    # The cache keeps `client_context` alive. Collecting it would close the client.
    return loop, apns_client, redis.from_url(redis_url), client_context


@app.task(name="send")
def send_push_task(number):
    loop, apns_client, redis_client, _ = _get_connections()
    if redis_client.set(f"sent:{number}", 1, nx=True, ex=3600):
        loop.run_until_complete(send_push(apns_client, number))


def measure_celery(gateway, send_count, concurrency):
    with TemporaryDirectory() as directory, Redis(Path(directory)) as server:
        config_path, redis_client = Path(directory, "config.pickle"), redis.from_url(server.url)
        config_path.write_bytes(pickle.dumps((gateway, server.url)))
        app.conf.broker_url = server.url.replace("unix://", "redis+socket://")
        command = ["-A", __name__, "-b", app.conf.broker_url, "worker", "-c", str(concurrency), "-l", "ERROR"]
        command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        command += ["--pool=solo"] * (concurrency == 1)
        env = os.environ | {_CONFIG_PATH_VARIABLE: str(config_path), "C_FORCE_ROOT": "1"}
        worker = subprocess.Popen(
            [sys.executable, "-m", "celery", *command],
            env=env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

        def send_all(numbers):
            with app.producer_or_acquire() as producer:
                for number in numbers:
                    send_push_task.apply_async((number,), producer=producer)
            assert wait_until(lambda: redis_client.exists(f"sent:{numbers[-1]}"), 300)

        def get_cpu_seconds():
            producer = psutil.Process()
            processes = producer, *producer.children(recursive=True)
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        try:
            send_all(range(send_count, send_count + _WARM_UP_SEND_COUNT))
            initial_cpu, started_at = get_cpu_seconds(), time.perf_counter()
            send_all(range(send_count))
            return {"cpu": get_cpu_seconds() - initial_cpu, "seconds": time.perf_counter() - started_at}
        finally:
            worker.terminate()
            worker.wait()
