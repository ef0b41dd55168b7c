import random
from itertools import product

import phonenumbers
import pytest

from ray_notify.model.addresses import (
    _PLAIN_EMAIL,
    _parse_email,
    _parse_phone,
    normalise_email,
    normalise_phone,
)


def try_parse_phone(parse_phone, text, country):
    try:
        return parse_phone(text, country)
    except ValueError:
        return None


def test_the_phone_fast_path_agrees_with_the_library():
    rng = random.Random(1)
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        mobile = phonenumbers.example_number_for_type(region, phonenumbers.PhoneNumberType.MOBILE)
        if mobile is None:
            continue
        digits = str(mobile.national_number)
        for prefix_length in [*range(len(digits) + 1)] * 4:
            length = len(digits) - prefix_length + rng.choice((-1, 0, 0, 0, 1))
            prefix = rng.choice((f"+{mobile.country_code}", f"+{mobile.country_code} ", "", "0", "8-"))
            text = prefix + digits[:prefix_length] + "".join(rng.choices("0123456789", k=length))
            expected = try_parse_phone(_parse_phone, text, region)
            assert try_parse_phone(normalise_phone, text, region) == expected, text


def test_the_email_fast_path_agrees_with_the_library():
    local_parts = "a", "Info", "POSTMASTER", "a.b", "-a+b%c_", "1", "a" * 40
    domains = (
        "example.com",
        "corp.local",
        "a.invalid",
        "a.test",
        "a.localhost",
        "1.arpa",
        "a-b.c.onion",
        "0.co",
    )
    for text in map("@".join, product(local_parts, domains)):
        assert _PLAIN_EMAIL.fullmatch(text)
        assert _parse_email(text) == normalise_email(text) == text


@pytest.mark.parametrize("text", ["06 12 34 56 78", "415 555 CALL", "+14155550123 ext 4"])
def test_a_phone_number_that_could_reach_the_wrong_recipient_is_rejected(text):
    with pytest.raises(ValueError, match="not a phone number"):
        normalise_phone(text, "US")
