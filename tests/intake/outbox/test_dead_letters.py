import asyncio
import json
import subprocess

import pytest

from ray_notify.store.keys import create_key
from tests.live import RAY_NOTIFY_EXECUTABLE
from tests.system import build_template_source, build_token

SINGLE_ATTEMPT = {"attempts": 1}
pytestmark = pytest.mark.settings(
    categories={"social": SINGLE_ATTEMPT, "otp": SINGLE_ATTEMPT, "ride": SINGLE_ATTEMPT}
)
URL = "/v1/dead-letters"


async def create_delivery_dead_letters(system, users, template_name="social", **fields):
    """Send to `users`, and make the provider fail for the first device of each."""
    system.simulator.configure("ios", answers={build_token(int(user[1:]) * 100): ["fail"] for user in users})
    ids = await system.send_notifications(users, template_name, **fields)
    await system.wait_until_idle()
    return ids


async def post_replay(api, **body):
    result = (await api.post(f"{URL}/replay", json=body)).json()
    return result["replayed"], result["skipped"], result["kept"]


async def test_a_replay_checks_consent_and_skips_users_who_received_the_message(system, api):
    users = [
        await system.create_user("ios"),
        await system.create_user("ios", "android"),
        await system.create_user("ios"),
    ]
    ids = await create_delivery_dead_letters(system, users, params={"text": "hi"})
    (group,) = (await api.get(f"{URL}/groups")).json()
    assert (group["source"], group["origin"], group["size"]) == ("delivery", "ios", 3)
    letters = (await api.get(URL, params={"cause": group["cause"], "template": "social"})).json()
    items = [item for letter in letters for item in (await api.get(f"{URL}/{letter['id']}")).json()["items"]]
    assert {"notification": str(ids[0]), "user": "u1", "state": "dead", "params": {"text": "hi"}} in items

    await api.put("/v1/users/u3/preferences/push/social", json={"enabled": False})
    assert await post_replay(api, origin="android") == (0, 0, 0)
    results = await asyncio.gather(post_replay(api), post_replay(api))
    assert list(map(sum, zip(*results, strict=True))) == [2, 1, 0]
    await system.wait_until_idle()
    assert [(await system.get_status(id))["state"] for id in ids] == ["accepted", "accepted", "suppressed"]
    assert (system.simulator.count("ios"), system.simulator.count("android")) == (1, 1)
    assert (await api.get(URL)).json() == []


async def test_a_cancelled_dead_letter_is_not_replayed(system, api):
    (id,) = await create_delivery_dead_letters(system, [await system.create_user("ios")])
    assert (await api.delete(f"/v1/notifications/{id}")).json()["state"] == "cancelled"
    assert await post_replay(api) == (0, 1, 0)


async def test_a_replay_spaces_rows_at_its_rate_and_gives_each_a_full_ttl(system, api):
    await create_delivery_dead_letters(system, [await system.create_user("ios") for _ in range(4)], "ride")
    await system.kill_task("dispatcher")
    assert await post_replay(api, rate=0.5) == (4, 0, 0)
    rows = await system.backend.general_pool.fetch(
        "SELECT due_at, expires_at, size FROM queue ORDER BY due_at"
    )
    schedule = [(round(due - rows[0][0]), round(expires - due), size) for due, expires, size in rows]
    assert schedule == [(0, 300, 1), (2, 300, 1), (4, 300, 1), (6, 300, 1)]


async def test_secret_params_are_not_stored_previewed_or_replayed(system, api, app, start_relay):
    user = await system.create_user("ios")
    await create_delivery_dead_letters(system, [user], "login_code", params={"code": "493817"})
    await app.insert_rows({"to": user, "template": "login_code", "params": {"code": "493817", "extra": 1}})
    start_relay()
    await app.wait_until_drained()
    assert "493817" not in str(await system.backend.general_pool.fetch("SELECT payload FROM dead_letters"))
    await app.insert_rows({"to": user, "template": "later", "params": {"text": "493817"}})
    await app.wait_until_drained()

    async def fetch_previews():
        return [(await api.get(f"{URL}/{item['id']}")).json() for item in (await api.get(URL)).json()]

    assert "493817" not in str(await fetch_previews())
    await system.publish_templates(later=build_template_source("otp"))
    previews = await fetch_previews()
    assert "493817" not in str(previews) and [item["replayable"] for item in previews] == [False] * 3
    assert await post_replay(api) == (0, 0, 3)


