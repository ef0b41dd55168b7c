"""Compares `FakeServer` with the real API, on the starter's templates."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import asyncpg
import pytest

from ray_notify_client import (
    Audience,
    Broadcast,
    CampaignSpec,
    Client,
    InvalidError,
    Notification,
    NotifyError,
    outbox,
)
from ray_notify_client.testing import FakeServer
from tests.system import STARTER_DIRECTORY, build_token

RECEIPT = {"to": "ann", "template": "receipt", "params": {"amount": 12}}
CODE = {"to": {"phone": "+14155550123"}, "template": "login_code", "params": {"code": "493817"}}
LIKE = {"to": "ann", "template": "new_likes", "params": {"name": "Bea"}}
VALID_SENDS = [
    RECEIPT | {"params": {"amount": Decimal("1.50"), "order": "7"}},
    CODE,
    LIKE | {"digest_key": "post"},
]
INVALID_SENDS = [
    RECEIPT | {"template": "reciept"},
    RECEIPT | {"to": "ann@example.com"},
    RECEIPT | {"params": {}},
    RECEIPT | {"params": {"amount": "1,200"}},
    RECEIPT | {"params": {"amount": None}},
    RECEIPT | {"params": {"amount": 12, "ordr": "7"}},
    RECEIPT | {"params": {"amount": 12, "order": "x" * 3000}},
    RECEIPT | {"to": {"email": "a@example.com", "phone": "+14155550123"}},
    RECEIPT | {"to": {"phone": "+14155550123"}},
    RECEIPT | {"channels": ["sms"]},
    RECEIPT | {"digest_key": "post"},
    RECEIPT | {"delay": timedelta(days=400)},
    RECEIPT | {"send_at": datetime(2030, 1, 1)},
    CODE | {"params": {"code": [493817]}},
    CODE | {"channels": ["push"]},
    LIKE | {"delay": "1h"},
]


@pytest.fixture
def fake_server():
    return FakeServer(STARTER_DIRECTORY / "templates", require_users=True)


@pytest.fixture
def compare_servers(api, fake_server):
    """Runs a function of a client against both servers, and returns the result that they agree on."""

    async def run_on_both(scenario):
        with Client(str(api.base_url), api.headers["authorization"].removeprefix("Bearer ")) as client:
            expected = await asyncio.to_thread(scenario, client)
        assert scenario(fake_server.create_client()) == expected
        return expected

    return run_on_both


def capture_error(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except NotifyError as error:
        return type(error).__name__, str(error)
    return None


async def test_sends_are_accepted_and_rejected_as_by_the_api(compare_servers, fake_server):
    def send_all(client):
        client.put_user("ann", email="ann@example.com")
        sends = VALID_SENDS + INVALID_SENDS
        errors = [capture_error(client.send, **fields) for fields in sends]
        batch = client.send_batch([*INVALID_SENDS, RECEIPT])
        return errors, [(result.status, result.detail) for result in batch]

    errors, batch = await compare_servers(send_all)
    assert [error and error[0] for error in errors] == [None] * 3 + ["InvalidError"] * len(INVALID_SENDS)
    assert [status for status, _ in batch] == [422] * len(INVALID_SENDS) + [202]
    assert [sent.template for sent in fake_server.notifications] == [
        "receipt",
        "login_code",
        "new_likes",
        "receipt",
    ]
    assert fake_server.notifications[-1] == Notification(**RECEIPT)


async def test_idempotency_and_cancellation_match_the_api(compare_servers, fake_server):
    def repeat_and_cancel(client):
        client.put_user("ann", email="ann@example.com")
        first, second = (client.send(**RECEIPT, idempotency_key="paid") for _ in range(2))
        reminder = client.send(**RECEIPT, delay="1h", cancel_key="a&b/c")
        scheduled = client.send(**RECEIPT, send_at=datetime.now(UTC) + timedelta(days=1))
        return [
            (first.replayed, second.replayed, first.id == second.id),
            capture_error(client.send, **CODE, idempotency_key="paid"),
            capture_error(client.send, **RECEIPT | {"params": {"amount": 12.0}}, idempotency_key="paid"),
            client.cancel_by_key("a&b/c") == [reminder.id],
            client.cancel_by_key("a&b/c") == [reminder.id],
            client.cancel(scheduled.id).model_dump(include={"state", "reason"}),
            client.notification(first.id).model_dump(include={"state", "template", "category"}),
            capture_error(client.notification, "123456789"),
        ]

    assert (await compare_servers(repeat_and_cancel))[0] == (False, True, True)
    assert len(fake_server.notifications) == 3
    assert [sent.cancel_key for sent in fake_server.cancelled] == ["a&b/c", None]


async def test_users_devices_and_topics_match_the_api(compare_servers):
    def change_users(client):
        client.put_user(
            "a/b", email="ann@example.com", locale="de", attributes={"name": "Ann", "plan": "pro"}
        )
        client.put_user("a/b", locale=None, attributes={"plan": None, "age": 30})
        for user, number in ("a/b", 1), ("a/b", 2), ("a/b", 3), ("bob", 2):
            client.add_device(user, gateway="ios", token=build_token(number))
        client.remove_device("a/b", build_token(3))
        client.remove_device("nobody", build_token(1))
        for topic in "sport", "news", "art":
            client.subscribe("a/b", topic)
        client.unsubscribe("a/b", "art")
        erasures = [client.erase_user("bob") for _ in range(2)]
        return [
            client.user("a/b").model_dump(exclude={"devices": {"__all__": "last_seen"}}),
            client.topics_of("a/b"),
            capture_error(client.user, "bob"),
            capture_error(client.subscribe, "bob", "news"),
            capture_error(client.subscribe, "a/b", "bad topic!"),
            capture_error(client.notify_topic, "bad topic!", Broadcast(template="offer")),
            capture_error(client.put_user, "x" * 500),
            erasures,
        ]

    user, topics, *_ = await compare_servers(change_users)
    assert user["attributes"] == {"name": "Ann", "age": 30}
    assert (len(user["devices"]), topics) == (1, ["news", "sport"])


async def test_campaigns_are_checked_as_by_the_api(compare_servers, fake_server):
    messages = [
        Broadcast(template="ofer"),
        Broadcast(template="offer", params={"percent": "a lot"}),
        Broadcast(template="new_likes", params={"name": "Bea"}),
        Broadcast(template="login_code", params={"code": "493817"}, service_notice=True),
        Broadcast(template="receipt", service_notice=True),
        Broadcast(template="offer", start_at=datetime.now(UTC) + timedelta(days=400)),
        Broadcast(template="offer", params={"percent": 30}),
        Broadcast(template="offer", params={"percent": 30}),
        Broadcast(template="offer", params={"percent": 40}),
    ]
    results = await compare_servers(
        lambda client: [
            capture_error(client.notify_topic, "news", message, idempotency_key="k") for message in messages
        ]
    )
    assert [result is None for result in results] == [False] * 6 + [True, True, False]
    spec = CampaignSpec(name="spring", template="offer", audience=Audience(all=True))
    client = fake_server.create_client()
    assert [client.launch_campaign(spec).name for _ in range(2)] == ["spring", "spring"]
    assert capture_error(client.launch_campaign, spec.model_copy(update={"canary": 5}))[0] == "ConflictError"
    assert [campaign.audience for campaign in fake_server.campaigns] == [
        Audience(topic="news"),
        Audience(all=True),
    ]


async def test_the_async_client_records_too_and_an_unsupported_call_is_named(fake_server):
    async with fake_server.create_async_client() as client:
        await client.send(**CODE)
        with pytest.raises(NotifyError, match="FakeServer does not support GET /v1/status"):
            await client.status()
    assert fake_server.notifications == [Notification(**CODE)]


async def test_outbox_rows_are_checked_and_recorded(database_factory):
    fake = FakeServer(STARTER_DIRECTORY / "templates")
    connection = await asyncpg.connect(await database_factory())
    await connection.execute(outbox.SCHEMA)
    await outbox.enqueue(connection, **RECEIPT, delay=timedelta(hours=1), cancel_key="invoice")
    await outbox.cancel(connection, "invoice")
    await outbox.enqueue(connection, **RECEIPT | {"params": {"amont": 12}})
    rows = await connection.fetch("SELECT notification FROM notify_outbox ORDER BY created_at")
    await connection.close()
    with pytest.raises(InvalidError, match="did you mean 'amount'"):
        fake.relay_outbox_rows(row["notification"] for row in rows)
    assert fake.notifications == fake.cancelled == [Notification(**RECEIPT, delay=3600, cancel_key="invoice")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('category = "social"\n[params]\na = "text"', r"params\.a\.type"),
        ('category = "social"\nlocales = 1', "locales"),
        ("category = social", "line 1"),
        ("", "category"),
    ],
)
def test_an_invalid_template_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.toml").write_text(content)
    with pytest.raises(InvalidError, match=rf"/bad\.toml: .*{cause}"):
        FakeServer(tmp_path)
