from datetime import date
from decimal import Decimal

import pytest

from ray_notify.model.errors import InvalidError
from tests.templates.support import build_template


def build_param_template(param_type):
    return build_template(f'params.p = "{param_type}"\nsms.body = "x"')


@pytest.mark.parametrize(
    ("param_type", "raw_value", "expected"),
    [
        ("integer", 3.0, 3),
        ("number", Decimal("1.5"), 1.5),
        ("date", date(2027, 3, 14), "2027-03-14"),
        ("date", "2027-03-14T09:30Z", "2027-03-14T09:30:00+00:00"),
        ("url", " shop://orders/1 ", "shop://orders/1"),
        ("list", ("a", "b"), ["a", "b"]),
        ("boolean", False, False),
        ("boolean", "no", False),
        ("secret", 493817, "493817"),
        ("string", 1e-7, "0.0000001"),
        ("integer", "12000", 12000),
        ("number", "31.50", Decimal("31.50")),
        ("date", "14 Mar 2027", "2027-03-14"),
        ("list", ["a", 1], ["a", "1"]),
    ],
)
def test_values_are_normalised(param_type, raw_value, expected):
    value = build_param_template(param_type).check_params({"p": raw_value})["p"]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("param_type", "text", "expected"),
    [
        ("integer", " 12 ", 12),
        ("integer", "12.0", 12),
        ("number", "-1.50", -1.5),
        ("boolean", "TRUE", True),
        ("boolean", 0, False),
        ("date", "2027-03-04T00:00:00", "2027-03-04"),
        ("secret", "007", "007"),
        ("list", "a, b,", ["a", "b"]),
    ],
)
def test_text_is_coerced(param_type, text, expected):
    assert build_param_template(param_type).check_params({"p": text}, from_text=True) == {"p": expected}


@pytest.mark.parametrize("text", ["1.000", "1,000", "1_000", "nan", "inf", "1e999", "$5", "9" * 5000])
@pytest.mark.parametrize("param_type", ["integer", "number"])
def test_ambiguous_numbers_are_rejected(param_type, text):
    with pytest.raises(InvalidError, match=r"param 'p' (must be|is ambiguous)"):
        build_param_template(param_type).check_params({"p": text}, from_text=True)


@pytest.mark.parametrize(
    ("param_type", "value", "cause"),
    [
        ("string", " \n", "blank"),
        ("string", None, "blank"),
        ("secret", [493817], "must be a string"),
        ("secret", "hunter2\0", "NUL"),
        ("string", "hunter2\ud800", "surrogate"),
        ("string", "x" * 100_000, "attachment"),
        ("integer", True, "not bool"),
        ("integer", 1.5, "integer"),
        ("integer", 2**64, "finite"),
        ("number", float("nan"), "finite"),
        ("number", "12000 kg", "must be a number"),
        ("boolean", "maybe", "true or false"),
        ("date", "01/02/2027", "2027-03-14"),
        ("date", "2027-01-02T10:00", "no zone"),
        ("url", "JavaScript://%0aalert(1)", "URL"),
        ("url", "data:text/html,x", "URL"),
        ("url", "shop.test/a", "URL"),
        ("url", "http://x.test/a\nb", "URL"),
        ("attachment", "a/../b", "key of an object"),
        ("attachment", "QUJD" * 50_000, "references"),
        ("attachment", {"content": "QUJD"}, "references"),
        ("list", ["a", None], "strings"),
        ("list", ["a"] * 101, "101 items"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_values_are_rejected_without_being_quoted(param_type, value, cause):
    with pytest.raises(InvalidError, match=f"param 'p' .*{cause}") as error_info:
        build_param_template(param_type).check_params({"p": value})
    assert str(value)[:7] not in str(error_info.value)


def test_missing_and_unknown_params_are_rejected_and_a_blank_one_takes_its_default():
    template = build_template(
        'params = { order = "string", note = { default = "n" } }\nsms.body = "{order} {note}"'
    )
    with pytest.raises(InvalidError, match="missing param 'order'"):
        template.check_params({"note": "x"})
    with pytest.raises(InvalidError, match=r"'ordr' \(did you mean 'order'"):
        template.check_params({"ordr": "x"})
    assert template.check_params({}, partial=True) == {}
    checked = template.check_params({"order": "1", "note": ""})
    assert template.get_renderer("sms", "en", "UTC")(checked, {}).body == "1 n"
