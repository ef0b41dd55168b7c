"""An HTTP load generator. It uses raw sockets to save CPU, because it shares the machine with the system."""

import asyncio
import re
import time
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count

import orjson

BATCH_SIZE = 1000  # notifications in one batch request
_BATCH_CONNECTION_COUNT = 2
_USER_STRIDE = 7919  # a prime, so that consecutive notifications are spread over all users
_CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_notification_counter = count()


def build_notification(user_count):
    """Return a unique notification for one of the first `user_count` users."""
    number = next(_notification_counter)
    params = {"order": f"A-{number}", "items": number % 5 + 1}
    user_id = f"u{number * _USER_STRIDE % user_count + 1}"
    return {"to": user_id, "template": "shipped", "params": params, "idempotency_key": f"order-{number}"}


@asynccontextmanager
async def open_connection(live, path):
    """Yield a function that posts JSON to `path`, asserts status 202, and returns the response body."""
    reader, writer = await asyncio.open_connection("127.0.0.1", live.port, limit=2**20)
    request_format = f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {live.api_key}\r\n".encode()
    request_format += b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"

    async def post_json(payload):
        body = orjson.dumps(payload)
        writer.write(request_format % (len(body), body))
        headers = await reader.readuntil(b"\r\n\r\n")
        response_body = await reader.readexactly(int(_CONTENT_LENGTH_PATTERN.search(headers)[1]))
        assert headers.startswith(b"HTTP/1.1 202"), response_body
        return response_body

    try:
        yield post_json
    finally:
        writer.close()


async def run_closed_loop(live, path, bodies, connection_count, duration_seconds=3600):
    """Post until `bodies` is exhausted or `duration_seconds` have passed. Returns the number of responses."""
    deadline, response_count = time.monotonic() + duration_seconds, 0

    async def run_client():
        nonlocal response_count
        async with open_connection(live, path) as post_json:
            while time.monotonic() < deadline and (body := next(bodies, None)):
                await post_json(body)
                response_count += 1

    await asyncio.gather(*(run_client() for _ in range(connection_count)))
    return response_count


async def post_batches(live, build_item, notification_count):
    """Post `notification_count` results of `build_item()`, which must be a multiple of BATCH_SIZE."""
    batches = (
        {"notifications": [build_item() for _ in range(BATCH_SIZE)]}
        for _ in range(notification_count // BATCH_SIZE)
    )
    await run_closed_loop(live, "/v1/notifications/batch", batches, _BATCH_CONNECTION_COUNT)


async def run_open_loop(live, user_count, rate, duration_seconds):
    """Post `rate` requests per second without waiting for responses. Returns the scheduled times, by id."""
    scheduled_times, idle_connections = {}, []

    async def send_notification(scheduled_at):
        if idle_connections:
            post_json = idle_connections.pop()
        else:
            post_json = await exit_stack.enter_async_context(open_connection(live, "/v1/notifications"))
        response = orjson.loads(await post_json(build_notification(user_count)))
        scheduled_times[response["id"]] = scheduled_at
        idle_connections.append(post_json)

    async with AsyncExitStack() as exit_stack, asyncio.TaskGroup() as group:
        started_at = time.time()
        for index in range(int(rate * duration_seconds)):
            scheduled_at = started_at + index / rate
            await asyncio.sleep(scheduled_at - time.time())
            group.create_task(send_notification(scheduled_at))
    return scheduled_times
