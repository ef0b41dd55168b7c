"""Tests the parsing of countries, locales, time zones and other settings, and the errors for invalid values."""

import pickle
import subprocess
import sys
from datetime import UTC, datetime
from importlib.resources import files

import pytest

from ray_notify.catalog.lint import lint_templates
from ray_notify.catalog.source import load_sources
from ray_notify.model.errors import InvalidError
from ray_notify.model.settings import load_settings
from ray_notify.model.zones import load_zone
from ray_notify.users.fields import clean_field
from tests.system import build_template_source


@pytest.fixture
def load_toml(tmp_path):
    def load_text(text):
        (tmp_path / "notify.toml").write_text(f"simulate = true\n{text}\n", encoding="utf-8")
        return load_settings(tmp_path / "notify.toml")

    return load_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("UK", "GB"),
        ("u.k.", "GB"),
        ("ＧＢ", "GB"),
        ("gbr", "GB"),
        ("Scotland", "GB"),
        ("USA", "US"),
        ("United States of America", "US"),
        (" de\u200e", "DE"),
        ("Deutschland", "DE"),
        ("Cote d'Ivoire", "CI"),
        ("Trinidad and Tobago", "TT"),
        ("Saint Lucia", "LC"),
        ("日本", "JP"),
        ("NA", "NA"),
    ],
)
def test_country_spellings(load_toml, text, expected):
    assert load_toml(f'default_country = "{text}"').default_country == expected


@pytest.mark.parametrize("text", ["XX", "N/A", "380", "EU", "YU", "Europe", "Korea", "Congo", ""])
def test_an_unknown_or_ambiguous_country_is_rejected(load_toml, text):
    with pytest.raises(InvalidError, match=f"default_country: .*country '{text}'"):
        load_toml(f'default_country = "{text}"')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("zh_CN_#Hans", "zh-Hans-CN"),
        ("zh_TW_#Hant_u-fw-mon", "zh-Hant-TW"),
        ("sr__#Latn", "sr-Latn"),
        ("en_US_#u-fw-mon-mu-celsius", "en-US"),
        ("ja_JP_JP_#u-ca-japanese", "ja-JP"),
        ("pt-rBR", "pt-BR"),
        ("sr_RS.UTF-8@latin", "sr-Latn-RS"),
        ("en_US@rg=gbzzzz", "en-US"),
        ("zh-CHT", "zh-Hant"),
        ("zh-cmn-Hans", "zh-Hans"),
        ("sh", "sr-Latn"),
        ("iw_IL", "he-IL"),
        ("en-UK", "en-GB"),
        ("es-419", "es-419"),
        ("German", "de"),
        ("Brazilian Portuguese", "pt-BR"),
    ],
)
def test_locale_spellings(load_toml, text, expected):
    assert clean_field("locale", text, None) == expected
    assert load_toml(f'default_locale = "{text}"').default_locale == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("america/new york", "America/New_York"),
        ("Asia/Calcutta", "Asia/Calcutta"),
        ("Pacific Standard Time", "America/Los_Angeles"),
        ("utc", "UTC"),
    ],
)
def test_time_zone_spellings(load_toml, text, expected):
    assert clean_field("timezone", text, None) == expected
    assert load_toml(f'default_timezone = "{text}"').default_timezone == expected


def test_quiet_hours_ignore_the_systems_zone_rules(tmp_path):
    """The system's database here says that Vancouver is on UTC."""
    (tmp_path / "America").mkdir()
    (tmp_path / "America/Vancouver").write_bytes(files("tzdata").joinpath("zoneinfo/UTC").read_bytes())
    three_am_in_vancouver = datetime(2025, 1, 20, 11, tzinfo=UTC).timestamp()
    program = (
        f"import zoneinfo; zoneinfo.reset_tzpath([{str(tmp_path)!r}])\n"
        "from ray_notify.policy.quiet_hours import DailyInterval, is_quiet\n"
        f"print(is_quiet(DailyInterval(120, 240), ['America/Vancouver'], {three_am_in_vancouver}))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_a_zone_survives_pickling():
    zone = load_zone("America/Vancouver")
    assert pickle.loads(pickle.dumps(zone)) is zone


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('default_locale\u00a0= "en"', r"line 2, column 15: .*no-break space \(U\+00A0\)"),
        ('default_locale =\u00a0"en"', "no-break space"),
        ('default_locale = "en"\u202f', "narrow no-break space"),
        ('\u200bdefault_locale = "en"', "zero width space.*delete"),
        ("default_locale = “en”", "straight quote"),
        ("```", "code fence"),
        ('default_locale = "Englsh"', "default_locale: 'Englsh' is not a locale"),
        ('default_locale = "jp"', "default_locale: 'jp' is not a locale"),
        ('default_timezone = "Europe/Pari"', "did you mean 'Europe/Paris'"),
        ('default_timezone = "UTC+2"', "is a UTC offset"),
        ('default_timezone = "EST"', "ambiguous.*America/New_York"),
        ('[categories.alerts]\nlane = "TRANSACTIONAL"', "did you mean 'transactional'"),
        ('[categories.TRANSACTIONAL]\nttl = "1h"', "did you mean 'transactional'"),
        ('DEFAULT_LOCALE = "en"', "did you mean 'default_locale'"),
        ('retention.analytics = "6M"', "minutes or months"),
    ],
)
def test_a_settings_error_names_the_cause(load_toml, text, cause):
    with pytest.raises(InvalidError, match=cause):
        load_toml(text)


def test_a_no_break_space_in_a_template_file_is_named(tmp_path):
    (tmp_path / "note.toml").write_text('category =\u00a0"social"\n', encoding="utf-8")
    with pytest.raises(InvalidError, match=r"note.toml: line 1, column 11: .*no-break space"):
        load_sources(tmp_path)


def test_a_templates_category_in_upper_case_gets_a_suggestion(load_toml):
    [problem] = lint_templates(
        {"note": build_template_source("TRANSACTIONAL")},
        load_toml(""),
        payload_size_functions={"push": lambda _: 0},
    )
    assert "did you mean 'transactional'" in str(problem)
