import json
import tomllib
from pathlib import Path

import ray_notify
from ray_notify.catalog.lint import lint_templates
from ray_notify.catalog.source import check_source
from ray_notify.catalog.template import Template
from ray_notify.model.settings import Settings
from ray_notify.providers.push_size import measure_push_size

STARTER = Path(ray_notify.__file__).parent / "starter"
PAYLOAD_SIZE_FUNCTIONS = {"push": measure_push_size}


def build_source(toml, layouts=None):
    """Return the source of `toml` after a JSON round trip, as the database would return it."""
    table = {"category": "marketing"} | tomllib.loads(toml)
    return json.loads(json.dumps(check_source(table, layouts or {})))


def build_template(toml, layouts=None):
    return Template("t", build_source(toml, layouts), "en")


def build_message_toml(field, message, params="", locale="en", preamble=""):
    """Return a template with `message` in `field`, and constant text in the channel's required fields."""
    fields = {"email.subject": "s", "email.text": "t"} if field.startswith("email") else {}
    fields |= {"push.title": "t"} if field.startswith("push") else {}
    fields[field] = message
    lines = "\n".join(f"{name} = {json.dumps(text, ensure_ascii=False)}" for name, text in fields.items())
    return f"{preamble}\n[params]\n{params}\n[locales.{locale}]\n{lines}"


def render_field(field, message, params="", values=None, user=None, *, locale="en", zone="UTC", preamble=""):
    template = build_template(build_message_toml(field, message, params, locale, preamble))
    channel, _, name = field.partition(".")
    content = template.get_renderer(channel, locale, zone)(template.check_params(values or {}), user or {})
    return getattr(content, name)


def list_lint_problems(toml, default_locale="en", **settings):
    settings = Settings(simulate=True, default_locale=default_locale, **settings)
    sources = {"t": build_source(toml)}
    return list(map(str, lint_templates(sources, settings, payload_size_functions=PAYLOAD_SIZE_FUNCTIONS)))
