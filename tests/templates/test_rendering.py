import os
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings, strategies as st
from icu4py.messageformat import MessageFormat

from ray_notify.catalog.template import RenderError, Template
from ray_notify.channels.email import Attachment
from ray_notify.channels.push import Push
from ray_notify.model.errors import InvalidError
from ray_notify.model.locales import parse_locale
from ray_notify.templates.syntax import parse_icu_message, quote_literal
from tests.templates.support import build_message_toml, build_template, render_field


def capture_render_error(function, *args, **kwargs):
    with pytest.raises(RenderError) as error_info:
        function(*args, **kwargs)
    return error_info.value.reason, error_info.value.is_template_error


@pytest.mark.parametrize("locale", ["en", "fr", "ru", "ar-EG", "ja", "pt-BR"])
@pytest.mark.parametrize(
    "message",
    [
        "{n, plural, =0 {none} one {# a} two {# b} few {# c} many {# d} other {# e}} # l'eau",
        "{n, plural, offset:1 =1 {{s}} one {{s} and # other} other {{s} and # others of {n}}}",
        "{s, select, she {Her {n, selectordinal, one {#st} two {#nd} few {#rd} other {#th}}} other {It''s}}",
        "'{'{ s }'}' {n,number,percent} {n, number, ::currency/EUR} {n,number,#,##0.00} {n, spellout}",
        "{n, plural, other {'#'1 is #}}",
    ],
)
def test_renders_as_icu_does(message, locale):
    template = build_template(build_message_toml("push.body", message, 'n = "number"\ns = "string"', locale))
    for n in (0, 1, 2, 3, 11, 21, 1.5, 1234567):
        for values in ({"n": n, "s": "she"}, {"n": n, "s": "{n}'#"}):
            expected = MessageFormat(message, locale).format(values)
            assert template.get_renderer("push", locale, "UTC")(values, {}).body == expected


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["'", "''", "{", "}", "{s}", "a", " ", "#", "|", "{s,select,other{"]), max_size=8
    )
)
def test_any_message_is_rejected_or_matches_icu(tokens):
    message = "x" + "".join(tokens)
    template = build_template(build_message_toml("push.body", message, 's = "string"'))
    try:
        body = template.get_renderer("push", "en", "UTC")({"s": "S"}, {}).body
    except RenderError as error:
        assert (error.reason, error.is_template_error) == ("broken_template:en.push.body", True)
    else:
        assert body == MessageFormat(message, "en").format({"s": "S"})


@settings(derandomize=True, max_examples=300, database=None)
@given(st.text("{}'a #", min_size=1, max_size=10))
def test_quoted_text_is_literal(text):
    assert parse_icu_message(quote_literal(text)) == [text]


def test_locales_fall_back_for_each_channel():
    template = build_template("""
        [locales.en]
        push.body = "en"
        sms.body = "en"
        [locales.pt]
        push.body = "pt"
        sms.body = "pt"
        [locales.pt_br]
        push.body = "pt-BR"
        [locales.zh-Hant]
        push.body = "zh-Hant"
    """)
    expected = {"pt-BR": "pt-BR", "pt_PT": "pt", "zh-TW": "zh-Hant", "zh-CN": "en", None: "en", "??": "en"}
    bodies = {locale: template.get_renderer("push", locale, "UTC")({}, {}).body for locale in expected}
    assert bodies == expected
    assert template.get_renderer("sms", "pt-BR", "UTC")({}, {}).body == "pt"
    assert capture_render_error(template.get_renderer("email", "en", "UTC"), {}, {}) == (
        "no_text:email",
        True,
    )


def test_formats_follow_the_reader_only_within_the_texts_language():
    message = "{n, plural, one {# item} other {# items}} {d, date, short}"
    template = build_template(build_message_toml("push.body", message, 'n = "integer"\nd = "date"'))
    values = {"n": 100021, "d": "2027-03-04"}
    assert template.get_renderer("push", "en-IN", "UTC")(values, {}).body == "1,00,021 items 04/03/27"
    assert template.get_renderer("push", "ru", "UTC")(values, {}).body == "100,021 items 3/4/27"


@pytest.mark.parametrize(
    ("text", "locale"),
    [
        ("pt_br", "pt-BR"),
        (" EN ", "en"),
        ("de_DE.UTF-8", "de-DE"),
        ("zh_hant_tw", "zh-Hant-TW"),
        ("iw", "he"),
    ],
)
def test_parse_locale(text, locale):
    assert parse_locale(text) == locale


@pytest.mark.parametrize("text", ["", "englsh", "xx", "und", "Europe/Paris", "e" * 500])
def test_an_invalid_locale_is_rejected(text):
    with pytest.raises(ValueError, match="not a locale"):
        parse_locale(text)


