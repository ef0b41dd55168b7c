"""Drives the product over HTTP, as an application and its recipients do."""

import re
from uuid import uuid4

from tests.system import wait_until

EMAIL = "ann@example.com"
PHONE = "+14155550123"
DEAD_TOKEN = "dead" + "0" * 60
ONE_CLICK_FORM = {"List-Unsubscribe": "One-Click"}
# Two bulk categories that go by email and have no budget.
CATEGORIES = {
    "marketing": {"budget": "none"},
    "offers": {"lane": "marketing", "channels": ["email"]},
    "news": {"lane": "marketing", "channels": ["email"]},
}


async def send_notification(api, to, template, **fields):
    body = {"to": to, "template": template, "idempotency_key": uuid4().hex} | fields
    return (await api.post("/v1/notifications", json=body)).raise_for_status().json()["id"]


async def get_final_state(system, api, to, template, **fields):
    return (await system.wait_until_ended(await send_notification(api, to, template, **fields)))["state"]


async def get_deliveries(system, notification_id):
    """The state at each gateway, once the notification has ended."""
    status = await system.wait_until_ended(notification_id)
    return {delivery["gateway"]: delivery["state"] for delivery in status["deliveries"]}


async def set_choice(api, user_id, channel, category, enabled):
    path = f"/v1/users/{user_id}/preferences/{channel}/{category}"
    (await api.put(path, json={"enabled": enabled})).raise_for_status()


async def get_unsubscribe_link(system, api, to, template="news"):
    """Send a bulk email, and return its unsubscribe link."""
    assert await get_final_state(system, api, to, template) == "accepted"
    return system.simulator.messages(limit=1)[0].headers["list-unsubscribe"].strip("<>")


def get_checked_options(page):
    return set(re.findall(r'name="was" value="(.*?)"', page))


def build_form(page, *, check=(), uncheck=()):
    checked = get_checked_options(page)
    return {"was": sorted(checked), "on": sorted({*checked, *check} - {*uncheck})}


async def save_preference_page(api, link, **changes):
    form = build_form((await api.get(link)).text, **changes)
    return (await api.post(f"{link}?save", data=form, follow_redirects=True)).raise_for_status()


async def get_timeline(api, **query):
    return (await api.post("/v1/timeline", json=query)).raise_for_status().json()


async def run_campaign(api, name, template, **fields):
    body = {"name": name, "template": template, "audience": "all"} | fields
    (await api.post("/v1/campaigns", json=body)).raise_for_status()
    return await wait_for_campaign(api, name)


async def wait_for_campaign(api, name):
    """Wait until the campaign has finished, and return its state counts."""

    async def get_finished_status():
        status = (await api.get(f"/v1/campaigns/{name}")).json()
        return status["state"] == "finished" and status

    return (await wait_until(get_finished_status))["counts"]


async def find_tables_containing(db, text):
    tables = [
        name for (name,) in await db.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    ]
    return [
        name for name in tables if await db.fetch(f"SELECT FROM {name} t WHERE strpos(t::text, $1) > 0", text)
    ]
