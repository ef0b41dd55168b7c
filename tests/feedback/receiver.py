"""An HTTP server that receives webhook posts."""

import asyncio
import math
from base64 import b64encode
from collections import defaultdict
from random import Random

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from ray_notify.feedback.webhooks import build_webhook_tasks, register_webhooks
from tests.system import wait_until

SECRET = "whsec_" + b64encode(bytes(range(32))).decode()


class WebhookReceiver:
    """Verifies each post with the reference library. `next_statuses` scripts the responses; None never responds."""

    def __init__(self):
        self.posts, self.next_statuses = defaultdict(list), defaultdict(list)
        self.max_bytes = math.inf  # a larger body gets 413
        self.body_sizes = []  # including rejected posts
        self.accepted_events = []  # the events that got 204

    async def handle_post(self, request):
        name, content = request.match_info["name"], await request.read()
        body = Webhook(SECRET).verify(content, dict(request.headers))
        self.posts[name].append((request.headers["webhook-id"], body))
        self.body_sizes.append(len(content))
        if len(content) > self.max_bytes:
            return web.Response(status=413)
        status = self.next_statuses[name].pop(0) if self.next_statuses[name] else 204
        if status is None:
            await asyncio.Event().wait()
        if status == 204:
            self.accepted_events += body["data"]
        return web.Response(status=status, headers={"Location": "/elsewhere"})

    def list_events(self, name):
        return [event for _, body in self.posts[name] for event in body["data"]]

    @property
    def accepted_ids(self):
        return [event["id"] for event in self.accepted_events]


@pytest.fixture
async def receiver():
    receiver, app = WebhookReceiver(), web.Application()
    app.router.add_post("/{name}", receiver.handle_post)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    receiver.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield receiver
    await runner.cleanup()


async def start_webhooks(system):
    await register_webhooks(system.backend)
    for number, coroutine in enumerate(build_webhook_tasks(system.backend, Random(1))):
        system.spawn_task(f"webhook {number}", coroutine)


async def wait_until_drained(system):
    query = "SELECT NOT EXISTS (SELECT FROM unread WHERE reader LIKE 'webhook:%')"
    await wait_until(lambda: system.backend.general_pool.fetchval(query))