def test_times_are_in_the_readers_zone_regardless_of_the_system_zone():
    # 02:30 on this day does not exist in New York.
    script = (
        "from tests.templates.support import render_field;"
        "print(render_field('sms.body', '{d, date, short} {d, time, short}', 'd = \"date\"',"
        "{'d': '2027-03-13T17:30:00Z'}, locale='de', zone='Asia/Tokyo'))"
    )
    environment = os.environ | {"TZ": "America/New_York", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"14.03.27 02:30\n"


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Pacific/Pago_Pago"])
def test_a_day_is_the_same_in_every_zone(zone):
    assert render_field("push.body", "{d}", 'd = "date"', {"d": "2027-03-14"}, zone=zone) == "Mar 14, 2027"


@pytest.mark.parametrize("user", [{}, {"name": None}, {"name": " "}])
def test_a_missing_attribute_takes_its_default_or_fails_that_message(user):
    body = render_field("push.body", "Hi {user_name}", user=user, preamble='attributes.name = "there"')
    assert body == "Hi there"
    body = render_field("push.body", "Hi{has_user_name, select, true { {user_name}} other {}}!", user=user)
    assert body == "Hi!"
    error = capture_render_error(render_field, "push.body", "Hi {user_name}", user=user)
    assert error == ("missing_attribute:name", False)


def test_attributes_take_the_type_that_their_format_requires():
    message = "{user_n, plural, one {# point} other {# points}}, {user_n}"
    assert render_field("push.body", message, user={"n": "1200"}) == "1,200 points, 1200"
    assert render_field("push.body", message, user={"n": 1.0}) == "1 point, 1"
    error = capture_render_error(render_field, "push.body", message, user={"n": "lots"})
    assert error == ("bad_attribute:n", False)
    error = capture_render_error(render_field, "push.body", "{user_n}", user={"n": {"a": 1}})
    assert error == ("bad_attribute:n", False)


def test_params_from_another_version_hold_the_message():
    template = build_template(build_message_toml("push.body", "{s}!", 's = "string"'))
    renderer = template.get_renderer("push", "en", "UTC")
    assert capture_render_error(renderer, {}, {}) == ("missing_param:s", True)
    assert capture_render_error(renderer, {"s": 1}, {}) == ("params_do_not_fit", True)


def test_rich_and_silent_pushes():
    template = build_template("""
        params = { id = "integer", photo = { type = "url", optional = true }, key = "string" }
        [push]
        link = "shop://orders/{id}"
        image = "{photo}"
        badge = "{id}"
        sound = "default"
        collapse_id = "{key}"
        data = { order = "{id}", v = 2 }
        [locales.en]
        push.body = "Hello"
        push.data.lang = "en"
    """)
    renderer = pickle.loads(pickle.dumps(template)).get_renderer("push", "en", "UTC")
    data = {"order": "12345", "v": "2", "lang": "en"}
    expected = Push(None, "Hello", "shop://orders/12345", None, 12345, "default", data, False, "k")
    assert renderer({"id": 12345, "key": "k"}, {}) == expected
    ids = {renderer({"id": 1, "key": key}, {}).collapse_id for key in ("a\r\nb", "é", "k" * 70, "k" * 71)}
    assert len(ids) == 4 and all(id.isalnum() and len(id) == 64 for id in ids)
    silent = build_template("push = { silent = true, data = { sync = true } }")
    assert silent.get_renderer("push", "de", "UTC")({}, {}) == Push(data={"sync": "true"}, silent=True)


def test_static_and_param_attachments_are_combined():
    template = build_template("""
        params = { invoice = "attachment", extra = { type = "attachment", optional = true } }
        email = { subject = "s", text = "See {invoice}", attachments = ["terms.pdf"] }
    """)
    email = template.get_renderer("email", "en", "UTC")({"invoice": "2027/17.pdf"}, {})
    assert email.text == "See 17.pdf"
    assert email.attachments == (Attachment("terms.pdf", "terms.pdf"), Attachment("2027/17.pdf", "17.pdf"))


def test_lists_are_joined_for_the_locale():
    message = "{l, plural, one {# Ding} other {# Dinge}}: {l}"
    body = render_field("push.body", message, 'l = "list"', {"l": list("abc")}, locale="de")
    assert body == "3 Dinge: a, b und c"


def test_digests_count_and_list():
    toml = build_message_toml(
        "push.body", "{digest_count}: {digest_who}", 'who = "string"', preamble='digest.window = "5m"'
    )
    template = build_template(toml)
    renderer = template.get_renderer("push", "en", "UTC")
    items = [{"who": who} for who in ("Ana", "Ben", "Ana", "Cy")]
    assert template.digest_window == 300
    assert (
        renderer({"who": "Zed", "digest_count": 40, "digest_items": items}, {}).body == "40: Ana, Ben, and Cy"
    )
    assert renderer({"who": "Zed"}, {}).body == "1: Zed"
    assert (
        template.render_preview("en", {"digest_items": items}, {}, "UTC")["push"]["body"]
        == "4: Ana, Ben, and Cy"
    )
    with pytest.raises(InvalidError, match="unknown param 'digest_count'"):
        template.check_params({"who": "a", "digest_count": 9})


def test_a_long_sms_is_sent_up_to_the_providers_limit():
    template = build_template(build_message_toml("sms.body", "{s}", 's = "string"'))
    renderer = template.get_renderer("sms", "en", "UTC")
    assert renderer({"s": "a" * 1600}, {}).segments == 11
    assert capture_render_error(renderer, {"s": "a" * 1601}, {}) == ("sms_too_long", False)


def test_preview_uses_examples_and_names_missing_attributes():
    template = build_template("""
        params.code = { type = "secret", example = "111" }
        push = { body = "{user_n, number}", link = "{user_site}" }
        locales.en.sms.body = "{code} für {user_name} ✓"
    """)
    preview = template.render_preview("en", {}, {"name": "Ana"}, "UTC")
    assert preview["sms"] == {
        "body": "111 für Ana ✓",
        "segments": 1,
        "encoding": "UCS-2",
        "forced_by": "✓",
        "locale": "en",
    }
    assert preview["missing_attributes"] == ["n", "site"]
    assert template.attributes == {"n", "site", "name"}
    for arguments in (("klingon", {}, {}, "UTC"), ("en", {"cod": "1"}, {}, "UTC"), ("en", {}, {}, "Mars")):
        with pytest.raises(InvalidError):
            template.render_preview(*arguments)


PREVIOUS_TOML = (
    'params = { a = "string", b = { default = "x" }, c = "secret" }\npush.body = "{user_x}"\nsms.body = "s"\n'
)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ('"s"', '"fixed {a}"', None),
        ("a =", 'n = { default = "1" }, a =', None),
        ('"s"', '"{user_y}"\nattributes.y = "y"', None),
        ('"s"', '"{has_user_y, select, true {{user_y}} other {no}}"', None),
        ('"s"', '"{user_y}"', "attribute y"),
        ("a =", 'n = "string", a =', "n is newly required"),
        ('{ default = "x" }', '"string"', "b is newly required"),
        ('a = "string"', 'a = "integer"', "from string to integer"),
        ('"secret"', '"string"', "stops being a secret"),
        ('sms.body = "s"', "", "drops the channel sms"),
        ("params", 'category = "social"\nparams', "category changes"),
    ],
)
def test_find_incompatibility(old_text, new_text, expected):
    template = build_template(PREVIOUS_TOML.replace(old_text, new_text))
    reason = template.find_incompatibility(build_template(PREVIOUS_TOML))
    assert reason is None if expected is None else expected in reason


