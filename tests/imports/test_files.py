"""Each cell of a users file or an audience file is parsed as it was displayed, or rejected with the cause."""

import json
import re
import stat
import zipfile
from decimal import Decimal

import phonenumbers
import pyarrow
import pyarrow.parquet
import pytest

from ray_notify.campaigns.uploads import store_upload
from ray_notify.catalog.template import Template
from ray_notify.imports.importing import import_users
from ray_notify.model.errors import InvalidError
from ray_notify.users.preferences import get_preferences
from ray_notify.users.repository import get_user, put_user
from tests.imports.support import save_workbook
from tests.system import build_template_source

TEMPLATE_SOURCE = """
[params]
amount = { type = "number", default = 0 }
due = { type = "date", default = "2027-01-01" }
first_name = { type = "string", default = "there" }
discount = { type = "number", default = 10 }
[locales.en]
push.body = "{amount} {due} {first_name} {discount}"
"""


@pytest.fixture
def write_csv(tmp_path):
    def write_file(*lines, name="file.csv"):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / name

    return write_file


@pytest.fixture
def write_workbook(tmp_path):
    return lambda *rows, **number_formats: save_workbook(tmp_path / "file.xlsx", rows, **number_formats)


@pytest.fixture
async def upload_audience(backend):
    """A function that uploads a file, and returns the upload and the stored params by user id."""
    for user_id in "abcd":
        await put_user(backend, user_id, {})

    async def upload_file(path, source=TEMPLATE_SOURCE):
        template = Template("offer", build_template_source("marketing", source), "en")
        result = await store_upload(backend, template, path)
        query = """SELECT u.id, r.params FROM upload_rows r JOIN users u ON u.key = r.user_key
                   WHERE r.upload = (SELECT key FROM uploads WHERE id = $1)"""
        return result, dict(await backend.general_pool.fetch(query, result.id))

    return upload_file


async def get_attributes(backend):
    return dict(await backend.general_pool.fetch("SELECT id, attributes FROM users"))


async def get_phones(backend):
    query = "SELECT id, value FROM users JOIN addresses ON user_key = users.key WHERE kind = 'phone'"
    return dict(await backend.general_pool.fetch(query))


async def is_opted_out(backend, user_id):
    return not (await get_preferences(backend, user_id))["allowed"]["email"]["marketing"]


async def is_address_opted_out(backend, address):
    await put_user(backend, f"owner of {address}", {"email": address})
    return await is_opted_out(backend, f"owner of {address}")


async def test_a_column_whose_values_record_consent_stops_the_import(backend, write_csv):
    for column, cells in [
        ("status", ["subscribed", "unsubscribed"]),
        ("state", ["active", "Opted Out"]),
        ("member_status", ["subscribed", "cleaned"]),
        ("tags", ["vip", "vip|do not email"]),
        ("newsletter", ["yes", "no"]),
        ("newsletter", ["x", ""]),
        ("accepts_email_marketing", ["TRUE", "FALSE"]),
        ("gdpr_consent", ["granted", "withdrawn"]),
        ("bounced_at", ["", "2026-03-01"]),
        ("clean_time", ["", "2026-03-01 10:00:00"]),
        ("invalid_identifier", ["f", "t"]),
    ]:
        lines = [f"u{n},u{n}@example.com,{cell}" for n, cell in enumerate(cells)]
        path = write_csv(f"id,email,{column}", *lines)
        with pytest.raises(InvalidError, match=f"the column '{column}' looks like consent"):
            await import_users(backend, path)
    path = write_csv(json.dumps({"id": "u", "attributes": {"Status": "unsubscribed"}}), name="file.jsonl")
    with pytest.raises(InvalidError, match="the column 'status' looks like consent"):
        await import_users(backend, path)
    assert await get_attributes(backend) == {}


async def test_a_renamed_status_column_is_read_as_opt_outs(backend, write_csv):
    await import_users(
        backend, write_csv("id,email_opt_out", "a,subscribed", "b,Unsubscribed", "c,01/02/2026")
    )
    assert [await is_opted_out(backend, user_id) for user_id in "abc"] == [False, True, True]


