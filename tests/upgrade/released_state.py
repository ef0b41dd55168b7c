"""Writes every kind of stored state with a release. Each subject has its own users, so tests are independent."""

import html
import json
import re
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from tests.upgrade.installation import HTTP_CLIENT, execute_sql, wait_for_value

PROFILE = {
    "email": "zoe@example.com",
    "phone": "+14155552671",
    "locale": "de-AT",
    "timezone": "Europe/Vienna",
    "quiet_hours": "22:00-07:00",
    "attributes": {"name": "Zoë 山田 🎉", "visits": 3, "tags": ["größe", "مرحبا"], "plan": {"paid": True}},
}
STOPPED_PHONE = "+14155552672"
CAMPAIGN_TOKENS = {f"member{index}": f"ca{index:062x}" for index in range(150)}
CAMPAIGN = {"name": "spring", "template": "offer", "audience": "topic:members", "holdout": 10, "rate": 10}
# Path, body and headers of requests that a caller may retry.
IDEMPOTENT_REQUESTS = {
    "header": (
        "/v1/notifications",
        {"to": "header", "template": "receipt", "params": {"order": "Ä-1", "amount": 12.5}},
        {"Idempotency-Key": "paid-1"},
    ),
    "retry_key": (
        "/v1/notifications",
        {"to": "retry_key", "template": "receipt", "params": {"amount": 7}, "retry_key": "attempt-1"},
        {},
    ),
    "direct": (
        "/v1/notifications",
        {
            "to": {"email": "direct@example.com", "id": "direct", "locale": "de"},
            "template": "receipt",
            "params": {"amount": 3},
            "channels": ["email"],
            "cancel_key": "order-3",
            "idempotency_key": "paid-3",
        },
        {},
    ),
}
TOPIC_REQUEST = "/v1/topics/topic_key/notifications", {"template": "offer"}, {"Idempotency-Key": "topic-1"}


def write_state(installation):
    """Start the release, write its state and stop it. Return the ids, keys and links that it issued."""
    execute_sql(installation.outbox_url, installation.run_command("outbox", "schema"))
    state = SimpleNamespace()
    with installation:
        assert installation.find_checkout_paths() == set()
        # First, so that the other steps overlap the export's 30 s interval.
        state.reports = write_reports(installation)
        write_paused_campaign(installation)
        state.api_keys = write_users_and_keys(installation)
        write_opt_outs(installation)
        state.idempotency = write_idempotency_keys(installation)
        state.links = write_links(installation)
        state.queued = write_queued_sends(installation)
        state.dead_letter_notification = write_dead_letters(installation)
        write_waiting_outbox_row(installation)
        expire_exported_ledger(installation, "unsummed")
        # The simulator's record ends with its process.
        state.ios_tokens = [request["address"] for request in installation.call_simulator("received", "ios")]
    # Written while nothing runs, so that the release cannot send them however slowly it stops.
    enqueue_rows(installation, {"to": "outbox", "template": "alert", "params": {"text": "Grüße"}})
    state.scheduled = write_scheduled_sends(installation)
    # Queued sends use this template, so `up` does not publish its deletion and keeps the stored templates.
    (installation.directory / "templates" / "shipment.toml").unlink()
    return state


def send_email(installation, user_id, template):
    """Create the user, deliver `template` to them, and return the notification's id and links."""
    installation.create_user(user_id)
    notification_id = installation.send_notification(user_id, template)
    installation.wait_for_state(notification_id, "delivered")
    (message,) = installation.call_simulator("messages", f"{user_id}@example.com")
    return notification_id, extract_links(message)


def extract_links(message):
    page = html.unescape(message["html"])
    return SimpleNamespace(
        unsubscribe=re.search(r"<(http[^>]+)>", message["headers"]["list-unsubscribe"])[1],
        click=re.search(r'href="([^"]+/c/[^"]+)"', page)[1],
        pixel=re.search(r'src="([^"]+/o/[^"]+)"', page)[1],
    )


def enqueue_rows(installation, *rows):
    installation.run_script("enqueue_rows", installation.outbox_url, json.dumps(rows))


