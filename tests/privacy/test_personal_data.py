"""Export and erasure cover anonymous users and former addresses. Secret params are never stored in plaintext."""

from pydantic import SecretStr

from ray_notify.store.backend import open_backend
from tests.support import (
    EMAIL,
    PHONE,
    find_tables_containing,
    get_final_state,
    get_timeline,
    run_campaign,
    send_notification,
)
from tests.system import wait_until

LOGIN_CODE = "Zq7x493817"


async def test_an_export_has_channels_outcomes_addresses_and_campaign_params(system, api):
    user = await system.create_user(email=EMAIL)
    await get_final_state(system, api, user, "receipt", params={"amount": 5})
    await run_campaign(api, "spring", "offer", params={"percent": 35}, channels=["email"])
    receipt, offer = (await api.get(f"/v1/users/{user}/export")).json()["notifications"]
    assert offer["params"]["percent"] == 35
    for item in (receipt, offer):
        assert (item["address"], item["channels"]) == (EMAIL, ["email"])
        assert "accepted" in [event["state"] for event in item["events"]]


async def test_erasure_covers_sends_made_before_the_user_existed(system, api):
    await get_final_state(system, api, {"id": "new1", "email": EMAIL}, "receipt", params={"amount": 5})
    await api.put("/v1/users/new1", json={})
    response = await api.delete("/v1/users/new1")
    assert await find_tables_containing(system.backend.general_pool, EMAIL) == []
    assert (await api.post("/v1/timeline", json={"email": EMAIL})).status_code == 404
    assert response.json() == {
        "users": ["new1"],
        "addresses": 1,
        "notifications": 1,
        "dead_letters": 0,
        "inbound_messages": 0,
        "in_flight": [],
    }


async def test_erasure_covers_a_former_address(system, api):
    user = await system.create_user(email=EMAIL)
    await get_final_state(system, api, {"email": EMAIL}, "receipt", params={"amount": 5})
    await api.put(f"/v1/users/{user}", json={"email": "new@example.com"})
    await api.delete(f"/v1/users/{user}")
    assert await find_tables_containing(system.backend.general_pool, EMAIL) == []
    assert (await api.post("/v1/timeline", json={"email": EMAIL})).status_code == 404


async def test_a_former_address_that_has_a_new_owner_keeps_their_history(system, api):
    first = await system.create_user(email=EMAIL)
    await api.put(f"/v1/users/{first}", json={"email": "new@example.com"})
    second = await system.create_user(email=EMAIL)
    await get_final_state(system, api, {"email": EMAIL}, "receipt", params={"amount": 5})
    assert (await api.get(f"/v1/users/{first}/export")).json()["notifications"] == []
    await api.delete(f"/v1/users/{first}")
    assert len((await get_timeline(api, user=second))["notifications"]) == 1


async def test_an_anonymous_user_is_exported_and_erased_by_address(system, api):
    await get_final_state(system, api, {"email": EMAIL}, "receipt", params={"amount": 5})
    query = {"address": "Ann@Example.com"}
    export = (await api.post("/v1/addresses/export", json=query)).raise_for_status().json()
    assert [item["params"] for item in export["notifications"]] == [{"amount": 5}]
    assert (await api.post("/v1/addresses/erase", json=query)).json()["notifications"] == 1
    assert await find_tables_containing(system.backend.general_pool, EMAIL) == []
    assert (await api.post("/v1/addresses/export", json=query)).status_code == 404


