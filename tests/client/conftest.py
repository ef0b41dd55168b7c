import asyncio

import httpx
import pytest

from ray_notify.client import AsyncClient, Client


class RecordingTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Records real HTTP responses. Each function in `faults` receives one response, and replaces it or raises."""

    def __init__(self):
        self.sync_transport, self.async_transport = httpx.HTTPTransport(), httpx.AsyncHTTPTransport()
        self.responses, self.faults = [], []

    def handle_request(self, request):
        response = self.sync_transport.handle_request(request)
        response.read()
        return self._record_response(request, response)

    async def handle_async_request(self, request):
        response = await self.async_transport.handle_async_request(request)
        await response.aread()
        return self._record_response(request, response)

    def _record_response(self, request, response):
        response.request = request
        self.responses.append(response)
        return self.faults.pop(0)(response) if self.faults else response


class AsyncClientAdapter:
    """An async interface to either client. The blocking one runs in a thread, because the server uses this loop."""

    def __init__(self, client_class, *arguments, **options):
        self._client, self.used_methods = client_class(*arguments, **options), set()

    def __getattr__(self, name):
        self.used_methods.add(name)
        method = getattr(self._client, name)
        if isinstance(self._client, AsyncClient):
            return method
        return lambda *args, **kwargs: asyncio.to_thread(method, *args, **kwargs)


@pytest.fixture(params=[Client, AsyncClient])
def client_factory(request):
    return lambda *arguments, **options: AsyncClientAdapter(request.param, *arguments, **options)


@pytest.fixture
async def transport():
    recorder = RecordingTransport()
    yield recorder
    recorder.sync_transport.close()
    await recorder.async_transport.aclose()


@pytest.fixture
def client(client_factory, api, transport):
    return client_factory(
        str(api.base_url), api.headers["authorization"].removeprefix("Bearer "), transport=transport
    )