def test_nothing_is_compiled_before_it_is_used():
    texts = {"en": {"sms": {"body": "ok"}}, "de": {"sms": {"body": "{"}}}
    template = Template("t", {"category": "social", "locales": texts}, "en")
    assert template.get_renderer("sms", "en", "UTC")({}, {}).body == "ok"
    error = capture_render_error(template.get_renderer("sms", "de", "UTC"), {}, {})
    assert error == ("broken_template:de.sms.body", True)


@pytest.mark.parametrize("style", ["time", "time, full", "date, ::MMMdjm", "date, HH:mm"])
def test_a_date_without_a_time_is_never_shown_as_a_time(style):
    values = {"d": "2027-01-20"}
    error = capture_render_error(render_field, "sms.body", f"{{d, {style}}}", 'd = "date"', values)
    assert error == ("bad_param:d", False)
    error = capture_render_error(render_field, "sms.body", f"{{user_d, {style}}}", user=values)
    assert error == ("bad_attribute:d", False)


@pytest.mark.parametrize(
    ("style", "value", "expected"),
    [
        ("::currency/USD", -0.001, "$0.00"),
        ("::currency/USD", "-0.0010", "$0.00"),
        ("::currency/USD", -0.01, "-$0.01"),
        ("integer", -0.2, "0"),
        ("::currency/USD", 0.125, "$0.12"),
        ("::currency/USD rounding-mode-half-up", 0.125, "$0.13"),
    ],
)
def test_rounding_is_half_even_and_zero_has_no_sign(style, value, expected):
    assert render_field("sms.body", f"{{n, number, {style}}}", 'n = "number"', {"n": value}) == expected
