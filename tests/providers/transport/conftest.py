import asyncio

import pytest


@pytest.fixture(autouse=True)
async def loop_exception_check():
    """Fail on an exception in a protocol callback, such as h2 rejecting a frame. The loop would only log it."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
    yield
    assert not errors