@pytest.mark.settings(default_country="US")
async def test_a_rows_country_decides_its_phone_number(backend, write_csv):
    lines = ["uk,7862345678,UK", "name,7862345678,United Kingdom", "code,7862345678,+44", "none,7862345678,"]
    lines += ["de,4915123456789,DE", "plus,+447862345678,Atlantis", "unknown,7862345678,Atlantis"]
    for header in ("Country", "Country Code", "Billing country"):
        result = await import_users(backend, write_csv(f"id,phone,{header}", *lines))
        assert await get_phones(backend) == dict.fromkeys(("uk", "name", "code", "plus"), "+447862345678") | {
            "none": "+17862345678",
            "de": "+4915123456789",
        }
        assert "Atlantis" in result["first_reject"]


@pytest.mark.settings(default_country="US")
async def test_a_mobile_number_without_a_plus_is_never_another_number(backend, write_csv):
    lines, expected = [], {}
    for country in phonenumbers.SUPPORTED_REGIONS:
        if number := phonenumbers.example_number_for_type(country, phonenumbers.PhoneNumberType.MOBILE):
            e164 = phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)
            for prefix in ("", "00"):
                lines.append(f"{country}{prefix},{prefix}{e164[1:]},{country}")
                expected[country + prefix] = e164
    await import_users(backend, write_csv("id,phone,country", *lines))
    phones = await get_phones(backend)
    assert phones == {user_id: expected[user_id] for user_id in phones}
    assert len(phones) > 0.95 * len(expected)


async def test_a_percentage_is_imported_as_displayed(backend, write_workbook, upload_audience):
    rows = [["id", "discount"], ["a", 0.15], ["b", 0.075], ["c", 15], ["d", 0.1 + 0.2]]
    path = write_workbook(*rows, B2="0%", B3="0.0%", B4='0"%"')
    await import_users(backend, path)
    attributes = await get_attributes(backend)
    assert [attributes[user_id]["discount"] for user_id in "abcd"] == ["15%", "7.5%", 15, 0.3]
    upload, params = await upload_audience(path)
    assert params == {"c": {"discount": 15}, "d": {"discount": 0.3}}
    assert "line 2: param 'discount' is formatted as a percentage" in upload.rejects[0]


async def test_an_amount_may_have_the_currency_sign_that_the_template_shows(write_csv, upload_audience):
    path = write_csv("id,amount", 'a,"$1,234.25"', 'b,"-$1,200"', "c,€5", "d,5 $")
    for placeholder in ("${amount}", "{amount, number, ::currency/USD}"):
        upload, params = await upload_audience(path, TEMPLATE_SOURCE.replace("{amount}", placeholder))
        assert params == {"a": {"amount": 1234.25}, "b": {"amount": -1200}, "d": {"amount": 5}}
        assert upload.rejects == ["line 4: param 'amount' must be a number without a currency sign"]
    with pytest.raises(InvalidError, match="without a currency sign"):
        await upload_audience(write_csv("id,amount", "a,$5"))


async def test_a_version_is_not_converted_to_a_number(backend, write_csv):
    await import_users(backend, write_csv("id,app_version", "a,1.100", "b,1.2"))
    assert (await get_attributes(backend))["a"] == {"app_version": "1.100"}


async def test_an_ambiguous_attribute_follows_the_notation_of_its_column(backend, write_csv):
    path = write_csv(
        "id;balance;weight;joined;code;price;mixed",
        "a;1.250;1.250;01/02/2027;1.250;1.250;1.250",
        "b;1.234,50;0.5;14/03/2027;A7;7;2,5",
        "c;;;;2.5;;2.5",
    )
    result = await import_users(backend, path, batch_rows=1)
    expected = {"balance": 1250, "weight": 1.25, "joined": "2027-02-01"}
    expected |= dict.fromkeys(("code", "price", "mixed"), "1.250")
    assert (await get_attributes(backend))["a"] == expected
    assert result["ambiguous_values"] == {"price": 1, "mixed": 1}


