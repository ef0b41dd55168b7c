"""The rendered text of dates, numbers, attributes and HTML, and the choice of locale."""

from decimal import Decimal

import pytest

from ray_notify.catalog.source import load_sources
from ray_notify.catalog.template import RenderError, Template
from ray_notify.model.errors import InvalidError
from tests.templates.support import build_message_toml, build_template, list_lint_problems, render_field

DATE_PARAM = 'at = "date"'
NUMBER_PARAM = 'a = "number"'


@pytest.mark.parametrize(
    ("message", "instant", "zone", "expected"),
    [
        ("{at, time, short}", "2027-01-20T10:00:00-07:00", "America/Vancouver", "10:00 AM"),
        ("{at}", "2027-01-20T00:30:00-07:00", "America/Vancouver", "Jan 20, 2027, 12:30 AM"),
        ("{at, time, long}", "2027-01-20T17:00:00Z", "America/Vancouver", "10:00:00 AM GMT-7"),
        ("{at, time, long}", "2027-01-20T17:00:00Z", "America/Los_Angeles", "9:00:00 AM PST"),
        ("{at, time, short}", "2027-01-20T17:00:00Z", "Asia/Kathmandu", "10:45 PM"),
        ("{at, date, long}", "2027-01-20", "Pacific/Kiritimati", "January 20, 2027"),
    ],
)
def test_times_follow_the_rules_of_tzdata(message, instant, zone, expected):
    assert render_field("sms.body", message, DATE_PARAM, {"at": instant}, zone=zone) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("{discount}% off", "15% off"),
        ("{discount} off", "15% off"),
        ("{user_discount} % Rabatt", "15 % Rabatt"),
        ("%{discount} indirim", "%15 indirim"),
        ("{has_discount, select, true {{discount}% off} other {}}", "15% off"),
        ("https://example.com/{discount}%20off", "https://example.com/15%25%20off"),
    ],
)
def test_a_percentage_has_one_percent_sign(message, expected):
    values = {"discount": "15%"}
    assert render_field("push.body", message, 'discount = "string"', values, values) == expected


@pytest.mark.parametrize("balance", ["1.250", "1,250", "n/a", "€5", {"a": 1}])
def test_an_unparsable_attribute_does_not_become_the_default(balance):
    message, preamble = "{user_balance, number, ::currency/EUR}", "attributes.balance = 0"
    with pytest.raises(RenderError) as error_info:
        render_field("push.body", message, user={"balance": balance}, preamble=preamble)
    assert (error_info.value.reason, error_info.value.is_template_error) == ("bad_attribute:balance", False)


@pytest.mark.parametrize(
    ("balance", "expected"),
    [("1.250,50", "1,250.50"), (1.125, "1.125"), ("1 250", "1,250"), (" ", "2.125"), (None, "2.125")],
)
def test_a_parsable_attribute_is_used_and_a_blank_one_takes_the_default(balance, expected):
    preamble = "attributes.balance = 2.125"
    body = render_field("push.body", "{user_balance, number}", user={"balance": balance}, preamble=preamble)
    assert body == expected


@pytest.mark.parametrize(
    ("reader", "locales", "expected"),
    [
        ("zh-Hans", "zh-CN", "zh-CN"),
        ("zh", "zh-TW zh-CN", "zh-CN"),
        ("zh-HK", "zh zh-TW", "zh-TW"),
        ("zh-MO", "zh-TW zh-HK", "zh-HK"),
        ("zh-Hans-HK", "zh-TW zh-CN", "zh-CN"),
        ("zh-TW", "zh-CN", "en"),
        ("zh-TW", "zh", "zh"),
        ("pt", "pt-PT pt-BR", "pt-BR"),
        ("pt-AO", "pt pt-PT", "pt-PT"),
        ("pt-PT", "pt-BR", "pt-BR"),
        ("es-AR", "es es-MX es-419", "es-419"),
        ("es-AR", "es-ES es-MX", "es-MX"),
        ("en-AU", "en-IN en-GB", "en-GB"),
        ("en-PH", "en-GB", "en"),
        ("de-AT", "de-CH de-DE", "de-DE"),
        ("fr-BE", "fr-CA fr", "fr"),
        ("nb-NO", "no", "no"),
        ("no", "nn nb", "nb"),
        ("sr-ME", "sr sr-Latn", "sr-Latn"),
        ("sr-Latn", "sr-RS", "sr-RS"),
        ("gsw", "de", "de"),
        ("uk", "ru", "en"),
    ],
)
def test_a_reader_gets_the_nearest_language_and_script(reader, locales, expected):
    source = "".join(f'[locales.{locale}]\npush.body = "{locale}"\n' for locale in ["en", *locales.split()])
    assert build_template(source).get_renderer("push", reader, "UTC")({}, {}).body == expected


def test_a_sibling_locale_serves_as_the_default_and_keeps_the_readers_formats():
    source = build_message_toml("push.body", "{at, date, short}", DATE_PARAM, "en-US")
    assert list_lint_problems(source) == []
    render_push = build_template(source).get_renderer("push", "en-GB", "UTC")
    assert render_push({"at": "2027-03-04"}, {}).body == "04/03/2027"


def test_lint_and_previews_have_examples_of_profile_fields():
    source = build_message_toml("sms.body", "{user_email} {user_phone}")
    assert build_template(source).render_preview()["sms"]["body"] == "ann.example@example.com +14155550123"
    assert "2 segments" in list_lint_problems(build_message_toml("sms.body", "x" * 140 + "{user_email}"))[-1]


