import time

from ray_notify.catalog.published import Catalog
from tests.system import build_template_source

LOCALES = (
    "en de fr pt ja es it nl pl ru uk cs sk sv da fi nb tr el he "
    "ar hi th vi id ms ko zh ro hu bg hr sr sl lt lv et ca pt-BR en-GB"
)
TEXT = """
[locales.LOCALE]
push.title = "Hi {user_name}"
push.body = "NAME LOCALE {n, plural, one {# day} other {# days}}"
email.subject = "NAME LOCALE"
email.text = "WORDS {unsubscribe_url}"
sms.body = "NAME LOCALE {n}"
""".replace("WORDS", "Some words here. " * 15)


async def test_a_gateway_loads_500_templates_in_40_locales_within_a_second(backend):
    texts = "".join(TEXT.replace("LOCALE", locale) for locale in LOCALES.split())
    await backend.general_pool.execute(
        """INSERT INTO templates (name, source, version)
           SELECT 't' || n, replace($1::jsonb::text, 'NAME', 't' || n)::jsonb, 1 FROM generate_series(1, 500) n""",
        build_template_source("marketing", f'params.n = "integer"{texts}'),
    )
    catalog, started_at = Catalog(backend), time.process_time()
    await catalog.refresh_templates()
    push = catalog["t500"].get_renderer("push", "en-GB", "UTC")({"n": 2}, {"name": "Ann"})
    assert time.process_time() - started_at < 1
    assert push.body == "t500 en-GB 2 days"
    assert sum(len(template.locales) for template in catalog.templates.values()) == 500 * 40
