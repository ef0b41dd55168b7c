"""Each provider's official SDK, pointed at the gateway that `Simulator.simulated` returned."""

import json
import ssl
import uuid
from contextlib import asynccontextmanager, contextmanager
from tempfile import NamedTemporaryFile
from urllib.parse import urlsplit


def create_ssl_context(gateway):
    return ssl.create_default_context(cadata=gateway.ca_file.get_secret_value())


@contextmanager
def write_temporary_file(secret):
    with NamedTemporaryFile("w", suffix=".pem") as file:
        file.write(secret.get_secret_value())
        file.flush()
        yield file.name


@asynccontextmanager
async def open_apns_client(gateway, **options):
    """Yield an `aioapns.APNs` that authenticates as `gateway` does, by token or by certificate."""
    from aioapns import APNs

    context = create_ssl_context(gateway)
    context.set_alpn_protocols(["h2"])
    options = {"topic": gateway.topic, "ssl_context": context, "max_connection_attempts": 1} | options
    if gateway.certificate_file:
        with write_temporary_file(gateway.certificate_file) as path:
            client = APNs(client_cert=path, **options)
    else:
        key = gateway.key_file.get_secret_value()
        client = APNs(key=key, key_id=gateway.key_id, team_id=gateway.team_id, **options)
    url = urlsplit(gateway.endpoint)

    class Protocol(client.pool.protocol_class):
        APNS_SERVER, APNS_PORT = url.hostname, url.port

    client.pool.protocol_class = Protocol
    try:
        yield client
    finally:
        client.pool.close()


@contextmanager
def open_firebase_app(gateway):
    """Yield an app for `firebase_admin.messaging.send(message, app=app)` and the other calls, async included.

    Leave the block outside a running event loop: the SDK closes its client with `asyncio.run`.
    """
    import firebase_admin
    import requests
    from firebase_admin import _http_client, _retry, credentials, messaging
    from google.auth.transport.requests import Request

    account = json.loads(gateway.credentials_file.get_secret_value())
    app = firebase_admin.initialize_app(credentials.Certificate(account), name=uuid.uuid4().hex)
    service = messaging._get_messaging_service(app)
    service._fcm_url = f"{gateway.endpoint}/v1/projects/{account['project_id']}/messages:send"
    with write_temporary_file(gateway.ca_file) as ca_path, requests.Session() as token_session:
        session = service._client.session
        session.mount(gateway.endpoint, session.get_adapter("https://fcm.googleapis.com"))
        for http_session in (session, token_session):
            http_session.verify, http_session.trust_env = ca_path, False
        session._auth_request = Request(token_session)
        # The async client refreshes through a session that cannot be given our certificate.
        refresh = service._credential.refresh
        service._credential.refresh = lambda request: refresh(Request(token_session))
        transport = _retry.HttpxRetryTransport(
            _http_client.DEFAULT_HTTPX_RETRY_CONFIG, verify=create_ssl_context(gateway)
        )
        client = service._async_client.async_client
        client._mounts, client._transport = {}, transport
        try:
            yield app
        finally:
            firebase_admin.delete_app(app)


@contextmanager
def open_ses_client(gateway, **config):
    """Yield a boto3 `sesv2` client that does not retry. `config` is passed to `botocore.config.Config`."""
    import boto3
    from botocore.config import Config

    with write_temporary_file(gateway.ca_file) as ca_path:
        client = boto3.Session(
            aws_access_key_id=gateway.access_key_id,
            aws_secret_access_key=gateway.secret_access_key.get_secret_value(),
            region_name=gateway.region,
        ).client(
            "sesv2",
            endpoint_url=gateway.endpoint,
            verify=ca_path,
            config=Config(
                **{"retries": {"total_max_attempts": 1}, "proxies": {}, "defaults_mode": "legacy"} | config
            ),
        )
        try:
            yield client
        finally:
            client.close()


def _create_twilio_client(gateway, http_client):
    from twilio.rest import Client

    client = Client(
        gateway.account_sid, gateway.auth_token.get_secret_value(), http_client=http_client, environment={}
    )
    client.region = client.edge = None
    client.api.base_url = gateway.endpoint
    return client


@contextmanager
def open_twilio_client(gateway, timeout=10):
    from twilio.http.http_client import TwilioHttpClient

    http = TwilioHttpClient(timeout=timeout)
    with write_temporary_file(gateway.ca_file) as ca_path, http.session:
        http.session.verify, http.session.trust_env = ca_path, False
        yield _create_twilio_client(gateway, http)


@asynccontextmanager
async def open_twilio_async_client(gateway, connections=100):
    """Yield a client for `messages.create_async`."""
    import aiohttp
    from twilio.http.async_http_client import AsyncTwilioHttpClient

    http = AsyncTwilioHttpClient(pool_connections=False)
    connector = aiohttp.TCPConnector(ssl=create_ssl_context(gateway), limit=connections)
    async with aiohttp.ClientSession(connector=connector) as http.session:
        yield _create_twilio_client(gateway, http)