async def test_outbox_letters_are_replayed_once_valid_unless_cancelled(system, api, app, start_relay):
    user = await system.create_user("ios")
    row = {"to": user, "template": "late"}
    await app.insert_rows(row, row | {"cancel_key": "paid"}, row | {"params": {"nope": 1}}, age=7200)
    start_relay()
    await app.wait_until_drained()
    assert await post_replay(api) == (0, 0, 3)
    await system.publish_templates(late=build_template_source("social"))
    await api.delete("/v1/notifications", params={"cancel_key": "paid"})
    assert await post_replay(api, source="outbox") == (2, 0, 1)
    await system.wait_until_idle()
    assert await system.get_state_counts() == {"accepted": 1, "cancelled": 1}
    assert [group["cause"][:20] for group in (await api.get(f"{URL}/groups")).json()] == [
        "unknown param 'nope'"
    ]


async def insert_webhook_dead_letters(system):
    await system.backend.general_pool.execute(
        """INSERT INTO dead_letters (source, origin, cause, size, payload, at)
           SELECT 'webhook', 'crm', 'HTTP ' || 500 + n % 2, 2, '[]', now() - n * interval '1 hour'
           FROM generate_series(1, 5000) n"""
    )


async def test_webhook_letters_are_flagged_paged_and_purged(idle_system, api):
    await insert_webhook_dead_letters(idle_system)
    assert await post_replay(api, cause="HTTP 500") == (5000, 0, 0)
    assert (
        await idle_system.backend.general_pool.fetchval("SELECT count(replay_at) FROM dead_letters") == 2500
    )
    page = (await api.get(URL, params={"limit": 2, "before": 10})).json()
    assert [letter["id"] for letter in page] == [9, 8]
    for body, purged in ({"ids": []}, 0), ({"cause": "HTTP 501"}, 5000), ({"everything": True}, 5000):
        assert (await api.post(f"{URL}/purge", json=body)).json() == {"purged": purged}


async def test_unauthorized_and_invalid_requests_are_rejected(idle_system, api):
    read_only_headers = {
        "Authorization": f"Bearer {await create_key(idle_system.backend, 'reader', ['read'])}"
    }
    for status, method, path, options in [
        (200, "GET", "/groups", {"headers": read_only_headers}),
        (403, "GET", "/1", {"headers": read_only_headers}),
        (403, "POST", "/replay", {"headers": read_only_headers, "json": {}}),
        (403, "POST", "/purge", {"headers": read_only_headers, "json": {"everything": True}}),
        (404, "GET", "/1", {}),
        (404, "GET", "/" + "9" * 30, {}),
        (422, "GET", "?source=queue", {}),
        (422, "GET", "?cause=%00", {}),
        (422, "POST", "/purge", {"json": {}}),
        (422, "POST", "/replay", {"json": {"casue": "x"}}),
        (422, "POST", "/replay", {"json": {"rate": 0}}),
    ]:
        assert (await api.request(method, URL + path, **options)).status_code == status, (path, options)


async def test_dlq_and_outbox_commands(idle_system, tmp_path):
    await insert_webhook_dead_letters(idle_system)
    url = idle_system.settings.database_url.get_secret_value()
    (tmp_path / "notify.toml").write_text(f'simulate = true\ndatabase_url = "{url}"\n')

    def run_cli(*arguments):
        process = subprocess.run(
            [RAY_NOTIFY_EXECUTABLE, *arguments, "--json"], cwd=tmp_path, capture_output=True, text=True
        )
        return process.stderr if process.returncode else json.loads(process.stdout)

    assert [group["letters"] for group in run_cli("dlq", "list", "--since", "3.5h")] == [2, 1]
    assert run_cli("dlq", "show", "1")["cause"] == "HTTP 501"
    assert run_cli("dlq", "replay", "--id", "1", "--id", "2")["replayed"] == 4
    assert run_cli("dlq", "purge").startswith("error: choose letters")
    assert run_cli("dlq", "purge", "--all") == {"purged": 10_000}
    assert "CREATE TABLE" in run_cli("outbox", "schema")["sql"]
