import asyncio
import csv
import time

import pytest

from ray_notify.imports.importing import import_users
from ray_notify.model.errors import InvalidError
from ray_notify.users import suppression, topics
from ray_notify.users.preferences import get_consent_history, get_preferences, set_preference
from ray_notify.users.repository import add_device, get_user, put_user
from tests.imports.support import save_workbook

TABLES = ("users", "addresses", "address_consent", "consent_events", "subscriptions")
IRREGULAR_CSV = """\
ID,E-mail,Phone,Locale,Time zone,Gateway,Token,Last seen,Receipts,Topics,Email opt-out,SMS opt-in,First name
007,ann@Example.com,(415) 555-0123,pt_br,europe/paris,iOS,AB12,2020-01-02,yes,news; sport,,2019-05-06,Ann
b,bob@example.com,,,,,,,,,TRUE,,
007,,,,,android,t1,,,,,,
=cmd,nonsense,,,,,,,,,,,
007,other@example.com,,,,,,,,,,,
c,,,,,ios,ab12,,,,,,
a,,,,,ios,cd34,01/02/2020,,,,,
a,,,,,,,,,,,,Al
"""


@pytest.fixture
def import_text(backend, tmp_path):
    async def run_import(text, name="users.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return await import_users(backend, tmp_path / name, **options)

    return run_import


async def take_snapshot(backend):
    return [
        await backend.general_pool.fetch(f"SELECT xmin, * FROM {table} ORDER BY 2, 3") for table in TABLES
    ]


@pytest.mark.settings(default_country="US")
@pytest.mark.parametrize("batch_rows", [1, 100])
async def test_an_irregular_file_is_imported_and_a_second_import_changes_nothing(
    backend, import_text, batch_rows
):
    progress = []
    result = await import_text(
        IRREGULAR_CSV, batch_rows=batch_rows, on_progress=lambda *counts: progress.append(counts)
    )
    assert (result["rows"], result["created"], result["rejected"], progress[-1]) == (8, 3, 4, (9, 9))
    users = await backend.general_pool.fetch("SELECT id FROM users ORDER BY key")
    assert [user["id"] for user in users] == ["007", "b", "a"]
    ann = await get_user(backend, "007")
    assert [ann[name] for name in ("email", "phone", "locale", "timezone", "attributes", "marks")] == [
        "ann@example.com",
        "+14155550123",
        "pt-BR",
        "Europe/Paris",
        {"first_name": "Ann"},
        {"sms": ["opted_in"]},
    ]
    devices = [(device["token"], device["receipts"]) for device in ann["devices"]]
    assert devices == [("ab12", True), ("t1", False)]
    assert ann["devices"][0]["last_seen"] == "2020-01-02T00:00:00.000Z"
    assert await topics.list_user_topics(backend, "007") == ["news", "sport"]
    assert (await get_user(backend, "b"))["marks"] == {"email": ["unsubscribed"]}
    assert [event["source"] for event in await get_consent_history(backend, "b")] == ["import"]
    with open(result["rejects_file"], encoding="utf-8-sig") as file:
        rejects = [(row["line"], row["id"], row["reason"].split(":")[0]) for row in csv.DictReader(file)]
    assert rejects == [
        ("5", "'=cmd", "email"),
        ("6", "007", "email"),
        ("7", "c", "token"),
        ("8", "a", "last_seen"),
    ]

    snapshot = await take_snapshot(backend)
    assert await import_text(IRREGULAR_CSV, batch_rows=batch_rows) == result | {"created": 0, "updated": 0}
    assert await take_snapshot(backend) == snapshot


async def test_reimporting_an_old_file_reverts_no_later_change(backend, import_text):
    old_csv = (
        "id,email,phone,gateway,token,topics,email_opt_out,sms_opt_in\n"
        "u,a@example.com,+14155550123,android,t,news,no,yes\n"
    )
    await import_text(old_csv)
    await set_preference(backend, "u", "email", "*", False, "api")
    fingerprints = [backend.signer.hash_address("+14155550123")]
    await suppression.record_sms_stop(backend.general_pool, fingerprints, "reply")
    await suppression.record_sms_start(backend.general_pool, fingerprints, "reply")
    await suppression.mark_addresses_dead(backend.general_pool, fingerprints)
    await topics.unsubscribe_users(backend, "news", ["u"])
    device_key = await backend.general_pool.fetchval("SELECT key FROM addresses WHERE kind = 'token'")
    dead_since = time.time() - 86400  # before the import
    await suppression.mark_devices_dead(backend.general_pool, {device_key: dead_since})
    assert (await get_user(backend, "u"))["devices"][0]["dead"]

    snapshot = await take_snapshot(backend)
    await import_text(old_csv)
    assert await take_snapshot(backend) == snapshot


async def test_only_the_fields_in_a_row_change(backend, import_text):
    stored = {
        "email": "a@example.com",
        "phone": "+14155550123",
        "locale": "de",
        "attributes": {"a": 1, "b": 2},
    }
    await put_user(backend, "u", stored)
    await set_preference(backend, "u", "push", "social", True, "api")
    keys_before = dict(await backend.general_pool.fetch("SELECT kind, key FROM addresses"))
    line = (
        '{"id": "u", "email": "b@example.com", "locale": null, "attributes": {"b": 3}, "push_opt_out": true}'
    )
    assert (await import_text(line, "users.jsonl"))["updated"] == 1
    user = await get_user(backend, "u")
    assert {name: user[name] for name in stored} == stored | {
        "email": "b@example.com",
        "attributes": {"a": 1, "b": 3},
    }
    assert (await get_preferences(backend, "u"))["chosen"]["push"] == {"*": False}
    keys_after = dict(await backend.general_pool.fetch("SELECT kind, key FROM addresses"))
    assert keys_after["email"] != keys_before["email"]
    assert keys_after["phone"] == keys_before["phone"]


@pytest.mark.settings(default_country="US")
async def test_a_country_column_decides_national_numbers(backend, import_text):
    await import_text("id,phone,country\nu,06 12 34 56 78,fr\n")
    assert (await get_user(backend, "u"))["phone"] == "+33612345678"


async def test_devices_past_the_limit_are_rejected(backend, import_text):
    result = await import_text(
        "id,gateway,token\n" + "".join(f"u,android,t{n}\n" for n in range(52)), batch_rows=20
    )
    assert (result["rejected"], len((await get_user(backend, "u"))["devices"])) == (2, 50)


async def test_a_column_that_may_be_consent_is_not_stored_as_an_attribute(import_text):
    with pytest.raises(InvalidError, match="newsletter_unsubscribed"):
        await import_text("id,Newsletter unsubscribed\nu,yes\n")


async def test_only_a_rejects_file_is_replaced(import_text, tmp_path):
    assert (await import_text("id,email\nu,bad\n"))["rejects_file"]
    await import_text("id,email\nu,good@example.com\n")
    assert not (tmp_path / "users.csv.rejects.csv").exists()
    with pytest.raises(InvalidError, match="not a rejects file"):
        await import_text("id\nu\n", rejects_path=tmp_path / "users.csv")


async def test_concurrent_imports_and_api_calls_create_no_duplicates(backend, import_text):
    text = "id,email,gateway,token\n" + "".join(
        f"u{n},u{n}@example.com,,\nu{n},,android,t{n}\n" for n in range(200)
    )
    await asyncio.gather(
        import_text(text, "a.csv", batch_rows=20),
        import_text(text, "b.csv", batch_rows=30),
        *(put_user(backend, f"u{n}", {"email": "api@example.com"}) for n in range(0, 200, 5)),
        *(add_device(backend, "api", "android", f"t{n}") for n in range(1, 200, 5)),
    )
    assert len((await get_user(backend, "api"))["devices"]) == 40
    counts = await backend.general_pool.fetch("SELECT channel, count(*) FROM addresses GROUP BY 1")
    assert dict(counts) == {0: 200, 1: 200}


async def test_a_spreadsheets_error_is_not_stored_as_an_attribute(import_text):
    result = await import_text("id,name\na,#REF!\nb,#1 fan\n")
    assert (result["created"], result["rejected"]) == (1, 1)
    assert "line 2: name: #REF!" in result["first_reject"]


async def import_workbook(backend, path, rows, **number_formats):
    return await import_users(backend, save_workbook(path, rows, **number_formats))


@pytest.mark.parametrize(("column", "error"), [("opt_out", "#N/A"), ("token", "#REF!"), ("name", "#DIV/0!")])
async def test_a_formulas_error_is_never_a_blank(backend, import_text, tmp_path, column, error):
    rows = [["id", "gateway", column], ["a", "android", error]]
    from_text = await import_text("\n".join(map(",".join, rows)))
    for result in from_text, await import_workbook(backend, tmp_path / "a.xlsx", rows):
        assert result["created"] == 0
        assert result["first_reject"].startswith(f"line 2: {column}: {error} is a spreadsheet's error")


async def test_a_postcode_never_loses_its_zeros(backend, tmp_path):
    rows = [
        [],
        [None, "id", "zip", "age"],
        [None, "a", 2134, 42],
        [],
        [None, "b", 94110],
        [None, "c", "02134"],
    ]
    await import_workbook(backend, tmp_path / "a.xlsx", rows, C3="00000", C5="00000", C6="00000")
    attributes = [(await get_user(backend, user_id))["attributes"] for user_id in "abc"]
    assert attributes == [{"zip": "02134", "age": 42}, {"zip": "94110"}, {"zip": "02134"}]


async def test_ordinary_columns_are_neither_consent_nor_credentials(import_text):
    header = (
        "status,newsletter,subscribed_at,marketing_source,bounce_rate,url,secretary,password_changed_at,notes"
    )
    rows = ["a,inactive,yes,2026-01-02,no,1,https://example.com/unsubscribe?u=1,Sam,2026-01-02,bus stop"]
    result = await import_text("\n".join([f"id,{header}", *rows]))
    assert (result["created"], result["attributes"]) == (1, header.split(","))


async def test_a_trusted_attribute_skips_consent_and_credential_detection(backend, import_text):
    await import_text(
        "id,Plan status,opt_in_ip,Salt\nu,unsubscribed,::1,low\n",
        trusted_attributes=["Plan status", "opt_in_ip", "salt"],
    )
    expected = {"plan_status": "unsubscribed", "opt_in_ip": "::1", "salt": "low"}
    assert (await get_user(backend, "u"))["attributes"] == expected


async def test_consent_in_a_later_batch_stops_the_import_before_that_batch(backend, import_text):
    with pytest.raises(InvalidError, match=r"'status'.*stopped after 2 rows"):
        await import_text("id,status\na,subscribed\nb,subscribed\nc,unsubscribed\n", batch_rows=2)
    assert await backend.general_pool.fetchval("SELECT array_agg(id ORDER BY id) FROM users") == ["a", "b"]


@pytest.mark.settings(default_country="US")
@pytest.mark.parametrize("batch_rows", [1, 100])
async def test_a_national_phone_uses_the_country_of_other_rows_and_stored_attributes(
    backend, import_text, batch_rows
):
    await put_user(backend, "stored", {"attributes": {"Country": "UK"}})
    rows = ["before,,UK", "before,7862345678,", "after,7862345678,", "after,,UK", "stored,07862345678,"]
    rows += ["both,7862345678,", "both,7862345678,UK", "none,7862345678,", "invalid,123,"]
    for _ in range(2):
        result = await import_text("\n".join(["id,phone,country", *rows]), batch_rows=batch_rows)
        assert (result["rejected"], result["first_reject"][:14]) == (1, "line 10: phone")
        for user_id in ("before", "after", "stored", "both"):
            assert (await get_user(backend, user_id))["phone"] == "+447862345678", user_id
        assert (await get_user(backend, "none"))["phone"] == "+17862345678"


@pytest.mark.settings(default_country="US")
async def test_put_user_parses_a_national_phone_in_the_users_country(backend):
    for changes, expected in [
        ({"attributes": {"country": "UK"}}, "+447862345678"),
        ({}, "+447862345678"),
        ({"attributes": {"country": None}}, "+17862345678"),
    ]:
        assert (await put_user(backend, "x", {"phone": "7862345678"} | changes))["phone"] == expected


async def test_nested_consent_stops_the_import_unless_trusted(import_text):
    for key in ("marketing_email", "newsletter", "email"):
        text = f'{{"id":"n","preferences":{{"{key}":false,"dark_mode":false}}}}'
        with pytest.raises(InvalidError, match=f"^the column 'preferences.{key}' looks like consent"):
            await import_text(text, "users.jsonl")
        for name in ("preferences", f"preferences.{key}"):
            assert (await import_text(text, "users.jsonl", trusted_attributes=[name]))["rejected"] == 0
    with pytest.raises(InvalidError, match=r"'settings\.newsletter' looks like consent"):
        await import_text('id,settings\nn,"{""newsletter"": false}"')
    assert (await import_text('{"id":"m","preferences":{"dark_mode":false}}', "users.jsonl"))["created"] == 1


async def test_a_reject_says_that_an_unreadable_opt_out_was_not_recorded(import_text):
    for sms_cell in ("", "yes"):
        result = await import_text(
            f"id,email,email_opt_out,sms_opt_out\nk,k@example.com,yes (by phone),{sms_cell}"
        )
        assert "no opt-out was recorded from email_opt_out," in result["first_reject"]


async def test_consent_advice_depends_on_the_column(import_text):
    assert (await import_text("id,OPTIN_TIME,OPTIN_IP\nu,2025-03-01 10:00:00,::1"))["created"] == 1
    for column, advice in [
        ("clean_time", "rename it to email_opt_out"),
        ("unsub_reason", "consent: add a column opt_out"),
        ("email_opt_in", "do not rename it; add a column email_opt_out"),
    ]:
        with pytest.raises(InvalidError, match=advice):
            await import_text(f"id,{column}\nu,")


async def test_an_unknown_trusted_attribute_is_rejected(import_text):
    with pytest.raises(InvalidError, match=r"no column 'staus' \(did you mean 'status'"):
        await import_text("id,status\nu,active", trusted_attributes=["staus"])
