from ray_notify.campaigns import audiences
from ray_notify.privacy.erasure import erase_user
from ray_notify.store.keys import create_key
from ray_notify.users.topics import subscribe_users
from tests.campaigns.support import wait_until_ended
from tests.system import build_template_source, wait_until

CAMPAIGN_BODY = {"name": "spring", "template": "marketing", "audience": "all"}
VOUCHER_TEMPLATE = """
[params]
code = "secret"
Amount = "integer"
shop = "string"
[locales.en]
push.body = "{shop}: {Amount} off with {code}"
"""
AUDIENCE_CSV = """\ufeffMay vouchers
User ID;Code;AMOUNT;Notes
c1;007;5;x

c2;B;10
c2;C;10
c2;B;10
c3;D;ten
c4;;5
nobody;E;5
c5;F;15
"""


async def test_a_campaign_is_tested_launched_and_controlled(system, api):
    await system.create_users(50)
    assert (await api.post("/v1/campaigns/dry-run", json=CAMPAIGN_BODY)).json()["reach"] == 50
    assert (
        await api.post("/v1/campaigns/test", json={"campaign": CAMPAIGN_BODY, "to": ["c1"]})
    ).status_code == 202
    await wait_until(lambda: system.simulator.count() == 1)
    assert (await api.get("/v1/campaigns/spring")).status_code == 404

    first, repeated = [await api.post("/v1/campaigns", json=CAMPAIGN_BODY | {"canary": 10}) for _ in range(2)]
    assert (first.status_code, first.json()["audience"]) == (202, 50)
    assert [response.headers.get("idempotent-replayed") for response in (first, repeated)] == [None, "true"]
    assert (await api.post("/v1/campaigns", json=CAMPAIGN_BODY)).status_code == 409
    for action, state in (("pause", "paused"), ("approve", "paused"), ("resume", "running")):
        assert (await api.post(f"/v1/campaigns/spring/{action}")).json()["state"] == state
    await wait_until_ended(system)

    assert (await api.post("/v1/campaigns/spring/resend")).json() == {"resent": 0}
    assert (await api.post("/v1/campaigns/spring/cancel")).json()["state"] == "finished"
    (listed_campaign,) = (await api.get("/v1/campaigns")).json()["campaigns"]
    assert listed_campaign == (await api.get("/v1/campaigns/spring")).json()
    assert listed_campaign["counts"] == {"accepted": 50}


async def test_invalid_requests_and_keys_without_the_scope_are_rejected(idle_system, api):
    invalid_fields = [
        {"audience": {}},
        {"audience": "everyone"},
        {"audience": {"where": ["plan"]}},
        {"name": "a b"},
    ]
    invalid_fields += [
        {"audience": {"where": ["age>x"]}},
        {"holdout": 100},
        {"rate": 0},
        {"params": {"text": 2**70}},
    ]
    invalid_fields += [
        {"audience": {"upload": "\0"}},
        {"start_at": "2030-01-01T00:00"},
        {"local_time": "0001-01-01T00:00"},
    ]
    for fields in invalid_fields:
        assert (await api.post("/v1/campaigns", json=CAMPAIGN_BODY | fields)).status_code == 422, fields

    notice = {"template": "transactional", "service_notice": True}
    for scope, body in (("send", {"template": "marketing"}), ("campaigns", notice)):
        headers = {"Authorization": f"Bearer {await create_key(idle_system.backend, scope, [scope])}"}
        assert (
            await api.post("/v1/campaigns", json=CAMPAIGN_BODY | body, headers=headers)
        ).status_code == 403
        assert (await api.post("/v1/topics/t/notifications", json=body, headers=headers)).status_code == 403
    assert (await api.get("/v1/campaigns")).json() == {"campaigns": []}
    assert (await api.post("/v1/campaigns", json=CAMPAIGN_BODY | notice)).status_code == 202


async def test_a_topic_is_notified_once_for_each_request(system, api):
    await subscribe_users(system.backend, "news", (await system.create_users(30))[:20])

    async def notify_topic(text, **headers):
        body = {"template": "social", "params": {"text": text}}
        return await api.post("/v1/topics/news/notifications", json=body, headers=headers)

    key = {"Idempotency-Key": "k"}
    names = [
        (await notify_topic(text, **headers)).json()["name"] for text, headers in [("a", {}), ("b", key)] * 2
    ]
    assert names[:2] == names[2:]
    assert (await notify_topic("c", **key)).status_code == 422
    for name in names:
        assert (await wait_until_ended(system, name)).counts == {"accepted": 20}
    assert system.simulator.count() == 40


async def test_a_file_gives_each_user_their_own_params(system, api):
    db = system.backend.general_pool
    await system.publish_templates(voucher=build_template_source("marketing", VOUCHER_TEMPLATE))
    await system.create_users(6)
    responses = [
        await api.post("/v1/audiences/upload?template=voucher", content=AUDIENCE_CSV) for _ in range(2)
    ]
    upload = responses[0].json()
    assert upload == responses[1].json()
    assert (upload["rows"], upload["users"], upload["ignored_columns"]) == (8, 3, ["notes"])
    assert [reject.split(":")[0] for reject in upload["rejects"]] == ["line 6", "line 8", "line 9", "line 10"]
    await erase_user(system.backend, "c5")
    assert await db.fetchval("SELECT count(*) FROM upload_rows") == 2

    body = CAMPAIGN_BODY | {"template": "voucher", "audience": {"upload": upload["id"]}}
    assert "missing param 'shop'" in (await api.post("/v1/campaigns", json=body)).json()["detail"]
    body["params"] = {"shop": "Acme"}
    await api.post("/v1/campaigns/test", json={"campaign": body, "to": ["c6"]})
    (test_message,) = await wait_until(system.simulator.messages)
    assert test_message.body.startswith("Acme: 5 off") and "007" not in test_message.body
    await api.post("/v1/campaigns", json=body)
    assert (await wait_until_ended(system)).counts == {"accepted": 2}
    assert {message.body for message in system.simulator.messages()[:2]} == {
        "Acme: 5 off with 007",
        "Acme: 10 off with B",
    }

    while await db.fetchval(audiences.sql.purge_expired_upload):
        pass
    await system.wait_until_idle()
    params_query = (
        "SELECT params FROM upload_rows UNION ALL SELECT params FROM notifications WHERE params IS NOT NULL"
    )
    assert await db.fetch(params_query) == []
    assert (await api.post("/v1/campaigns", json=body)).headers["idempotent-replayed"] == "true"


async def test_an_unusable_file_names_the_cause(api):
    for content, cause in (
        (b"email\na@example.com\n", "no column"),
        (b"id\nnobody\n", "no user has this id"),
    ):
        response = await api.post("/v1/audiences/upload?template=marketing", content=content)
        assert response.status_code == 422 and cause in response.json()["detail"]