@pytest.mark.parametrize(("spelling", "stored"), [("prénom",) * 2, ("pre\u0301nom", "prénom"), ("नाम",) * 2])
def test_an_attribute_name_can_be_in_any_script(spelling, stored):
    source = build_message_toml(
        "push.body", f"Hi {{user_{spelling}}}", preamble=f'attributes."{spelling}" = "there"'
    )
    template = build_template(source)
    assert (list_lint_problems(source), template.attributes) == ([], {stored})
    render_push = template.get_renderer("push", "en", "UTC")
    assert [render_push({}, user).body for user in ({stored: "Zoé"}, {})] == ["Hi Zoé", "Hi there"]


def test_a_param_name_and_a_select_key_can_be_in_any_script():
    message = "{शहर, select, दिल्ली {Delhi} other {{शहर}}}"
    assert render_field("push.body", message, '"शहर" = "string"', {"शहर": "दिल्ली"}) == "Delhi"


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<p>{body}</p>", "<p>a<br>&lt;b&gt;<br><br>c</p>"),
        ('<img alt="{body}">', '<img alt="a\r\n&lt;b&gt;\n\nc">'),
        ("<title>{body}</title>", "<title>a\r\n&lt;b&gt;\n\nc</title>"),
    ],
)
def test_a_line_break_in_a_value_is_a_line_break_in_html(markup, expected):
    assert render_field("email.html", markup, 'body = "string"', {"body": "a\r\n<b>\n\nc"}) == expected


def test_a_script_is_kept_as_written():
    script = (
        """<script type="application/ld+json">{"@type": "Order", "seller": {"name": "L'Été #1"}}</script>"""
    )
    assert render_field("email.html", script + "{a}", NUMBER_PARAM, {"a": 1}) == script + "1"
    assert render_field("email.html", """<script>'{'"a": 1'}'</script>""") == '<script>{"a": 1}</script>'


def test_lint_rejects_a_placeholder_in_a_script():
    [problem] = list_lint_problems(
        build_message_toml("email.html", '<script>{"total": "{a}"}</script>', NUMBER_PARAM)
    )
    assert "{a} cannot be kept as text in <script>" in problem


@pytest.mark.parametrize(("seconds", "expected"), [(-154860, "-43:01:00"), (-61, "-1:01"), (61, "1:01")])
def test_a_negative_duration_has_one_sign(seconds, expected):
    assert render_field("push.body", "{a, duration}", NUMBER_PARAM, {"a": seconds}) == expected


@pytest.mark.parametrize(
    "start",
    ["<!DOCTYPE html><html>", '\n<HTML lang="en">', '<?xml version="1.0"?><!-- v2 --><!doctype html>'],
)
def test_the_layout_does_not_wrap_a_whole_document(start):
    layouts = {"layout": "<!doctype html><main>{content}</main>"}
    document = f"{start}<body>Hi</body></html>"
    for markup, expected in (document, document), ("<header>", "<!doctype html><main><header></main>"):
        template = build_template(build_message_toml("email.html", markup), layouts)
        assert template.render_preview()["email"]["html"] == expected


def test_an_sms_is_composed_before_it_is_counted():
    template = build_template(build_message_toml("sms.body", "{text}", 'text = "string"'))
    render_sms = template.get_renderer("sms", "en", "UTC")
    sms = render_sms({"text": "e\u0301" + "x" * 140}, {})
    assert (sms.body, sms.segments) == ("é" + "x" * 140, 1)
    assert render_sms({"text": "e\u0301 https://a.test/e\u0301"}, {}).body == "é https://a.test/e\u0301"


@pytest.mark.parametrize(
    ("message", "amount", "expected"),
    [
        ("{a} BTC", 0.00042, "0.00042 BTC"),
        ("{a, number}", 1e-8, "0.00000001"),
        ("{a}", Decimal("1234.123456789012345678"), "1,234.123456789012345678"),
        ("{a}", Decimal("31.50"), "31.50"),
        ("{a}", 12.0, "12"),
        ("{a, number, ::group-off}", 1234.00000042, "1234.00000042"),
        ("{a, number, ::currency/EUR}", Decimal("12345678901234567.89"), "€12,345,678,901,234,567.89"),
        ("{a, number, ::.00}", 0.12678, "0.13"),
        ("{a, plural, one {# coin} other {# coins}}", 1.0004, "1.0004 coins"),
        (
            "{a, plural, =1 {a coin} other {# coins}}",
            Decimal("1.000000000000000001"),
            "1.000000000000000001 coins",
        ),
        ("{a, plural, offset:1 other {#}}", 1.1, "0.1"),
    ],
)
def test_a_number_keeps_every_digit_unless_the_template_rounds(message, amount, expected):
    assert render_field("push.body", message, NUMBER_PARAM, {"a": amount}) == expected


@pytest.mark.parametrize("digits", ["0.00000001", "0.000000100000000000000001", "1234.50"])
def test_a_number_in_a_link_has_every_digit_and_no_exponent(digits):
    link = render_field("push.link", "app://pay/{a}", NUMBER_PARAM, {"a": Decimal(digits)})
    assert link == f"app://pay/{digits}"


def test_a_default_in_a_template_file_keeps_every_digit(tmp_path):
    digits = "0.123456789012345678"
    preamble = f'category = "marketing"\nattributes.b = {digits}'
    params = f'a = {{ type = "number", default = {digits} }}'
    (tmp_path / "t.toml").write_text(
        build_message_toml("push.body", "{a} {user_b, number}", params, preamble=preamble)
    )
    template = Template("t", load_sources(tmp_path)["t"], "en")
    assert template.render_preview()["push"]["body"] == f"{digits} {digits}"


def test_an_invalid_category_name_is_explained_without_the_regex():
    with pytest.raises(InvalidError, match="category: expected a name of up to 100 ASCII letters"):
        build_template('category = "my offers"\npush.body = "Hi"')
