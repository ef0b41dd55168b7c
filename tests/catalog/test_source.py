import json
import re
import tomllib

import pytest

from ray_notify.catalog.lint import lint_templates
from ray_notify.catalog.source import load_sources
from ray_notify.catalog.template import Template
from ray_notify.model.errors import InvalidError
from ray_notify.model.settings import load_settings
from tests.templates.support import PAYLOAD_SIZE_FUNCTIONS, STARTER, list_lint_problems

VALID_TOML = 'category = "social"\n[locales.en]\npush.body = """Grüße\nan alle"""\n'


def test_the_starter_templates_pass_lint_and_render():
    settings, sources = load_settings(STARTER / "notify.toml"), load_sources(STARTER / "templates")
    assert json.loads(json.dumps(sources)) == sources
    assert lint_templates(sources, settings, payload_size_functions=PAYLOAD_SIZE_FUNCTIONS) == []
    templates = {name: Template(name, source, settings.default_locale) for name, source in sources.items()}
    assert set(templates) == {"login_code", "receipt", "password_reset", "offer", "new_likes"}
    for template in templates.values():
        for locale in ("en", "de", "fr", "pt", "ja"):
            preview = template.render_preview(locale, {}, {}, "UTC")
            assert {content["locale"] for content in preview.values()} == {locale}
    offer = templates["offer"]
    assert offer.get_renderer("push", "ja-JP", "UTC")(offer.check_params({}), {}).title == "お客様"
    assert templates["password_reset"].secret_params == {"link"}
    preview = templates["receipt"].render_preview("en", {"amount": 12, "order": "7"}, {}, "UTC")
    assert preview["push"]["body"] == "We received your payment of $12.00 for order 7."


def test_the_documented_templates_pass_lint():
    docs_page = (STARTER.parents[1] / "docs" / "templates.md").read_text()
    examples = [
        toml for toml in re.findall(r"```toml\n(.*?)```", docs_page, re.DOTALL) if tomllib.loads(toml)
    ]
    assert examples and [list_lint_problems(toml) for toml in examples] == [[]] * len(examples)


def test_crlf_and_a_byte_order_mark_do_not_change_the_source(tmp_path):
    (tmp_path / "a.toml").write_text(VALID_TOML)
    (tmp_path / "b.TOML").write_bytes(VALID_TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "._a.toml").write_bytes(b"\0\5\26")
    sources = load_sources(tmp_path)
    assert list(sources) == ["a", "b"] and sources["a"] == sources["b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VALID_TOML.encode("cp1252"), "not UTF-8"),
        (VALID_TOML + "push.title = oops", "line 5"),
        (VALID_TOML + 'push.titel = "x"', "did you mean 'title'"),
        (VALID_TOML + "push.silent = true", "silent, so it cannot have body"),
        (VALID_TOML + 'email.subject = "s"', "locales.en.email needs text"),
        (VALID_TOML + '[locales.EN]\nsms.body = "x"', "en is given twice"),
        (VALID_TOML + '[locales.englsh]\nsms.body = "x"', "not a locale"),
        (VALID_TOML + '[params]\na = "text"', "params.a.type"),
        (VALID_TOML + '[params]\na = { type = "integer", default = "1.5" }', "default must be an integer"),
        (VALID_TOML + '[params]\nuser_a = "string"', "reserved"),
        (VALID_TOML + '[params]\na = "secret"\n[digest]\nwindow = "5m"', "secret"),
        (VALID_TOML + '[digest]\nwindow = "soon"', "duration"),
        ('layout = "plain"\n' + VALID_TOML, "no plain.html"),
        (VALID_TOML + 'email = { subject = "s", text = "t", html = "h" }', "{content} exactly once"),
        ('category = "social"', "no text"),
        ("", "category"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_the_error_for_an_invalid_file_has_its_name_and_cause(tmp_path, content, cause):
    (tmp_path / "layout.html").write_text("<p></p>")
    (tmp_path / "bad.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InvalidError, match=rf"/bad\.toml: .*{re.escape(cause)}"):
        load_sources(tmp_path)


def test_blank_lines_around_a_layout_change_nothing(tmp_path):
    (tmp_path / "layout.html").write_text("\n<p>{content}</p>\n  \n")
    (tmp_path / "a.toml").write_text(VALID_TOML + 'email = { subject = "s", text = "t", html = "h" }')
    assert Template("a", load_sources(tmp_path)["a"], "en").render_preview()["email"]["html"] == "<p>h</p>"
