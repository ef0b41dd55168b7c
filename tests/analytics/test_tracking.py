import re
import time

import pytest

from ray_notify.channels.email import UNSUBSCRIBE_PLACEHOLDER, Email
from ray_notify.channels.tracking import add_tracking, read_click_token
from ray_notify.model.settings import Settings
from ray_notify.model.signing import Signer
from tests.analytics.support import fetch_report
from tests.system import build_template_source, wait_until

TRACKING_ENABLED = {"track_opens": True, "track_clicks": True}
EMAIL_TEMPLATE = """
[locales.en]
email.subject = "Sale"
email.text = "Sale"
email.html = '<a href="https://shop.example.com/?a=1&amp;b=2">Shop</a> <a href="{unsubscribe_url}">Leave</a>'
"""
SIGNER = Signer(b"secret")
SETTINGS = Settings.model_validate({"simulate": True, "analytics": TRACKING_ENABLED})


async def send_emails(system, count, category="marketing"):
    await system.publish_templates(
        sale=build_template_source(
            category,
            EMAIL_TEMPLATE.replace("{unsubscribe_url}", "#") if category != "marketing" else EMAIL_TEMPLATE,
        )
    )
    users = [await system.create_user(email=f"r{index}@example.com") for index in range(count)]
    await system.send_notifications(users, "sale", channels=["email"])
    await system.wait_until_idle()
    return [message.html for message in system.simulator.messages(limit=count)]


async def wait_for_annotations(system, count):
    await wait_until(
        lambda: system.backend.general_pool.fetchval(
            "SELECT count(*) >= $1 FROM ledger WHERE step = -1", count
        )
    )


@pytest.mark.settings(analytics=TRACKING_ENABLED)
async def test_apple_prefetches_are_excluded_from_the_open_rate(system, api):
    pixels = [re.search(r'src="([^"]+/o/[^"]+)"', page)[1] for page in await send_emails(system, 80)]
    for url in pixels[:44]:  # 55%
        await api.get(url, headers={"User-Agent": "Mozilla/5.0"})
    for url in pixels[44:53] * 2:  # a quarter of the rest, twice
        response = await api.get(url, headers={"User-Agent": "Mozilla/5.0 (Windows NT 10.0) Thunderbird/128"})
    assert response.content.startswith(b"GIF89a")
    await wait_for_annotations(system, 53)
    total = (await fetch_report(system.backend)).total
    assert total.naive_email_opens.value == 0.6625
    assert (total.email_opens.value, total.email_opens.coverage, total.funnel.opened) == (0.25, 0.45, 9)


@pytest.mark.settings(analytics=TRACKING_ENABLED)
async def test_a_click_redirects_only_to_the_signed_destination(system, api):
    link, unsubscribe_link = re.findall(r'href="([^"]+)"', (await send_emails(system, 2))[0])
    assert "/u/" in unsubscribe_link
    response = await api.get(link + "?url=https://other.example.com")
    assert (response.status_code, response.headers["location"]) == (302, "https://shop.example.com/?a=1&b=2")
    altered_link = link[:-30] + ("A" if link[-30] != "A" else "B") + link[-29:]
    for invalid_url in (
        altered_link,
        link[:-1],
        link.replace("/c/", "/o/"),
        "/c/é",
        "/c/" + unsubscribe_link.rpartition("/")[2],
    ):
        assert (await api.get(invalid_url)).status_code == 422
    await wait_for_annotations(system, 1)
    clicks = (await fetch_report(system.backend)).total.clicks
    assert (clicks.value, clicks.coverage) == (0.5, 1)


@pytest.mark.parametrize(
    "category",
    ["marketing", pytest.param("transactional", marks=pytest.mark.settings(analytics=TRACKING_ENABLED))],
)
async def test_nothing_is_rewritten_by_default_or_in_transactional_mail(system, category):
    (page,) = await send_emails(system, 1, category)
    assert 'href="https://shop.example.com/?a=1&amp;b=2"' in page and "<img" not in page
    opens = (await fetch_report(system.backend)).total.email_opens
    assert (opens.value, opens.coverage) == (None, 0)


@pytest.mark.parametrize(
    ("anchor", "destination"),
    [
        ("<A class=x\nHREF = 'http://a.example/é'>", "http://a.example/é"),
        ("<a href=https://a.example/x>", "https://a.example/x"),
        ('<a title="a > href=b" href="https://a.example/?a&copy=2&#38;c">', "https://a.example/?a&copy=2&c"),
        ('<a data-href="https://a.example">', None),
        ('<link href="https://a.example">', None),
        ('<a href="mailto:a@example.com">', None),
        (f'<a href="{UNSUBSCRIBE_PLACEHOLDER}">', None),
        (f'<a href="https://a.example/?next={UNSUBSCRIBE_PLACEHOLDER}">', None),
        ('<a href="https://a.example/&#10;x">', None),
    ],
)
def test_which_links_are_rewritten(anchor, destination):
    original = Email("s", "t", f"<body>{anchor}x</a></body>")
    page = add_tracking(original, SETTINGS, SIGNER, 7, 9).html
    assert page.endswith('alt=""></body>') and "<img" not in original.html
    if destination:
        assert read_click_token(SIGNER, re.search(r'/c/([\w-]+)"', page)[1]) == (7, 9, destination)
    else:
        assert anchor in page


def test_unclosed_tags_take_linear_time():
    start = time.process_time()
    add_tracking(Email("s", "t", '<a href="x ' * 50_000), SETTINGS, SIGNER, 1, 1)
    assert time.process_time() - start < 1
