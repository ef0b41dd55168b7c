import asyncio
import json
import sys
from subprocess import PIPE
from urllib.parse import quote

import httpx
import pytest

from ray_notify.api.app import build_app
from ray_notify.store.keys import create_key


async def create_auth_headers(backend, scope):
    return {"Authorization": f"Bearer {await create_key(backend, scope, [scope])}"}


@pytest.fixture
async def api(backend):
    app = build_app(backend.settings)
    options = {"base_url": "http://api/v1", "headers": await create_auth_headers(backend, "users")}
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), **options) as client,
    ):
        yield client


@pytest.mark.parametrize("user_id", ["a%2Fb ü?", "team/devices/50%2F"])
async def test_the_api_creates_updates_exports_and_erases_a_user(api, user_id):
    user_path = f"/users/{quote(user_id, safe='')}"
    await api.put(user_path, json={"email": "a@example.com", "locale": "de"})
    await api.put(user_path, json={"locale": None})
    await api.post(f"{user_path}/devices", json={"gateway": "android", "token": "a/b:c"})
    user = (await api.get(user_path)).json()
    assert (user["id"], user["email"], user["locale"]) == (user_id, "a@example.com", None)
    assert [device["token"] for device in user["devices"]] == ["a/b:c"]
    assert (await api.delete(f"{user_path}/devices/a%2Fb:c")).status_code == 204

    preferences = (await api.put(f"{user_path}/preferences/email/*", json={"enabled": False})).json()
    assert preferences == (await api.get(f"{user_path}/preferences")).json()
    assert (preferences["allowed"]["email"]["marketing"], preferences["allowed"]["email"]["otp"]) == (
        False,
        True,
    )
    assert [event["source"] for event in (await api.get(f"{user_path}/consent")).json()["events"]] == [
        "api:users"
    ]

    await api.put(f"{user_path}/topics/news")
    for verb, subscribers in (("subscribe", 1), ("unsubscribe", 0)):
        response = await api.post(f"/topics/sport/{verb}", json={"users": [user_id, user_id, "nobody"]})
        assert response.json() == {"changed": 1, "unknown": ["nobody"]}
        assert (await api.get("/topics/sport")).json()["subscribers"] == subscribers
    assert (await api.get(f"{user_path}/topics")).json() == {"topics": ["news"]}
    await api.delete(f"{user_path}/topics/news")

    export = (await api.get(f"{user_path}/export")).json()
    assert (export["user"]["devices"], export["topics_left"]) == ([], ["news", "sport"])
    assert (await api.delete(user_path)).json()["users"] == [user_id]
    assert (await api.get(user_path)).status_code == 404


async def test_invalid_or_unauthorized_requests_get_an_error_status(api, backend):
    read_headers = await create_auth_headers(backend, "read")
    for status, method, path, options in [
        (404, "GET", "/users/u", {"headers": read_headers}),
        (403, "PUT", "/users/u", {"headers": read_headers, "json": {}}),
        (403, "DELETE", "/users/u", {"headers": read_headers}),
        (403, "GET", "/users/u/export", {"headers": await create_auth_headers(backend, "send")}),
        (403, "POST", "/addresses/revive", {"json": {"address": "a@example.com"}}),
        (422, "PUT", "/users/u", {"json": {"emial": "a@example.com"}}),
        (422, "PUT", "/users/u%00", {"json": {}}),
        (422, "DELETE", "/users/u/devices/%00", {}),
        (422, "PUT", "/users/u/preferences/email/nonsense", {"json": {"enabled": False}}),
        (409, "PUT", "/users/u/preferences/sms/marketing", {"json": {"enabled": True}}),
        (404, "PUT", "/users/u/topics/news", {}),
    ]:
        assert (await api.request(method, path, **options)).status_code == status, (method, path)


async def test_the_cli_imports_shows_exports_and_erases_users(settings, tmp_path):
    url = settings.database_url.get_secret_value()
    (tmp_path / "notify.toml").write_text(f'simulate = true\ndatabase_url = "{url}"\n')
    (tmp_path / "users.csv").write_text("id,email\nu1,a@example.com\nu2,nonsense\n")

    async def run_cli(*arguments):
        command = sys.executable, "-c", "from ray_notify.cli.main import main; main()", "users", *arguments
        process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, stdout=PIPE, stderr=PIPE)
        stdout, stderr = await process.communicate()
        return process.returncode, stdout.decode(), stderr.decode()

    exit_code, stdout, stderr = await run_cli("import", "users.csv", "--json")
    assert (exit_code, json.loads(stdout)["created"]) == (1, 1)
    assert stderr.startswith("error: line 3: email")
    (tmp_path / "more.csv").write_text("id,plan,password,balance\nu3,unsubscribed,hunter2,1.250\n")
    exit_code, stdout, _ = await run_cli("import", "more.csv", "--attribute", "plan")
    assert exit_code == 0
    assert (
        "Attributes: plan, balance.\nLeft out as credentials: password.\nAmbiguous values in balance"
        in stdout
    )
    assert "a@example.com" in (await run_cli("show", "u1"))[1]
    assert json.loads((await run_cli("export", "u1"))[1])["user"]["id"] == "u1"
    assert (await run_cli("erase", "u1", "--yes"))[0] == 0
    assert await run_cli("show", "u1") == (1, "", "error: no user has the id 'u1'\n")
