import asyncio

import pytest

from ray_notify.model.errors import InvalidError, NotFoundError
from ray_notify.users.repository import add_device, get_user, put_user, remove_device


async def get_address_keys(backend):
    return dict(await backend.general_pool.fetch("SELECT value, key FROM addresses"))


async def test_only_the_fields_in_the_request_change(backend):
    initial_fields = {"email": "Ann@Example.com", "phone": "+1 (416) 555-0123", "locale": "pt_br"}
    await put_user(backend, "u1", initial_fields | {"attributes": {"name": "Ann", "plan": "pro"}})
    keys_before = await get_address_keys(backend)
    changes = {"locale": None, "timezone": "america/new york", "quiet_hours": "22:00 - 7:00"}
    user = await put_user(
        backend, "u1", changes | {"phone": "+14165550123", "attributes": {"plan": None, "age": 3}}
    )
    assert user == await get_user(backend, "u1")
    assert user == {
        "id": "u1",
        "email": "Ann@example.com",
        "phone": "+14165550123",
        "locale": None,
        "timezone": "America/New_York",
        "quiet_hours": "22:00-07:00",
        "attributes": {"name": "Ann", "age": 3},
        "devices": [],
        "marks": {},
    }
    assert await get_address_keys(backend) == keys_before
    row = await backend.general_pool.fetchrow(
        "SELECT country, fingerprint FROM addresses WHERE kind = 'phone'"
    )
    assert tuple(row) == ("CA", backend.signer.hash_address("+14165550123"))

    await put_user(backend, "u1", {"email": "new@example.com", "phone": None})
    keys_after = await get_address_keys(backend)
    assert list(keys_after) == ["new@example.com"]
    assert keys_after["new@example.com"] not in keys_before.values()


async def test_invalid_input_stores_nothing(backend):
    for changes, cause in [
        ({"emial": "a@example.com"}, "did you mean 'email'"),
        ({"email": "ann"}, "email"),
        ({"phone": "4155550123"}, "default_country"),
        ({"phone": 4155550123}, "expected text"),
        ({"timezone": "../etc"}, "time zone"),
        ({"locale": "not a locale"}, "locale"),
        ({"quiet_hours": "night"}, "quiet_hours"),
        ({"attributes": {"a": ["\0"]}}, "NUL"),
        ({"attributes": {"a": "\ud800"}}, "attributes"),
        ({"attributes": {"a": "x" * 20_000}}, "16 KB"),
    ]:
        with pytest.raises(InvalidError, match=cause):
            await put_user(backend, "u1", changes)
    for gateway, token in [("email", "ab"), ("ios", "xyz"), ("android", "a b"), ("android", "a" * 3000)]:
        with pytest.raises(InvalidError):
            await add_device(backend, "u1", gateway, token)
    with pytest.raises(InvalidError, match="id"):
        await put_user(backend, "u\0", {})
    with pytest.raises(NotFoundError):
        await get_user(backend, "u1")


async def test_a_token_is_normalized_and_has_one_owner(backend):
    await add_device(backend, "u1", "ios", "<AB12 CD34>")
    initial_keys = await get_address_keys(backend)
    await backend.general_pool.execute(
        "UPDATE addresses SET dead = true, seen_at = $1, registered_at = $1", 0.0
    )
    device = await add_device(backend, "u1", "ios", "ab12cd34", receipts=True)
    assert (device["dead"], device["receipts"]) == (False, True)
    assert await backend.general_pool.fetchval("SELECT least(seen_at, registered_at) FROM addresses") > 0
    assert await get_address_keys(backend) == initial_keys

    await add_device(backend, "u2", "ios", "AB12CD34")
    assert (await get_address_keys(backend))["ab12cd34"] != initial_keys["ab12cd34"]
    assert (await get_user(backend, "u1"))["devices"] == []
    assert not await remove_device(backend, "u1", "ab12cd34")
    assert await remove_device(backend, "u2", "AB12CD34")
    assert await get_address_keys(backend) == {}


async def test_the_least_recently_seen_device_is_evicted(backend):
    for n in (*range(50), 0, 50):
        await add_device(backend, "u1", "android", f"t{n}")
    assert set(await get_address_keys(backend)) == {f"t{n}" for n in range(51) if n != 1}


async def test_concurrent_calls_keep_the_invariants(backend):
    await asyncio.gather(
        *(
            put_user(backend, "u", {"email": f"a{n}@example.com", "attributes": {f"k{n}": n}})
            for n in range(30)
        ),
        *(add_device(backend, f"u{n}", "android", "shared") for n in range(30)),
        *(add_device(backend, "many", "android", f"t{n}") for n in range(60)),
    )
    assert len((await get_user(backend, "u"))["attributes"]) == 30
    assert len((await get_user(backend, "many"))["devices"]) == 50
    assert len(await backend.general_pool.fetch("SELECT FROM addresses")) == 1 + 1 + 50
