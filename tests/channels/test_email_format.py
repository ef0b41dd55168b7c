"""The headers, attachments and tracked links of an email."""

import re

import pytest

from ray_notify.api import unsubscribe
from ray_notify.channels.email import Attachment, Email
from ray_notify.channels.tracking import add_tracking, read_click_token
from ray_notify.model.settings import BucketSettings, Settings
from ray_notify.model.signing import Signer
from ray_notify.providers.attachments import AttachmentCache
from ray_notify.providers.mime import MimeBuilder
from tests.providers.mail_harness import (
    AWS_CREDENTIALS,
    make_email,
    make_ses_settings,
    parse_email,
    run_http_server,
)

SENDER_NAME = "Café Müller, Söhne & Co. (Kundendienst für Bestellungen)"
XLSX_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


@pytest.mark.parametrize(
    ("key", "data", "stored_type", "expected_type", "expected_params"),
    [
        (
            "a.ics",
            b"BEGIN:VCALENDAR\r\nMETHOD:REQUEST\r\n",
            "binary/octet-stream",
            "text/calendar",
            {"charset": "utf-8", "method": "REQUEST"},
        ),
        ("v1.2/a.CSV", "Zoé".encode(), "binary/octet-stream", "text/csv", {"charset": "utf-8"}),
        ("a.csv", b"Zo\xe9", "text/csv; charset=windows-1252", "text/csv", {"charset": "windows-1252"}),
        ("a.csv", b"Zo\xe9", "text/csv", "text/csv", {}),
        ("a.xlsx", b"PK", "application/zip", XLSX_CONTENT_TYPE, {}),
        ("invoice-17", b"%PDF", "application/pdf", "application/pdf", {}),
        ("invoice-17", b"%PDF", "binary/octet-stream", "application/octet-stream", {}),
    ],
)
async def test_an_attachment_has_its_type_and_charset(key, data, stored_type, expected_type, expected_params):
    message = make_email(attachments=(Attachment(key, key.rpartition("/")[2]),))
    response = f"HTTP/1.1 200 OK\r\nContent-Type: {stored_type}\r\nContent-Length: {len(data)}\r\n\r\n"
    async with run_http_server(response.encode() + data) as s3:
        attachments = AttachmentCache(BucketSettings(bucket="b", endpoint=s3.url, **AWS_CREDENTIALS), 10)
        assert await attachments.prefetch_attachments([message]) == []
    raw = MimeBuilder("a@example.com").build_message(
        message, message.address, attachments.get_encoded_parts(message)
    )
    [part] = parse_email(raw).iter_attachments()
    assert (part.get_content_type(), dict(part["Content-Type"].params)) == (expected_type, expected_params)
    assert part.get_payload(decode=True) == data


@pytest.mark.parametrize(
    ("configured_name", "name"),
    [
        (SENDER_NAME, SENDER_NAME),
        (f'"{SENDER_NAME}"', SENDER_NAME),
        ("株式会社" * 9, "株式会社" * 9),
        ("Smith, Jones & Co.", "Smith, Jones & Co."),
        ("=?utf-8?q?Caf=C3=A9?=", "Café"),
    ],
)
def test_a_senders_name_is_valid_in_the_header_and_shown_on_the_page(configured_name, name):
    sender = f"{configured_name} <a@example.com>"
    builder = MimeBuilder(sender)
    raw = builder.build_message(make_email(), "ada@example.org")
    assert all(len(line) <= 76 for line in raw.split(b"\r\n") if b"=?" in line)
    assert re.fullmatch(r"[ -~]+", builder.sender)  # SES takes it as FromEmailAddress
    [address] = parse_email(raw)["From"].addresses
    assert (address.display_name, address.addr_spec) == (name, "a@example.com")
    settings = Settings(simulate=True).model_copy(
        update={"gateways": {"email": make_ses_settings(sender=sender)}}
    )
    assert name.replace("&", "&amp;") in unsubscribe._render_page(settings, None).body.decode()


@pytest.mark.parametrize("tag", ["v:roundrect", "V:Rect", "area"])
def test_an_outlook_button_and_an_image_map_are_tracked(tag):
    settings, signer = Settings(simulate=True, analytics={"track_clicks": True}), Signer(b"s" * 32)
    markup = f'<!--[if mso]><{tag} xmlns:v="urn:vml"\n href="https://shop.test/?a=1&amp;b=2"><![endif]-->'
    tracked_html = add_tracking(Email("s", "t", markup), settings, signer, 7, 8).html
    [token] = re.findall(r'/c/([^"]+)"', tracked_html)
    assert read_click_token(signer, token) == (7, 8, "https://shop.test/?a=1&b=2")
