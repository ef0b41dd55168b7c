"""Tests lost responses against the real API, and retry delays against a scripted transport."""

import asyncio
import socket
import time
from copy import copy
from email.utils import formatdate
from random import Random

import httpx
import pytest

from ray_notify.client import (
    AsyncClient,
    Broadcast,
    Client,
    InDoubtError,
    NotifyError,
    OverloadedError,
    PurgeRequest,
    UnavailableError,
)
from ray_notify_client.backoff import parse_retry_after
from ray_notify_client.retry import RetrySchedule
from tests.system import find_free_port

RIDE = {"to": "u1", "template": "ride"}


def use_client_class(client_class):
    return pytest.mark.parametrize("client_factory", [client_class], indirect=True)


def raise_read_error(response):
    raise httpx.ReadError("connection reset")


def build_problem_response(status, retry_after_header=None):
    return httpx.Response(
        status,
        json={"detail": "busy"},
        headers={"Retry-After": retry_after_header} if retry_after_header else {},
    )


def create_scripted_transport(*script):
    """Return a transport that responds with `script` in order, and the list of its request times."""
    request_times = []

    def handle_request(request):
        step = script[min(len(request_times), len(script) - 1)]
        request_times.append(time.monotonic())
        return step(request) if callable(step) else copy(step)

    return httpx.MockTransport(handle_request), request_times


async def count_notifications(system):
    return await system.backend.general_pool.fetchval("SELECT count(*) FROM notifications")


@use_client_class(Client)
@pytest.mark.settings(limits={"repeat_window": 0})
async def test_a_lost_response_stores_nothing_twice_where_content_is_not_compared(
    idle_system, client, transport
):
    await idle_system.create_user("ios")
    transport.faults = [raise_read_error, lambda _: httpx.Response(502, text="<html>")]
    sent = await client.send(**RIDE)
    assert [response.json()["id"] for response in transport.responses] == [sent.id] * 3
    assert (await client.send(**RIDE)).id != sent.id

    transport.faults = [lambda _: build_problem_response(503)]
    like = {"to": "u1", "template": "new_likes", "params": {"name": "Ana"}}
    assert {result.status for result in await client.send_batch([RIDE, like, like])} == {202}
    assert await count_notifications(idle_system) == 4
    assert await idle_system.backend.general_pool.fetchval("SELECT count(*) FROM digest_events") == 2

    await client.subscribe("u1", "news")
    transport.faults = [raise_read_error, raise_read_error]
    with pytest.raises(InDoubtError):
        await client.notify_topic("news", Broadcast(template="social"))
    await client.notify_topic("news", Broadcast(template="social"), idempotency_key="k")
    assert len(await client.campaigns()) == 2


@use_client_class(AsyncClient)
@pytest.mark.settings(limits={"repeat_window": 600})
async def test_equal_calls_are_deduplicated_and_a_retry_is_recognized_after_the_window(
    idle_system, api, client, transport
):
    await idle_system.create_user("ios")
    sent = await asyncio.gather(*(client.send(**RIDE) for _ in range(5)))
    assert len({result.id for result in sent}) == 1 and sum(not result.replayed for result in sent) == 1

    await client.send(**RIDE, params={"text": "late"})
    first = transport.responses[-1]
    await idle_system.backend.general_pool.execute(
        "UPDATE requests SET expires_at = expires_at - interval '1 hour'"
    )
    retried = await api.post("/v1/notifications", content=first.request.content)
    assert (retried.json(), await count_notifications(idle_system)) == (first.json(), 2)
    other = await api.post("/v1/notifications", content=first.request.content.replace(b"late", b"other"))
    assert other.status_code == 422
    assert not (await client.send(**RIDE, params={"text": "late"})).replayed


@use_client_class(AsyncClient)
async def test_the_retry_of_a_deduplicated_call_is_recognized_after_the_window(
    idle_system, api, client, transport
):
    await idle_system.create_user("ios")
    (first, _), _ = await client.send_batch([RIDE, RIDE]), await client.send(**RIDE)
    batch, single = (response.request for response in transport.responses)
    await idle_system.backend.general_pool.execute(
        "UPDATE requests SET expires_at = expires_at - interval '1 hour'"
    )
    results = (await api.post(batch.url, content=batch.content)).json()["results"]
    results.append((await api.post(single.url, content=single.content)).json())
    assert ([result["id"] for result in results], await count_notifications(idle_system)) == (
        [first.id] * 3,
        1,
    )


