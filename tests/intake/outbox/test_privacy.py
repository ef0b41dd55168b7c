"""An outbox dead letter appears in its recipient's timeline, is erased with them, and has no readable secret."""

import json

from tests.support import EMAIL, PHONE, find_tables_containing, get_timeline
from tests.system import build_template_source, wait_until

SECRET_CODE = "Zq7x493817"


async def wait_for_dead_letters(system, count):
    query = "SELECT count(*) = $1 FROM dead_letters"
    await wait_until(lambda: system.backend.general_pool.fetchval(query, count))


async def test_erasure_finds_a_dead_outbox_row_by_its_address(idle_system, api, app, start_relay):
    user = await idle_system.create_user(email=EMAIL)
    await app.insert_rows(
        {"to": {"email": "Ann@Example.com"}, "template": "receipt", "params": {"amonut": 1}}
    )
    start_relay()
    await wait_for_dead_letters(idle_system, 1)
    response = await api.delete(f"/v1/users/{user}")
    assert await idle_system.backend.general_pool.fetchval("SELECT count(*) FROM dead_letters") == 0
    assert response.json()["dead_letters"] == 1


async def test_params_of_an_unknown_template_are_not_readable_but_can_be_replayed(
    system, api, app, start_relay
):
    await app.insert_rows(
        {"to": {"email": EMAIL}, "template": "new_notice", "params": {"text": SECRET_CODE}}, age=7200
    )
    start_relay()
    await wait_for_dead_letters(system, 1)
    assert await find_tables_containing(system.backend.general_pool, SECRET_CODE) == []
    (letter,) = (await api.get("/v1/dead-letters")).json()
    assert SECRET_CODE not in (await api.get(f"/v1/dead-letters/{letter['id']}")).text

    await system.publish_templates(new_notice=build_template_source("transactional"))
    (await api.post("/v1/dead-letters/replay", json={"source": "outbox"})).raise_for_status()
    assert (await wait_until(system.simulator.messages))[0].subject == SECRET_CODE


async def test_the_timeline_has_a_dead_outbox_row_with_its_cause(idle_system, api, app, start_relay):
    user = await idle_system.create_user(email=EMAIL)
    await app.insert_rows({"to": user, "template": "receipt", "params": {"amount": 1, "colour": "red"}})
    start_relay()
    await wait_for_dead_letters(idle_system, 1)
    assert "unknown param 'colour'" in json.dumps(await get_timeline(api, user=user))


async def test_a_malformed_row_has_no_readable_secret_and_is_erased_by_address(
    idle_system, api, app, start_relay
):
    recipients = [EMAIL, {"Email": EMAIL}, {"phone": PHONE, "email": EMAIL}, [EMAIL]]
    await app.insert_rows(
        *({"to": to, "template": "login-code", "data": {"code": SECRET_CODE}} for to in recipients)
    )
    start_relay()
    await wait_for_dead_letters(idle_system, 4)
    assert await find_tables_containing(idle_system.backend.general_pool, SECRET_CODE) == []
    assert (await api.post("/v1/addresses/erase", json={"address": EMAIL})).json()["dead_letters"] == 4
    assert await find_tables_containing(idle_system.backend.general_pool, EMAIL) == []