def write_reports(installation):
    """Run two equal campaigns. The release sums the first into Postgres, and only exports the second."""
    readers = ["clicker", "reader", "bouncer", "refuser", "app_user"]
    for user_id in readers:
        installation.create_user(user_id)
    installation.create_user("bouncer", email="softbounce@simulator.amazonses.com")
    installation.call_api("PUT", "/v1/users/refuser/preferences/email/news", {"enabled": False})
    installation.add_device("app_user", "ios", "a1" * 32)
    installation.call_api("POST", "/v1/topics/readers/subscribe", {"users": readers})

    def run_campaign(name):
        campaign = {"name": name, "template": "newsletter", "audience": "topic:readers"}
        installation.call_api("POST", "/v1/campaigns", campaign)
        expected_counts = {"delivered": 2, "accepted": 1, "failed": 1, "suppressed": 1}
        wait_for_value(lambda: installation.get_campaign(name)["counts"], expected_counts)
        latest = {item["address"]: item for item in reversed(installation.call_simulator("messages"))}
        HTTP_CLIENT.get(extract_links(latest["clicker@example.com"]).click)
        wait_for_value(lambda: "clicked" in get_latest_reasons(installation, "clicker"), True)
        return SimpleNamespace(
            links=extract_links(latest["reader@example.com"]), reference=latest["a1" * 32]["reference"]
        )

    summed = run_campaign("summed")
    totals = installation.get_report("campaign=summed")
    return SimpleNamespace(totals=totals, summed=summed, unsummed=run_campaign("unsummed"))


def get_latest_reasons(installation, user_id):
    """Return the reasons in the events of the user's latest notification."""
    return [event["reason"] for event in installation.get_notifications(user_id)[0]["events"]]


def expire_exported_ledger(installation, campaign):
    """Leave the Parquet files as the only record of the campaign's events.

    Its ledger entries are deleted once they are exported. Retention would take 30 days to do so, so this
    uses SQL on the release's schema. The notifications stay, so that their links still record clicks.
    """

    def execute_for_campaign(statement):
        return execute_sql(installation.database_url, statement, [campaign])

    key = "(SELECT key FROM campaigns WHERE name = %s)"
    slices = f"(SELECT base FROM slices WHERE campaign = {key})"
    wait_for_value(lambda: execute_for_campaign(f"SELECT count(*) FROM unread WHERE slice IN {slices}"), 0)
    assert execute_for_campaign(f"SELECT count(*) FROM analytics_totals WHERE campaign = {key}") == 0
    deletion = f"DELETE FROM ledger WHERE slice IN {slices} RETURNING 1"
    assert execute_for_campaign(f"WITH deleted AS ({deletion}) SELECT count(*) FROM deleted") > 0


def write_paused_campaign(installation):
    rows = "".join(f"{user_id},ios,{token},members\n" for user_id, token in CAMPAIGN_TOKENS.items())
    (installation.directory / "members.csv").write_text(f"id,gateway,token,topics\n{rows}")
    installation.run_command("users", "import", "members.csv")
    installation.call_api("POST", "/v1/campaigns", CAMPAIGN)
    wait_for_value(lambda: installation.get_campaign("spring")["counts"].get("accepted", 0) >= 20, True)
    installation.call_api("POST", "/v1/campaigns/spring/pause")


def write_users_and_keys(installation):
    installation.create_user("zoë", **PROFILE)
    installation.add_device("zoë", "ios", "b1" * 32)
    device = {"gateway": "android", "token": "zoe:APA91b", "receipts": True}
    installation.call_api("POST", "/v1/users/zoë/devices", device)
    for topic in ("sport", "weather:vienna"):
        installation.call_api("PUT", f"/v1/users/zoë/topics/{topic}")
    keys = {
        name: installation.run_command("keys", "create", name, "--scope", "read").strip()
        for name in ("read_only", "revoked")
    }
    installation.run_command("keys", "revoke", "revoked")
    return keys