@use_client_class(AsyncClient)
@pytest.mark.settings(limits={"backlog": 5})
async def test_a_batch_retries_only_the_items_rejected_for_overload(idle_system, client, transport):
    await idle_system.create_user("ios")
    await idle_system.backend.general_pool.execute("UPDATE installation SET backlog = '{0, 0, 5}'")
    offer = {"to": "u1", "template": "marketing"}

    def reset_retry_after(response):
        assert response.headers["Retry-After"] == "2"
        response.headers["Retry-After"] = "0"
        return response

    transport.faults = [reset_retry_after, lambda _: build_problem_response(429, "3600")]
    rejected, accepted = await client.send_batch([offer, RIDE])
    assert (rejected.status, accepted.status, accepted.replayed) == (429, 202, False)
    assert [b'"ride"' in response.request.content for response in transport.responses] == [True, False]


async def test_a_batch_keeps_its_order_and_its_ids_across_retries(client_factory):
    def build_batch_response(*ids):
        return httpx.Response(
            202, json={"results": [{"status": 202, "id": i} if i else {"status": 429} for i in ids]}
        )

    transport, _ = create_scripted_transport(
        build_batch_response(None, "2", None),
        build_batch_response("1", None),
        build_problem_response(503, "60"),
    )
    results = await client_factory("http://127.0.0.1", "k", transport=transport).send_batch([RIDE] * 3)
    assert [(result.status, result.id) for result in results] == [(202, "1"), (202, "2"), (503, None)]


async def test_retry_after_is_honored_unless_it_exceeds_the_deadline(client_factory):
    transport, request_times = create_scripted_transport(
        build_problem_response(429, "0.5"), build_problem_response(429, "3600")
    )
    with pytest.raises(OverloadedError, match="busy") as raised:
        await client_factory("http://127.0.0.1", "k", transport=transport).send(**RIDE)
    assert (
        raised.value.retry_after == 3600
        and len(request_times) == 2
        and request_times[1] - request_times[0] >= 0.5
    )


@pytest.mark.parametrize(
    ("script", "call", "error", "attempts"),
    [
        ((raise_read_error, build_problem_response(429, "60")), lambda c: c.send(**RIDE), InDoubtError, 2),
        ((raise_read_error, build_problem_response(401)), lambda c: c.send(**RIDE), InDoubtError, 2),
        (
            (build_problem_response(429), build_problem_response(503)),
            lambda c: c.purge_dead_letters(PurgeRequest()),
            InDoubtError,
            2,
        ),
        ((raise_read_error, build_problem_response(503, "60")), lambda c: c.status(), UnavailableError, 2),
        ((httpx.Response(404, text="<html>"),), lambda c: c.user("u1"), NotifyError, 1),
        ((httpx.Response(200, text="<html>"),), lambda c: c.user("u1"), NotifyError, 1),
        ((httpx.Response(307, headers={"Location": "/x"}),), lambda c: c.erase_user("u1"), NotifyError, 1),
    ],
)
async def test_the_error_class_shows_whether_the_request_may_have_taken_effect(
    client_factory, script, call, error, attempts
):
    transport, request_times = create_scripted_transport(*script)
    with pytest.raises(NotifyError) as raised:
        await call(client_factory("http://127.0.0.1", "k", transport=transport))
    assert (raised.type, len(request_times)) == (error, attempts)


async def test_a_server_that_is_down_or_unresponsive_fails_the_call_by_its_deadline(client_factory):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        for port, error in (
            (find_free_port(), UnavailableError),
            (unresponsive_server.getsockname()[1], InDoubtError),
        ):
            client = client_factory(f"http://127.0.0.1:{port}", "rn_secret", timeout=0.1, retry_for=0.2)
            async with asyncio.timeout(5):
                with pytest.raises(UnavailableError, match=f"no answer from 127.0.0.1:{port}") as raised:
                    await client.send(**RIDE)
            assert raised.type is error and "rn_secret" not in str(raised.value)


def test_delays_grow_to_a_cap_and_end_at_the_deadline():
    schedule, now, delays = RetrySchedule(30, Random(1)), 0, []
    while (delay := schedule.compute_next_delay(0, now)) is not None:
        delays.append(delay)
        now += delay
    assert now == pytest.approx(30) and delays[0] <= 0.2 and 2.5 <= max(delays) <= 5


def test_retry_after_may_be_a_date_or_invalid():
    def parse_header(header):
        return parse_retry_after(header)

    assert parse_header(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=3)
    assert [parse_header(header) for header in ("", "soon", "-1", "nan", formatdate(0))] == [0] * 5
