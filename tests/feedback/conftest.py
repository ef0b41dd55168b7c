import httpx
import pytest


@pytest.fixture
async def public_api(api):
    """An HTTP client without an API key."""
    async with httpx.AsyncClient(base_url=api.base_url) as client:
        yield client