async def test_digits_escaped_for_a_spreadsheet_are_read_as_text(backend, write_csv):
    await import_users(backend, write_csv("id,zip,name", '="0042",="02134",\'t Hart', '"=""0043""",\'02135,'))
    assert await get_attributes(backend) == {
        "0042": {"zip": "02134", "name": "'t Hart"},
        "0043": {"zip": "02135"},
    }


async def test_a_header_keeps_the_letters_of_every_script(backend, write_csv):
    await import_users(backend, write_csv("id,Pre\u0301nom,नाम,ชื่อ,İl,\u200bCity", "a,1,2,3,4,5"))
    assert (await get_attributes(backend))["a"] == {
        "prénom": "1",
        "नाम": "2",
        "ชื่อ": "3",
        "il": "4",
        "city": "5",
    }


async def test_headers_that_differ_by_a_symbol_are_both_kept(backend, write_csv):
    await import_users(backend, write_csv("id,Discount %,Discount $,Total €", "a,15,3,20"))
    assert (await get_attributes(backend))["a"] == {
        "discount_percent": "15",
        "discount_dollar": "3",
        "total": "20",
    }
    with pytest.raises(InvalidError, match="'First name' and 'First-Name'"):
        await import_users(backend, write_csv("id,First name,First-Name"))


async def test_an_audience_is_read_in_its_own_notation(write_csv, upload_audience):
    expected = {"a": {"amount": 1234.5, "due": "2027-03-14"}, "b": {"amount": 1200, "due": "2027-02-01"}}
    for lines in [
        ("id;amount;due", "a;1234,50;14 Mar 2027", "b;1.200;01.02.2027"),
        ("id;amount;due", "a;1\u00a0234,5;14/03/2027", "b;1\u00a0200;01/02/2027"),
        ("id,amount,due", 'a,"1,234.50",3/14/2027', 'b,"1,200",2/1/2027'),
    ]:
        _, params = await upload_audience(write_csv(*lines))
        assert params["b"] == expected["b"]
        assert params["a"] | {"amount": float(params["a"]["amount"])} == expected["a"]


async def test_a_row_with_an_ambiguous_param_is_rejected_with_the_cause(write_csv, upload_audience):
    upload, params = await upload_audience(write_csv("id,amount,due", "a,1.200,", "b,,01/02/2027", "c,7,"))
    assert params == {"c": {"amount": 7}}
    assert ["is ambiguous" in reject for reject in upload.rejects] == [True, True]


async def test_an_amount_keeps_every_digit(backend, write_csv, upload_audience, tmp_path):
    amount = "0.123456789012345678"
    pyarrow.parquet.write_table(
        pyarrow.table({"id": ["a"], "amount": [Decimal(amount)]}), tmp_path / "a.parquet"
    )
    json_path = write_csv(f'{{"id": "a", "amount": {amount}}}', name="a.jsonl")
    for path in (write_csv("id,amount", f"a,{amount}"), json_path, tmp_path / "a.parquet"):
        await import_users(backend, path)
        _, params = await upload_audience(path)
        assert str((await get_attributes(backend))["a"]["amount"]) == str(params["a"]["amount"]) == amount


async def test_blank_cells_repeats_and_misnamed_columns_are_counted(write_csv, upload_audience):
    lines = ["a,,Ann,5", "a,,Ann,5", "a,1,Ann,5", "b,2,,5", "c,N/A,Cy,5", "nobody,,,5", "d,much,Di,5"]
    upload, params = await upload_audience(write_csv("id,amount,FirstName,discuont", *lines))
    assert params["a"] == {"first_name": "Ann"}
    assert (upload.rows, upload.users, upload.repeats, upload.rejected) == (7, 3, 1, 3)
    assert upload.blank_cells == {"amount": 2, "first_name": 1}
    assert (upload.missing_columns, upload.misnamed_columns) == (
        ["due", "discount"],
        {"discount": "discuont"},
    )