def write_opt_outs(installation):
    for user_id in ("api_opt_out", "erased", "subscribed"):
        installation.create_user(user_id)
    for user_id in ("api_opt_out", "erased"):
        installation.call_api("PUT", f"/v1/users/{user_id}/preferences/email/marketing", {"enabled": False})
    installation.call_api("DELETE", "/v1/users/erased")

    _, links = send_email(installation, "link_opt_out", "offer")
    HTTP_CLIENT.post(links.unsubscribe, data={"List-Unsubscribe": "One-Click"}).raise_for_status()

    installation.create_user("stop_opt_out", phone=STOPPED_PHONE)
    installation.call_simulator("inbound_sms", "sms", STOPPED_PHONE, "STOP")
    wait_for_value(
        lambda: installation.call_api("GET", "/v1/users/stop_opt_out")["marks"]["sms"], ["stopped"]
    )

    installation.create_user("budget")
    tip_id = installation.send_notification("budget", "tip", params={"text": "First"})
    installation.wait_for_state(tip_id, "delivered")


def write_idempotency_keys(installation):
    ids = {}
    for user_id, (path, body, headers) in IDEMPOTENT_REQUESTS.items():
        installation.create_user(user_id)
        ids[user_id] = installation.send_request("POST", path, body, headers=headers).json()["id"]
    installation.create_user("client")
    results = installation.run_script("send_invoices", installation.url, installation.api_key)
    client_ids = [result["id"] for result in results]
    for notification_id in [*ids.values(), *client_ids]:
        installation.wait_for_state(notification_id, "delivered")

    installation.create_user("topic_key")
    installation.call_api("PUT", "/v1/users/topic_key/topics/topic_key")
    path, body, headers = TOPIC_REQUEST
    campaign = installation.send_request("POST", path, body, headers=headers).json()["name"]
    wait_for_value(lambda: installation.get_campaign(campaign)["counts"], {"delivered": 1})
    return SimpleNamespace(ids=ids, client_ids=client_ids, topic_campaign=campaign)


def write_links(installation):
    _, links = send_email(installation, "links", "offer")
    installation.add_device("push_receipt", "ios", "c1" * 32)
    links.push_id = installation.send_notification("push_receipt", "offer")
    installation.wait_for_state(links.push_id, "accepted")
    (push,) = installation.call_simulator("messages", "c1" * 32)
    links.reference = push["reference"]
    return links


def write_queued_sends(installation):
    """One send waits behind a paused template, and one behind a paused gateway."""
    installation.call_api("PUT", "/v1/brakes/template/shipment")
    installation.call_api("PUT", "/v1/brakes/gateway/android")
    installation.create_user("queued", locale="de", attributes={"name": "Jürgen"})
    installation.add_device("queued_push", "android", "queued:APA91b")
    return SimpleNamespace(
        email_id=installation.send_notification("queued", "shipment", params={"count": 2}),
        push_id=installation.send_notification("queued_push", "receipt", params={"amount": 42.5}),
    )


def write_scheduled_sends(installation):
    def schedule_alert(address, *options):
        return installation.run_json_command(
            "send", "alert", "--email", address, "-p", "text=Später", *options
        )["id"]

    cancellable_id = schedule_alert("cancelled@example.com", "--delay", "1d", "--cancel-key", "reminder-1")
    due_at = datetime.now(UTC) + timedelta(seconds=45)
    due_id = schedule_alert("scheduled@example.com", "--send-at", due_at.isoformat())
    return SimpleNamespace(cancellable_id=cancellable_id, due_id=due_id, due_at=due_at)


def write_dead_letters(installation):
    installation.create_user("dead_letter")
    installation.call_simulator("configure", "email", answers={"dead_letter@example.com": "fail"})
    notification_id = installation.send_notification("dead_letter", "alert", params={"text": "Störung"})
    enqueue_rows(installation, {"to": "dead_letter", "template": "receipt", "params": {"amount": "twelve"}})
    wait_for_value(lambda: len(installation.call_api("GET", "/v1/dead-letters")), 2)
    return notification_id


def write_waiting_outbox_row(installation):
    """The relay postpones a row whose user does not exist yet."""
    installation.create_user("outbox")
    enqueue_rows(installation, {"to": "late_user", "template": "alert", "params": {"text": "Welcome"}})
    wait_for_value(lambda: installation.call_api("GET", "/v1/status")["outboxes"][0]["waiting"], 1)
