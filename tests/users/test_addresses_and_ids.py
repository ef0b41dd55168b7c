"""Every format of an address or a user id is normalized to the same value, or rejected with the cause."""

import asyncio
from urllib.parse import quote

import phonenumbers
import pytest

from ray_notify.model.addresses import normalise_email, normalise_phone
from tests.support import get_final_state, set_choice

MOBILE_NUMBERS = {
    region: mobile
    for region in sorted(phonenumbers.SUPPORTED_REGIONS)
    if (mobile := phonenumbers.example_number_for_type(region, phonenumbers.PhoneNumberType.MOBILE))
}


@pytest.fixture
def overrides():
    return {"gateways": {"sms": {"countries": ["US", "MX", "AR", "BR"]}}}


def try_normalise_phone(text, country):
    try:
        return normalise_phone(text, country)[0]
    except ValueError:
        return None


def format_e164(number):
    return phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)


@pytest.mark.parametrize("prefix", ["", "00", "+"])
def test_every_regions_mobile_is_parsed_with_its_own_calling_code(prefix):
    expected = {region: format_e164(mobile) for region, mobile in MOBILE_NUMBERS.items()}
    actual = {region: try_normalise_phone(prefix + number[1:], region) for region, number in expected.items()}
    assert actual == expected


def test_every_regions_mobile_is_parsed_in_its_national_format():
    for region, mobile in MOBILE_NUMBERS.items():
        text = phonenumbers.format_number(mobile, phonenumbers.PhoneNumberFormat.NATIONAL)
        assert normalise_phone(text, region)[0] == format_e164(mobile)


@pytest.mark.parametrize("default_country", [None, "US", "DE", "AU"])
def test_the_prefix_00_is_international_in_any_country(default_country):
    numbers = [format_e164(mobile) for mobile in MOBILE_NUMBERS.values()]
    assert [try_normalise_phone(f"00{number[1:]}", default_country) for number in numbers] == numbers


@pytest.mark.parametrize("default_country", [None, "DE", "GB", "AU"])
def test_a_foreign_mobile_without_a_plus_never_becomes_another_number(default_country):
    for number in map(format_e164, MOBILE_NUMBERS.values()):
        assert try_normalise_phone(number[1:], default_country) in (number, None)


@pytest.mark.parametrize(
    ("text", "country", "expected"),
    [
        ("4915123456789", "DE", "+4915123456789"),
        ("+49 (0)151 23456789", None, "+4915123456789"),
        ("011 49 151 23456789", "US", "+4915123456789"),
        ("9592123456", "IN", "+919592123456"),  # valid as +95 too, but India omits its trunk prefix
        ("4155550123.0", "US", "+14155550123"),
        ("\u202a+1 415\u2011555\u20110123\u202c", None, "+14155550123"),
        ("+1415\u200e5550123", None, "+14155550123"),
        ("tel:+1-415-555-0123", None, "+14155550123"),
        ("０９０－１２３４－５６７８", "JP", "+819012345678"),
        ("٠٥١٢٣٤٥٦٧٨", "SA", "+966512345678"),
        ("+5215512345678", None, "+525512345678"),
        ("5215512345678", "MX", "+525512345678"),
        ("044 55 1234 5678", "MX", "+525512345678"),
        ("+55 31 8888-7777", None, "+5531988887777"),
        ("+55 31 3888-7777", None, "+553138887777"),  # a landline has no ninth digit
        ("011 15-2345-6789", "AR", "+5491123456789"),
    ],
)
def test_phone_formats_are_normalized(text, country, expected):
    assert normalise_phone(text, country)[0] == expected


@pytest.mark.parametrize(
    ("text", "country", "cause"),
    [
        ("33612345678", "DE", r"ambiguous.*both in DE and with the calling code \+33"),
        ("15123456789", "DE", r"ambiguous.*\+1"),
        ("+14155550123,4", None, "extension"),
        ("415 555 0123; 415 555 0124", "US", "second number"),
        ("4155550123", None, "set default_country"),
    ],
)
def test_an_ambiguous_phone_number_is_rejected_with_the_cause(text, country, cause):
    with pytest.raises(ValueError, match=cause):
        normalise_phone(text, country)