async def test_a_rejected_row_keeps_its_opt_out(backend, write_csv):
    await put_user(backend, "known", {"email": "known@example.com"})
    path = write_csv(
        "id,name,email,timezone,email_opt_out",
        "known,,not an address,,yes",
        "new,Nia,new@example.com,Mars/Base,yes",
        ",,no-id@example.com,,yes",
        "1.2E+11,,rounded@example.com,,2026-01-02",
        "twice,,first@example.com,,",
        "twice,,second@example.com,,yes",
        "comma,Lee, Kim,comma@example.com,,yes",
        'quote,"Kim,quote@example.com,,yes',
        "stays,,stays@example.com,Mars/Base,no",
        "Total,,,,1",
    )
    result = await import_users(backend, path)
    for user_id in ("known", "new", "twice", "comma", "quote"):
        assert await is_opted_out(backend, user_id), user_id
    assert await get_attributes(backend) == {
        user_id: {} for user_id in ("known", "new", "twice", "comma", "quote")
    }
    assert (result["created"], result["updated"], result["rejected"]) == (4, 1, 9)
    assert result["first_reject"].endswith("its opt-out was recorded")
    for name in ("known", "new", "no-id", "rounded", "first", "second", "comma", "quote", "stays"):
        assert await is_address_opted_out(backend, f"{name}@example.com") == (name != "stays"), name


async def test_credentials_are_omitted_and_reported(backend, write_csv):
    record = {"id": "a", "passwordHash": "aGFzaA==", "salt": "c2FsdA==", "legacy": "$2b$12$" + "x" * 53}
    record |= {"has_password": True, "attributes": {"API key": "k", "login": {"password": "p", "count": 2}}}
    result = await import_users(backend, write_csv(json.dumps(record), name="file.jsonl"))
    assert (await get_user(backend, "a"))["attributes"] == {"has_password": True, "login": {"count": 2}}
    assert set(result["credentials_left_out"]) == {"passwordhash", "salt", "legacy", "API key", "password"}


async def test_invisible_characters_are_dropped(backend, write_csv):
    path = write_csv(
        "id,email,phone,email_opt_out",
        "a,\u200bann@exam\u200bple.com\u2060,\u202a+14155550123\u202c,",
        "a\u200b,,,yes\u200e",
    )
    result = await import_users(backend, path)
    assert (result["created"], result["rejected"]) == (1, 0)
    user = await get_user(backend, "a")
    assert (user["email"], user["phone"]) == ("ann@example.com", "+14155550123")
    assert await is_opted_out(backend, "a")


async def test_a_zero_date_is_not_an_opt_out(backend, write_csv):
    path = write_csv("id,opt_out", "a,0000-00-00", "b,0000-00-00 00:00:00", "c,1970-01-01", "d,0001-01-01")
    assert (await import_users(backend, path))["rejected"] == 0
    assert not any([await is_opted_out(backend, user_id) for user_id in "abcd"])


async def test_the_rejects_file_has_the_mode_of_the_input(backend, write_csv):
    path = write_csv("id,email", "a,invalid")
    for mode in (0o600, 0o664, 0o400):
        path.chmod(mode)
        await import_users(backend, path)
        assert stat.S_IMODE(path.with_name("file.csv.rejects.csv").stat().st_mode) == mode


async def test_a_formula_without_a_result_rejects_its_row(backend, write_workbook, upload_audience):
    rows = [["a", "=1+1"], ["b", "=2+2"], ["c", '=""'], ["d", "=3+3"], ['="e"', "=4+4"]]
    path = write_workbook(["id", "amount"], *rows)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    # The results that Excel saves for a number and for empty text, and XlsxWriter's placeholder.
    for cell, cell_type, result in (("B3", "n", "4"), ("B4", "str", ""), ("B5", "n", "0")):
        members["xl/worksheets/sheet1.xml"] = re.sub(
            rf'<c r="{cell}".*?(<f>.*?</f>).*?</c>',
            rf'<c r="{cell}" t="{cell_type}">\1<v>{result}</v></c>',
            members["xl/worksheets/sheet1.xml"],
        )
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    upload, params = await upload_audience(path)
    assert params == {"b": {"amount": 4}, "c": {}}
    assert [reject.split(":")[0] for reject in upload.rejects] == ["line 2", "line 5", "line 6"]
    result = await import_users(backend, path)
    assert result["rejected"] == 3
    assert "line 2: amount: its formula was saved without a result" in result["first_reject"]