async def test_a_login_code_never_reaches_the_write_ahead_log_in_plaintext(system, api):
    db, user = system.backend.general_pool, await system.create_user(phone=PHONE)
    first_segment = await db.fetchval("SELECT pg_walfile_name(pg_current_wal_lsn())")
    await get_final_state(system, api, user, "receipt", params={"amount": 1, "order": "Zq7x-order"})
    await get_final_state(system, api, user, "login_code", params={"code": LOGIN_CODE})
    assert LOGIN_CODE in system.simulator.messages(limit=1)[0].body
    segments = {first_segment, await db.fetchval("SELECT pg_walfile_name(pg_current_wal_lsn())")}
    log = b"".join(
        [await db.fetchval("SELECT pg_read_binary_file('pg_wal/' || $1)", name) for name in segments]
    )
    assert b"Zq7x-order" in log, "a param that is not secret shows that the search works"
    assert LOGIN_CODE.encode() not in log
    encryption_key = (system.settings.state_dir / "encryption.key").read_text().strip()
    assert await find_tables_containing(db, encryption_key) == []


async def test_a_login_code_is_held_until_its_encryption_key_is_available(idle_system, api):
    system = idle_system
    notification_id = await send_notification(
        api, await system.create_user(phone=PHONE), "login_code", params={"code": LOGIN_CODE}
    )
    original_cipher = system.backend.cipher
    other_settings = system.settings.model_copy(update={"encryption_key": SecretStr("k" * 32)})
    async with open_backend(other_settings) as other_backend:
        system.backend.cipher = other_backend.cipher
    await system.start_tasks()
    status = await system.wait_for_state(notification_id, "held")
    assert (status["deliveries"][0]["reason"], system.simulator.count()) == ("encryption_key", 0)
    system.backend.cipher = original_cipher
    await system.make_rows_due()
    assert LOGIN_CODE in (await wait_until(system.simulator.messages))[0].body


async def test_erasure_by_address_covers_sends_that_also_name_a_user(system, api):
    user = await system.create_user(phone=PHONE)
    await get_final_state(system, api, {"id": user, "email": EMAIL}, "transactional", params={"text": "Zq7x"})
    export = (await api.post("/v1/addresses/export", json={"address": EMAIL})).json()
    assert [item["params"] for item in export["notifications"]] == [{"text": "Zq7x"}]
    result = (await api.post("/v1/addresses/erase", json={"address": EMAIL})).json()
    assert result["notifications"] == 1
    assert await find_tables_containing(system.backend.general_pool, "Zq7x") == []


async def test_an_id_without_a_user_can_be_exported(system, api):
    await get_final_state(system, api, {"id": "new1", "email": EMAIL}, "transactional")
    assert (await api.get("/v1/users/new1/timeline")).status_code == 200
    assert (await api.get("/v1/users/new1/export")).status_code == 200


async def test_erasure_keeps_a_later_send_for_another_id_to_a_former_address(system, api):
    user = await system.create_user(phone=PHONE)
    await api.put(f"/v1/users/{user}", json={"phone": "+14155550124"})
    notification_id = await send_notification(
        api, {"id": "other", "phone": PHONE}, "transactional", delay="1h"
    )
    await api.delete(f"/v1/users/{user}")
    assert (await system.get_status(notification_id))["state"] == "queued"


async def test_erasure_keeps_the_send_of_another_owner_of_the_address(system, api):
    first, second = await system.create_user(email=EMAIL), await system.create_user(email=EMAIL)
    notification_id = await send_notification(
        api, {"id": second, "email": EMAIL}, "transactional", delay="1h"
    )
    await api.delete(f"/v1/users/{first}")
    await system.make_rows_due()
    assert (await system.wait_until_ended(notification_id))["state"] == "accepted"


async def test_secret_params_are_rejected_if_the_encryption_key_differs_from_the_installations(
    idle_system, api
):
    await idle_system.backend.general_pool.execute("UPDATE installation SET encryption_key_id = 'other'")
    user = await idle_system.create_user(phone=PHONE)
    responses = [
        await api.post(
            "/v1/notifications", json={"to": user, "template": "login_code", "params": {"code": LOGIN_CODE}}
        ),
        await api.post("/v1/audiences/upload?template=login_code", content=f"id,code\n{user},{LOGIN_CODE}\n"),
    ]
    for response in responses:
        assert response.status_code == 503
        assert "encryption_key" in response.text
