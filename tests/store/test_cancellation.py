import asyncio

import pytest

from ray_notify.store.backend import run_periodically


@pytest.mark.parametrize("iteration_count", range(1, 9))
async def test_a_loop_ends_wherever_cancellation_interrupts_its_redis_call(backend, iteration_count):
    await backend.redis.ping()
    task = asyncio.create_task(run_periodically("a ping", backend.redis.ping, 0.01))
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=5)
    assert task.cancelled()
