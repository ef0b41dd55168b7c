"""How an import interprets consent, credential, country and percentage columns."""

import pytest

from ray_notify.imports.consent_columns import ConsentDetector, parse_consent
from ray_notify.imports.credentials import CredentialFilter
from ray_notify.imports.number_formats import apply_format
from ray_notify.users.country_columns import parse_user_phone


@pytest.mark.parametrize(
    ("name", "cells", "is_consent"),
    [
        ("status", ["active", "cancelled"], False),
        ("status", ["active", "pending"], False),
        ("newsletter_topic", ["sports", None, "transactional"], False),
        ("is_premium", [True, False], False),
        ("marketing_spend", ["0", "12"], False),
        ("newsletter_opens", ["0", "1", "5"], False),
        ("payment_status", ["paid", "bounced"], False),
        ("status", ["subscribed", "transactional"], True),
        ("status", ["active", "unsubscribedByUser"], True),
        ("status", ["active", "blocklisted"], True),
        ("status", ["有効", "配信停止"], True),
        ("newsletter", ["active", "cancelled"], True),
        ("subscribe", ["yes", "no"], True),
        ("consent", ["1", "0"], True),
        ("email_opt", ["in", "out"], True),
    ],
)
def test_consent_is_distinguished_from_ordinary_attributes(name, cells, is_consent):
    assert bool(ConsentDetector().find_consent_indicator(name, cells)) is is_consent


@pytest.mark.parametrize("cell", ["0000-00-00T00:00:00Z", "0000-00-00 00:00", "00/00/0000", "null", "None"])
def test_a_null_date_in_any_format_is_not_an_opt_out(cell):
    assert parse_consent(cell, is_opt_out=True) is False


@pytest.mark.parametrize("name", ["password_md5", "hashed_pw", "Contraseña", "id_token", "totp_seed"])
def test_other_names_of_credentials_are_recognized(name):
    assert CredentialFilter(()).is_credential(name)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"country_code": "1"}, "+17862345678"),
        ({"country_code": 44}, "+447862345678"),
        ({"country_code": "826"}, "+447862345678"),
        ({"cc": "GB"}, "+447862345678"),
        ({"cc": "boss@example.com"}, "+17862345678"),
        ({"nation": "UK"}, "+447862345678"),
        ({"address": {"country": "GB"}}, "+447862345678"),
        ({"Addresses": [{"countryCode": "GB"}]}, "+447862345678"),
        ({"birth": {"country": "GB"}, "country": " "}, "+17862345678"),
        ({"dial_code": "91"}, "+917862345678"),
        ({"billing_country": "US", "shipping_country": "CA"}, "+17862345678"),
        ({"billing_country": "US", "birth_country": "IN"}, "+17862345678"),
    ],
)
def test_country_columns_decide_a_national_number(cells, expected):
    assert parse_user_phone("7862345678", "US", cells).value == expected


@pytest.mark.parametrize("cells", [{"country": "44"}, {"billing_country": "US", "shipping_country": "GB"}])
def test_a_national_number_with_an_ambiguous_country_is_rejected(cells):
    with pytest.raises(ValueError, match="needs \\+ and a calling code"):
        parse_user_phone("7862345678", "US", cells)


@pytest.mark.parametrize(
    ("number", "format_code", "expected"),
    [
        (1 / 3, "0%", "33%"),
        (0.125, "0%", "13%"),
        (0.15, "0.00%", "15.00%"),
        (0.1, "0.##%", "10%"),
        (0.1234, "0.0#%", "12.34%"),
    ],
)
def test_a_percentage_is_rounded_as_its_cell_shows_it(number, format_code, expected):
    assert apply_format(number, format_code) == expected
