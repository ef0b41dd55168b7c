import pytest

from tests.templates.support import build_message_toml, list_lint_problems

PARAMS = """
n = "integer"
s = "string"
d = "date"
b = "boolean"
o = { optional = true }
long = { max_length = 200 }
"""


@pytest.mark.parametrize(
    ("locale", "field", "message", "expected"),
    [
        ("en", "push.body", "{n, plural, one {x}", "expected a branch"),
        ("en", "push.body", "{n, plural, one {x}}", "`other`"),
        ("en", "push.body", "{n, plurl, one {x}}", "did you mean 'plural'"),
        ("en", "push.body", "Hi {{s}}", "expected {name}"),
        ("en", "push.body", "{lng}", "not declared in [params] (did you mean 'long'"),
        ("en", "push.body", "{s, plural, other {x}}", "s is a string"),
        ("en", "push.body", "{b, select, yes {x} other {y}}", "never yes"),
        ("en", "push.body", "{n, number, integr}", "did you mean 'integer'"),
        ("en", "push.body", "{n, number, currency}", "::currency/USD"),
        ("en", "push.body", "{n, number, ::nope}", "SKELETON"),
        ("en", "push.body", "{d, date, shrot}", "did you mean 'short'"),
        ("en", "push.body", "{digest_count}", "[digest]"),
        ("en", "push.body", "Hi {o},", "may be absent"),
        ("en", "push.body", "{n, plural, other {# items}}", "lacks `one`"),
        ("ru", "push.body", "{n, plural, =1 {a} few {b} many {c} other {d}}", "`one`, which ru uses for 21"),
        ("fr", "push.body", "Voici l'{s}", "apostrophe"),
        ("fr", "push.body", "l'{s} et l'{s}", "apostrophe"),
        ("en", "push.body", "Order '{s}' shipped", "apostrophe"),
        ("fr", "push.body", "{n, plural, one {d'# an} other {# ans}}", "apostrophe"),
        ("en", "push.body", "é" * 2100, "providers take 4,096"),
        ("en", "push.link", "example.com/{s}", "must be a URL"),
        ("en", "push.badge", "many", "must be a count"),
        ("en", "push.data.nid", "x", "reserved"),
        ("en", "push.data.google_x", "x", "reserved"),
        ("en", "sms.body", "{unsubscribe_url}", "only in email"),
        ("en", "sms.body", "a" * 161, "2 segments"),
        ("en", "sms.body", "{long}", "200 characters"),
        ("fr", "sms.body", "Bien reçu " + "a" * 70, "'ç' (U+00E7) forces UCS-2"),
        ("fr", "sms.body", "{d, date, long} " + "a" * 70, "'û'"),
        ("en", "sms.body", "{n, plural, one {" + "a" * 161 + "} other {b}}", "2 segments"),
        (
            "en",
            "sms.body",
            "{s, select, x {a{b, select, false {" + "a" * 161 + "} other {}}} other {long}}",
            "2 seg",
        ),
        ("en", "sms.body", "{has_o, select, true {a} other {" + "a" * 161 + "}}", "2 segments"),
    ],
    ids=lambda value: value[:24],
)
def test_lint_reports_an_invalid_message(locale, field, message, expected):
    toml = build_message_toml(field, message, PARAMS, locale, preamble='category = "otp"')
    [problem] = list_lint_problems(toml, default_locale=locale)
    assert problem.startswith(f"t [{locale}] {field.split('.')[0]}") and expected in problem


@pytest.mark.parametrize(
    ("locale", "message"),
    [
        (
            "de",
            "Grüße! {n, plural, one {# Päckchen} other {# Päckchen}} für {n, number, ::currency/EUR} "
            + "ß" * 90,
        ),
        (
            "fr",
            "C'est déjà là : l''{s}, {n, plural, one {# colis} other {# colis}} à {d, time, short} "
            + "é" * 90,
        ),
        ("fr", "{n, plural, =1 {l’article} other {# articles}}"),
        ("ja", "{n, plural, other {#件}}"),
        ("en", "{n, plural, offset:1 =1 {a} =2 {b} other {#}} '{'x'}' {user_name} {d, date, yyyy-MM-dd}"),
        ("en", "Hi{has_o, select, true { {o}} other {}} at {d, time, short} " + "a" * 120),
    ],
)
def test_lint_accepts_a_valid_message(locale, message):
    toml = build_message_toml("sms.body", message, PARAMS, locale, preamble='category = "otp"')
    assert list_lint_problems(toml, default_locale=locale) == []


EMAIL_TOML = 'email = { subject = "s", text = "t" }\n'


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        (EMAIL_TOML + 'category = "marketting"', "did you mean 'marketing'"),
        (EMAIL_TOML + 'category = "social"', "social sends by push"),
        ('locales.de.push.body = "b"', "no text in the default locale, en"),
        (EMAIL_TOML + 'params.file = "attachment"', "[attachments] bucket"),
        (
            EMAIL_TOML.replace('"t"', '"{unsubscribe_url}"') + 'category = "transactional"',
            "transactional lane",
        ),
        ('push.body = "{user_n, number}"\nattributes.n = "some"', "default of the attribute n"),
    ],
)
def test_lint_reports_a_template_level_problem(toml, expected):
    [problem] = list_lint_problems(toml)
    assert expected in problem


def test_attachments_pass_with_a_bucket():
    assert list_lint_problems(EMAIL_TOML + 'params.file = "attachment"', attachments={"bucket": "b"}) == []