def test_the_recipients_own_country_resolves_a_missing_trunk_prefix():
    assert normalise_phone("15123456789", "DE", is_recipient_country=True) == ("+4915123456789", "DE")


@pytest.mark.parametrize(
    "text",
    [
        "Kim Lee <kim@example.com>",
        '"Lee, Kim" <kim@Example.COM>',
        "Lee, Kim <kim@example.com>",
        "Kim Müller (Büro)<kim@example.com>",
        "'kim@example.com' <kim@example.com>",
        "kim@example.com<mailto:kim@example.com>",
        "<kim@example.com>",
        "Kim Lee <kim@example.com>;",
        "mailto:kim@example.com",
        "\u200bkim@exam\u200bple.com\u2060",
        "\u202akim@example.com\u202c\u00a0",
        "ｋｉｍ＠ｅｘａｍｐｌｅ．ｃｏｍ",
    ],
)
def test_email_formats_are_normalized(text):
    assert normalise_email(text) == "kim@example.com"


@pytest.mark.parametrize(
    "text",
    [
        "ann@example.com, kim@example.com",
        "ann@example.com, Kim <kim@example.com>",
        "Ann <ann@example.com>; Kim <kim@example.com>",
        "Ann\nKim <kim@example.com>",
        "Kim Lee kim@example.com",
        "Kim <>",
    ],
)
def test_anything_but_one_email_address_is_rejected(text):
    with pytest.raises(ValueError, match="not an email address"):
        normalise_email(text)


@pytest.mark.parametrize("address", ["a@corp.local", "Info@example.com", "a@example.invalid"])
def test_the_case_of_a_domain_does_not_change_the_result(address):
    local_part, _, domain = address.partition("@")
    assert normalise_email(address) == normalise_email(f"{local_part}@{domain.title()}") == address


async def test_invisible_characters_do_not_create_a_second_user(system, api):
    pasted_id = "\u200eu7\u200b"
    await api.put(f"/v1/users/{quote(pasted_id)}", json={"email": "Kim Lee <kim@example.com>"})
    user = (await api.get("/v1/users/u7")).raise_for_status().json()
    assert (user["id"], user["email"]) == ("u7", "kim@example.com")
    assert await get_final_state(system, api, "u7\u2060", "marketing") == "accepted"
    await set_choice(api, quote("u7\ufeff"), "email", "*", False)
    assert await get_final_state(system, api, "u7", "marketing") == "suppressed"
    assert (await api.put(f"/v1/users/{quote('\u200b')}", json={})).status_code == 422


async def test_stop_and_start_apply_to_every_format_of_the_number(system, api):
    senders = {
        "+525512345678": "+5215512345678",
        "+541123456789": "+5491123456789",
        "+5491123456780": "+541123456780",
        "+5531988887777": "+553188887777",
        "+14155550123": "rcs:+14155550123",
        "+525512345670": "rcs:+5215512345670",
    }
    users = {number: await system.create_user(phone=number) for number in senders}
    for keyword, expected in ("STOP", "suppressed"), ("START", "accepted"):
        states = {}
        for number, sender in senders.items():
            await asyncio.to_thread(system.simulator.inbound_sms, "sms", sender, keyword)
            states[sender] = await get_final_state(system, api, users[number], "ride", channels=["sms"])
        assert states == dict.fromkeys(senders.values(), expected)


@pytest.mark.settings(
    default_country="US",
    allow_list=["+1 415 555 2671", "(415) 555-2672", "+54 11 2345-6789", "ann@münchen.de", "@Corp.local"],
)
async def test_the_allow_list_matches_any_address_format(system, api):
    expected = {
        "+14155552671": "accepted",
        "+14155552672": "accepted",
        "+5491123456789": "accepted",
        "+14155552673": "suppressed",
        "Ann@xn--mnchen-3ya.de": "accepted",
        "a@corp.local": "accepted",
        "b@Corp.local": "accepted",
        "bob@münchen.de": "suppressed",
    }
    states = {}
    for address in expected:
        to, template = (
            ({"email": address}, "transactional") if "@" in address else ({"phone": address}, "ride")
        )
        states[address] = await get_final_state(system, api, to, template)
    assert states == expected
